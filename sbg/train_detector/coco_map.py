"""COCO's mean average precision, from pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sbg.datasets import Scene
from sbg.models.detectors.found import Found


@dataclass(frozen=True)
class AveragePrecision:
    """Average precision in percent, over the classes that have a true box.

    Attributes:
        mean: the mean over the classes and over IoU thresholds from 0.5 to 0.95.
        at_50: the mean over the classes at an IoU threshold of 0.5.
        by_class: for each class, the mean over IoU thresholds from 0.5 to 0.95.
    """

    mean: float
    at_50: float
    by_class: dict[int, float]


def average_precision(scenes: Sequence[Scene], found: Sequence[Found]) -> AveragePrecision:
    """Score the detections `found` in each of `scenes`. At least one scene must have a box with an area."""
    annotations, detections = [], []
    for image, (scene, detected) in enumerate(zip(scenes, found, strict=True)):
        rows = scene.visible_rows
        annotations += [
            _entry(image, *pair) for pair in zip(scene.boxes[rows], scene.labels[rows], strict=True)
        ]
        triples = zip(
            detected.boxes.tolist(), detected.labels.tolist(), detected.scores.tolist(), strict=True
        )
        detections += [_entry(image, box, label) | {"score": score} for box, label, score in triples]
    labels = sorted({entry["category_id"] for entry in annotations})
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _index(annotations, len(scenes), labels), _index(detections, len(scenes), labels), "bbox"
        )
        # Only COCO's main figure is needed: objects of all sizes, and up to 100 detections for each image.
        evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = 100 * evaluation.eval["precision"][..., 0, 0].mean(axis=1)  # (IoU thresholds, classes)
    by_class = dict(zip(labels, precision.mean(axis=0).tolist(), strict=True))
    return AveragePrecision(float(precision.mean()), float(precision[0].mean()), by_class)


def _entry(image: int, box: Sequence[float] | np.ndarray, label: int) -> dict[str, Any]:
    x1, y1, x2, y2 = map(float, box)
    size = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
    return {"image_id": image, "category_id": int(label), "iscrowd": 0} | size


def _index(entries: list[dict[str, Any]], images: int, labels: list[int]) -> COCO:
    # `COCO.loadRes` fails when nothing was found, so the index is built here. Annotation ids start at 1,
    # because 0 would mean "no match".
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in labels],
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, start=1)],
    }
    index.createIndex()
    return index
