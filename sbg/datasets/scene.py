"""The one in-memory form that every annotation format is read into."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BACKGROUND = "__background__"


@dataclass(frozen=True)
class Scene:
    """One annotated image.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2 in the picture's raw pixels, clamped to it. A box without area
            stays in the ground truth, but no model sees it.
        labels: (N,) classes, from 1.
        relations: (R, 3) subject, object (rows of `boxes`) and predicate, from 1. Rows may repeat.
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

    @property
    def visible_rows(self) -> NDArray[np.int64]:
        """The rows of `boxes` that have an area."""
        return np.flatnonzero((self.boxes[:, 2:] > self.boxes[:, :2]).all(axis=1))


@dataclass(frozen=True)
class Dataset:
    """Scenes by split (`train`, `val`, `test`). Both vocabularies have the background at index 0."""

    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    splits: dict[str, list[Scene]]
    repairs: Counter[str] = field(default_factory=Counter)
