"""A cache's rows in memory: one image, and a part that joins many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Column(NamedTuple):
    """How one array is stored: its type, what a row stands for, and what its other axes are called."""

    dtype: type
    level: str
    axes: tuple[str, ...] = ()


COLUMNS = {
    "image_sizes": Column(np.int32, "image", ("width_height",)),
    "gt_boxes": Column(np.float32, "gt_box", ("corner",)),
    "gt_labels": Column(np.int32, "gt_box"),
    "gt_relations": Column(np.int32, "gt_relation", ("triplet",)),
    "object_boxes": Column(np.float32, "object", ("corner",)),
    "object_labels": Column(np.int32, "object"),
    "object_scores": Column(np.float32, "object"),
    "object_sources": Column(np.int32, "object"),
    "pairs": Column(np.int32, "pair", ("end",)),
    "pair_labels": Column(np.int32, "pair"),
    "logits": Column(np.float32, "pair", ("logit",)),
    "union_features": Column(np.float16, "pair", ("feature",)),
    "pair_weights": Column(np.float32, "pair"),
    "pair_folds": Column(np.int8, "pair"),
    "context_labels": Column(np.int32, "object"),
    "object_features": Column(np.float16, "object", ("object_feature",)),
    "image_features": Column(np.float16, "image", ("image_feature",)),
    "dropped_bounds": Column(np.float32, "image", ("predicate",)),
}
RAGGED_LEVELS = {
    "gt_box": "gt_boxes",
    "gt_relation": "gt_relations",
    "object": "object_boxes",
    "pair": "pairs",
}
FEATURE_ARRAYS = frozenset({"union_features", "object_features", "image_features"})


@dataclass(frozen=True, kw_only=True)
class CacheArrays:
    """The arrays of `COLUMNS`. Boxes are x1, y1, x2, y2 in the original image's pixels, classes and
    predicates count from 1, and every index is local to its image.

    Attributes:
        image_sizes: (images, 2) width and height.
        gt_relations: (relations, 3) subject, object (rows of `gt_boxes`) and predicate.
        object_sources: (objects,) the row of `gt_boxes` that each object was given as; -1 if detected.
        pairs: (pairs, 2) subject and object, as rows of `object_boxes`.
        pair_labels: (pairs,) one training label for each pair; 0 is the background.
        logits: (pairs, `Header.logit_width`), with any frequency term included. None in a split that
            was imported from annotations, which no model has seen.
        pair_weights: (pairs,) how many candidates each sampled pair stands for.
        pair_folds: (pairs,) the fold whose held-out model gave the logits.
        context_labels: (objects,) the labels that index the frequency table.
        dropped_bounds: (images, P) for each predicate, the highest uncorrected triplet score among the
            pairs that were dropped; 0 if none was.
    """

    image_sizes: Array
    gt_boxes: Array
    gt_labels: Array
    gt_relations: Array
    object_boxes: Array
    object_labels: Array
    object_scores: Array
    object_sources: Array
    pairs: Array
    pair_labels: Array
    logits: Array | None = None
    union_features: Array | None = None
    pair_weights: Array | None = None
    pair_folds: Array | None = None
    context_labels: Array | None = None
    object_features: Array | None = None
    image_features: Array | None = None
    dropped_bounds: Array | None = None


@dataclass(frozen=True, kw_only=True)
class ImageRecord(CacheArrays):
    """One image's rows, as `make_record` checks and completes them. Image-level arrays have one row."""

    image_id: str
    file_name: str

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for name in COLUMNS if (array := getattr(self, name)) is not None)


@dataclass(frozen=True, kw_only=True)
class Part(CacheArrays):
    """Whole images, flat: image `i` owns rows `offsets[i]:offsets[i + 1]` of each level."""

    image_ids: tuple[str, ...]
    file_names: tuple[str, ...]
    gt_box_offsets: Array
    gt_relation_offsets: Array
    object_offsets: Array
    pair_offsets: Array

    @classmethod
    def join(cls, records: Sequence[ImageRecord]) -> Self:
        """One part from at least one record. All must have the same optional arrays."""
        arrays = {
            # One image of many boxes can be larger than a part should be, so it is not copied.
            name: np.concatenate([getattr(record, name) for record in records])
            if len(records) > 1
            else getattr(records[0], name)
            for name in COLUMNS
            if getattr(records[0], name) is not None
        }
        for level, name in RAGGED_LEVELS.items():
            counts = [len(getattr(record, name)) for record in records]
            arrays[f"{level}_offsets"] = np.cumsum([0, *counts], dtype=np.int64)
        return cls(
            image_ids=tuple(record.image_id for record in records),
            file_names=tuple(record.file_name for record in records),
            **arrays,
        )

    def __len__(self) -> int:
        return len(self.image_ids)

    def arrays(self) -> dict[str, Array]:
        """Every array that this part has, offsets included."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def images_of(self, level: str) -> NDArray[np.int64]:
        """The image that each row of `level` (`gt_box`, `gt_relation`, `object`, `pair`) belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(getattr(self, f"{level}_offsets")))

    def slice(self, start: int, stop: int) -> Self:
        """Images `start` to `stop`, as views."""
        offsets = {level: getattr(self, f"{level}_offsets")[start : stop + 1] for level in RAGGED_LEVELS}
        spans = {level: slice(bounds[0], bounds[-1]) for level, bounds in offsets.items()}
        spans["image"] = slice(start, stop)
        return type(self)(
            image_ids=self.image_ids[start:stop],
            file_names=self.file_names[start:stop],
            **{f"{level}_offsets": bounds - bounds[0] for level, bounds in offsets.items()},
            **{
                name: array[spans[COLUMNS[name].level]]
                for name, array in self.arrays().items()
                if name in COLUMNS
            },
        )

    def select(self, images: Sequence[int]) -> "Part":
        """A copy of some of its images."""
        singles = [self.slice(row, row + 1) for row in images]
        return Part.join(
            [
                ImageRecord(
                    image_id=single.image_ids[0],
                    file_name=single.file_names[0],
                    **{name: array for name, array in single.arrays().items() if name in COLUMNS},
                )
                for single in singles
            ]
        )
