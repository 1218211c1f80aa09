"""Stage 2: training generators from a cache alone, and keeping them in it."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sbg.cache_schema import Cache
from sbg.corrections import BalancedRecipe, Generator, PaperRecipe, Recipe, fitting_splits
from sbg.corrections.base import check_name
from sbg.corrections.changes import best_for_reading, count_changes
from sbg.corrections.lineage import change_in_cache
from sbg.devices import naming_a_full_gpu
from sbg.errors import UserError
from sbg.legacy.generators import generator_lineage

__all__ = ["BalancedRecipe", "Generator", "PaperRecipe", "load_generator", "load_generators", "train_bgan"]

# It becomes part of a file's name, on any system.
_NAME = re.compile(r"\w[\w .,=+()-]{0,54}")


def train_bgan(
    cache: Cache | str | Path,
    recipe: Recipe | str = "balanced",
    *,
    seed: int = 0,
    name: str | None = None,
    **settings: Any,
) -> Generator:
    """Train a generator on the cache's train split, save it in the cache and return it.

    Args:
        name: its row in tables. Default: `sbg-<recipe>`. It replaces an earlier one of this name and seed.
        settings: any of the recipe's, such as `iterations`.
    """
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    generator = train_generator(cache, resolve_recipe(recipe, settings), seed, name)
    cache.write_generator(file_name(generator), generator.to_bytes())
    return generator


@naming_a_full_gpu("stop what else uses it, or lower the recipe's sizes, as in `--set width=256`")
def train_generator(
    cache: Cache, recipe: Recipe, seed: int, name: str | None = None, configured: Mapping[str, Any] = {}
) -> Generator:
    """`train_bgan` without saving. `configured` is what [bgan] in the settings file says, to be recorded."""
    cache.manifest("train")  # Refuses a missing or unfinished split.
    train, val = fitting_splits(cache)
    generator = new_generator(recipe, seed, name).fit(train, val)
    if val and val.name in cache.splits():
        generator.changes = count_changes(generator, val)
    requested = recipe.model_dump(exclude_unset=True) | {"name": recipe.name}
    generator.lineage = generator.lineage.model_copy(update={"settings": requested, "overridden": configured})
    if changed := recipe.model_dump(exclude_defaults=True):
        generator.remarks.insert(
            0, f"It has {', '.join(f'{key}={value}' for key, value in changed.items())}."
        )
    return generator


def new_generator(recipe: Recipe, seed: int, name: str | None = None) -> Generator:
    generator = Generator.kinds[recipe.name](recipe, seed)
    if name is not None:
        if not _NAME.fullmatch(name) or name != name.strip():
            raise UserError(f"{name!r} cannot name a file; use up to 55 letters, digits, spaces and _.,=+()-")
        generator.method = name
    check_name(generator)
    return generator


def resolve_recipe(recipe: Recipe | str, settings: Mapping[str, Any] = {}) -> Recipe:
    """`recipe`, or the one of that name, with those `settings` that are not None. They may be text."""
    if isinstance(recipe, str):
        if recipe not in Generator.kinds:
            raise UserError(f"there is no recipe {recipe!r}; choose {' or '.join(sorted(Generator.kinds))}")
        recipe = Generator.kinds[recipe].recipe
    given = {key: value for key, value in settings.items() if value is not None}
    known = [key for key in type(recipe).model_fields if key != "name"]
    if unknown := [key for key in given if key not in known]:
        raise UserError(f"recipe {recipe.name} has no setting {unknown[0]!r}; it has {', '.join(known)}")
    try:
        return recipe.model_validate(recipe.model_dump(exclude_unset=True) | given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{problem['loc'][0]}={problem['input']}: {problem['msg'].lower()}") from None


def file_name(generator: Generator) -> str:
    return f"{generator.method}-seed{generator.seed}"


def requested_recipe(generator: Generator) -> Recipe:
    """The recipe as it was asked for, before the size of the data settled anything."""
    settings = generator.lineage.settings if generator.lineage else {}
    return resolve_recipe(
        generator.recipe.name, {key: value for key, value in settings.items() if key != "name"}
    )


def training_command(generator: Generator, recipe: Recipe) -> list[str]:
    """The words after `sbg` that train `generator` again, with `recipe`."""
    words = ["train-bgan", "--recipe", recipe.name, "--seed", str(generator.seed)]
    words += [] if generator.method == Generator.kinds[recipe.name].method else ["--name", generator.method]
    for key, value in recipe.model_dump(exclude_unset=True, exclude={"name"}).items():
        words += ["--set", f"{key}={value}"]
    return words


def describe_training(cache: Cache, generator: Generator) -> str:
    """What the user is told of a generator that has just been saved."""
    parameters = sum(parameter.numel() for parameter in generator.parameters())
    lines = [
        f"Trained {generator.method}: recipe {generator.recipe.name}, seed {generator.seed}, "
        f"{generator.recipe.iterations:,} iterations, {parameters:,} parameters.",
        *generator.remarks,
    ]
    if gain := best_for_reading(generator.changes):
        lines.append(f"On validation, {gain}. `sbg predict` applies it at that strength.")
    elif generator.changes:
        lines.append(
            f"On validation, {generator.changes[-1]}. With no clear gain, `sbg predict` leaves it out."
        )
    counts = generator.counts.tolist()
    if unseen := [name for name, count in zip(cache.header.predicates[1:], counts, strict=True) if not count]:
        lines.append(f"Left unadjusted for want of training rows: {', '.join(unseen)}.")
    return "\n".join([*lines, f"Saved as {cache.generator_location(file_name(generator))}"])


def load_generator(path: str | Path) -> Generator:
    """A saved generator: a `torch.nn.Module` on the CPU, in eval mode and with its weights frozen."""
    return Generator.load(path)


def load_generators(cache: Cache | str | Path) -> list[Generator]:
    """Every generator in a cache. One that was trained for another model, or on other splits, is refused."""
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    generators: dict[tuple[str, int], Generator] = {}
    for name, (generator, change) in zip(cache.generator_names(), read_generators(cache), strict=True):
        origin = cache.generator_location(name)
        if change:
            words = training_command(generator, requested_recipe(generator))
            command = shlex.join(["sbg", *words, "--cache", cache.location])
            raise UserError(f"{origin} is out of date: {change}; renew it with `{command}`, or delete it")
        if generators.setdefault((generator.method, generator.seed), generator) is not generator:
            raise UserError(f"{origin} is a second {generator.method} with seed {generator.seed}; move it")
    return [generators[key] for key in sorted(generators)]


def read_generators(cache: Cache) -> Iterator[tuple[Generator, str | None]]:
    """Each generator in a cache, and what has changed there since it was trained; None if nothing has."""
    for name in cache.generator_names():
        generator = Generator.from_bytes(cache.read_generator(name), cache.generator_location(name))
        generator.lineage = generator.lineage or generator_lineage(cache, generator.recipe.model_dump())
        yield generator, change_in_cache(cache, generator)
