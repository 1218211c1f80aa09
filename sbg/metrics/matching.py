"""Which pairs could recall which annotated relations. No correction changes this, so it is found once."""

from typing import NamedTuple

import numpy as np

from sbg.boxes import MATCH_IOU, inclusive_iou
from sbg.cache_schema import Part
from sbg.cache_schema.matching import match_given
from sbg.cache_schema.part import Array


class Matches(NamedTuple):
    """Pair `pairs[i]` of a part stands for its relation `gt_relations[rows[i]]`. Sorted by relation."""

    rows: Array
    pairs: Array


def join(left: Array, right: Array) -> tuple[Array, Array]:
    """Every `(i, j)` with `left[i] == right[j]`, as two arrays sorted by `i`."""
    order = np.argsort(right, kind="stable")
    ordered = right[order]
    first = np.searchsorted(ordered, left, side="left")
    counts = np.searchsorted(ordered, left, side="right") - first
    lefts = np.repeat(np.arange(len(left)), counts)
    steps = np.arange(len(lefts)) - (np.cumsum(counts) - counts)[lefts]
    return lefts, order[first[lefts] + steps]


def relation_indices(part: Part) -> Array:
    """(relations, 2) subject and object as rows of the part's `gt_boxes`."""
    return part.gt_relations[:, :2] + part.gt_box_offsets[part.images_of("gt_relation"), None]


def pair_indices(part: Part) -> Array:
    """(pairs, 2) subject and object as rows of the part's `object_boxes`."""
    return part.pairs + np.repeat(part.object_offsets[:-1], np.diff(part.pair_offsets))[:, None]


def match_by_overlap(part: Part, pair_objects: Array) -> Matches:
    """Pairs whose two objects have a relation's classes and overlap its boxes by `MATCH_IOU` or more.

    Nothing is assigned one to one. `pair_objects` is `pair_indices(part)`.
    """
    boxes, objects = join(
        part.images_of("gt_box") << 32 | part.gt_labels, part.images_of("object") << 32 | part.object_labels
    )
    overlapping = inclusive_iou(part.gt_boxes[boxes], part.object_boxes[objects]) >= MATCH_IOU
    return _match_pairs(part, pair_objects, boxes[overlapping], objects[overlapping])


def match_by_index(part: Part, pair_objects: Array) -> Matches:
    """Pairs whose two objects were given as a relation's two boxes, whatever their labels."""
    objects, sources = match_given(part.object_sources)
    boxes = sources + part.gt_box_offsets[part.images_of("object")[objects]]
    return _match_pairs(part, pair_objects, boxes, objects)


def _match_pairs(part: Part, pair_objects: Array, boxes: Array, objects: Array) -> Matches:
    """Extend matches of objects (`objects[i]` stands for `boxes[i]`) to matches of pairs."""
    relation_boxes = relation_indices(part)
    rows, subjects = join(relation_boxes[:, 0], boxes)
    halves, partners = join(relation_boxes[rows, 1], boxes)
    wanted = objects[subjects[halves]] << 32 | objects[partners]

    is_subject = np.zeros(len(part.object_labels), dtype=bool)
    is_subject[objects[subjects]] = True
    candidates = np.flatnonzero(is_subject[pair_objects[:, 0]])
    found, pairs = join(wanted, pair_objects[candidates, 0] << 32 | pair_objects[candidates, 1])
    return Matches(rows[halves[found]], candidates[pairs])
