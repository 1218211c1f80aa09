"""What the generators of earlier releases did not record: newer settings, and in version 1 a lineage."""

from typing import Any

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.lineage import split_key
from sbg.corrections.splits import fit_lineage

_RENAMED = {
    "committees": "ensembles",
    "trust": "stacking_weights",
    "mean_worth": "mean_image_weight",
    "worth_trust": "uses_image_weights",
    "stack": "network.stack",
    "global_bias": "network.global_bias",
}


def upgraded_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that a saved recipe lacks, with the values that describe how it was trained."""
    if recipe["name"] == "balanced":
        return {"layers": 2, "shared_weights": False, "calibrate": False} | recipe
    return {"start": "zero", "summed_inputs": not recipe.get("separate_inputs")} | recipe


def upgraded_name(name: str) -> str:
    """Return today's name for a tensor of a generator file before version 5."""
    first, dot, rest = name.partition(".")
    return _RENAMED.get(first, first) + dot + rest


def generator_lineage(cache: Cache, recipe: dict[str, Any]) -> Lineage:
    """Return a lineage for a version 1 generator, assuming that it was trained on the present splits."""
    used = ("train", "val") if recipe["name"] == "balanced" else ("train",)
    splits = [split for split in used if split in cache.splits()]
    lineage = fit_lineage(cache, *splits)
    # An imported split that has a lineage was written by a later release, and so after this generator.
    # Such a split gets a digest that cannot match, which makes the generator out of date.
    is_imported = "model" not in cache.header.fingerprints
    later = {
        split_key(split): "version 1" for split in splits if is_imported and cache.manifest(split).lineage
    }
    return lineage.model_copy(update={"settings": recipe, "inputs": lineage.inputs | later})
