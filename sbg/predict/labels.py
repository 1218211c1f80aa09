"""Objects whose labels are not classes of the model. Every such object stays in the graph with its label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from sbg.core.scene_graph import SceneGraph
from sbg.models.detectors.class_matching import SYNONYMS, ClassMatch, match_classes
from sbg.models.detectors.found import Found
from sbg.models.detectors.matched import MatchedDetector

Label = int | str
"""A class of the model, counted from 1, or a name that is not a class of the model."""

# Some of COCO's labels, each with the classes of things that people use in the same way, the closest first.
# They replace the `SYNONYMS` of a label: the class "glass" also holds spectacles, and a toy is not a "bear".
STAND_INS = {
    "baseball bat": ("bat", "racket"),
    "mouse": ("keyboard",),
    "oven": ("stove", "cabinet"),
    "refrigerator": ("fridge", "cabinet"),
    "remote": ("remote control", "cell phone", "phone"),
    "scissors": ("knife",),
    "snowboard": ("board", "skateboard", "surfboard"),
    "spoon": ("fork",),
    "teddy bear": ("stuffed animal", "toy", "pillow"),
    "wine glass": ("cup", "glass"),
}


def classes_for(labels: Sequence[Label], classes: Sequence[str]) -> list[int]:
    """Return the class that the model sees for each label: a synonym or a stand-in, or else 0."""
    names = list({label for label in labels if isinstance(label, str)})
    found = dict(zip(names, _match(names, classes), strict=True)) if names else {}
    return [found[label] if isinstance(label, str) else label for label in labels]


def with_given_labels(
    graph: SceneGraph, boxes: Tensor, labels: Sequence[Label], seen_as: Sequence[int], scores: Tensor | None
) -> SceneGraph:
    """Return the graph of all given objects, in the given order and with the given labels.

    Args:
        graph: the graph of only those objects for which `classes_for` found a class.
        boxes, labels, scores: the (N, 4) boxes, N labels and (N,) scores of all objects.
        seen_as: the N results of `classes_for`.
    """
    class_by_name = {
        label: index for label, index in zip(labels, seen_as, strict=True) if isinstance(label, str)
    }
    if not class_by_name:
        return graph
    numbers = {label: number for number, label in enumerate(class_by_name, len(graph.classes))}
    seen_rows = np.flatnonzero(seen_as)
    object_scores = np.ones(len(labels), np.float32) if scores is None else scores.numpy().copy()
    object_scores[seen_rows] = graph.object_scores
    return replace(
        graph,
        classes=(*graph.classes, *class_by_name),
        boxes=boxes.numpy(),
        labels=np.array([numbers[label] if isinstance(label, str) else label for label in labels]),
        object_scores=object_scores,
        pairs=seen_rows[graph.pairs],
        unmatched=tuple(label for label, index in class_by_name.items() if not index),
        stand_ins={label: graph.classes[index] for label, index in class_by_name.items() if index},
    )


class DetectedLabels:
    """Turns the detections of a hub detector into objects with a `Label` each."""

    def __init__(self, detector: MatchedDetector, classes: Sequence[str]) -> None:
        self._labels: list[Label] = list(range(len(classes)))
        indices, with_stand_ins = [], _match(detector.labels, classes, detector.synonyms)
        for label, synonym, stand_in in zip(
            detector.labels, detector.match.classes, with_stand_ins, strict=True
        ):
            if label in detector.match.unmatched or synonym != stand_in:
                indices.append(len(self._labels))
                self._labels.append(label)
            else:
                indices.append(synonym)
        self._match = ClassMatch(tuple(indices), ())

    def of(self, detections: Found) -> tuple[Found, list[Label]]:
        """Merge the duplicate boxes that get the same label, and return the boxes with their labels."""
        merged = detections.matched(self._match)
        return merged, [self._labels[index] for index in merged.labels.tolist()]


def _match(
    names: Sequence[str], classes: Sequence[str], synonyms: Mapping[str, str] | None = None
) -> tuple[int, ...]:
    return match_classes(names, classes, synonyms, SYNONYMS | STAND_INS).classes
