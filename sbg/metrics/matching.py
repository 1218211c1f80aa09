"""Matching pairs to the annotated relations that they could recall.

No correction changes the matches, so they are found once for all corrections.
"""

from typing import NamedTuple

import numpy as np

from sbg.cache_schema import Part
from sbg.cache_schema.matching import match_given
from sbg.cache_schema.part import Array
from sbg.core.boxes import MATCH_IOU, inclusive_iou


class Matches(NamedTuple):
    """Matches within a part, sorted by relation. Pair `pairs[i]` matches `gt_relations[relations[i]]`."""

    relations: Array
    pairs: Array


def join(left: Array, right: Array) -> tuple[Array, Array]:
    """Return every `(i, j)` with `left[i] == right[j]`, as two arrays that are sorted by `i`."""
    order = np.argsort(right, kind="stable")
    ordered = right[order]
    first = np.searchsorted(ordered, left, side="left")
    counts = np.searchsorted(ordered, left, side="right") - first
    lefts = np.repeat(np.arange(len(left)), counts)
    steps = np.arange(len(lefts)) - (np.cumsum(counts) - counts)[lefts]
    return lefts, order[first[lefts] + steps]


def relation_indices(part: Part) -> Array:
    """Return the (relations, 2) subject and object of each relation, as indices into `part.gt_boxes`."""
    return part.gt_relations[:, :2] + part.gt_box_offsets[part.images_of("gt_relation"), None]


def relation_rows(part: Part, first_image: int = 0) -> Array:
    """Return the rows of `GroundTruth.from_rows` for a part. Its images count from `first_image`."""
    images = part.images_of("gt_relation") + first_image
    return np.column_stack([images, part.gt_relations, part.gt_labels[relation_indices(part)]]).astype(
        np.int32
    )


def pair_indices(part: Part) -> Array:
    """Return the (pairs, 2) subject and object of each pair, as indices into `part.object_boxes`."""
    return part.pairs + np.repeat(part.object_offsets[:-1], np.diff(part.pair_offsets))[:, None]


def match_by_overlap(part: Part, pair_objects: Array) -> Matches:
    """Match each relation to the pairs that have its two classes and overlap its two boxes.

    Both boxes need an IoU of `MATCH_IOU` or more. A pair may match several relations, and a relation several
    pairs. `pair_objects` is `pair_indices(part)`.
    """
    boxes, objects = join(
        part.images_of("gt_box") << 32 | part.gt_labels, part.images_of("object") << 32 | part.object_labels
    )
    overlapping = inclusive_iou(part.gt_boxes[boxes], part.object_boxes[objects]) >= MATCH_IOU
    return _match_pairs(part, pair_objects, boxes[overlapping], objects[overlapping])


def match_by_index(part: Part, pair_objects: Array) -> Matches:
    """Match each relation to the pairs whose objects were given to the model as the relation's two boxes.

    The predicted labels do not matter. `pair_objects` is `pair_indices(part)`.
    """
    objects, sources = match_given(part.object_sources)
    boxes = sources + part.gt_box_offsets[part.images_of("object")[objects]]
    return _match_pairs(part, pair_objects, boxes, objects)


def _match_pairs(part: Part, pair_objects: Array, boxes: Array, objects: Array) -> Matches:
    """Extend matches of objects to matches of pairs. Object `objects[i]` matches annotated box `boxes[i]`."""
    relation_boxes = relation_indices(part)
    relations, subjects = join(relation_boxes[:, 0], boxes)
    subject_matches, object_matches = join(relation_boxes[relations, 1], boxes)
    wanted = objects[subjects[subject_matches]] << 32 | objects[object_matches]

    is_subject = np.zeros(len(part.object_labels), dtype=bool)
    is_subject[objects[subjects]] = True
    candidates = np.flatnonzero(is_subject[pair_objects[:, 0]])
    found, pairs = join(wanted, pair_objects[candidates, 0] << 32 | pair_objects[candidates, 1])
    return Matches(relations[subject_matches[found]], candidates[pairs])
