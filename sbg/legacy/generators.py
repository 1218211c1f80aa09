"""The generators of format version 1, which kept only the counts of their train split."""

from typing import Any

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.lineage import split_key
from sbg.corrections.lineage import fit_lineage


def generator_lineage(cache: Cache, recipe: dict[str, Any]) -> Lineage:
    """The present splits of `cache` count as those of a generator with this `recipe`."""
    used = ("train", "val") if recipe["name"] == "balanced" else ("train",)
    splits = [split for split in used if split in cache.splits()]
    lineage = fit_lineage(cache, *splits)
    # An imported split that has a lineage was written by a later release, and so after this generator.
    is_imported = "model" not in cache.header.fingerprints
    later = {
        split_key(split): "version 1" for split in splits if is_imported and cache.manifest(split).lineage
    }
    return lineage.model_copy(update={"settings": recipe, "inputs": lineage.inputs | later})
