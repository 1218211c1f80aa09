"""What a results file does not state about its predictions: their frame, task and kind of scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sbg.boxes import MATCH_IOU, inclusive_iou
from sbg.cache_schema import CacheError
from sbg.cache_schema.header import ScoreKind, Task
from sbg.cache_schema.part import Annotation, Array
from sbg.cache_schema.record import as_numpy
from sbg.importing.results_file import Prediction

Image = tuple[Prediction, Annotation]

_IMAGES_TO_JUDGE = 200
# A given box has been resized and resized back, and some forks round it on the way.
_GIVEN_BOX_PIXELS = 1.5
_NEARLY_ALL = 0.9


def sample(images: Sequence[Image]) -> Sequence[Image]:
    """Enough of them, evenly spread, to show how all were written."""
    return images[:: max(1, len(images) // _IMAGES_TO_JUDGE)]


def resized(prediction: Prediction, truth: Annotation) -> Array:
    """(N, 4) its boxes, moved from the frame that it states to the ground truth's."""
    return prediction.boxes * np.tile(np.divide(truth.size, prediction.size), 2).astype(np.float32)


def count_found(boxes: Array, labels: Array, truth: Annotation) -> int:
    """How many boxes of `truth` are recalled by one of `boxes`."""
    overlaps = inclusive_iou(truth.boxes[:, None], boxes[None]) >= MATCH_IOU
    return int((overlaps & (truth.labels[:, None] == labels)).any(axis=1).sum())


def move_to_true_frame(images: Sequence[Image]) -> None:
    """Scale the boxes to the ground truth's size, unless they have been and only their size is stale."""
    others = [(prediction, truth) for prediction, truth in images if prediction.size != truth.size]
    as_stored = sum(count_found(each.boxes, each.labels, truth) for each, truth in sample(others))
    as_resized = sum(count_found(resized(each, truth), each.labels, truth) for each, truth in sample(others))
    for prediction, truth in others:
        if as_resized >= as_stored:
            prediction.boxes = resized(prediction, truth)
        prediction.size = truth.size


def given_rows(prediction: Prediction, truth: Annotation) -> Array | None:
    """(N,) the box of the ground truth that each object was given as; None if they were not given.

    Forks hide the boxes without area from their models, and keep them in the ground truth.
    """
    has_area = (truth.boxes[:, 2:] > truth.boxes[:, :2]).all(axis=1)
    for rows in (np.arange(len(truth.boxes)), np.flatnonzero(has_area)):
        if len(rows) == len(prediction.boxes) and (
            np.abs(truth.boxes[rows] - prediction.boxes).max(initial=0) <= _GIVEN_BOX_PIXELS
        ):
            return rows
    if not 0 < len(prediction.boxes) <= len(truth.boxes):
        return None
    distances = np.abs(prediction.boxes[:, None] - truth.boxes).max(axis=2)
    rows = distances.argmin(axis=1)
    return rows if distances.min(axis=1).max() <= _GIVEN_BOX_PIXELS and len(set(rows)) == len(rows) else None


def infer_task(images: Sequence[Image], declared: Task | None) -> Task:
    """The task that the objects show. `declared` may only settle what they leave open."""
    shown = [(each, truth, given_rows(each, truth)) for each, truth in images if len(each.boxes)]
    given = [(each, truth.labels[rows]) for each, truth, rows in shown if rows is not None]
    possible: tuple[Task, ...]
    if len(given) < _NEARLY_ALL * len(shown):
        possible, evidence = ("sgdet",), "its boxes are not the ground truth's"
        if 2 * len(given) > len(shown):
            possible, evidence = ("predcls", "sgcls", "sgdet"), "only some images have the true boxes"
    elif any((each.labels != labels).any() for each, labels in given):
        possible, evidence = ("sgcls",), "it has the ground truth's boxes, with other labels"
    elif all((each.scores > 1 - 1e-6).all() for each, _ in given):
        possible, evidence = ("predcls",), "it has the ground truth's boxes and labels, all with score 1"
    else:
        possible, evidence = ("predcls", "sgcls"), "it has the true boxes and labels, but scores below 1"
    if declared is None and len(possible) > 1:
        raise CacheError(f"{evidence}, which leaves the task open; say --task {' or '.join(possible)}")
    if declared and declared not in possible:
        raise CacheError(f"{evidence}, so its task is {' or '.join(possible)} and not {declared}")
    return declared or possible[0]


