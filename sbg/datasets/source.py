"""What a format's reader is given and what it returns."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sbg.datasets.scene import Scene
from sbg.errors import UserError
from sbg.limits import MAX_BOXES_PER_IMAGE, MAX_PICTURE_PIXELS


class Source:
    """Where a data set lies: `path` is its folder or one of its files, `images` a folder of pictures."""

    def __init__(self, path: Path, images: Path | None = None) -> None:
        self.path = path
        self.folder = path if path.is_dir() else path.parent
        self.found_a_picture = False
        self._roots = [images] if images else [self.folder / "images", self.folder]
        self._picture_folders: dict[tuple[str, ...], list[Path]] = {}

    def find(self, *patterns: str) -> Path | None:
        """The file that the user named if it fits a pattern, else the folder's first match."""
        if self.path != self.folder and any(map(self.path.match, patterns)):
            return self.path
        matches = (path for pattern in patterns for path in sorted(self.folder.glob(pattern)))
        # macOS leaves `._name` files in archives.
        return next((path for path in matches if not path.name.startswith(".")), None)

    def require(self, what: str, *patterns: str) -> Path:
        if path := self.find(*patterns):
            return path
        raise UserError(f"{self.folder}: {what} is missing; put {patterns[0]} there")

    def picture(self, file_name: str, *subfolders: str) -> Path:
        """Where the picture is, or else where it is expected. `subfolders` are searched first."""
        if subfolders not in self._picture_folders:
            folders = [root / name for name in (*subfolders, "") for root in self._roots]
            self._picture_folders[subfolders] = [folder for folder in folders if folder.is_dir()]
        candidates = [folder / file_name for folder in self._picture_folders[subfolders]]
        found = next((path for path in candidates if path.is_file()), None)
        self.found_a_picture |= found is not None
        return found or candidates[0]


@dataclass(frozen=True)
class Annotations:
    """A data set as its files have it: boxes not yet clamped, images without relations included.

    Attributes:
        splits: those that the files define. Images of a data set without any are all under `train`.
        withheld: images that belong to no split unless a split file names them.
    """

    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    splits: dict[str, list[Scene]]
    repairs: Counter[str] = field(default_factory=Counter)
    withheld: list[Scene] = field(default_factory=list)


@dataclass(frozen=True)
class SceneBuilder:
    """Makes the scenes of the file `path` and refuses those that break the rules of `Scene`.

    Attributes:
        first_id: the file's number for the first class and the first predicate.
    """

    path: Path
    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    first_id: int = 1

    def build(
        self,
        image_id: str,
        file_name: str,
        size: tuple[int, int],
        boxes: ArrayLike,
        labels: ArrayLike,
        relations: ArrayLike,
        picture: Path,
    ) -> Scene:
        place = f"{self.path}: image {file_name!r}"
        boxes = np.array(boxes, np.float32).reshape(-1, 4)
        labels = np.array(labels, np.int64).reshape(-1)
        relations = np.array(relations, np.int64).reshape(-1, 3)
        if size[0] * size[1] > MAX_PICTURE_PIXELS:
            raise UserError(f"{place} is over the limit of {MAX_PICTURE_PIXELS:,} pixels; shrink or tile it")
        if len(boxes) > MAX_BOXES_PER_IMAGE:
            raise UserError(
                f"{place} has {len(boxes):,} boxes, over the limit of {MAX_BOXES_PER_IMAGE:,}; "
                "cut it into tiles"
            )
        if len(labels) != len(boxes):
            raise UserError(f"{place} has {len(boxes)} boxes but {len(labels)} classes; give each box one")
        _check_range(place, "class", labels, self.first_id, len(self.classes) - 1)
        _check_range(place, "predicate", relations[:, 2], self.first_id, len(self.predicates) - 1)
        _check_range(place, "box", relations[:, :2], 0, len(boxes))
        if self.first_id == 0:
            labels += 1
            relations[:, 2] += 1
        return Scene(image_id, file_name, *size, boxes, labels, relations, picture)


def corners(boxes: ArrayLike) -> NDArray[np.float64]:
    """(N, 4) x, y, width, height as x1, y1, x2, y2. A box drawn backwards has a negative size."""
    boxes = np.array(boxes, np.float64).reshape(-1, 4)
    start, end = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
    return np.hstack([np.minimum(start, end), np.maximum(start, end)])


def _check_range(place: str, what: str, ids: NDArray[np.int64], first: int, count: int) -> None:
    if len(unknown := ids[(ids < first) | (ids >= first + count)]):
        raise UserError(
            f"{place} refers to the unknown {what} {unknown[0]} (there are {count}, counted from {first}); "
            "mend or remove that entry"
        )
