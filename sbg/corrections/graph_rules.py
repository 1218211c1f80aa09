"""Rules, learned from a cache, that make a predicted graph believable.

docs/reference/predict.md gives the reasons.

A ranking for A@K names a predicate for every pair, and gives up many hits on common predicates for one hit on
a rare predicate. A person who reads a graph wants a few relations that are true. Every rule here is learned
from data, so the rules work for any vocabulary.
"""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel
from scipy import sparse

from sbg.cache_schema import Cache
from sbg.cache_schema.part import Array
from sbg.corrections.splits import Split, fitting_splits, foreground_rows
from sbg.metrics.matching import pair_indices
from sbg.pairs import Pairs

# A coarser predicate must have at least this share of the annotations on a finer predicate's class pairs.
_COARSER_SHARE = 0.15
# Pairs compete only if their predicate has several subjects, or several objects, less often than this.
_SELDOM_SHARE = 0.065
_FEWEST_HITS = 5
# A predicate is likely for a pair if it has at least this share of the best predicate's probability.
_LIKELY_SHARE = 0.25


class GraphRules(BaseModel):
    """The rules that `sbg predict` uses to choose the relations of a graph.

    Every list has an entry for each predicate. Predicates are columns of the scores, counted from 0.

    Attributes:
        finer: The more specific predicates that may replace this predicate, as "riding" may replace "on".
        several_subjects: How often an object of this predicate has more than one subject.
        several_objects: How often a subject of this predicate has more than one object.
        typical_scores: The median score that the model gives this predicate where the model is right. The
            list is None without a val split, or if the model is too seldom right on val.
    """

    finer: list[list[int]]
    several_subjects: list[float]
    several_objects: list[float]
    typical_scores: list[float] | None

    @classmethod
    def learn(cls, cache: Cache) -> Self:
        """Learn the rules from the annotations of train, and from the model's scores on val."""
        names, images = cache.header.predicates[1:], cache.annotations("train")
        rows = [np.empty((0, 6), np.int64)]
        for number, image in enumerate(images):
            ends, columns = image.relations[:, :2], image.relations[:, 2] - 1
            rows.append(np.column_stack([np.full(len(ends), number), ends, columns, image.labels[ends]]))
        image_rows, subjects, objects, columns, *classes = np.unique(np.concatenate(rows), axis=0).T
        val = fitting_splits(cache)[1]
        return cls(
            finer=_finer_predicates(len(names), columns, classes[0] * len(cache.header.classes) + classes[1]),
            several_subjects=_share_with_several(len(names), columns, image_rows, objects),
            several_objects=_share_with_several(len(names), columns, image_rows, subjects),
            typical_scores=_typical_scores(val) if val and val.name in cache.splits() else None,
        )

    @classmethod
    def from_counts(cls, counts: Array) -> Self:
        """Make the rules for a model whose annotations are not available.

        Every rarer predicate counts as finer, and no pairs compete.

        Args:
            counts: (P,) the number of training relations of each predicate.
        """
        finer = [np.flatnonzero((counts < count) & (counts > 0)).tolist() for count in counts]
        always = [1.0] * len(counts)
        return cls(finer=finer, several_subjects=always, several_objects=always, typical_scores=None)

    @property
    def _may_replace(self) -> Array:
        """(P, P) whether the column's predicate is the same as the row's predicate, or finer."""
        allowed = np.eye(len(self.finer), dtype=bool)
        for coarse, finer in enumerate(self.finer):
            allowed[coarse, finer] = True
        return allowed

    def refined(self, uncorrected: Array, corrected: Array) -> Array:
        """Return the (pairs,) column with the best corrected score, among the allowed predicates.

        A pair may keep the model's best predicate, or change to a finer predicate.
        """
        before = uncorrected.argmax(axis=1)
        after = np.where(self._may_replace[before], corrected, -1).argmax(axis=1)
        rows = np.arange(len(before))
        return np.where(corrected[rows, after] > corrected[rows, before], after, before)

    def competition(self, pairs: Array, probabilities: Array, scores: Array) -> Array:
        """Return a (pairs,) factor for the score of each pair, which is 1 unless a rival is better.

        Pairs with the same object are rivals if their predicates are alike and seldom have several subjects.
        The best pair keeps its whole score. The factor of a losing pair is the probability that there are
        several subjects. Pairs with the same subject compete in the same way.

        Args:
            pairs: (pairs, 2) the subject and object of each pair.
            probabilities: (pairs, P) the model's probabilities.
            scores: (pairs,) the score of each pair's best triplet.
        """
        columns, may_replace = probabilities.argmax(axis=1), self._may_replace
        are_alike = may_replace | may_replace.T
        # "On" may have several subjects, but not where "riding" is likely too.
        is_likely = may_replace[columns] & (
            probabilities >= _LIKELY_SHARE * probabilities.max(axis=1)[:, None]
        )
        factors, order = np.ones(len(pairs), np.float32), np.argsort(-scores, kind="stable")
        for side, shares in ((1, self.several_subjects), (0, self.several_objects)):
            chances = np.where(is_likely, shares, 1).min(axis=1)
            for end in np.unique(pairs[:, side]):
                rows = order[pairs[order, side] == end]
                # A pair that has already lost does not lower the score of any other pair.
                rows = rows[factors[rows] > _SELDOM_SHARE]
                while len(rows):
                    best, others = rows[0], rows[1:]
                    chance = np.minimum(chances[others], chances[best])
                    is_rival = are_alike[columns[best], columns[others]] & (chance < _SELDOM_SHARE)
                    factors[others[is_rival]] *= chance[is_rival]
                    rows = others[~is_rival]
        return factors


