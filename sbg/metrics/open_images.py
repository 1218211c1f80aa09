"""The metrics of Open Images, as PySGG computes them. docs/reference/outputs.md defines them.

Average precision ranks the triplets of all images together, so it cannot be computed from ranks within an
image. The triplets are matched batch by batch. At the end, only the values of the metrics and each image's
influence on them are kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sbg.cache_schema import Part
from sbg.cache_schema.part import Array
from sbg.core.boxes import MATCH_IOU, inclusive_iou
from sbg.metrics.matching import join, pair_indices, relation_indices
from sbg.metrics.tallies import GroundTruth

_LIST_LENGTH = 100
OPEN_IMAGES_KS = {"oi-R": 50} | dict.fromkeys(["wmAP-rel", "wmAP-phr", "score-wtd"], _LIST_LENGTH)
"""Each metric, and how many of an image's triplets it reads."""
PREDICATES_PER_PAIR = 2

_LOWEST_SCORE = 1e-5
# Each metric is a weighted sum of oi-R, wmAP-rel and wmAP-phr.
_WEIGHTS = dict(zip(OPEN_IMAGES_KS, [*np.eye(3), np.array([0.2, 0.4, 0.4])], strict=True))
# Open Images V4 and V6 have these predicates, and no other public vocabulary has them all.
_DISTINCTIVE_PREDICATES = frozenset({"hits", "holds", "inside of", "interacts with", "plays", "wears"})


def is_open_images(predicates: Sequence[str]) -> bool:
    """Return whether the predicates are those of Open Images, judging by six distinctive names."""
    return {name.lower().replace("_", " ") for name in predicates} >= _DISTINCTIVE_PREDICATES


@dataclass(frozen=True, eq=False)
class OpenImagesScores:
    """The metrics of Open Images for one correction, in percent.

    Attributes:
        values: (3,) oi-R, wmAP-rel and wmAP-phr.
        influences: (3, images) how far each value moves when an image's weight rises by 1.
        average_precisions: (2, P) the average precision of each predicate, for relations and for phrases. It
            is NaN for a predicate that does not occur in the split.
    """

    values: Array
    influences: Array
    average_precisions: Array

    def value(self, name: str) -> float:
        return float(_WEIGHTS[name] @ self.values)

    def influence(self, name: str) -> Array:
        return (_WEIGHTS[name] @ self.influences).astype(np.float32)

    def by_predicate(self) -> dict[str, Array]:
        return dict(zip(("AP-rel", "AP-phr"), self.average_precisions, strict=True))


