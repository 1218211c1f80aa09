"""The generators in a cache: naming their files, loading them, and checking that they are up to date."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from sbg.cache_schema import Cache, Lineage
from sbg.core.errors import UserError
from sbg.corrections.splits import replaced_split
from sbg.train_bgan.generator import Generator
from sbg.train_bgan.legacy import generator_lineage
from sbg.train_bgan.recipes import Recipe, resolve_recipe


def load_generator(path: str | Path) -> Generator:
    """Load a saved generator, to apply it inside your model's loop.

    The file holds the generator's feature projection, so the cache is not needed.

    Args:
        path: A safetensors file from a cache's `generators` folder, or a file that `save` wrote.

    Returns:
        The generator. It is a `torch.nn.Module` on the CPU, in eval mode and with its weights frozen.

    Raises:
        UserError: If the file holds a correction that is not a generator.
        CacheError: If the file is damaged, or does not hold a correction.
    """
    return Generator.load(path)


def load_generators(cache: Cache | str | Path) -> list[Generator]:
    """Load every generator that is saved in a cache.

    Args:
        cache: The cache, or its location.

    Returns:
        The generators, sorted by name and then by seed. The list is empty if the cache has none.

    Raises:
        UserError: If a generator is out of date, because it was trained for another model or on other splits,
            or if two files hold generators with the same name and seed.
        CacheError: If there is no readable cache at the location, or if a generator's file is damaged.
    """
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    return current_generators(cache, read_generators(cache))


def current_generators(cache: Cache, read: Iterable[tuple[Generator, str | None]]) -> list[Generator]:
    """Check and sort the generators that `read_generators` has read, as `load_generators` describes."""
    generators: dict[tuple[str, int], Generator] = {}
    for name, (generator, change) in zip(cache.generator_names(), read, strict=True):
        origin = cache.generator_location(name)
        if change:
            words = training_command(generator, requested_recipe(generator))
            command = shlex.join(["sbg", *words, "--cache", cache.location])
            raise UserError(
                f"{origin} is out of date: {change}; renew it with `{command}`, or move it out of the cache"
            )
        if generators.setdefault((generator.method, generator.seed), generator) is not generator:
            raise UserError(
                f"{origin}: another file already holds {generator.method} with seed {generator.seed}; "
                "move one of the two files out of the cache"
            )
    return [generators[key] for key in sorted(generators)]


def read_generators(cache: Cache) -> Iterator[tuple[Generator, str | None]]:
    """Yield each generator in a cache, with the reason why it is out of date, or None if there is none."""
    for name in cache.generator_names():
        data = cache.read_generator(name)
        generator = Generator.from_bytes(data, cache.generator_location(name))
        generator.fit_seconds = cache.read_fit_seconds(name, data)
        generator.lineage = generator.lineage or generator_lineage(cache, generator.recipe.model_dump())
        yield generator, _change_in_cache(cache, generator)


def file_name(generator: Generator) -> str:
    return f"{generator.method}-seed{generator.seed}"


def requested_recipe(generator: Generator) -> Recipe:
    """Return the recipe as the user asked for it, without the values that were derived from the data."""
    settings = generator.lineage.settings if generator.lineage else {}
    return resolve_recipe(
        generator.recipe.name, {key: value for key, value in settings.items() if key != "name"}
    )


def training_command(generator: Generator, recipe: Recipe) -> list[str]:
    """Return the arguments of `sbg` that train `generator` again with `recipe`."""
    words = ["train-bgan", "--recipe", recipe.name, "--seed", str(generator.seed)]
    words += [] if generator.method == Generator.kinds[recipe.name].method else ["--name", generator.method]
    for key, value in recipe.model_dump(exclude_unset=True, exclude={"name"}).items():
        words += ["--set", f"{key}={value}"]
    return words


def _change_in_cache(cache: Cache, generator: Generator) -> str | None:
    """Describe what has changed in `cache` since `generator` was trained. Return None if nothing has."""
    current, recorded = cache.header, generator.header
    if current.vocabulary != recorded.vocabulary:
        return "it was trained on a cache with another vocabulary of classes or predicates"
    is_same_model = current.fingerprints.get("model") == recorded.fingerprints.get("model")
    if is_same_model and current.fingerprints.get("data") != recorded.fingerprints.get("data"):
        return "it was trained on other annotations"
    if current.difference(recorded) or current.tables != recorded.tables:
        return "it was trained on the cache of another model"
    split, counts = replaced_split(cache, generator.lineage or Lineage()), cache.predicate_counts()
    if split or counts is None or not np.array_equal(counts, generator.counts):
        return f"split {split or 'train'} was replaced or deleted after the generator was trained"
    return None
