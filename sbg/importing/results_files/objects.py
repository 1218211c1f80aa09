"""Inferring from the objects of a results file which image size their boxes refer to, and the task."""

from collections.abc import Sequence

import numpy as np

from sbg.cache_schema.header import Task
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array
from sbg.core.boxes import MATCH_IOU, inclusive_iou
from sbg.core.conventions import is_clearly_more
from sbg.core.errors import CacheError
from sbg.importing.results_files.layouts import Prediction

Image = tuple[Prediction, AnnotatedImage]

_IMAGES_TO_JUDGE = 200
# A given box has been resized and then resized back, and some forks also round it. It may move this far.
_GIVEN_BOX_PIXELS = 1.5
NEARLY_ALL = 0.9


def sample(images: Sequence[Image]) -> Sequence[Image]:
    """Return an evenly spaced sample of `images` that is large enough to show how all were written."""
    return images[:: max(1, len(images) // _IMAGES_TO_JUDGE)]


def count_found(images: Sequence[Image]) -> int:
    """Count the ground-truth boxes that the predictions find, scaled or not, in a sample of `images`."""
    return sum(int((_overlaps(*image).max(axis=0) >= MATCH_IOU).sum()) for image in sample(images))


def move_to_true_frame(images: Sequence[Image]) -> list[str]:
    """Scale the predicted boxes from their stated image size to the ground truth's. Return any note.

    Some forks scale the boxes themselves but still state the old size. If the evidence for that is clear, the
    boxes are left as they are, and a note says so.
    """
    resized = [(prediction, truth) for prediction, truth in images if prediction.size != truth.size]
    as_stored, as_scaled = np.hstack([np.empty((2, 0)), *(_overlaps(*image) for image in sample(resized))])
    is_already_scaled = is_clearly_more(
        *(
            int(((one > other) & (one >= MATCH_IOU)).sum())
            for one, other in ((as_stored, as_scaled), (as_scaled, as_stored))
        )
    )
    for prediction, truth in resized:
        prediction.boxes, prediction.size = (
            prediction.boxes if is_already_scaled else _scaled(prediction, truth),
            truth.size,
        )
    line = (
        "the predictions state another image size than the ground truth. "
        "Their boxes fit the ground truth only without scaling, so sbg did not scale them."
    )
    return [line] if is_already_scaled else []


def _scaled(prediction: Prediction, truth: AnnotatedImage) -> Array:
    return prediction.boxes * np.tile(np.divide(truth.size, prediction.size), 2).astype(np.float32)


def _overlaps(prediction: Prediction, truth: AnnotatedImage) -> Array:
    """Return the (2, G) best IoU of each ground-truth box with a predicted box of its class.

    Row 0 is for the predicted boxes as they are stored, and row 1 is for the scaled boxes.
    """
    boxes = np.stack([prediction.boxes, _scaled(prediction, truth)])
    overlaps = inclusive_iou(truth.boxes[:, None], boxes[:, None]) * (
        truth.labels[:, None] == prediction.labels
    )
    return overlaps.max(axis=2, initial=0)


def given_rows(prediction: Prediction, truth: AnnotatedImage) -> Array | None:
    """Return the (N,) index of the ground-truth box that each object was given as, or None for detections.

    Forks hide the boxes without area from their models, but keep those boxes in the ground truth.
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
    """Infer the task from the objects. `declared` may only choose among the tasks that fit the objects."""
    shown = [
        (prediction, truth, given_rows(prediction, truth))
        for prediction, truth in images
        if len(prediction.boxes)
    ]
    given = [(prediction, truth.labels[rows]) for prediction, truth, rows in shown if rows is not None]
    possible: tuple[Task, ...]
    if len(given) < NEARLY_ALL * len(shown):
        possible, evidence = ("sgdet",), "the predicted boxes are not the ground-truth boxes"
        if 2 * len(given) > len(shown):
            possible, evidence = (
                ("predcls", "sgcls", "sgdet"),
                "only some predictions have the ground-truth boxes",
            )
    elif any((prediction.labels != labels).any() for prediction, labels in given):
        possible, evidence = ("sgcls",), "the predictions have the ground-truth boxes with other labels"
    elif all((prediction.scores > 1 - 1e-6).all() for prediction, _ in given):
        possible, evidence = (
            ("predcls",),
            "the predictions have the ground-truth boxes and labels, all with score 1",
        )
    else:
        possible, evidence = (
            ("predcls", "sgcls"),
            "the predictions have the ground-truth boxes and labels, but with scores below 1",
        )
    if declared is None and len(possible) > 1:
        raise CacheError(f"{evidence}, so the task is not clear; say --task {' or '.join(possible)}")
    if declared and declared not in possible:
        raise CacheError(
            f"{evidence}, so the task is {' or '.join(possible)} and not {declared}; "
            f"say --task {' or '.join(possible)}"
        )
    return declared or possible[0]
