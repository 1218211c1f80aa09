"""Stage 2 from end to end: training a generator from a cache, and saving it there."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sbg.cache_schema import Cache
from sbg.core.console import note
from sbg.core.devices import explain_out_of_memory
from sbg.core.errors import UserError
from sbg.corrections import fitting_splits
from sbg.corrections.changes import best_for_reading, count_changes
from sbg.corrections.graph_rules import GraphRules
from sbg.corrections.names import check_name
from sbg.train_bgan.generator import Generator
from sbg.train_bgan.recipes import Recipe, resolve_recipe
from sbg.train_bgan.saved import file_name

# A generator's name becomes part of a file name, which must be valid on every operating system.
_NAME = re.compile(r"\w[\w .,=+()-]{0,54}")


def train_bgan(
    cache: Cache | str | Path,
    recipe: Recipe | str = "balanced",
    *,
    seed: int = 0,
    name: str | None = None,
    **settings: Any,
) -> Generator:
    """Train a generator on a cache's train split, and save it in the cache.

    Recipe `balanced` also uses the val split, if there is one. The test split is never used for training. The
    generator replaces an earlier generator with the same name and seed. If that one had other settings, a
    note says so.

    Args:
        cache: The cache, or its location.
        recipe: `balanced`, `paper` or a `Recipe` object.
        seed: The seed of the initial weights and of training.
        name: The name of the generator's row in tables. The default is `sbg-<recipe>`.
        **settings: Any settings of the recipe, such as `iterations` or `alpha`. None keeps a setting as it
            is.

    Returns:
        The trained generator, in eval mode and with its weights frozen.

    Raises:
        UserError: If the recipe, a setting or the name is not valid, if the cache lacks something that the
            recipe needs, if the loss stops being finite, or if the GPU runs out of memory.
        CacheError: If there is no readable cache at the location, or if its train split is missing or
            unfinished.
    """
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    return train_and_save(cache, resolve_recipe(recipe, settings), seed, name)


def train_and_save(
    cache: Cache, recipe: Recipe, seed: int, name: str | None, configured: Mapping[str, Any] = {}
) -> Generator:
    """Train a generator as `train_generator` does, and save it in place of one with its name and seed."""
    earlier = _earlier_generator(cache, new_generator(recipe, seed, name))
    generator = train_generator(cache, recipe, seed, name, configured)
    cache.write_generator(file_name(generator), generator.to_bytes(), generator.fit_seconds)
    old, new = (each.recipe.model_dump() for each in (earlier or generator, generator))
    keys = ["name"] if old["name"] != new["name"] else [key for key in new if old[key] != new[key]]
    if keys:
        had = ", ".join(f"{'recipe' if key == 'name' else key}={old[key]}" for key in keys)
        note(
            f"The new generator replaces an earlier {generator.method} with seed {seed}, which had {had}. "
            "To keep generators with different settings, give each a name with --name."
        )
    return generator


def _earlier_generator(cache: Cache, new: Generator) -> Generator | None:
    """Return the generator that `new` will replace. Refuse to replace any other file."""
    if (name := file_name(new)) not in cache.generator_names():
        return None
    location = cache.generator_location(name)
    with suppress(UserError):
        if file_name(earlier := Generator.from_bytes(cache.read_generator(name), location)) == name:
            return earlier
    raise UserError(
        f"{location} is not an unchanged generator of this name and seed, so sbg does not replace it; "
        "move the file out of the cache"
    )


@explain_out_of_memory(
    "stop other programs that use the GPU, or make the networks smaller, as in `--set width=128`"
)
def train_generator(
    cache: Cache, recipe: Recipe, seed: int, name: str | None = None, configured: Mapping[str, Any] = {}
) -> Generator:
    """Train a generator as `train_bgan` does, but do not save it.

    Args:
        configured: The entries of `[bgan]` in the settings file, which the generator's lineage records.
    """
    cache.manifest("train")  # This refuses a missing or unfinished split.
    train, val = fitting_splits(cache)
    generator = new_generator(recipe, seed, name).fit_on(train, val)
    generator.graph_rules = GraphRules.learn(cache)
    if val and val.name in cache.splits():
        generator.changes = count_changes(generator, val, generator.graph_rules)
    requested = recipe.model_dump(exclude_unset=True) | {"name": recipe.name}
    assert generator.lineage is not None
    generator.lineage = generator.lineage.model_copy(update={"settings": requested, "overridden": configured})
    if changed := recipe.model_dump(exclude_defaults=True):
        generator.remarks.insert(
            0,
            "These settings differ from the recipe's defaults: "
            f"{', '.join(f'{key}={value}' for key, value in changed.items())}.",
        )
    return generator


def new_generator(recipe: Recipe, seed: int, name: str | None = None) -> Generator:
    generator = Generator.kinds[recipe.name](recipe, seed)
    if name is not None:
        if not _NAME.fullmatch(name) or name != name.strip():
            raise UserError(
                f"the name {name!r} cannot be part of a file name; "
                "use at most 55 letters, digits, spaces and the characters _.,=+()- "
                "(start with a letter or a digit, and do not end with a space)"
            )
        generator.method = name
    check_name(generator)
    return generator


def describe_training(cache: Cache, generator: Generator) -> str:
    """Return the text that the user sees after a generator has been trained and saved."""
    lines = [
        f"Trained {generator.method}: recipe {generator.recipe.name}, seed {generator.seed}, "
        f"{generator.recipe.iterations:,} iterations, {generator.count_parameters():,} parameters.",
        *generator.remarks,
    ]
    if gain := best_for_reading(generator.changes):
        lines.append(f"On validation, {gain}. `sbg predict` applies the generator at that strength.")
    elif generator.changes:
        lines.append(
            f"On validation, {generator.changes[-1]}. "
            "At every strength, too few changes are right, so `sbg predict` does not apply this generator."
        )
    counts = generator.counts.tolist()
    if unseen := [name for name, count in zip(cache.header.predicates[1:], counts, strict=True) if not count]:
        lines.append(
            f"These predicates have no training relations, so they are not adjusted: {', '.join(unseen)}."
        )
    return "\n".join([*lines, f"Saved as {cache.generator_location(file_name(generator))}"])
