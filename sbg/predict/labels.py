"""Objects whose labels are not classes of the model. Every such object stays in the graph with its label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from sbg.core.scene_graph import SceneGraph
from sbg.models.detectors.class_matching import match_classes
from sbg.models.detectors.matched import MatchedDetector

Label = int | str
"""A class of the model, counted from 1, or a name that is not a class of the model."""


def classes_for(labels: Sequence[Label], classes: Sequence[str]) -> list[int]:
    """Return the class that the model sees for each label: a synonym or a stand-in, or else 0."""
    names = list({label for label in labels if isinstance(label, str)})
    matched = match_classes(names, classes, with_stand_ins=True).classes if names else ()
    found = dict(zip(names, matched, strict=True))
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


def labels_of_detector(detector: MatchedDetector, classes: Sequence[str]) -> list[Label]:
    """Return a `Label` for each label of a hub detector, or 0 for a placeholder such as "N/A"."""
    stand_ins = match_classes(detector.labels, classes, detector.synonyms, with_stand_ins=True).classes
    return [
        label if label in detector.match.unmatched or synonym != stand_in else synonym
        for label, synonym, stand_in in zip(detector.labels, detector.match.classes, stand_ins, strict=True)
    ]
