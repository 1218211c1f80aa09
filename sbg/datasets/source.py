"""Finding the files of a data set."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sbg.core.errors import UserError
from sbg.datasets.contents import SUFFIXES, Contents, contents_of
from sbg.datasets.records import read_json, read_records
from sbg.datasets.scene import SPLITS
from sbg.datasets.split_names import splits_in
from sbg.settings import DataSettings, Size

_DEFAULT_SPLIT_WORDS = {split: (split,) for split in SPLITS}


def any_case(pattern: str) -> str:
    """Return a version of a glob pattern that ignores case."""
    return re.sub("[A-Za-z]", lambda letter: f"[{letter[0].lower()}{letter[0].upper()}]", pattern)


class Source:
    """The location of a data set, and a record of which of its files have been read.

    Attributes:
        path: the data set's folder, or one of its files.
        measured_sizes: the sizes that `corrected_sizes` corrected, or None if it measured no images.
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
        self._sought: set[tuple[tuple[str, ...], str, str]] = set()
        self._image_folders: dict[tuple[str, ...], list[Path]] = {}

    def glob(self, pattern: str) -> list[Path]:
        """Return the folder's files that match `pattern` in any case. Exact matches of case come first."""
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
        """Return the file that the user named if it matches a pattern, or else the folder's first match."""
        if self.path != self.folder and any(self.path.match(any_case(pattern)) for pattern in patterns):
            return self.path
        return next((path for pattern in patterns for path in self.glob(pattern)), None)

    def files_at(self, depth: int) -> list[Path]:
        """Return the JSON and h5 files that are `depth` folders down."""
        if depth not in self._files_at:
            found = (path for suffix in SUFFIXES for path in self.glob("*/" * depth + f"*{suffix}"))
            self._files_at[depth] = sorted(found)
        return self._files_at[depth]

    def contents(self, path: Path) -> Contents:
        if path not in self._contents:
            self._contents[path] = contents_of(path)
        return self._contents[path]

    def holding(self, *contents: Contents) -> list[Path]:
        """Return the user's file if it holds one of `contents`, or else the nearest files that do."""
        if self.path != self.folder and self.contents(self.path) in contents:
            return [self.path]
        found = (self._holding_at(depth, *contents) for depth in self._depths)
        return next(filter(None, found), [])

    def annotation_file(self, usual: str, *contents: Contents) -> Path:
        """Return the one file that holds `contents`, and refuse if several do.

        If no file does, return the file with the `usual` name, or else a file that is too damaged to be
        recognised.
        """
        found = self.holding(*contents)
        if len(found) > 1:
            raise self.ambiguity("the annotations", found, "give the right file as the data set")
        found = found or self.glob(usual) or self.holding(Contents.DAMAGED)
        return found[0] if found else self.require("the annotation file", usual)

    def companion(self, what: str, contents: Contents, *usual: str) -> Path:
        """Return the file that has one of the `usual` names, or else the one that holds `contents`."""
        found = [path] if (path := self.find(*usual)) else self.holding(contents)
        if len(found) > 1:
            raise self.ambiguity(what, found, f"rename the right one to {usual[0]}")
        return found[0] if found else self.require(what, *usual)

    def by_split(
        self, contents: Contents, *usual: str, words: Mapping[str, Sequence[str]] = _DEFAULT_SPLIT_WORDS
    ) -> dict[str, Path]:
        """Return the annotation file of each split that has one.

        A single file whose name mentions no split is taken as train.

        Args:
            usual: the usual file names, as patterns with `{}` for the split. A file with such a name is read
                even if it is too damaged to be recognised.
            words: the splits to look for, each with the words that may replace `{}` in those patterns.
        """
        fitting = [path for depth in self._depths for path in self._holding_at(depth, contents)]
        if len({path.parent for path in fitting}) == 1 and fitting[0].parent != self.folder:
            # All the files are in one subfolder, such as `annotations/`.
            usual = (*usual, *(f"*/{pattern}" for pattern in usual))
        usual_files = {
            split: path
            for split in words
            if (path := self.find(*(pattern.format(name) for name in words[split] for pattern in usual)))
        }
        named = self.path if self.path != self.folder and self.contents(self.path) is contents else None
        if named and not self._split_of(named, fitting):
            return {"train": named}
        if named in usual_files.values():  # A user who names a usual file means only the usual files.
            return usual_files
        found, file_splits = {}, {path: self._split_of(path, fitting) for path in fitting}
        for split in words:
            candidates = [path for path in fitting if file_splits[path] == split]
            candidates = (
                [named]
                if named in candidates
                else sorted(candidates, key=lambda path: path != usual_files.get(split))
            )
            if len(candidates) > 1:
                raise UserError(
                    f"{candidates[1]}: this file looks like a {split} split, "
                    f"and so does {candidates[0].relative_to(self.folder)}; "
                    "merge the two files, move one away, or give the right file as the data set"
                )
            if path := candidates[0] if candidates else usual_files.get(split):
                found[split] = path
        return found or {"train": self.annotation_file(usual[0].format("train"), contents)}

    def ambiguity(self, what: str, paths: Sequence[Path], fix: str) -> UserError:
        """Return the error for several `paths` that could each hold `what`."""
        listed = ", ".join(str(path.relative_to(self.folder)) for path in paths[:4]) + ", ..." * (
            len(paths) > 4
        )
        return UserError(f"{self.folder}: several files could hold {what}: {listed}; {fix}")

    def splits_of(self, path: Path, neighbours: Sequence[Path] = ()) -> list[str]:
        """Return the splits that a file's name mentions, or else those that a folder above it mentions."""
        names = [other.name for other in neighbours]
        folders = reversed(path.relative_to(self.folder).parts[:-1])
        return splits_in(path.name, names) or next(filter(None, map(splits_in, folders)), [])

    def _split_of(self, path: Path, neighbours: Sequence[Path]) -> str | None:
        splits = self.splits_of(path, neighbours)
        # A split file replaces the data set's own split, so with one the choice does not matter.
        if len(splits) > 1 and not self.data.splits:
            raise UserError(
                f"{path}: the name mentions both {splits[0]} and {splits[1]}, so the split is not clear; "
                "rename the file so that it names one split, or list the images of each split with --splits"
            )
        return splits[-1] if splits else None

    def note(self, path: Path) -> Path:
        """Record that `path` was read, and return it."""
        self.files.append(path)
        return path

    def read_json(self, path: Path, schema: Any) -> Any:
        return read_json(self.note(path), schema)

    def read_records(self, path: Path, schema: Any) -> Iterator[Any]:
        return read_records(self.note(path), schema)

    def require(self, what: str, *patterns: str) -> Path:
        """Return the file that `find` gives for `patterns`, and refuse if there is none."""
        if path := self.find(*patterns):
            return path
        raise UserError(f"{self.folder}: {what} is missing; put {patterns[0]} there")

    def image_path(self, file_name: str, *subfolders: str) -> Path:
        """Return the image's path, or its expected path if it is missing. `subfolders` are tried first."""
        if subfolders not in self._image_folders:
            folders = [root / name for name in (*subfolders, "") for root in self._roots]
            self._image_folders[subfolders] = [folder for folder in folders if folder.is_dir()]
        parent, _, base_name = file_name.rpartition("/")
        self._sought.add(
            (subfolders, parent, base_name[base_name.rfind(".") :].lower() if "." in base_name else "")
        )
        candidates = [folder / file_name for folder in self._image_folders[subfolders]]
        found = next((path for path in candidates if path.is_file()), None)
        self.found_an_image |= found is not None
        return found or candidates[0]

    def image_places(self) -> tuple[frozenset[Path], frozenset[str]]:
        """Return every folder that was searched for images, even absent ones, and the images' suffixes."""
        folders = {
            root / name / parent
            for subfolders, parent, _ in self._sought
            for name in (*subfolders, "")
            for root in self._roots
        }
        return frozenset(folders), frozenset(suffix for *_, suffix in self._sought)

    def nearby_files(self) -> list[Path]:
        """Return the JSON and h5 files that a reader may choose from."""
        return [path for depth in self._depths for path in self.files_at(depth)]

    @property
    def _depths(self) -> range:
        """The folder depths to search.

        A file that the user named may be anywhere, even in a home folder, so only its own folder is searched.
        """
        return range(2 if self.path == self.folder else 1)

    def _holding_at(self, depth: int, *contents: Contents) -> list[Path]:
        return [path for path in self.files_at(depth) if self.contents(path) in contents]
