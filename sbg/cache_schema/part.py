"""A cache's arrays in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Column(NamedTuple):
    """How one array is stored: its type, what each row describes (`level`), and the names of other axes."""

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
class Part:
    """Some whole images of a split, with the arrays of all those images concatenated.

    Image `i` owns the rows `offsets[i]:offsets[i + 1]` of an array, where `offsets` is the array of offsets
    for ground-truth boxes, relations, objects or pairs. `len(part)` is the number of images.

    Boxes are x1, y1, x2, y2 in the pixels of the original image. Classes and predicates count from 1. Every
    index counts from 0 within its image. An optional array is None if the split lacks it, and a feature array
    is also None unless `Cache.parts` was asked for it.

    Attributes:
        image_ids: the id of each image.
        file_names: the file name of each image, or an empty string if it is not known.
        image_sizes: (images, 2) width and height.
        gt_box_offsets: (images + 1,) the offsets of `gt_boxes` and `gt_labels`.
        gt_boxes: (boxes, 4) the ground-truth boxes.
        gt_labels: (boxes,) the class of each ground-truth box.
        gt_relation_offsets: (images + 1,) the offsets of `gt_relations`.
        gt_relations: (relations, 3) subject, object and predicate. Subject and object are indices into the
            image's `gt_boxes`.
        object_offsets: (images + 1,) the offsets of the arrays that have one row for each object.
        object_boxes: (objects, 4) the boxes of the model's objects.
        object_labels: (objects,) the class of each object.
        object_scores: (objects,) the score of each object, from 0 to 1.
        object_sources: (objects,) the index of the ground-truth box that was given to the model as this
            object, or -1 for a detected object.
        pair_offsets: (images + 1,) the offsets of the arrays that have one row for each pair.
        pairs: (pairs, 2) subject and object, as indices into the image's `object_boxes`.
        pair_labels: (pairs,) one training label for each pair. 0 is the background.
        logits: (pairs, `Header.logit_width`) the model's logits, including any frequency term. They are None
            in a split that was imported from annotations, because no model has scored that split.
        union_features: (pairs, `Header.feature_width`) the union feature of each pair. Optional.
        pair_weights: (pairs,) the number of candidate pairs that each sampled pair represents. Optional.
        pair_folds: (pairs,) the fold whose held-out model gave the pair's logits. Optional.
        context_labels: (objects,) the labels that index the frequency table. Optional.
        object_features: (objects, width) a feature of each object, given by the user. Optional.
        image_features: (images, width) a feature of each whole image. Optional.
        dropped_bounds: (images, P) for each predicate, the highest uncorrected triplet score among the
            image's dropped pairs, or 0 if no pair was dropped. Optional.
    """

    image_ids: tuple[str, ...]
    file_names: tuple[str, ...]
    gt_box_offsets: Array
    gt_relation_offsets: Array
    object_offsets: Array
    pair_offsets: Array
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

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Join one or more parts. All must have the same optional arrays."""
        if len(parts) == 1:  # An image with many boxes can exceed the size of a part, so it is not copied.
            return parts[0]
        arrays = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in COLUMNS
            if getattr(parts[0], name) is not None
        }
        for name in (f"{level}_offsets" for level in RAGGED_LEVELS):
            counts = (getattr(part, name)[1:] - getattr(part, name)[:-1] for part in parts)
            arrays[name] = np.concatenate([[0], *counts]).cumsum(dtype=np.int64)
        return cls(
            image_ids=tuple(key for part in parts for key in part.image_ids),
            file_names=tuple(name for part in parts for name in part.file_names),
            **arrays,
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for name in COLUMNS if (array := getattr(self, name)) is not None)

    def __len__(self) -> int:
        return len(self.image_ids)

    def arrays(self) -> dict[str, Array]:
        """Return every array that this part has, including the offsets, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def images_of(self, level: str) -> NDArray[np.int64]:
        """Return the image index of each row of `level`: `gt_box`, `gt_relation`, `object` or `pair`."""
        return np.repeat(np.arange(len(self)), np.diff(getattr(self, f"{level}_offsets")))

    def slice(self, start: int, stop: int) -> Self:
        """Return the images from `start` up to, but not including, `stop`. The arrays are views."""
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
        """Return a part with only the images at these indices."""
        return Part.join([self.slice(row, row + 1) for row in images])
