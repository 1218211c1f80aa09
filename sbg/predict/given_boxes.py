"""The `--boxes` file: a user's own boxes for each image, with or without labels and scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import StrictInt

from sbg.core.boxes import BoxFormat, to_corners
from sbg.core.conventions import BoxCheck, option, require_choice
from sbg.core.errors import UserError
from sbg.core.limits import MAX_BOXES_PER_IMAGE, MAX_IMAGE_PIXELS
from sbg.datasets.records import Box, FileName, Name, Side, read_json
from sbg.overlap.paths import PathIndex
from sbg.predict.labels import Label

_WRITE_CORNERS = (
    f"write boxes as x1, y1, x2, y2, or name another format, as in {option('box_format', 'xywh')}"
)


def checked_boxes(boxes: NDArray, size: tuple[int, int], box_format: BoxFormat | None) -> NDArray[np.float64]:
    """Check one image's boxes against `box_format`, and return them as (N, 4) corners in pixels."""
    if boxes.dtype.kind not in "iuf" or boxes.shape[-1:] not in ((4,), (0,)) or not np.isfinite(boxes).all():
        raise UserError(
            f"the boxes have type {boxes.dtype} and shape {boxes.shape}; give finite numbers of shape (N, 4)"
        )
    if boxes.size > 4 * MAX_BOXES_PER_IMAGE:
        raise UserError(
            f"the image has {boxes.size // 4:,} boxes, but the limit is {MAX_BOXES_PER_IMAGE:,} boxes; "
            "keep only the best boxes"
        )
    check = BoxCheck(box_format)
    corners = to_corners(boxes.astype(np.float64).reshape(-1, 4), box_format or "xyxy", size)
    check.add(corners, np.array(size))
    if problem := check.problem():
        raise UserError(problem)
    if (corners[:, 2:] < corners[:, :2] - 1).any():
        raise UserError(f"a box has x2 < x1 or y2 < y1; {_WRITE_CORNERS}")
    return corners


def checked_size(size: NDArray) -> tuple[int, int]:
    if size.shape != (2,) or size.dtype.kind not in "iuf" or not (size >= 1).all() or (size % 1).any():
        raise UserError(f"the size is {size.tolist()}; give the width and the height as two whole numbers")
    if float(size[0]) * float(size[1]) > MAX_IMAGE_PIXELS:
        raise UserError(f"the size {size.tolist()} is over the limit of {MAX_IMAGE_PIXELS:,} pixels")
    return int(size[0]), int(size[1])


def checked_scores(scores: NDArray, count: int | None) -> NDArray[np.float32]:
    """Check that there is one score from 0 to 1 for each of `count` boxes, and return them as float32."""
    if scores.shape != (count,):
        raise UserError(f"there are {count or 0} boxes but {scores.size} scores; give one score for each box")
    if scores.dtype.kind not in "iuf" or not ((scores >= 0) & (scores <= 1)).all():
        raise UserError("a box's score is not a number from 0 to 1; give probabilities, or no scores")
    return scores.astype(np.float32)


def checked_labels(
    owner: str, labels: Sequence[int | str], classes: tuple[str, ...], first_class: int
) -> list[Label]:
    """Turn class names, and numbers counted from `first_class`, into classes counted from 1.

    A name that is not a class stays a name.

    Raises:
        UserError: if a number is not a class. The message begins with `owner`.
    """
    known = _classes_by_label(classes, first_class)
    for label in labels:
        if label not in known and not (isinstance(label, str) and any(map(str.isalpha, label))):
            raise UserError(
                f"{owner} has the unknown label {label!r}; use a name, such as {classes[1]!r}, "
                f"or a number from {first_class} to {first_class + len(classes) - 2}. "
                f"If your class numbers start at {1 - first_class}, "
                f"give {option('first_class', 1 - first_class)}"
            )
    return [known.get(label, label) for label in labels]


@lru_cache(maxsize=1)
def _classes_by_label(classes: tuple[str, ...], first_class: int) -> dict[int | str, int]:
    """Map every name and number to its class. If a name looks like a number, the name wins."""
    numbers = dict(enumerate(range(1, len(classes)), first_class))
    names = {classes[index]: index for index in numbers.values()}
    return {key: index for number, index in numbers.items() for key in (number, str(number))} | names


@dataclass
class _Entry:
    boxes: list[Box]
    labels: list[StrictInt | Name] | None = None
    scores: list[float] | None = None
    width: Side | None = None
    height: Side | None = None


