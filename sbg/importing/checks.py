"""The checks that compare a model's objects and pairs with the ground truth, over a whole split."""

import math
from collections import Counter

import numpy as np

from sbg.cache_schema.header import Header
from sbg.cache_schema.part import Array, Part
from sbg.core.boxes import MATCH_IOU, inclusive_iou
from sbg.core.conventions import FEWEST_TO_JUDGE, is_clearly_more, is_common

# A model that finds less than this share of the objects or of the predicates is suspiciously weak.
_HARDLY_EVER = 0.05
_FEWEST_OBJECTS = 40
# If the centres of the model's boxes are nearer to the origin than those of the ground truth by this factor,
# or further from it, the boxes belong to resized images.
_RESIZED = 1.25


class LabelCheck:
    """A check that the model's classes and the ground-truth classes count from the same number."""

    def __init__(self) -> None:
        self._differences: Counter[int] = Counter()

    def add(self, image: Part) -> None:
        objects, boxes = np.nonzero(
            inclusive_iou(image.object_boxes[:, None], image.gt_boxes[None]) > MATCH_IOU
        )
        self._differences.update((image.object_labels[objects] - image.gt_labels[boxes]).tolist())

    def problem(self) -> str | None:
        counts = self._differences
        for shift, fix in ((-1, "add 1 to the model's labels"), (1, "add 1 to the ground-truth labels")):
            rival = max((count for other, count in counts.items() if other != shift), default=0)
            if counts[shift] > counts.total() / 4 and is_clearly_more(counts[shift], rival):
                return (
                    f"{counts[shift]:,} of {counts.total():,} predicted classes are off by one, "
                    f"as if either the model or the ground truth counted from 0; {fix}"
                )
        return None


class CoverageCheck:
    """A check of whether a split's pairs were chosen with the ground truth, which overstates recall."""

    def __init__(self, header: Header) -> None:
        self._has_detections = header.task == "sgdet"
        self._pairs = self._unannotated = self._candidates = self._annotated = self._annotated_missing = 0
        self._missing_by_chance = 0.0

    def add(self, image: Part) -> None:
        objects = len(image.object_boxes)
        is_distinct = image.pairs[:, 0] != image.pairs[:, 1]
        pairs, candidates = int(is_distinct.sum()), objects * (objects - 1)
        unannotated = int((image.pair_labels[is_distinct] == 0).sum())
        self._pairs += pairs
        self._unannotated += unannotated
        self._candidates += candidates
        if self._has_detections:
            return
        given = set(image.object_sources.tolist())
        related = {
            (subject, object_) for subject, object_, _ in image.gt_relations.tolist() if subject != object_
        }
        annotated = sum(subject in given and object_ in given for subject, object_ in related)
        self._annotated += annotated
        self._annotated_missing += max(0, annotated - (pairs - unannotated))
        if candidates > annotated:
            self._missing_by_chance += annotated * (1 - unannotated / (candidates - annotated))

    @property
    def is_annotated_only(self) -> bool:
        return not self._has_detections and self._pairs < self._candidates and not self._unannotated

    def doubt(self) -> str | None:
        """Describe the evidence that the pairs were chosen with the ground truth, or return None."""
        if self._pairs >= self._candidates:
            return None
        is_sparse = is_common(self._candidates - self._pairs, self._candidates)
        if is_sparse and self._pairs >= 2 * FEWEST_TO_JUDGE and self._unannotated <= self._pairs / 10:
            return f"only {self._unannotated:,} of the {self._pairs:,} pairs have no annotated relation"
        expected = self._missing_by_chance
        if expected > max(FEWEST_TO_JUDGE, self._annotated / 50) and self._annotated_missing <= max(
            1, expected / 20
        ):
            return (
                f"the outputs hold only {self._pairs:,} of the {self._candidates:,} possible pairs, "
                f"but they hold {self._annotated - self._annotated_missing:,} of the "
                f"{self._annotated:,} annotated pairs"
            )
        return None


class LowScoreCheck:
    """A check for outputs that hardly ever match their ground truth, whatever mistake causes that."""

    def __init__(self, header: Header) -> None:
        self._first_column = int(header.has_background)
        self._objects = self._found = self._hits = 0
        self._label_counts = np.zeros(len(header.predicates), np.int64)
        self._centres = np.zeros((2, 2))

    def add_objects(self, image: Part) -> None:
        """Count the related ground-truth boxes, and those that an object of the same class matches."""
        related = np.unique(image.gt_relations[:, :2])
        boxes, labels = image.gt_boxes[related], image.gt_labels[related]
        overlaps = inclusive_iou(boxes[:, None], image.object_boxes[None]) >= MATCH_IOU
        self._objects += len(related)
        self._found += int((overlaps & (labels[:, None] == image.object_labels)).any(axis=1).sum())
        if len(related) and len(image.object_boxes):
            centres = [
                corners.reshape(-1, 2).mean(axis=0) for corners in (image.object_boxes, image.gt_boxes)
            ]
            self._centres += np.array(centres) / image.image_sizes[0]

    def add_predicates(self, logits: Array, labels: Array) -> None:
        """Count the annotated pairs in (pairs, columns) logits, and those whose best predicate is right."""
        rows, labels = logits[labels > 0, self._first_column :], labels[labels > 0]
        has_best = rows.max(axis=1) > rows.min(axis=1)
        self._hits += int((rows.argmax(axis=1) + 1 == labels)[has_best].sum())
        self._label_counts += np.bincount(labels[has_best], minlength=len(self._label_counts))

    def evidence(self) -> str | None:
        """Describe the evidence that the outputs do not match their ground truth, or return None."""
        return self._missed_objects() or self._missed_predicates()

    def _missed_objects(self) -> str | None:
        if self._objects < _FEWEST_OBJECTS or self._found >= self._objects / 2:
            return None
        missed = f"the model finds only {self._found:,} of the {self._objects:,} objects of the ground truth"
        ratios = self._centres[0] / self._centres[1].clip(min=1e-9)
        if self._centres.all() and ((ratios > _RESIZED).all() or (ratios < 1 / _RESIZED).all()):
            return (
                f"{missed}, and the model's boxes seem to belong to images "
                f"that were resized by a factor of {ratios.mean():.2f}"
            )
        return missed if self._found < _HARDLY_EVER * self._objects else None

    def _missed_predicates(self) -> str | None:
        if not (pairs := int(self._label_counts.sum())):
            return None
        # Chance means guessing each predicate with its frequency. A uniform guess is worse than that, but
        # some real models do no better, so the limit is lower.
        by_frequency = float(((self._label_counts / pairs) ** 2).sum())
        least = max(0.5 / (len(self._label_counts) - 1), min(by_frequency / 4, _HARDLY_EVER))
        expected = by_frequency * pairs
        if self._hits >= least * pairs or expected - self._hits <= 3 * math.sqrt(expected):
            return None
        return (
            f"the model's best predicate is right for only {self._hits:,} of {pairs:,} annotated pairs, "
            f"where chance would give about {expected:,.0f}"
        )
