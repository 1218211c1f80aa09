"""Matching a model's objects and pairs to the ground-truth boxes and relations."""

import numpy as np

from sbg.cache_schema.part import Array
from sbg.core.boxes import MATCH_IOU, inclusive_iou

_MATCHES_AT_ONCE = 1 << 24


def match_given(object_sources: Array) -> tuple[Array, Array]:
    """Return the indices of the objects that were given to the model as ground-truth boxes.

    The second array holds the index of each such ground-truth box within its image.
    """
    objects = np.flatnonzero(object_sources >= 0)
    return objects, object_sources[objects]


def match_detections(boxes: Array, gt_boxes: Array, gt_labels: Array) -> tuple[Array, Array]:
    """Match one image's N detections to its G ground-truth boxes for training, ignoring predicted classes.

    Returns:
        Two arrays. The first, (N,), is the class of the ground-truth box that each detection overlaps most,
            or 0 if that IoU is below `MATCH_IOU`. The second, (N, G), is the IoU with each box of that class
            where the IoU is above `MATCH_IOU`, and 0 elsewhere.
    """
    iou = inclusive_iou(boxes[:, None], gt_boxes[None])
    if not len(gt_boxes):
        return np.zeros(len(boxes), dtype=np.int64), iou
    labels = np.where(iou.max(axis=1) >= MATCH_IOU, gt_labels[iou.argmax(axis=1)], 0)
    return labels, np.where((iou > MATCH_IOU) & (labels[:, None] == gt_labels), iou, 0)


def label_pairs(pairs: Array, matches: Array, gt_relations: Array, rng: np.random.Generator) -> Array:
    """Return the (pairs,) training labels. A pair that matches no annotated relation gets the label 0.

    Any other pair gets the predicate of one relation, drawn uniformly from the relations that it matches.
    `matches` is an (objects, ground-truth boxes) mask that says which object matches which box.
    """
    labels = np.zeros(len(pairs), dtype=np.int32)
    subjects, objects, predicates = rng.permutation(gt_relations).T
    as_subject, as_object = matches[:, subjects], matches[:, objects]
    step = max(1, _MATCHES_AT_ONCE // max(1, len(predicates)))
    for start in range(0, len(pairs), step):
        chunk = pairs[start : start + step]
        pair_rows, relation_rows = np.nonzero(as_subject[chunk[:, 0]] & as_object[chunk[:, 1]])
        labels[start + pair_rows] = predicates[relation_rows]
    return labels
