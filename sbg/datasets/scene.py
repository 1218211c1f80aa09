"""The one in-memory form that every annotation format is read into."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

BACKGROUND = "__background__"
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Scene:
    """One annotated image.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2 in the picture's raw pixels, clamped to it. A box without area
            stays in the ground truth, but no model sees it.
        labels: (N,) classes, from 1.
        relations: (R, 3) subject, object (rows of `boxes`) and predicate, from 1. Rows may repeat,
            and a row may join a box to itself: it is ground truth, but never a candidate pair.
        picture: where the picture is expected, or None for a data set without pictures.
    """

    image_id: str
    file_name: str
    width: int
    height: int
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    relations: NDArray[np.int64]
    picture: Path | None = None

    def record_fields(self) -> dict[str, Any]:
        """What `sbg.cache_schema.make_record` needs to know of this image."""
        names = {"image_id": self.image_id, "file_name": self.file_name, "size": (self.width, self.height)}
        return names | {"gt_boxes": self.boxes, "gt_labels": self.labels, "gt_relations": self.relations}

    @property
    def visible_rows(self) -> NDArray[np.int64]:
        """The rows of `boxes` that have an area."""
        return np.flatnonzero((self.boxes[:, 2:] > self.boxes[:, :2]).all(axis=1))


@dataclass(frozen=True)
class Dataset:
    """Scenes by split (`train`, `val`, `test`). Both vocabularies have the background at index 0.

    Attributes:
        repairs: how often each kind of flaw was met, by a phrase that says what became of it.
        seeded_splits: the splits that the data set lacked and that were cut from its training images.
    """

    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    splits: dict[str, list[Scene]]
    repairs: Counter[str] = field(default_factory=Counter)
    seeded_splits: tuple[str, ...] = ()


def fingerprint(scenes: Iterable[Scene]) -> str:
    """A digest of the scenes' order, ids, sizes and annotations. Moving the data set does not change it."""
    digest = hashlib.sha256()
    for scene in scenes:
        counts = (scene.width, scene.height, len(scene.boxes), len(scene.relations))
        digest.update(ascii((scene.image_id, *map(int, counts))).encode())
        digest.update(scene.boxes.astype("<f4").tobytes())
        digest.update(scene.labels.astype("<i8").tobytes())
        digest.update(scene.relations.astype("<i8").tobytes())
    return digest.hexdigest()[:32]
