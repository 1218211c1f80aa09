"""The `--boxes` file: a user's own boxes for each picture, with or without labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import StrictInt

from sbg.datasets.records import Box, FileName, Name, Side, read_json
from sbg.errors import UserError
from sbg.limits import MAX_BOXES_PER_IMAGE


@dataclass
class _Entry:
    boxes: list[Box]
    labels: list[StrictInt | Name] | None = None
    width: Side | None = None
    height: Side | None = None


@dataclass(frozen=True)
class BoxesFile:
    """Entries by a picture's file name, or by as much of the end of its path as tells it apart."""

    path: Path
    entries: dict[str, _Entry]

    @classmethod
    def read(cls, path: Path) -> Self:
        entries = read_json(path, dict[FileName, _Entry])
        for name, entry in entries.items():
            if len(entry.boxes) > MAX_BOXES_PER_IMAGE:
                raise UserError(
                    f"{path}: {name!r} has {len(entry.boxes):,} boxes, over the limit of "
                    f"{MAX_BOXES_PER_IMAGE:,}; keep the best"
                )
            if entry.labels is not None and len(entry.labels) != len(entry.boxes):
                raise UserError(
                    f"{path}: {name!r} has {len(entry.boxes)} boxes but {len(entry.labels)} labels; "
                    "give each box one, or leave `labels` out"
                )
            for row, (x1, y1, x2, y2) in enumerate(entry.boxes):
                if x2 <= x1 or y2 <= y1:
                    raise UserError(f"{path}: box {row} of {name!r} has no area; write it as x1, y1, x2, y2")
        return cls(path, {Path(name).as_posix(): entry for name, entry in entries.items()})

    @property
    def has_labels(self) -> bool:
        return all(entry.labels is not None or not entry.boxes for entry in self.entries.values())

    def key_of(self, picture: Path) -> str:
        parts = picture.absolute().parts
        endings = (Path(*parts[start:]).as_posix() for start in range(len(parts)))
        if key := next((ending for ending in endings if ending in self.entries), None):
            return key
        raise UserError(f"{picture}: {self.path} has no entry {picture.name!r}; add its boxes there")

    def boxes(self, key: str, size: tuple[int, int]) -> list[Box]:
        """The entry's boxes, once they are seen to belong to an upright picture of `size`."""
        entry = self.entries[key]
        width, height = size
        if (entry.width or width, entry.height or height) != size:
            raise UserError(
                f"{self.path}: {key!r} is given as {entry.width}×{entry.height}, but the upright picture is "
                f"{width}×{height}; give the size and the boxes in its pixels"
            )
        if entry.boxes and max(map(max, entry.boxes)) <= 1:
            raise UserError(f"{self.path}: the boxes of {key!r} look like fractions; write them in pixels")
        for row, (x1, y1, x2, y2) in enumerate(entry.boxes):
            if x1 >= width - 1 or y1 >= height - 1 or x2 <= 0 or y2 <= 0:
                raise UserError(
                    f"{self.path}: box {row} of {key!r} lies outside the {width}×{height} picture; "
                    "mend or remove it"
                )
        return entry.boxes

    def labels(self, classes: Sequence[str]) -> dict[str, list[int]]:
        """The classes, from 1, of each entry that has labels. A label is a class's name or its number."""
        numbers = range(1, len(classes))
        known: dict[int | str, int] = {key: number for number in numbers for key in (number, str(number))}
        known.update((classes[number], number) for number in numbers)
        labels = {}
        for key, entry in self.entries.items():
            if entry.labels is None and entry.boxes:
                continue
            if unknown := [label for label in entry.labels or [] if label not in known]:
                raise UserError(
                    f"{self.path}: {key!r} has the unknown label {unknown[0]!r}; "
                    f"use a class name, such as {classes[1]!r}, or a number from 1 to {len(numbers)}"
                )
            labels[key] = [known[label] for label in entry.labels or []]
        return labels