@dataclass(frozen=True)
class ScoreReading:
    """How `pred_rel_scores` become the scores of a cache that ranks as the fork did.

    Attributes:
        divisor: brings scores that exceed 1, such as DLFE's, down to it.
        uses_relatedness: whether the predicates' scores are multiplied by `Prediction.relatedness`.
        notes: for the reader of a table.
    """

    are_probabilities: bool
    kind: ScoreKind
    divisor: float
    uses_relatedness: bool
    notes: list[str]

    @classmethod
    def infer(cls, images: Sequence[Image], are_probabilities: bool | None, kind: ScoreKind | None) -> Self:
        """From the images that have pairs. What is declared holds."""
        paired = [image for image in images if len(image[0].pairs)]
        judged = [prediction for prediction, _ in sample(paired)]
        lowest, normalised, in_order, in_order_with_relatedness = np.array(list(map(_facts, judged))).T
        notes, divisor = [], 1.0
        if are_probabilities is None:
            are_probabilities = not (lowest < 0).any()
        if not are_probabilities:
            notes.append(
                "its scores are logits. sbg ranks by their softmax, so `none` may differ from the fork's "
                "figures."
            )
        if are_probabilities and kind != "softmax" and normalised.mean() < _NEARLY_ALL:
            kind = "sigmoid"
            divisor = max(1, *(float(as_numpy(each.predicate_scores).max()) for each, _ in paired))
            notes.append("its scores do not sum to 1, so each predicate's is taken as a sigmoid of its own.")
        uses_relatedness = (
            are_probabilities and in_order.mean() < _NEARLY_ALL <= in_order_with_relatedness.mean()
        )
        if uses_relatedness:
            notes.append(
                "its pairs were ranked with `relness`, which is therefore part of the probabilities."
            )
        elif in_order.mean() < _NEARLY_ALL:
            notes.append(
                "its pairs are not in the order of their triplet scores, by which sbg ranks, so `none` may "
                "differ from the fork's figures."
            )
        return cls(are_probabilities, kind or "softmax", divisor, bool(uses_relatedness), notes)

    def scores(self, prediction: Prediction) -> Array:
        """(n, P + 1); or (n, P), which leaves the background what the predicates lack of 1."""
        scores = as_numpy(prediction.predicate_scores) / np.float32(self.divisor)
        is_changed = prediction.predicate_scores.dtype.itemsize < 4  # Rounded, so no longer summing to 1.
        if self.uses_relatedness and prediction.relatedness is not None:
            scores[:, 1:] *= prediction.relatedness[:, None]
            is_changed = True
        return scores[:, 1:] if is_changed and self.are_probabilities and self.kind == "softmax" else scores


def triplet_scores(prediction: Prediction, predicate_scores: Array) -> Array:
    """(n,) each pair's best score, from its (n, P) scores of the predicates."""
    best: Array = predicate_scores.max(axis=1) * prediction.scores[prediction.pairs].prod(axis=1)
    return best


def _facts(prediction: Prediction) -> tuple[Any, ...]:
    """Its lowest score, the fraction of rows that sum to 1, and whether it is sorted by either ranking."""
    scores = as_numpy(prediction.predicate_scores)
    best = triplet_scores(prediction, scores[:, 1:])
    rankings = best, best * (1 if prediction.relatedness is None else prediction.relatedness)
    in_order = ((np.diff(each) <= 1e-2 * np.abs(each[1:]) + 1e-6).all() for each in rankings)
    return scores.min(), np.isclose(scores.sum(axis=1), 1, 0.01).mean(), *in_order
