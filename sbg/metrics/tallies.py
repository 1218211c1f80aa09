"""The annotated relations of a scored split, in a few bytes each, and the ways to average over them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from sbg.cache_schema.part import Array
from sbg.core.digests import digest_tensors

DEFAULT_DEPTH = 100
"""How many entries of a list are ranked unless a larger K is asked for. A missed relation has this rank."""

Ranking = Literal["graph", "ng", "pair", "independent", "predicate", "triplet"]
"""The lists in which an annotated relation is looked for.

- `graph` and `ng` list an image's triplets, with and without the graph constraint.
- `pair` is the list of `graph`, but a hit may have the wrong predicate.
- `independent` lists an image's pairs by their score for the relation's true predicate.
- `predicate` lists the predicates of the relation's pair.
- `triplet` is the list of `predicate`, but a hit also needs both object labels to be right.
"""
LIST_RANKINGS: tuple[Ranking, ...] = ("graph", "ng", "pair", "independent")
"""The rankings that need all the pairs of an image."""

# This is the exponent τ of wIMR. With τ = 0, wIMR would equal IMR.
_DIVERSITY_EXPONENT = 0.5

PredicateGroups = Mapping[str, Sequence[int]]
"""For the name of each group, its predicates in ascending order. Predicates count from 1."""


class Average(NamedTuple):
    """A mean over `size` groups of each group's weighted fraction of hits. An empty group adds 0.

    mR has one group for each predicate, and R has a single group.

    Attributes:
        weights: (relations,) the weight of each annotated relation.
        groups: (relations,) the group of each annotated relation, from 0.
        shares: (size,) the weight of each group, with a sum of 1. It is None if all groups weigh the same.
    """

    weights: Array
    groups: Array
    size: int
    shares: Array | None = None

    def group_shares(self) -> Array:
        return np.full(self.size, 1 / self.size) if self.shares is None else self.shares

    def totals(self) -> Array:
        """Return the (size,) total weight of the relations in each group."""
        return np.bincount(self.groups, self.weights, self.size)

    def steps(self) -> Array:
        """Return the (relations,) points that a hit on each relation adds to the average."""
        totals = self.totals()
        return (100 * self.group_shares() / np.where(totals > 0, totals, 1))[self.groups] * self.weights

    def by_group(self, hits: Array) -> Array:
        """Return each group's percentage of the (relations,) `hits`, or NaN for an empty group."""
        with np.errstate(invalid="ignore"):
            return 100 * np.bincount(self.groups, self.weights * hits, self.size) / self.totals()

    def within(self, members: Array) -> "Average":
        """Return the average over only the groups `members`, which must be in ascending order."""
        is_member = np.isin(self.groups, members)
        return Average(
            self.weights * is_member, np.searchsorted(members, self.groups) * is_member, len(members)
        )

    def __call__(self, hits: Array) -> float:
        """Return the average of the (relations,) `hits` in percent, or NaN if no relation has a weight."""
        if not self.weights.any():
            return np.nan
        recalls = self.by_group(hits)
        return float(
            np.nansum(recalls) / self.size if self.shares is None else np.nansum(recalls * self.shares)
        )


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The annotated relations of a split, in order, and the ways to average over them.

    Attributes:
        images: (relations,) the image of each relation, as an index into `image_ids`.
        predicates: (relations,) the predicate of each relation, from 1.
        is_distinct: (relations,) false for an exact repeat of an earlier relation.
        is_unseen: (relations,) whether the relation's triplet of subject class, object class and predicate
            never occurs in training. It is None if the training triplets are unknown.
        boxes: (relations, 2) the subject and the object, as indices into the boxes of their image. It is None
            in the tallies of older releases.
        labels: (relations, 2) the classes of the subject and the object. It is None where `boxes` is.
        diversity: (P,) how many different pairs of classes each predicate has in training. It is None if the
            training triplets are unknown.
    """

    image_ids: tuple[str, ...]
    num_predicates: int
    images: Array
    predicates: Array
    is_distinct: Array
    is_unseen: Array | None
    boxes: Array | None = None
    labels: Array | None = None
    diversity: Array | None = None
    predicate_groups: PredicateGroups = field(default_factory=dict)

    @classmethod
    def from_rows(
        cls, rows: Array, image_ids: Sequence[str], num_predicates: int, seen_triplets: Array | None
    ) -> Self:
        """Create the ground truth from one row for each relation.

        Args:
            rows: (relations, 6) the image, the subject's and the object's box, the predicate, and the
                subject's and the object's class.
            seen_triplets: (n, 3) the subject class, object class and predicate of each training triplet.
        """
        is_distinct = np.zeros(len(rows), dtype=bool)
        is_distinct[np.unique(_row_keys(rows[:, :4]), return_index=True)[1]] = True
        is_unseen = diversity = None
        if seen_triplets is not None:
            keys = _row_keys(np.concatenate([seen_triplets, rows[:, [4, 5, 3]]]))
            seen, first = np.unique(keys[: len(seen_triplets)], return_index=True)
            is_unseen = ~np.isin(keys[len(seen_triplets) :], seen)
            diversity = np.bincount(seen_triplets[first, 2], minlength=num_predicates + 1)[1:]
        images, boxes, predicates, labels = (rows[:, part].copy() for part in (0, [1, 2], 3, [4, 5]))
        return cls(
            tuple(image_ids),
            num_predicates,
            images,
            predicates,
            is_distinct,
            is_unseen,
            boxes,
            labels,
            diversity,
        )

    def has_average(self, name: str) -> bool:
        """Return whether the data that the named average needs is known."""
        return getattr(self, name) is not None

    def average_digest(self, name: str) -> str:
        """Return a digest of the weights that the named average gives to the relations and the groups."""
        average = self.average(name)
        return digest_tensors([("weights", average.weights), ("shares", average.group_shares())])

    def average(self, name: str, group: str | None = None) -> Average:
        """Return the average that the property `name` holds, such as `mean_recall`.

        An average over predicates can be restricted to one `group` of `predicate_groups`.
        """
        whole: Average = getattr(self, name)
        return whole if group is None else whole.within(np.asarray(self.predicate_groups[group]) - 1)

    @cached_property
    def recall(self) -> Average:
        return self._pooled(_equal_weights(self.images))

    @cached_property
    def mean_recall(self) -> Average:
        return self._by_predicate(_equal_weights(self._image_predicates))

    @cached_property
    def weighted_mean_recall(self) -> Average | None:
        if self.diversity is None or not self.diversity.any():
            return None
        shares = self.diversity**_DIVERSITY_EXPONENT
        return self.mean_recall._replace(shares=shares / shares.sum())

    @cached_property
    def zero_shot_recall(self) -> Average | None:
        return None if self.is_unseen is None else self._pooled(_equal_weights(self.images, self.is_unseen))

    @cached_property
    def zero_shot_mean_recall(self) -> Average | None:
        if self.is_unseen is None:
            return None
        return self._by_predicate(_equal_weights(self._image_predicates, self.is_unseen))

    @cached_property
    def pair_recall(self) -> Average | None:
        """The average of pair-R, in which a pair with several relations counts once."""
        if self.boxes is None:
            return None
        is_first = np.zeros(len(self.images), dtype=bool)
        is_first[np.unique(np.column_stack([self.images, self.boxes]), axis=0, return_index=True)[1]] = True
        return self._pooled(_equal_weights(self.images, is_first))

    @cached_property
    def accuracy(self) -> Average:
        return self._pooled(self.is_distinct.astype(float))

    @cached_property
    def mean_accuracy(self) -> Average:
        return self._by_predicate(self.accuracy.weights)

    def has_same_relations(self, other: "GroundTruth") -> bool:
        """Return whether both can be paired image by image. The ids of the images may differ."""
        return self is other or (
            (len(self.image_ids), self.num_predicates) == (len(other.image_ids), other.num_predicates)
            and np.array_equal(self.images, other.images)
            and np.array_equal(self.predicates, other.predicates)
        )

    def predicate_counts(self) -> Array:
        """Return the (P,) number of relations of each predicate, repeats included."""
        return np.bincount(self.predicates - 1, minlength=self.num_predicates)

    @property
    def _image_predicates(self) -> Array:
        """(relations,) a key that is equal for the relations that share their image and predicate."""
        return self.images.astype(np.int64) << 32 | self.predicates

    def _pooled(self, weights: Array) -> Average:
        return Average(weights, np.zeros_like(self.predicates), 1)

    def _by_predicate(self, weights: Array) -> Average:
        return Average(weights, self.predicates - 1, self.num_predicates)


def _row_keys(rows: Array) -> Array:
    """Return one integer for each row of non-negative integers. Only equal rows get equal integers."""
    return np.ravel_multi_index(tuple(rows.T), rows.max(axis=0, initial=0).astype(np.int64) + 1)


def _equal_weights(keys: Array, is_counted: Array | slice = slice(None)) -> Array:
    """Return weights under which the counted relations of each key sum to 1. Other relations get 0."""
    _, inverse, counts = np.unique(keys[is_counted], return_inverse=True, return_counts=True)
    weights = np.zeros(len(keys))
    weights[is_counted] = 1 / counts[inverse]
    return weights
