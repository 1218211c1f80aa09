"""What a cache teaches about a graph that a reader will believe. docs/predict.md gives the reasons.

A ranking for A@K names a predicate for every pair, and gives up many common predicates for one rare hit. A
reader wants a few relations that are true. Every rule here is learned, so it holds for any vocabulary.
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

# A coarser predicate has at least this share of the annotations on the class pairs of a finer one.
_COARSER_SHARE = 0.15
# A predicate "usually" has one subject, or one object, if it has several less often than this.
_SELDOM = 0.065
_FEWEST_HITS = 5
# A predicate is likely for a pair if it has at least this share of the best one's probability.
_LIKELY = 0.25


class GraphRules(BaseModel):
    """Every list has an entry for each predicate. Predicates are columns of the scores, counted from 0.

    Attributes:
        finer: the predicates that may replace it.
        several_subjects: how often an object of this predicate has more than one subject.
        several_objects: how often a subject of this predicate has more than one object.
        typical_scores: the median score that the model gives it where it is right; None without a val split.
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
            finer=_finer(len(names), columns, classes[0] * len(cache.header.classes) + classes[1]),
            several_subjects=_share_with_several(len(names), columns, image_rows, objects),
            several_objects=_share_with_several(len(names), columns, image_rows, subjects),
            typical_scores=_typical_scores(val) if val and val.name in cache.splits() else None,
        )

    @classmethod
    def from_counts(cls, counts: Array) -> Self:
        """Make the rules of a model without annotations: a rarer predicate counts as finer, and none compete.

        Args:
            counts: (P,) how often each predicate was annotated in train.
        """
        finer = [np.flatnonzero((counts < count) & (counts > 0)).tolist() for count in counts]
        always = [1.0] * len(counts)
        return cls(finer=finer, several_subjects=always, several_objects=always, typical_scores=None)

    @property
    def _may_replace(self) -> Array:
        """(P, P) whether the predicate of a column is that of the row, or a finer one."""
        allowed = np.eye(len(self.finer), dtype=bool)
        for coarse, finer in enumerate(self.finer):
            allowed[coarse, finer] = True
        return allowed

    def refined(self, uncorrected: Array, corrected: Array) -> Array:
        """Return the (pairs,) best corrected columns, among the model's best predicate and finer ones."""
        before = uncorrected.argmax(axis=1)
        after = np.where(self._may_replace[before], corrected, -1).argmax(axis=1)
        rows = np.arange(len(before))
        return np.where(corrected[rows, after] > corrected[rows, before], after, before)

    def competition(self, pairs: Array, probabilities: Array, scores: Array) -> Array:
        """(pairs,) a factor for the score of each pair, which is 1 for a pair without rivals.

        Pairs with the same object are rivals if their predicates are alike and seldom have several subjects.
        The losers keep only the chance that there are several subjects. The winner keeps its share of their
        total score, so two passers-by who are equally near to a bicycle both lose. Pairs with the same
        subject compete too, but there the winner keeps its whole score.

        Args:
            pairs, probabilities, scores: (pairs, 2) subject and object; the model's (pairs, P)
                probabilities; and the (pairs,) score of each pair's best triplet.
        """
        columns, may_replace = probabilities.argmax(axis=1), self._may_replace
        are_alike = may_replace | may_replace.T
        # "On" may have several subjects, but not where "riding" is likely too.
        is_meant = may_replace[columns] & (probabilities >= _LIKELY * probabilities.max(axis=1)[:, None])
        factors, order = np.ones(len(pairs), np.float32), np.argsort(-scores, kind="stable")
        for side, shares in ((1, self.several_subjects), (0, self.several_objects)):
            chances = np.where(is_meant, shares, 1).min(axis=1)
            for end in np.unique(pairs[:, side]):
                rows = order[pairs[order, side] == end]
                rows = rows[factors[rows] > _SELDOM]  # A pair that has lost takes nothing from the others.
                while len(rows):
                    best, others = rows[0], rows[1:]
                    chance = np.minimum(chances[others], chances[best])
                    is_rival = are_alike[columns[best], columns[others]] & (chance < _SELDOM)
                    factors[others[is_rival]] *= chance[is_rival]
                    if side == 1 and is_rival.any():
                        factors[best] *= scores[best] / max(
                            scores[best] + scores[others[is_rival]].sum(), 1e-30
                        )
                    rows = others[~is_rival]
        return factors


def _finer(predicates: int, columns: Array, class_pairs: Array) -> list[list[int]]:
    """For each predicate, the rarer ones that say the same of a pair, and more.

    That is so if annotators often use the common predicate for the class pairs of the rare one, as they use
    "on" for the class pairs of "riding". The rare one must not be much broader: "with" is no finer than
    "wearing".
    """
    pair_rows = np.unique(class_pairs, return_inverse=True)[1]
    shape = pair_rows.max(initial=0) + 1, predicates
    uses = sparse.csr_array((np.ones(len(columns)), (pair_rows, columns)), shape)
    counts, others = uses.sum(axis=0), (uses.sum(axis=1) - 1).clip(min=1)
    # shares[coarse, fine] is the share of `coarse` among the other annotations of the class pairs of `fine`.
    shares = ((uses / others[:, None]).T @ uses).toarray() / counts.clip(min=1)
    # The chance that two of a predicate's annotations have the same two classes.
    narrowness = ((uses * uses).sum(axis=0) - counts) / (counts * (counts - 1)).clip(min=1)
    is_finer = (shares >= _COARSER_SHARE) & (narrowness >= narrowness[:, None] / 2)
    return [np.flatnonzero(row).tolist() for row in is_finer & (counts < counts[:, None]) & (counts > 0)]


def _share_with_several(predicates: int, columns: Array, images: Array, boxes: Array) -> list[float]:
    """For each predicate, the share of its `boxes` that are in several of its relations.

    One in ten is assumed beforehand, so that a few annotations decide nothing.
    """
    groups, sizes = np.unique(np.column_stack([columns, images, boxes]), axis=0, return_counts=True)
    several, total = (np.bincount(groups[:, 0], weights, predicates) for weights in (sizes > 1, None))
    return ((several + 1) / (total + 10)).round(4).tolist()


@torch.no_grad()
def _typical_scores(val: Split) -> list[float] | None:
    """A predicate that the model seldom gets right takes the median of all predicates."""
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