def _finer_predicates(predicates: int, columns: Array, class_pairs: Array) -> list[list[int]]:
    """Return, for each predicate, the rarer predicates that are more specific forms of it.

    A rare predicate is finer than a common predicate if annotators often use the common predicate for the
    class pairs of the rare predicate, as they use "on" for the class pairs of "riding". The rare predicate
    must not be much broader: "with" is not finer than "wearing".
    """
    pair_rows = np.unique(class_pairs, return_inverse=True)[1]
    shape = pair_rows.max(initial=0) + 1, predicates
    uses = sparse.csr_array((np.ones(len(columns)), (pair_rows, columns)), shape)
    counts, others = uses.sum(axis=0), (uses.sum(axis=1) - 1).clip(min=1)
    # shares[coarse, fine] is the share of `coarse` among the other annotations of the class pairs of `fine`.
    shares = ((uses / others[:, None]).T @ uses).toarray() / counts.clip(min=1)
    # Narrowness is the probability that two of a predicate's annotations have the same two classes.
    narrowness = ((uses * uses).sum(axis=0) - counts) / (counts * (counts - 1)).clip(min=1)
    is_finer = (shares >= _COARSER_SHARE) & (narrowness >= narrowness[:, None] / 2)
    return [np.flatnonzero(row).tolist() for row in is_finer & (counts < counts[:, None]) & (counts > 0)]


def _share_with_several(predicates: int, columns: Array, images: Array, boxes: Array) -> list[float]:
    """Return, for each predicate, the share of its `boxes` that take part in several of its relations.

    The estimate has a prior of one in ten, so that a few annotations cannot decide it.
    """
    groups, sizes = np.unique(np.column_stack([columns, images, boxes]), axis=0, return_counts=True)
    several, total = (np.bincount(groups[:, 0], weights, predicates) for weights in (sizes > 1, None))
    return ((several + 1) / (total + 10)).round(4).tolist()


@torch.no_grad()
def _typical_scores(val: Split) -> list[float] | None:
    """Return the median score of each predicate on the relations of `val` that the model gets right.

    A predicate that the model seldom gets right takes the median over all predicates.
    """
    columns, scores = [np.empty(0, np.int64)], [np.empty(0)]
    for part in replace(val, features=frozenset()).parts():
        rows, predicates = foreground_rows(part)
        pairs = Pairs.from_part(part, val.header, torch.device("cpu")).select(torch.from_numpy(rows))
        best, best_columns = (values.numpy() for values in pairs.probabilities.max(dim=1))
        is_right = best_columns + 1 == predicates
        columns.append(best_columns[is_right])
        scores.append((best * part.object_scores[pair_indices(part)[rows]].prod(axis=1))[is_right])
    hit_columns, hit_scores = np.concatenate(columns), np.concatenate(scores)
    if len(hit_scores) < _FEWEST_HITS:
        return None
    by_predicate = (hit_scores[hit_columns == column] for column in range(val.header.num_predicates))
    return [float(np.median(hits if len(hits) >= _FEWEST_HITS else hit_scores)) for hits in by_predicate]
