"""What a format's reader is given and what it returns."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sbg.boxes import BoxFormat, to_corners
from sbg.conventions import BoxCheck, option
from sbg.datasets.contents import SUFFIXES, Contents, contents_of
from sbg.datasets.records import read_json, read_records
from sbg.datasets.scene import SPLITS, Scene, Splits
from sbg.errors import UserError
from sbg.limits import MAX_BOXES_PER_IMAGE, MAX_IMAGE_PIXELS
from sbg.settings import DataSettings, Size

_SPLIT_WORDS = {
    "train": "train|training|trainset|trainval",
    "val": "val|valid|validation|valset|eval|dev",
    "test": "test|testing|testset|testdev",
}
_OWN_WORDS = {split: (split,) for split in SPLITS}


def any_case(pattern: str) -> str:
    """A glob pattern that matches in upper and lower case."""
    return re.sub("[A-Za-z]", lambda letter: f"[{letter[0].lower()}{letter[0].upper()}]", pattern)


def split_in(name: str) -> str | None:
    """The split that a file's or folder's name speaks of, as in `instances_val2017` or `myTest`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub("(?i)test[-_]dev", "test", name))
    named = (
        split
        for word in reversed(words)
        for split, own in _SPLIT_WORDS.items()
        if re.fullmatch(own, word.lower())
    )
    return next(named, None)


