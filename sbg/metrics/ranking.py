"""The rank of each annotated relation in the lists that a correction's scores give.

A rank is the number of entries ahead of the first entry that recalls the relation. So a relation is recalled
at K if its rank is below K. Among equal scores, the pair that is stored first wins, and then the lower
predicate.
"""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Part
from sbg.metrics.matching import Matches, match_by_index, match_by_overlap, pair_indices, relation_indices
from sbg.metrics.tallies import DEFAULT_DEPTH, Ranking

# `Ranker.independent` compares this many scores at once.
_COMPARED_SCORES = 1 << 21


class Targets(NamedTuple):
    """`Matches` as tensors on the device. `columns` holds the column of each match's true predicate."""

    relations: Tensor
    pairs: Tensor
    columns: Tensor


class Ranked(NamedTuple):
    """One ranking of a batch.

    Attributes:
        ranks: (relations,) the rank of each relation. A relation that is not among the first `depth` entries
            has the rank `depth`.
        scores: (images, entries) the first scores of each image's list, descending and padded with -1.
    """

    ranks: Tensor
    scores: Tensor


class Ranker:
    """Ranks the scores of any number of corrections on one batch of whole images.

    Only the first `depth` entries of each list are ranked. The arguments `pairs` and `best` of the methods
    are the two tensors that `best_pairs` returns.
    """

    def __init__(self, part: Part, device: torch.device, depth: int = DEFAULT_DEPTH) -> None:
        self.depth = depth
        self._part = part
        self._device = device
        self._counts = np.diff(part.pair_offsets)
        self._pair_indices = pair_indices(part)
        self._first_pairs = self._to_device(part.pair_offsets[:-1])
        self._confidences = self._to_device(
            part.object_scores[self._pair_indices[:, 0]] * part.object_scores[self._pair_indices[:, 1]]
        )
        self._is_pair = self._to_device(np.arange(self._counts.max()) < self._counts[:, None])

    def rank(self, scores: Tensor, highest: Tensor, rankings: Collection[Ranking]) -> dict[Ranking, Ranked]:
        """Compute `rankings` from the (pairs, P) `scores` and the `highest` score of each pair."""
        ranked: dict[Ranking, Ranked] = {}
        if not len(scores):
            missed = torch.full((len(self._part.gt_relations),), self.depth, device=self._device)
            return dict.fromkeys(rankings, Ranked(missed, scores.new_empty(len(self._part), 0)))
        lists = {"graph": self.constrained, "ng": self.unconstrained, "pair": self.pairs_alone}
        if wanted := [ranking for ranking in rankings if ranking in lists]:
            best = self.best_pairs(highest)
            ranked |= {ranking: lists[ranking](scores, *best) for ranking in wanted}
        if "independent" in rankings:
            ranked["independent"] = self.independent(scores)
        if "predicate" in rankings or "triplet" in rankings:
            no_list = scores.new_empty(len(self._part), 0)
            ranked["predicate"], ranked["triplet"] = (
                Ranked(each, no_list) for each in self.within_pairs(scores)
            )
        return ranked

    def best_pairs(self, highest: Tensor) -> tuple[Tensor, Tensor]:
        """Rank each image's pairs by their best triplet score, given each pair's `highest` predicate score.

        Returns:
            The indices of the best pairs and their triplet scores, both (images, at most depth). Padding has
                the score -1.
        """
        padded = highest.new_full(self._is_pair.shape, -1)
        padded.masked_scatter_(self._is_pair, highest * self._confidences)
        order = _best_first(padded, self.depth)
        return (order + self._first_pairs[:, None]).clamp_(max=len(highest) - 1), padded.gather(1, order)

    def constrained(self, scores: Tensor, pairs: Tensor, best: Tensor) -> Ranked:
        """Rank with the graph constraint: each pair enters the list once, with its best predicate."""
        targets = self._by_overlap
        is_chosen = scores[targets.pairs].argmax(dim=1) == targets.columns
        positions = self._positions(pairs, best, len(scores))[targets.pairs]
        return Ranked(self._by_relation(targets, positions.where(is_chosen, self.depth)), best)

    def pairs_alone(self, scores: Tensor, pairs: Tensor, best: Tensor) -> Ranked:
        """Rank in the list of `constrained`, but count a pair as a hit whatever its predicate is."""
        targets = self._by_overlap
        positions = self._positions(pairs, best, len(scores))
        return Ranked(self._by_relation(targets, positions[targets.pairs]), best)

    def independent(self, scores: Tensor) -> Ranked:
        """Rank each relation among its image's pairs, sorted by their triplet score for the true predicate.

        An image has one such list for each predicate, so the `scores` of the result are empty.
        """
        matched, longest = self._matched_relations, self._is_pair.shape[1]
        targets, ranks = self._best_matches(scores), []
        # Each image's pairs lie within one window of the scores, so no index is needed for each rival.
        score_windows, confidence_windows = (
            each.unfold(0, longest, 1) for each in (scores, self._confidences)
        )
        size, places = max(1, _COMPARED_SCORES // longest), torch.arange(longest, device=self._device)
        for start in range(0, max(len(matched.relations), 1), size):
            pairs, columns = targets.pairs[start : start + size], targets.columns[start : start + size]
            first, count = (each[start : start + size] for each in self._pairs_of_matched_images)
            windows = first.clamp(max=len(scores) - longest)
            rival_scores = score_windows[windows, columns] * confidence_windows[windows]
            true_scores = (scores[pairs, columns] * self._confidences[pairs])[:, None]
            is_ahead = (rival_scores > true_scores) | (
                (rival_scores == true_scores) & (places < (pairs - windows)[:, None])
            )
            is_rival = (places >= (first - windows)[:, None]) & (places < (first - windows + count)[:, None])
            ranks.append((is_ahead & is_rival).sum(dim=1))
        return Ranked(self._by_relation(targets, torch.cat(ranks)), scores.new_empty(len(self._part), 0))

    def _best_matches(self, scores: Tensor) -> Targets:
        """Return for each matched relation the match with the best triplet score, or the first of equals."""
        targets, count = self._by_overlap, len(self._part.gt_relations)
        triplet_scores = scores[targets.pairs, targets.columns] * self._confidences[targets.pairs]
        best = triplet_scores.new_zeros(count).scatter_reduce_(0, targets.relations, triplet_scores, "amax")
        best_pairs = targets.pairs.where(triplet_scores == best[targets.relations], len(scores))
        first = best_pairs.new_full((count,), len(scores))
        first.scatter_reduce_(0, targets.relations, best_pairs, "amin")
        return self._matched_relations._replace(pairs=first[self._matched_relations.relations])

    def unconstrained(self, scores: Tensor, pairs: Tensor, best: Tensor) -> Ranked:
        """Rank without the graph constraint: each pair enters the list with every predicate."""
        targets = self._by_overlap
        entries, head = self.best_triplets(scores, pairs, best)
        positions = self._positions(entries, head, scores.numel()).view_as(scores)
        return Ranked(self._by_relation(targets, positions[targets.pairs, targets.columns]), head)

    def best_triplets(
        self, scores: Tensor, pairs: Tensor, best: Tensor, per_pair: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the first `depth` entries of each image's list of triplets.

        A pair enters the list with its `per_pair` best predicates, or with all predicates by default. Only
        the best `pairs` are searched, because every triplet of another pair has `depth` entries ahead of it.

        Returns:
            The indices into the flattened `scores` and the triplet scores, both (images, at most depth).
                Padding has the score -1.
        """
        # The stored order of the pairs decides ties, so it is restored first.
        pairs, stored = pairs.sort(dim=1, stable=True)
        triplets = scores[pairs] * self._confidences[pairs, None]
        triplets.masked_fill_(best.gather(1, stored)[..., None] < 0, -1)
        if per_pair:
            triplets.scatter_(
                2, scores[pairs].argsort(dim=2, descending=True, stable=True)[..., per_pair:], -1
            )
        triplets, width = triplets.flatten(1), scores.shape[1]
        order = _best_first(triplets, self.depth)
        return pairs.gather(1, order // width) * width + order % width, triplets.gather(1, order)

    def within_pairs(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Rank each relation's true predicate among the predicates of its pair, which is matched by index.

        Returns:
            Two (relations,) tensors, with the ranks for Acc and for triplet-Acc. In the second, a relation is
                a miss if either object has the wrong label.
        """
        targets = self._by_index
        pair_scores = scores[targets.pairs]
        true_scores = pair_scores.gather(1, targets.columns[:, None])
        is_earlier = torch.arange(pair_scores.shape[1], device=pair_scores.device) < targets.columns[:, None]
        ahead = torch.where(is_earlier, pair_scores >= true_scores, pair_scores > true_scores).sum(dim=1)
        with_labels = ahead.where(self._labels_right, self.depth)
        return self._by_relation(targets, ahead), self._by_relation(targets, with_labels)

    def predictions(self, scores: Tensor, by_index: bool) -> np.ndarray:
        """Return the (relations,) best predicate of each relation's pair, or 0 if no pair matches.

        If several pairs match a relation, the pair with the best triplet score is used.
        """
        targets = self._by_index if by_index else self._by_overlap
        best, columns = scores[targets.pairs].max(dim=1)
        order = (best * self._confidences[targets.pairs]).argsort(descending=True, stable=True)
        relations, first = np.unique(targets.relations[order].cpu().numpy(), return_index=True)
        predicates = np.zeros(len(self._part.gt_relations), dtype=np.int64)
        predicates[relations] = columns[order].cpu().numpy()[first] + 1
        return predicates

    def lacks_annotated_pairs(self) -> np.ndarray:
        """Return for each image whether any of its relations has no pair that matches by index."""
        is_lacking = np.ones(len(self._part.gt_relations), dtype=bool)
        is_lacking[self._index_matches.relations] = False
        return np.bincount(self._part.images_of("gt_relation")[is_lacking], minlength=len(self._part)) > 0

    @cached_property
    def _overlap_matches(self) -> Matches:
        return match_by_overlap(self._part, self._pair_indices)

    @cached_property
    def _by_overlap(self) -> Targets:
        return self._targets(self._overlap_matches)

    @cached_property
    def _matched_relations(self) -> Targets:
        """The first match of each relation that has any."""
        relations, first = np.unique(self._overlap_matches.relations, return_index=True)
        return self._targets(Matches(relations, self._overlap_matches.pairs[first]))

    @cached_property
    def _pairs_of_matched_images(self) -> tuple[Tensor, Tensor]:
        """For each matched relation, the first pair of its image and the number of pairs there."""
        images = self._part.images_of("gt_relation")[np.unique(self._overlap_matches.relations)]
        return self._to_device(self._part.pair_offsets[images]), self._to_device(self._counts[images])

    @cached_property
    def _index_matches(self) -> Matches:
        return match_by_index(self._part, self._pair_indices)

    @cached_property
    def _by_index(self) -> Targets:
        return self._targets(self._index_matches)

    @cached_property
    def _labels_right(self) -> Tensor:
        relations, pairs = self._index_matches
        true_labels = self._part.gt_labels[relation_indices(self._part)[relations]]
        return self._to_device(
            (self._part.object_labels[self._pair_indices[pairs]] == true_labels).all(axis=1)
        )

    def _targets(self, matches: Matches) -> Targets:
        columns = self._part.gt_relations[matches.relations, 2].astype(np.int64) - 1
        return Targets(*map(self._to_device, (*matches, columns)))

    def _by_relation(self, targets: Targets, ranks: Tensor) -> Tensor:
        """Return each relation's best rank among its matches, or the depth if it has no match."""
        missed = targets.relations.new_full((len(self._part.gt_relations),), self.depth)
        return missed.scatter_reduce_(0, targets.relations, ranks.long(), "amin")

    def _positions(self, entries: Tensor, scores: Tensor, size: int) -> Tensor:
        """Return for each index below `size` its position in its image's list, or the depth if absent."""
        positions = entries.new_full((size + 1,), self.depth, dtype=torch.int32)
        # Padding goes to a spare slot at the end.
        positions[entries.where(scores >= 0, size)] = torch.arange(
            entries.shape[1], dtype=torch.int32, device=entries.device
        )
        return positions[:-1]

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _best_first(scores: Tensor, depth: int) -> Tensor:
    """Return the columns of the `depth` best float32 scores of each row, with ties in column order.

    `topk` does not define the order of ties. Non-negative floats sort as their bits do, so a score and its
    column are packed into one integer key, and no two keys are equal.
    """
    keys = scores.view(torch.int32).long().bitwise_left_shift_(32)
    keys += torch.arange(scores.shape[1], 0, -1, device=scores.device)
    return keys.topk(min(depth, scores.shape[1]), dim=1).indices
