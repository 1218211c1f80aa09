"""The data that corrections are fitted and validated on, and the record of which splits a fit has read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Cache, CacheError, Coverage, Header, Lineage, Part
from sbg.cache_schema.header import Manifest
from sbg.cache_schema.lineage import split_key
from sbg.cache_schema.part import FEATURE_ARRAYS, Array
from sbg.core.devices import pick_device
from sbg.core.errors import CannotFitError, UserError
from sbg.core.loops import long_loop
from sbg.metrics.matching import match_by_index, pair_indices
from sbg.metrics.scorer import Scorer
from sbg.metrics.scores import Scores
from sbg.metrics.scoring import allowed_rankings, batches, score_rankings
from sbg.pairs import Pairs

_HELD_OUT_ONE_IN = 10


@dataclass(frozen=True, eq=False)
class Split:
    """The train or val split of a cache, on which a correction is fitted. `fitting_splits` creates it.

    Iterating over a split yields `(pairs, labels)` for batches of whole images, in stored order and on
    `device`. `pairs` is a `Pairs`. `labels` has shape (pairs,) and holds one predicate for each pair, or 0
    for the background. Every iteration reads the cache again.

    If `has_logits` is False, reading `pairs.logits` or `pairs.probabilities` raises `CannotFitError`.

    Attributes:
        name: The name of the split, `train` or `val`.
        header: The cache's header, which has the names of the classes and predicates.
        device: The device on which the pairs and labels are yielded.
        features: The names of the feature arrays that are read. None stands for all that the split has.
        uses: The splits that a fit has used, by name. A value is True if the pairs that the split dropped
            could have changed the fit.
    """

    name: str
    header: Header = field(repr=False)
    _cache: Cache = field(repr=False)
    device: torch.device = field(default_factory=pick_device)
    features: frozenset[str] | None = None
    uses: dict[str, bool] = field(default_factory=dict, repr=False)
    _cut: Callable[[Part], Part] = field(default=lambda part: part, repr=False)

    def __iter__(self) -> Iterator[tuple[Pairs, Tensor]]:
        for part in long_loop(self.parts(), f"Reading {self.name}", self.num_parts):
            for images in batches(part, self.header.logit_width, self.device):
                if len(images.pairs):
                    labels = torch.from_numpy(images.pair_labels).to(self.device).long()
                    yield Pairs.from_part(images, self.header, self.device), labels

    def parts(self, order: Iterable[int] | None = None) -> Iterator[Part]:
        """Read the stored parts of the split. A part is a block of images with all their ground truth.

        Args:
            order: The positions of the parts to read, in the order wanted. None reads all in stored order.

        Returns:
            An iterator over the parts that have at least one image.

        Raises:
            CannotFitError: If the cache does not hold this split, or the split is unfinished.
        """
        self.uses[self.name] = self._drops_pairs
        return filter(len, map(self._cut, self._read(order, self.features)))

    def evaluate(self, corrections: Sequence[Scorer]) -> list[Scores]:
        """Score several corrections in one pass over this split.

        The metrics are R, mR, A and F. If the split's pairs were chosen with the ground truth, they cannot be
        ranked, and the metrics are Acc, mAcc and F-Acc.

        Args:
            corrections: The fitted corrections to compare.

        Returns:
            One `Scores` for each correction, in the same order. Its `headline` is the number to choose by.

        Raises:
            CannotFitError: If no metric applies, as in an SGDet split of annotated or sampled pairs.
        """
        try:
            rankings = allowed_rankings(self.header, self.coverage, quick=True)
        except UserError:
            raise CannotFitError(
                f"no metric can be computed on split {self.name}, "
                f"because it is an SGDet split of only {self.coverage} pairs; "
                "write the split again with all pairs, with `sbg extract --pairs all` or `sbg import`"
            ) from None
        features = frozenset().union(*(correction.feature_arrays for correction in corrections))
        parts = long_loop(
            filter(len, map(self._cut, self._read(None, features))), "Validating", self.num_parts
        )
        results = score_rankings(self.header, parts, [(correction, rankings) for correction in corrections])
        is_exact = all(scores.is_exact(*key) for scores in results for key in scores.family.headline)
        self.uses[self.name] = self.uses.get(self.name, False) or not is_exact
        return results

    def hold_out(self) -> tuple[Self, Self]:
        """Divide the split in two, by holding out the last tenth of the images of each part.

        Returns:
            A split of the remaining images, and a split of the held-out images.
        """

        def kept(part: Part) -> int:
            return len(part) - len(part) // _HELD_OUT_ONE_IN

        head = replace(self, _cut=lambda part: part.slice(0, kept(part)))
        return head, replace(self, _cut=lambda part: part.slice(kept(part), len(part)))

    @property
    def coverage(self) -> Coverage:
        """Which pairs the split holds: `all`, `best`, `sampled` or `annotated`."""
        return self._manifest.coverage

    @property
    def has_logits(self) -> bool:
        """Whether the split holds the model's logits.

        It is False for a train split that was imported from annotations alone. A split in memory always has
        logits.
        """
        return self._cache is None or self._manifest.has_logits

    @property
    def num_parts(self) -> int:
        """The number of stored parts."""
        return len(self._manifest.parts)

    @property
    def num_images(self) -> int:
        """The number of images in the stored split."""
        return self._manifest.images

    @property
    def counts(self) -> Tensor:
        """(P,) the number of training relations of each predicate, on the CPU.

        The val split gives the counts of train too. Reading the counts raises `CannotFitError` if the cache
        has no training relations.
        """
        counts = self._cache.predicate_counts()
        if counts is None or not counts.any():
            raise CannotFitError(
                "the cache has no training relations to count; add a train split that has relations, "
                "with `sbg extract --split train` or `sbg import --annotations DATA`"
            )
        if "train" in self._cache.splits():
            self.uses.setdefault("train", False)
        return torch.from_numpy(counts)

    @property
    def label_frequencies(self) -> Tensor | None:
        """(P,) DLFE's running estimate of `c` on the CPU, if the model's training recorded one."""
        frequencies = self._cache.label_frequencies()
        return None if frequencies is None else torch.from_numpy(frequencies)

    def tables(self, *names: str) -> dict[str, Tensor]:
        """Read some of the cache's tables.

        Args:
            *names: Any of `seen_triplets`, `projection` and `frequency_table`.

        Returns:
            The arrays of those tables by name, as tensors on the CPU. A table that the cache lacks is left
                out.
        """
        cache, arrays = self._cache, {}
        if "seen_triplets" in names and (triplets := cache.seen_triplets()) is not None:
            arrays["seen_triplets"] = triplets
        for name, read in (("projection", cache.projection), ("frequency_table", cache.frequency_table)):
            if name in names and (table := read()) is not None:
                arrays |= table.tables()
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def lineage(self) -> Lineage | None:
        """Record which splits the correction read during `fit`.

        Returns:
            The lineage of the fit, or None for a split that is held in memory.
        """
        lineage = fit_lineage(self._cache, *sorted(self.uses))
        return lineage.model_copy(update={"approximate": any(self.uses.values())})

    def _read(self, order: Iterable[int] | None, features: frozenset[str] | None) -> Iterator[Part]:
        if features is None:
            features = FEATURE_ARRAYS.intersection(self._manifest.arrays)
        return self._cache.parts(self.name, features, order)

    @cached_property
    def _manifest(self) -> Manifest:
        try:
            return self._cache.manifest(self.name)
        except CacheError as error:
            if self.name in self._cache.splits():
                raise
            raise CannotFitError(str(error)) from None

    @cached_property
    def _drops_pairs(self) -> bool:
        return bool(self.num_parts) and self._cache.drops_pairs(self.name)


def foreground_rows(part: Part) -> tuple[Array, Array]:
    """Return the pair index and the predicate of each distinct foreground example, sorted by pair.

    A pair's training label is only one of its annotated predicates. Where the model was given the
    ground-truth boxes, the pair's other predicates are examples too.
    """
    labelled = np.flatnonzero(part.pair_labels)
    relations, matched = match_by_index(part, pair_indices(part))
    others = np.column_stack([matched, part.gt_relations[relations, 2]])[part.pair_labels[matched] > 0]
    examples = np.concatenate([np.column_stack([labelled, part.pair_labels[labelled]]), others])
    pairs, predicates = np.unique(examples, axis=0).T
    return pairs, predicates


def fitting_splits(cache: Cache | str | Path) -> tuple[Split, Split | None]:
    """Return the train and val splits of a cache, to pass to `Correction.fit_on`.

    Args:
        cache: The cache, or its location.

    Returns:
        The pair `(train, val)`. `val` is None if the cache has no val split, if that split has no relations,
            or if it is a copy of the test split.

    Raises:
        CacheError: If there is no readable cache at the location.
    """
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    # An unfinished val split is returned too, so that reading it raises an error that names the problem.
    has_val = "val" in cache.begun_splits()
    if "val" in cache.splits():
        has_val = cache.manifest("val").relations > 0 and not cache.has_same_ground_truth("val", "test")
    return Split("train", cache.header, cache), Split("val", cache.header, cache) if has_val else None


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