class Source:
    """Where a data set lies, and which of its files have been read.

    Attributes:
        path: its folder or one of its files.
        measured_sizes: what `corrected_sizes` found in the image files, if it looked.
    """

    def __init__(self, data: DataSettings) -> None:
        self.data, self.path = data, data.path
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self.found_an_image = False
        self.files: list[Path] = []
        self.measured_sizes: dict[str, Size] | None = None
        self._contents: dict[Path, Contents] = {}
        self._files_at: dict[int, list[Path]] = {}
        self._roots = [data.images] if data.images else [self.folder / "images", self.folder]
        self._image_folders: dict[tuple[str, ...], list[Path]] = {}

    def glob(self, pattern: str) -> list[Path]:
        """The folder's files that match in any case, those in the pattern's own case first."""
        matches = sorted(
            self.folder.glob(any_case(pattern)), key=lambda path: (not path.match(pattern), path)
        )
        # macOS leaves `._name` files in archives, and editors leave hidden folders of copies.
        return [
            path
            for path in matches
            if path.is_file()
            and not any(re.match(r"\.[^.]", part) for part in path.relative_to(self.folder).parts)
        ]

    def find(self, *patterns: str) -> Path | None:
        """The file that the user named if it fits a pattern, else the folder's first match."""
        if self.path != self.folder and any(self.path.match(any_case(pattern)) for pattern in patterns):
            return self.path
        return next((path for pattern in patterns for path in self.glob(pattern)), None)

    def files_at(self, depth: int) -> list[Path]:
        """The JSON and h5 files that lie `depth` folders down."""
        if depth not in self._files_at:
            found = (path for suffix in SUFFIXES for path in self.glob("*/" * depth + f"*{suffix}"))
            self._files_at[depth] = sorted(found)
        return self._files_at[depth]

    def contents(self, path: Path) -> Contents:
        if path not in self._contents:
            self._contents[path] = contents_of(path)
        return self._contents[path]

    def holding(self, *contents: Contents) -> list[Path]:
        """The file that the user named if it holds one of `contents`, else the nearest files that do."""
        if self.path != self.folder and self.contents(self.path) in contents:
            return [self.path]
        found = (self._holding_at(depth, *contents) for depth in self._depths)
        return next(filter(None, found), [])

    def annotation_file(self, usual: str, *contents: Contents) -> Path:
        """The one file that holds the annotations. Else one that may be too damaged to tell."""
        found = self.holding(*contents)
        if len(found) > 1:
            raise self.ambiguity("the annotations", found, "name the file itself")
        found = found or self.glob(usual) or self.holding(Contents.DAMAGED)
        return found[0] if found else self.require("the annotation file", usual)

    def companion(self, what: str, contents: Contents, *usual: str) -> Path:
        """The file with one of the `usual` names, or else the one that holds `contents`."""
        found = [path] if (path := self.find(*usual)) else self.holding(contents)
        if len(found) > 1:
            raise self.ambiguity(what, found, f"call the right one {usual[0]}")
        return found[0] if found else self.require(what, *usual)

    def by_split(
        self, contents: Contents, *usual: str, words: Mapping[str, Sequence[str]] = _OWN_WORDS
    ) -> dict[str, Path]:
        """The file of each split that has one. A lone file whose name speaks of no split is train.

        Args:
            usual: patterns with `{}` for the split. Such a file is read even if it is too damaged to tell.
            words: the splits to look for, each with what may stand for it in those patterns.
        """
        fitting = [path for depth in self._depths for path in self._holding_at(depth, contents)]
        if len({path.parent for path in fitting}) == 1 and fitting[0].parent != self.folder:
            usual = (*usual, *(f"*/{each}" for each in usual))  # All lie in one, such as `annotations/`.
        usual_files = {
            split: path
            for split in words
            if (path := self.find(*(each.format(name) for name in words[split] for each in usual)))
        }
        named = self.path if self.path != self.folder and self.contents(self.path) is contents else None
        if named and not self.split_of(named):
            return {"train": named}
        if named in usual_files.values():  # Who names one of the usual files means those alone.
            return usual_files
        found = {}
        for split in words:
            own = [path for path in fitting if self.split_of(path) == split]
            own = [named] if named in own else sorted(own, key=lambda path: path != usual_files.get(split))
            if len(own) > 1:
                raise UserError(
                    f"{own[1]}: it looks like a {split} split, as {own[0].relative_to(self.folder)} does; "
                    "merge the two, move one away, or name the one to use"
                )
            if path := own[0] if own else usual_files.get(split):
                found[split] = path
        return found or {"train": self.annotation_file(usual[0].format("train"), contents)}

    def ambiguity(self, what: str, paths: Sequence[Path], fix: str) -> UserError:
        listed = ", ".join(str(path.relative_to(self.folder)) for path in paths[:4]) + ", ..." * (
            len(paths) > 4
        )
        return UserError(f"{self.folder}: which file holds {what}? Found {listed}; {fix}")

    def split_of(self, path: Path) -> str | None:
        """The split that a file's name speaks of, or else that of a folder on the way to it."""
        return next(filter(None, map(split_in, reversed(path.relative_to(self.folder).parts))), None)

    def note(self, path: Path) -> Path:
        """Count `path` among the files that were read."""
        self.files.append(path)
        return path

    def read_json(self, path: Path, schema: Any) -> Any:
        return read_json(self.note(path), schema)

    def read_records(self, path: Path, schema: Any) -> Iterator[Any]:
        return read_records(self.note(path), schema)

    def require(self, what: str, *patterns: str) -> Path:
        if path := self.find(*patterns):
            return path
        raise UserError(f"{self.folder}: {what} is missing; put {patterns[0]} there")

    def image_path(self, file_name: str, *subfolders: str) -> Path:
        """Where the image is, or else where it is expected. `subfolders` are searched first."""
        if subfolders not in self._image_folders:
            folders = [root / name for name in (*subfolders, "") for root in self._roots]
            self._image_folders[subfolders] = [folder for folder in folders if folder.is_dir()]
        candidates = [folder / file_name for folder in self._image_folders[subfolders]]
        found = next((path for path in candidates if path.is_file()), None)
        self.found_an_image |= found is not None
        return found or candidates[0]

    @property
    def _depths(self) -> range:
        """A file that was named may lie anywhere, as in a home folder, so only its neighbours count."""
        return range(2 if self.path == self.folder else 1)

    def _holding_at(self, depth: int, *contents: Contents) -> list[Path]:
        return [path for path in self.files_at(depth) if self.contents(path) in contents]


@dataclass(frozen=True)
class Annotations:
    """A data set as its files have it: boxes not yet clamped, images without relations included.

    Attributes:
        splits: those that the files define. Images of a data set without any are all under `train`.
        withheld: images that belong to no split unless a split file names them.
        is_public: whether it is a published data set, whose boxes refer to raw pixel order.
    """

    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    splits: Splits
    repairs: Counter[str] = field(default_factory=Counter)
    withheld: list[Scene] = field(default_factory=list)
    is_public: bool = False

    def merge_repeats(self, *splits: str) -> None:
        """Keep only the first of the equal relations of each image in `splits`."""
        for scenes in (self.splits.get(split, []) for split in splits):
            for position, scene in enumerate(scenes):
                firsts = np.sort(np.unique(scene.relations, axis=0, return_index=True)[1])
                self.repairs["repeated relations: merged"] += len(scene.relations) - len(firsts)
                scenes[position] = replace(scene, relations=scene.relations[firsts])