@dataclass(frozen=True)
class BoxesFile:
    """The entries of a `--boxes` file.

    The key of an entry is an image's file name, or the end of its path where file names repeat.
    """

    path: Path
    entries: dict[str, _Entry]
    box_format: BoxFormat | None = None
    first_class: int = 1

    @classmethod
    def read(cls, path: Path | str, box_format: BoxFormat | None = None, first_class: int = 1) -> Self:
        require_choice("box_format", box_format, get_args(BoxFormat))
        path = Path(path)
        entries = read_json(path, dict[FileName, _Entry])
        for name, entry in entries.items():
            if len(entry.boxes) > MAX_BOXES_PER_IMAGE:
                raise UserError(
                    f"{path}: {name!r} has {len(entry.boxes):,} boxes, "
                    f"over the limit of {MAX_BOXES_PER_IMAGE:,}; keep only the best boxes"
                )
            if entry.labels is not None and len(entry.labels) != len(entry.boxes):
                raise UserError(
                    f"{path}: {name!r} has {len(entry.boxes)} boxes but {len(entry.labels)} labels; "
                    "give one label for each box, or leave `labels` out"
                )
            if entry.scores is not None:
                try:
                    checked_scores(np.array(entry.scores), len(entry.boxes))
                except UserError as error:
                    raise UserError(f"{path}: {name!r}: {error}") from None
            for row, (x1, y1, x2, y2) in enumerate(
                to_corners(np.reshape(entry.boxes, (-1, 4)), box_format or "xyxy", (1, 1))
            ):
                if x2 <= x1 or y2 <= y1:
                    raise UserError(f"{path}: box {row} of {name!r} has no area; {_WRITE_CORNERS}")
        # The boxes of all entries that give a size are checked together here. Each image's boxes are checked
        # again when the image is opened.
        check = BoxCheck(box_format)
        for entry in entries.values():
            if entry.width and entry.height:
                size = np.array([entry.width, entry.height])
                check.add(to_corners(np.reshape(entry.boxes, (-1, 4)), box_format or "xyxy", size), size)
        if problem := check.problem():
            raise UserError(f"{path}: {problem}")
        return cls(
            path, {Path(name).as_posix(): entry for name, entry in entries.items()}, box_format, first_class
        )

    @property
    def has_labels(self) -> bool:
        return all(entry.labels is not None or not entry.boxes for entry in self.entries.values())

    def key_of(self, image_path: Path) -> str:
        if key := self._find(image_path):
            return key
        raise UserError(
            f"{image_path}: {self.path} has no entry {image_path.name!r}; add the image's boxes to that file"
        )

    def require_distinct(self, image_paths: Sequence[Path]) -> None:
        """Refuse an entry whose name fits several of the images."""
        image_by_key: dict[str, Path] = {}
        for path in image_paths:
            if (key := self._find(path)) and image_by_key.setdefault(key, path) != path:
                raise UserError(
                    f"{self.path}: the name {key!r} fits several images, "
                    f"such as {image_by_key[key]} and {path}; "
                    "give each image its own entry, with the image's folder in the name"
                )

    def _find(self, image_path: Path) -> str | None:
        keys, index = self._index
        rows = index.find(image_path.absolute().as_posix())
        return keys[rows[0]] if len(rows) == 1 else None

    @cached_property
    def _index(self) -> tuple[list[str], PathIndex]:
        return list(self.entries), PathIndex(enumerate(self.entries))

    def size(self, key: str) -> tuple[int, int]:
        """Return the width and the height that the entry `key` states, for a prediction without the image."""
        entry = self.entries[key]
        if not (entry.width and entry.height):
            raise UserError(
                f"{self.path}: {key!r} has no `width` and `height`; add them, or name the image file"
            )
        return checked_size(np.array([entry.width, entry.height]))

    def boxes(self, key: str, size: tuple[int, int]) -> NDArray[np.float64]:
        """Check that the entry `key` fits an upright image of `size`, and return its boxes as corners."""
        entry = self.entries[key]
        width, height = size
        if (entry.width or width, entry.height or height) != size:
            raise UserError(
                f"{self.path}: {key!r} is given as {entry.width}×{entry.height}, "
                f"but the upright image is {width}×{height}; "
                "give the size and the boxes in the pixels of the upright image"
            )
        try:
            corners = checked_boxes(np.array(entry.boxes), size, self.box_format)
        except UserError as error:
            raise UserError(f"{self.path}: {key!r}: {error}") from None
        for row, (x1, y1, x2, y2) in enumerate(corners):
            if x1 >= width - 1 or y1 >= height - 1 or x2 <= 0 or y2 <= 0:
                raise UserError(
                    f"{self.path}: box {row} of {key!r} lies outside the {width}×{height} image; "
                    "correct or remove that box"
                )
        return corners

    def labels(self, classes: tuple[str, ...]) -> dict[str, list[Label]]:
        """Return the `checked_labels` of each entry that has labels, by key."""
        return {
            key: checked_labels(f"{self.path}: {key!r}", entry.labels or [], classes, self.first_class)
            for key, entry in self.entries.items()
            if entry.labels is not None or not entry.boxes
        }
