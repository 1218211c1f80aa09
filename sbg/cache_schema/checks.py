"""The checks that need only a cache: no test image was fitted on, and no fit has outlived its splits."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from sbg.cache_schema.cache import Cache
from sbg.cache_schema.images import ImageDigests, annotation_digest, is_among
from sbg.cache_schema.likeness import find_images, has_same_classes
from sbg.cache_schema.lineage import Lineage
from sbg.cache_schema.part import Annotation, Array
from sbg.errors import CacheError

FITTED_SPLITS = ("train", "val")
"""The splits that models and corrections learn from. Any other is a test."""


def fit_lineage(cache: Cache, *splits: str) -> Lineage:
    """The record of something that is fitted on `splits` as they are now."""
    inputs = {f"{split} split": cache.manifest(split).digest for split in splits}
    for split in splits if "model" in cache.header.fingerprints else ():
        # With these a project can tell that the data has changed, even if the split is gone by then.
        inputs |= (cache.manifest(split).lineage or Lineage()).inputs
    lineage = Lineage(
        inputs=inputs,
        approximate=any(map(cache.drops_pairs, splits)),
    )
    return lineage.with_images(*map(cache.images, splits))


def replaced_split(cache: Cache, lineage: Lineage) -> str | None:
    """A split of `cache` that is no longer the one which `lineage` records.

    Deleting a split to save space changes nothing, unless it was all that tied a fit to its model: an
    imported cache has no fingerprint of that.
    """
    present = {f"{split} split": cache.manifest(split).digest for split in cache.splits()}
    if "model" not in cache.header.fingerprints:
        present.setdefault("train split", "deleted")
    return next((name.removesuffix(" split") for name in lineage.changed_inputs(present.get)), None)


def require_disjoint(cache: Cache, split: str, images: ImageDigests) -> None:
    """Refuse `images` as `split` if that puts one image in two splits, of which one is fitted on."""
    others = [
        other
        for other in cache.splits()
        if other != split and (other in FITTED_SPLITS or split in FITTED_SPLITS)
    ]
    _refuse_shared(cache, split, images, others)


def are_other_annotated_images(cache: Cache, images: Sequence[Annotation]) -> Array:
    """(images,) whether each has no relation, or is exactly one that the annotations keep out of train."""
    digests = np.array([annotation_digest(*image) for image in images], dtype=np.uint64)
    others = cache.other_annotated_images()
    return np.isin(digests, () if others is None else others) | [not len(each.relations) for each in images]


def require_apart_from_annotations(cache: Cache, split: str, images: Sequence[Annotation]) -> None:
    """Refuse `images` that are in a train split of annotations, whose boxes another program has read."""
    doubtful = list(compress(images, ~are_other_annotated_images(cache, images)))
    if not doubtful:
        return
    train = cache.annotations("train")
    count = sum(
        any(has_same_classes(image, train[match.row], match) for match in matches)
        for image, matches in zip(doubtful, find_images(doubtful, train), strict=True)
    )
    if count:
        raise CacheError(
            f"{cache.location}: the splits overlap: of the {len(images):,} images of {split}, {count:,} are "
            f"also in train, with the same boxes; delete {cache.location}/train, and run `sbg import "
            "--annotations` after this import"
        )


def is_copy_of(cache: Cache, split: str, other: str) -> bool:
    return (
        other in cache.splits() and cache.manifest(split).ground_truth == cache.manifest(other).ground_truth
    )


def require_unseen(cache: Cache, split: str, corrections: Mapping[str, Lineage]) -> None:
    """Refuse to score `split` as a test if the model, a baseline or a correction has met its images."""
    if split in FITTED_SPLITS:
        return
    images = cache.images(split)
    fitted = [other for other in cache.splits() if other in FITTED_SPLITS]
    # Version 1 let people without a val split import test twice; nothing is tuned on such a copy.
    if "model" not in cache.header.fingerprints and split == "test" and is_copy_of(cache, split, "val"):
        fitted.remove("val")
    _refuse_shared(cache, split, images, fitted)
    for name, lineage in corrections.items():
        if count := is_among(images, lineage.fitted_on).sum():
            raise CacheError(
                f"{cache.location}: {name} was trained or tuned on {count:,} of the {len(images):,} images "
                f"of split {split}; run `sbg train-bgan` again on splits that do not overlap it"
            )


def _refuse_shared(cache: Cache, split: str, images: ImageDigests, others: list[str]) -> None:
    counts = {other: is_among(images, cache.images(other)).sum() for other in others}
    if shared := [f"{count:,} are also in {other}" for other, count in counts.items() if count]:
        raise CacheError(
            f"{cache.location}: the splits overlap: of the {len(images):,} images of {split}, "
            f"{' and '.join(shared)}, with the same size and ground truth; keep each image in one split, "
            "and delete a split's folder to write it again"
        )
