"""`sbg cache info` and `sbg cache verify`."""

from collections.abc import Callable, Iterable

from sbg.cache_schema.bundle import Bundle
from sbg.cache_schema.cache import Cache
from sbg.cache_schema.generator_file import decode_generator
from sbg.cache_schema.header import Manifest
from sbg.core.errors import CacheError


def describe_cache(cache: Cache) -> list[str]:
    """Describe what a cache holds, with one line for each fact."""
    header = cache.header
    features = "none"
    if header.feature_width:
        projection = cache.projection()
        origin = f"reduced from {len(projection.mean)} values" if projection else "not reduced"
        features = (
            f"{header.feature_width} float16 values for each pair, from the {header.feature_source}, {origin}"
        )
    lines = [
        f"{cache.location}: format version {header.format_version}",
        f"model: {header.model}, task: {header.task}",
        f"vocabulary: {len(header.classes) - 1} classes, {header.num_predicates} predicates",
        f"scores: {header.score_kind}, {'with' if header.has_background else 'without'} a background column",
        f"union features: {features}",
    ]
    finished = cache.splits()
    for split in cache.begun_splits():
        state = (
            cache.manifest(split)
            if split in finished
            else "the split is unfinished; to finish the split, run the command that started it again"
        )
        lines.append(f"{split}: {state}")
        if isinstance(state, Manifest):
            lines += [f"  {note}" for note in (*state.notes, *state.warnings)]
    return [*lines, f"generators: {', '.join(cache.generator_names()) or 'none'}"]


def verify_cache(cache: Cache, track: Callable[[list[str]], Iterable[str]] = iter) -> list[str]:
    """Verify every checksum. Return one line for each damaged part, damaged generator and unfinished split.

    `track` wraps the list of parts, to show progress.
    """
    problems = []
    paths = [cache.header.tables] if cache.header.tables else []
    for split in cache.begun_splits():
        try:
            paths += [f"{split}/{name}" for name in cache.manifest(split).bundles]
        except CacheError as error:
            problems.append(str(error))
    for path in track(paths):
        try:
            Bundle.open(cache.store, path).verify()
        except CacheError as error:
            problems.append(str(error))
    for name in cache.generator_names():
        try:
            decode_generator(cache.read_generator(name), cache.generator_location(name))
        except CacheError as error:
            problems.append(str(error))
    return problems
