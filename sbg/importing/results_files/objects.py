"""What the objects of a results file show: the frame of their boxes, and the task."""

from collections.abc import Sequence

import numpy as np

from sbg.boxes import MATCH_IOU, inclusive_iou
from sbg.cache_schema.header import Task
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array
from sbg.conventions import is_clearly_more
from sbg.errors import CacheError
from sbg.importing.results_files.layouts import Prediction

Image = tuple[Prediction, AnnotatedImage]

_IMAGES_TO_JUDGE = 200
# A given box has been resized and resized back, and some forks round it on the way.
_GIVEN_BOX_PIXELS = 1.5
NEARLY_ALL = 0.9


def sample(images: Sequence[Image]) -> Sequence[Image]:
    """Enough of them, evenly spread, to show how all were written."""
    return images[:: max(1, len(images) // _IMAGES_TO_JUDGE)]


def count_found(images: Sequence[Image]) -> int:
    """How many true boxes of a sample of `images` the predictions recall, in either frame."""
    return sum(int((_overlaps(*image).max(axis=0) >= MATCH_IOU).sum()) for image in sample(images))


def move_to_true_frame(images: Sequence[Image]) -> list[str]:
    """Scale the boxes from the size that they state to the ground truth's, and return any note.

    Some forks have scaled the boxes already and left the old size. That must be beyond doubt, and is noted.
    """
    others = [(prediction, truth) for prediction, truth in images if prediction.size != truth.size]
    as_stored, as_scaled = np.hstack([np.empty((2, 0)), *(_overlaps(*image) for image in sample(others))])
    is_stale = is_clearly_more(
        *(
            int(((one > other) & (one >= MATCH_IOU)).sum())
            for one, other in ((as_stored, as_scaled), (as_scaled, as_stored))
        )
    )
    for prediction, truth in others:
        prediction.boxes, prediction.size = (
            prediction.boxes if is_stale else _scaled(prediction, truth),
            truth.size,
        )
    line = "its predictions state another size than the ground truth, but their boxes fit only unscaled."
    return [line] if is_stale else []


def _scaled(prediction: Prediction, truth: AnnotatedImage) -> Array:
    return prediction.boxes * np.tile(np.divide(truth.size, prediction.size), 2).astype(np.float32)


def _overlaps(prediction: Prediction, truth: AnnotatedImage) -> Array:
    """(2, G) the best IoU of each true box with a predicted box of its class: as stored, and as scaled."""
    boxes = np.stack([prediction.boxes, _scaled(prediction, truth)])
    overlaps = inclusive_iou(truth.boxes[:, None], boxes[:, None]) * (
        truth.labels[:, None] == prediction.labels
    )
    return overlaps.max(axis=2, initial=0)


def given_rows(prediction: Prediction, truth: AnnotatedImage) -> Array | None:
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
    if len(given) < NEARLY_ALL * len(shown):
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
