"""Recording which splits of a cache a correction was fitted on, and checking that they are unchanged."""

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.lineage import split_key


def fit_lineage(cache: Cache, *splits: str) -> Lineage:
    """Return the lineage of a correction that is fitted on the present contents of `splits`."""
    inputs = {split_key(split): cache.manifest(split).digest for split in splits}
    for split in splits if "model" in cache.header.fingerprints else ():
        # The split's inputs let a project notice that the data has changed, even after the split is deleted.
        inputs |= (cache.manifest(split).lineage or Lineage()).inputs
    lineage = Lineage(inputs=inputs, approximate=any(map(cache.drops_pairs, splits)))
    return lineage.with_images(*map(cache.images, splits))


def replaced_split(cache: Cache, lineage: Lineage) -> str | None:
    """Return the name of a split of `cache` that differs from the record in `lineage`, or None.

    A split that was deleted to save space does not count as replaced. The exception is the train split of an
    imported cache: such a cache has no fingerprint of the model, so only that split ties a fit to its model.
    """
    present = {split_key(split): cache.manifest(split).digest for split in cache.splits()}
    if "model" not in cache.header.fingerprints:
        present.setdefault(split_key("train"), "deleted")
    splits = {split_key(split): split for split in lineage.splits}
    return splits.get(lineage.changed_input(splits, present.get) or "")
