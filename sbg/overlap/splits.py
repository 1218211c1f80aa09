"""Checking the splits of a cache for overlap, so that no image is both fitted on and tested."""

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.header import FITTED_SPLITS
from sbg.cache_schema.images import AnnotatedImage, digests_of
from sbg.core.errors import CacheError
from sbg.overlap.rule import count_fitted_on, find_same_images

_MOST_NAMED = 3


def must_be_apart(split: str, other: str) -> bool:
    """Return whether two splits must not share images. Only two test splits may share any."""
    return split != other and (split in FITTED_SPLITS or other in FITTED_SPLITS)


def shared_rows(images: Sequence[AnnotatedImage], others: Sequence[AnnotatedImage]) -> set[int]:
    """Return the indices of the `images` that are also in `others`. Images without a relation are ignored."""
    indices = [index for index, image in enumerate(images) if len(image.relations)]
    related = [image for image in others if len(image.relations)]
    return {
        indices[position] for position, _ in find_same_images([images[index] for index in indices], related)
    }


def describe_overlap(split: str, images: Sequence[AnnotatedImage], rows: Collection[int], place: str) -> str:
    """Say that the `images` of `split` at the indices `rows` are also in `place`, and name some of them."""
    names = [repr(images[row].file_name or images[row].image_id) for row in sorted(rows)[:_MOST_NAMED]]
    return (
        f"of the {len(images):,} images of {split}, {len(rows):,} are also in {place} "
        f"({'such as ' if len(rows) > len(names) else ''}{', '.join(names)})"
    )


def require_unseen(cache: Cache, split: str, corrections: Mapping[str, Lineage]) -> list[str]:
    """Refuse to score `split` as a test if the model, a baseline or a correction was fitted on its images.

    Returns:
        The warnings that a table of `split` must carry. There is one for each overlap that the user has
            allowed, after those that were recorded when `split`, train and val were imported.
    """
    fitted = [name for name in FITTED_SPLITS if name in cache.splits()]
    # Cache version 1 let users without a val split import test as val too. Nothing is tuned on such a copy.
    is_val_unused = "model" not in cache.header.fingerprints and cache.has_same_ground_truth("val", "test")
    pairs = [
        (split, other)
        for other in fitted
        if split not in FITTED_SPLITS and not (other == "val" and is_val_unused)
    ]
    warnings = [line for name in dict.fromkeys([split, *fitted]) for line in cache.manifest(name).warnings]
    annotations = functools.cache(cache.annotations)
    for one, other in [*pairs, *([("val", "train")] if len(fitted) == 2 else [])]:
        is_allowed = cache.manifest(one).allows_overlap or cache.manifest(other).allows_overlap
        if one == "val" and not is_allowed:
            continue  # An overlap of val and train involves no test image.
        images = annotations(one)
        if shared := shared_rows(images, annotations(other)):
            if not is_allowed:
                raise CacheError(
                    f"{cache.location}: the splits overlap: {describe_overlap(one, images, shared, other)}; "
                    f"write a new cache without those images in {other}, "
                    f"or import {other} with --allow-overlap if the images only look alike"
                )
            warnings.append(
                f"Overlap was allowed with --allow-overlap: {len(shared):,} of the {len(images):,} images of "
                f"{one} seem to be in {other} too. If they are the same images, these figures are too high."
            )
    if split not in FITTED_SPLITS and corrections:
        _require_unseen_by(cache, split, annotations(split), corrections, [other for _, other in pairs])
    return warnings


def _require_unseen_by(
    cache: Cache,
    split: str,
    images: Sequence[AnnotatedImage],
    corrections: Mapping[str, Lineage],
    compared: list[str],
) -> None:
    """Refuse a correction whose recorded images include some of `images`.

    The correction may come from another cache, or from splits that have been deleted since.
    """
    images = [image for image in images if len(image.relations)]
    known = np.concatenate([digests_of([]), *map(cache.images, compared)])
    for name, lineage in corrections.items():
        if count := count_fitted_on(images, lineage.fitted_on, known):
            raise CacheError(
                f"{cache.location}: {name} was trained or tuned on {count:,} of the {len(images):,} images "
                f"of split {split}; run `sbg train-bgan` again on splits that do not overlap {split}"
            )
