"""The checks that compare a model's objects and pairs with the ground truth, over a whole split."""

from collections import Counter

import numpy as np

from sbg.boxes import MATCH_IOU, inclusive_iou
from sbg.cache_schema.header import Header
from sbg.cache_schema.part import CacheArrays
from sbg.conventions import FEWEST_TO_JUDGE, is_clearly_more, is_common


class LabelCheck:
    """Judges whether a model's classes and the ground truth's count from the same number."""

    def __init__(self) -> None:
        self._differences: Counter[int] = Counter()

    def add(self, image: CacheArrays) -> None:
        objects, boxes = np.nonzero(
            inclusive_iou(image.object_boxes[:, None], image.gt_boxes[None]) > MATCH_IOU
        )
        self._differences.update((image.object_labels[objects] - image.gt_labels[boxes]).tolist())

    def problem(self) -> str | None:
        counts = self._differences
        for shift, fix in ((-1, "add 1 to the model's labels"), (1, "add 1 to the ground truth's")):
            rival = max((count for other, count in counts.items() if other != shift), default=0)
            if counts[shift] > counts.total() / 4 and is_clearly_more(counts[shift], rival):
                return (
                    f"{counts[shift]:,} of {counts.total():,} predicted classes are off by one, as if one "
                    f"side counted from 0; {fix}"
                )
        return None


class CoverageCheck:
    """Judges whether a split's pairs were chosen with the ground truth, which inflates recall."""

    def __init__(self, header: Header) -> None:
        self._has_detections = header.task == "sgdet"
        self._pairs = self._unannotated = self._candidates = self._annotated = self._annotated_missing = 0
        self._missing_by_chance = 0.0

    def add(self, image: CacheArrays) -> None:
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
        related = {(one, other) for one, other, _ in image.gt_relations.tolist() if one != other}
        annotated = sum(one in given and other in given for one, other in related)
        self._annotated += annotated
        self._annotated_missing += max(0, annotated - (pairs - unannotated))
        if candidates > annotated:
            self._missing_by_chance += annotated * (1 - unannotated / (candidates - annotated))

    @property
    def is_annotated_only(self) -> bool:
        return not self._has_detections and self._pairs < self._candidates and not self._unannotated

    def doubt(self) -> str | None:
        """What suggests that the ground truth had a hand in the choice; None if nothing does."""
        if self._pairs >= self._candidates:
            return None
        is_sparse = is_common(self._candidates - self._pairs, self._candidates)
        if is_sparse and self._pairs >= 2 * FEWEST_TO_JUDGE and self._unannotated <= self._pairs / 10:
            return f"only {self._unannotated:,} of its {self._pairs:,} pairs are not annotated"
        expected = self._missing_by_chance
        if expected > max(FEWEST_TO_JUDGE, self._annotated / 50) and self._annotated_missing <= max(
            1, expected / 20
        ):
            return (
                f"it holds {self._pairs:,} of {self._candidates:,} pairs, but "
                f"{self._annotated - self._annotated_missing:,} of the {self._annotated:,} annotated ones"
            )
        return None
