"""Which splits of a cache a correction was fitted on, and whether they are still there."""

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.lineage import split_key


def fit_lineage(cache: Cache, *splits: str) -> Lineage:
    """The record of something that is fitted on `splits` as they are now."""
    inputs = {split_key(split): cache.manifest(split).digest for split in splits}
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
    present = {split: cache.manifest(split).digest for split in cache.splits()}
    if "model" not in cache.header.fingerprints:
        present.setdefault("train", "deleted")
    return next(
        (split for split, digest in lineage.splits.items() if present.get(split, digest) != digest), None
    )