class SceneBuilder:
    """Makes the scenes of the file `path` and refuses those that break the rules of `Scene`.

    Args:
        box_format, first_class, first_predicate: how the file writes them, unless the settings say otherwise.
            A first number of None is for labels that the reader has numbered from 1 itself.
    """

    def __init__(
        self,
        source: Source,
        path: Path,
        classes: tuple[str, ...],
        predicates: tuple[str, ...],
        box_format: BoxFormat = "xyxy",
        first_class: int | None = None,
        first_predicate: int | None = None,
    ) -> None:
        self.path, self.classes, self.predicates = path, classes, predicates
        self._box_check = BoxCheck(source.data.box_format, box_format)
        self._box_format = source.data.box_format or box_format
        self._first_numbers = {
            what: usual if usual is None or declared is None else declared
            for what, usual, declared in (
                ("class", first_class, source.data.first_class),
                ("predicate", first_predicate, source.data.first_predicate),
            )
        }

    def checked(self, scenes: list[Scene], boxes_path: Path | None = None) -> list[Scene]:
        """All the scenes of the file, once their boxes are seen to be written as they were read.

        Args:
            boxes_path: the file with the boxes, if that is another.
        """
        if scenes:
            sizes = np.array([(scene.width, scene.height) for scene in scenes])
            counts = [len(scene.boxes) for scene in scenes]
            self._box_check.add(
                np.concatenate([scene.boxes for scene in scenes]), sizes.repeat(counts, axis=0)
            )
        if problem := self._box_check.problem():
            raise UserError(f"{boxes_path or self.path}: {problem}")
        return scenes

    def build(
        self,
        image_id: str,
        file_name: str,
        size: tuple[int, int],
        boxes: ArrayLike,
        labels: ArrayLike,
        relations: ArrayLike,
        image_path: Path,
    ) -> Scene:
        place = f"{self.path}: image {file_name!r}"
        boxes = to_corners(np.array(boxes, np.float64).reshape(-1, 4), self._box_format, size)
        if self._box_format == "xywh":  # A box that was drawn backwards has a negative size.
            boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        labels = np.array(labels, np.int64).reshape(-1)
        relations = np.array(relations, np.int64).reshape(-1, 3)
        if size[0] * size[1] > MAX_IMAGE_PIXELS:
            raise UserError(f"{place} is over the limit of {MAX_IMAGE_PIXELS:,} pixels; shrink or tile it")
        if len(boxes) > MAX_BOXES_PER_IMAGE:
            raise UserError(
                f"{place} has {len(boxes):,} boxes, over the limit of {MAX_BOXES_PER_IMAGE:,}; "
                "cut it into tiles"
            )
        if len(labels) != len(boxes):
            raise UserError(f"{place} has {len(boxes)} boxes but {len(labels)} classes; give each box one")
        labels = self._from_one(place, "class", labels, len(self.classes) - 1)
        relations[:, 2] = self._from_one(place, "predicate", relations[:, 2], len(self.predicates) - 1)
        _check_range(place, "box", relations[:, :2], 0, len(boxes))
        return Scene(
            image_id, file_name, *size, boxes.astype(np.float32), labels, relations, image_path, self.path
        )

    def _from_one(self, place: str, what: str, ids: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        first = self._first_numbers[what]
        if first is None:
            return ids
        _check_range(place, what, ids, first, count, f", or say {option(f'first_{what}', 1 - first)}")
        return ids + (1 - first)


def _check_range(
    place: str, what: str, ids: NDArray[np.int64], first: int, count: int, hint: str = ""
) -> None:
    if len(unknown := ids[(ids < first) | (ids >= first + count)]):
        raise UserError(
            f"{place} refers to the unknown {what} {unknown[0]} (there are {count}, counted from {first}); "
            f"fix or remove that entry{hint}"
        )