class TripletLog:
    """Collects the best triplets of one correction in each image, and which of them are true positives."""

    def __init__(self, num_predicates: int) -> None:
        self._num_predicates = num_predicates
        no_indices = np.zeros(0, np.int32)
        self._triplets = [(no_indices, no_indices, np.zeros(0, np.float32), np.zeros((0, 2), bool))]
        self._recalled = [no_indices]

    def add(self, part: Part, first_image: int, entries: Array, scores: Array) -> None:
        """Add the triplets of `part`. `entries` and `scores` are what `Ranker.best_triplets` returns.

        `first_image` is the index of the part's first image within the split.
        """
        # Images without relations are skipped, as in every metric.
        has_relations = np.diff(part.gt_relation_offsets) > 0
        images, positions = np.nonzero((scores[:, :_LIST_LENGTH] > _LOWEST_SCORE) & has_relations[:, None])
        pairs, columns = np.divmod(entries[images, positions], self._num_predicates)
        objects, gt_objects = pair_indices(part)[pairs], relation_indices(part)
        relation_images = part.images_of("gt_relation")

        triplets, relations = join(
            images << 32 | columns + 1, relation_images << 32 | part.gt_relations[:, 2]
        )
        fits = (part.object_labels[objects[triplets]] == part.gt_labels[gt_objects[relations]]).all(axis=1)
        triplets, relations = triplets[fits], relations[fits]
        boxes, gt_boxes = part.object_boxes[objects[triplets]], part.gt_boxes[gt_objects[relations]]
        overlaps = inclusive_iou(boxes, gt_boxes).min(axis=1)
        is_hit = np.zeros((len(images), 2), bool)
        for kind, iou in enumerate((overlaps, inclusive_iou(_union(boxes), _union(gt_boxes)))):
            is_hit[_true_positives(triplets, relations, iou), kind] = True

        recalled = np.unique(
            relations[(overlaps >= MATCH_IOU) & (positions[triplets] < OPEN_IMAGES_KS["oi-R"])]
        )
        self._recalled.append((relation_images[recalled] + first_image).astype(np.int32))
        self._triplets.append(
            (
                (images + first_image).astype(np.int32),
                columns.astype(np.int32),
                scores[images, positions],
                is_hit,
            )
        )

    def finish(self, ground_truth: GroundTruth) -> OpenImagesScores:
        images, columns, scores, is_hit = map(np.concatenate, zip(*self._triplets, strict=True))
        num_images, num_relations = len(ground_truth.image_ids), len(ground_truth.images)
        # Every metric is a sum over the relations that were hit, divided by the number of relations.
        sums, slopes = np.zeros((2, self._num_predicates)), np.zeros((len(images), 2))
        order = np.lexsort((-scores, columns))
        for column, entries in enumerate(np.split(order, np.cumsum(np.bincount(columns))[:-1])):
            for kind in range(2):
                sums[kind, column], slopes[entries, kind] = _summed_precisions(is_hit[entries, kind])
        recalled = np.concatenate(self._recalled)
        values = np.array([len(recalled), *sums.sum(axis=1)]) / num_relations
        gains = [
            np.bincount(recalled, minlength=num_images),
            *(np.bincount(images, kind_slopes, num_images) for kind_slopes in slopes.T),
        ]
        influences = (
            gains - np.outer(values, np.bincount(ground_truth.images, minlength=num_images))
        ) / num_relations
        with np.errstate(invalid="ignore"):
            by_predicate = sums / ground_truth.predicate_counts()
        return OpenImagesScores(100 * values, (100 * influences).astype(np.float32), 100 * by_predicate)


def _union(boxes: Array) -> Array:
    """Return the (N, 4) box around each of the (N, 2, 4) pairs of boxes."""
    return np.hstack([boxes[..., :2].min(axis=1), boxes[..., 2:].max(axis=1)])


def _true_positives(triplets: Array, relations: Array, iou: Array) -> Array:
    """Return the triplets that are the first to claim a relation.

    Triplet `triplets[i]` overlaps relation `relations[i]` by `iou[i]`. A triplet claims only the relation
    that it overlaps most, even if a better triplet has claimed that relation. Among equal overlaps, it claims
    the first relation.
    """
    order = np.lexsort((relations, -iou, triplets))
    claims = order[np.unique(triplets[order], return_index=True)[1]]
    claims = claims[iou[claims] > MATCH_IOU]
    return triplets[claims[np.unique(relations[claims], return_index=True)[1]]]


def _summed_precisions(is_hit: Array) -> tuple[float, Array]:
    """Return the sum of the interpolated precisions at the hits of a ranked list, and the slopes of that sum.

    The interpolated precision at an entry is the best precision at that entry or further down. The slope of
    an entry is the derivative of the sum with respect to the entry's weight.
    """
    lengths = np.arange(1, len(is_hit) + 1)
    precisions = np.cumsum(is_hit) / lengths
    interpolated = np.maximum.accumulate(precisions[::-1])[::-1]
    peaks = np.flatnonzero(precisions == interpolated)
    # This counts, for each entry, the hits whose interpolated precision is the precision at that entry.
    hit_counts = np.bincount(peaks[np.searchsorted(peaks, np.flatnonzero(is_hit))], minlength=len(is_hit))

    def suffix_sums(values: Array) -> Array:
        return np.cumsum(values[::-1])[::-1]

    hit_precisions = is_hit * interpolated
    through_precisions = is_hit * suffix_sums(hit_counts / lengths) - suffix_sums(
        hit_counts * precisions / lengths
    )
    return float(hit_precisions.sum()), hit_precisions + through_precisions
