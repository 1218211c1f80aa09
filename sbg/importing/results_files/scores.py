"""How the `pred_rel_scores` of a results file become the scores of a cache that ranks as the fork did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sbg.cache_schema.header import ScoreKind
from sbg.cache_schema.part import Array
from sbg.importing.results_files.layouts import Prediction
from sbg.importing.results_files.objects import NEARLY_ALL, Image, sample
from sbg.importing.validation import Conventions


@dataclass(frozen=True)
class ScoreReading:
    """What the scores of a file are.

    Attributes:
        background: the column that stands for "no relation": `first`, `last` or `none`.
        kind: None if the file does not show it.
        divisor: brings scores that exceed 1, such as DLFE's, down to it.
        uses_relatedness: whether the predicates' scores are multiplied by the pair's relatedness.
        notes: for the reader of a table.
    """

    background: str
    are_probabilities: bool = True
    kind: ScoreKind | None = None
    divisor: float = 1
    uses_relatedness: bool = False
    notes: tuple[str, ...] = ()

    @classmethod
    def infer(cls, images: Sequence[Image], conventions: Conventions, kind: ScoreKind | None) -> Self:
        """From the images that have pairs. What is declared holds."""
        paired = [image for image in images if image[0].pair_count]
        plain = cls(conventions.background or "first")
        facts = [plain._facts(prediction) for prediction, _ in sample(paired)]
        lowest, normalised, in_order, in_order_with_relatedness = np.array(facts).T
        are_probabilities = (
            not (lowest < 0).any() if conventions.probabilities is None else conventions.probabilities
        )
        notes, divisor = [], 1.0
        if not are_probabilities:
            notes.append(
                f"its scores are logits. sbg ranks by their {kind or 'softmax'}, so `none` may differ from "
                "the fork's figures."
            )
        elif kind == "sigmoid" or (kind is None and normalised.mean() < NEARLY_ALL):
            kind = "sigmoid"
            divisor = max(1, *(float(plain._stored(prediction).max()) for prediction, _ in paired))
            if normalised.mean() < NEARLY_ALL:
                notes.append(
                    "its scores do not sum to 1, so each predicate's is taken as a sigmoid of its own."
                )
        else:
            kind = kind or "softmax"
        uses_relatedness = (
            are_probabilities and in_order.mean() < NEARLY_ALL <= in_order_with_relatedness.mean()
        )
        if uses_relatedness:
            notes.append(
                "its pairs were ranked with `relness`, which is therefore part of the probabilities."
            )
        elif in_order.mean() < NEARLY_ALL:
            notes.append(
                "its pairs are not in the order of their triplet scores, by which sbg ranks, so `none` may "
                "differ from the fork's figures."
            )
        return replace(
            plain,
            are_probabilities=are_probabilities,
            kind=kind,
            divisor=divisor,
            uses_relatedness=bool(uses_relatedness),
            notes=tuple(notes),
        )

    @property
    def first_predicate_column(self) -> int:
        return int(self.background != "none")

    def scores(self, prediction: Prediction) -> Array:
        """(n, columns) with any background first."""
        scores, first = self._stored(prediction) / np.float32(self.divisor), self.first_predicate_column
        if self.uses_relatedness:
            scores[:, first:] *= prediction.read_relatedness()[:, None]
        # Rounded or weighted rows no longer sum to 1, and a softmax would then move every predicate's score.
        is_changed = self.uses_relatedness or prediction.stored_scores.dtype.itemsize < 4
        if is_changed and first and self.are_probabilities and self.kind == "softmax":
            scores[:, 0] = (1 - scores[:, 1:].sum(axis=1, dtype=np.float64)).clip(min=0)
        return scores

    def triplet_scores(self, prediction: Prediction, scores: Array) -> Array:
        """(n,) each pair's best score, from its (n, columns) `scores`."""
        best: Array = scores[:, self.first_predicate_column :].max(axis=1)
        return best * prediction.scores[prediction.read_pairs()].prod(axis=1)

    def _stored(self, prediction: Prediction) -> Array:
        scores = np.asarray(prediction.stored_scores).astype(np.float32, copy=False)
        return np.roll(scores, 1, axis=1) if self.background == "last" else scores

    def _facts(self, prediction: Prediction) -> tuple[float, ...]:
        """Its lowest score, the share of rows that sum to 1, and whether each ranking has sorted it."""
        scores = self._stored(prediction)
        best = self.triplet_scores(prediction, scores)
        rankings = best, best * prediction.read_relatedness()
        in_order = (float((np.diff(each) <= 1e-2 * np.abs(each[1:]) + 1e-6).all()) for each in rankings)
        return scores.min(), np.isclose(scores.sum(axis=1), 1, 0.01).mean(), *in_order
