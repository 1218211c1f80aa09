"""Noticing that a data set's files have changed, without reading them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from sbg.core.digests import digest
from sbg.datasets import Dataset
from sbg.datasets.contents import Contents
from sbg.datasets.source import Source
from sbg.settings import DataSettings

Stamp = tuple[int, int, int, int]
"""A file's ctime, mtime, size and inode. The ctime is included because no program can set it."""

_ABSENT = (0, 0, 0, 0)


class Stamps(BaseModel):
    """The stamps of all the files that affect a data set.

    Attributes:
        read: The stamps of the files that were read.
        nearby: The stamps of the other JSON and h5 files near them. After an edit, a reader might choose one
            of these files instead.
        image_folders: For each folder that was searched for images, a digest of the stamps of its images.
        newest: The time of the last change to a file that was read, in nanoseconds.
    """

    read: dict[str, Stamp]
    nearby: dict[str, Stamp]
    image_suffixes: list[str]
    image_folders: dict[str, str]
    newest: int

    @classmethod
    def take(cls, data: DataSettings, dataset: Dataset) -> Self:
        read = {str(path): stamp_of(path) for path in (*dataset.files, data.image_digests) if path}
        suffixes = sorted(dataset.image_suffixes)
        folders = {str(folder): _image_stamps(folder, suffixes) for folder in dataset.image_folders}
        times = (max(stamp[:2]) for stamps in (read, *folders.values()) for stamp in stamps.values())
        return cls(
            read=read,
            nearby={
                str(path): stamp_of(path) for path in Source(data).nearby_files() if str(path) not in read
            },
            image_suffixes=suffixes,
            image_folders={folder: digest(stamps) for folder, stamps in folders.items()},
            newest=max(times, default=0),
        )

    def are_up_to_date(self, data: DataSettings) -> bool:
        """Return whether loading the data set again would give the same data as before."""
        return (
            all(stamp_of(Path(path)) == stamp for path, stamp in self.read.items())
            and not any(self._new_candidate_files(Source(data)))
            and all(
                digest(_image_stamps(Path(folder), self.image_suffixes)) == recorded
                for folder, recorded in self.image_folders.items()
            )
        )

    def _new_candidate_files(self, source: Source) -> Iterator[Path]:
        """Yield the new or changed files nearby that a reader might take for part of the data set.

        Other changes are ignored, because a project may lie in the data set's folder, and the project's own
        JSON files change all the time.
        """
        names = {Path(path).name for path in self.read}
        for path in source.nearby_files():
            is_changed = str(path) not in self.read and self.nearby.get(str(path)) != stamp_of(path)
            if is_changed and (path.name in names or source.contents(path) is not Contents.UNKNOWN):
                yield path


def stamp_of(path: Path | os.DirEntry) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return _ABSENT
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def _image_stamps(folder: Path, suffixes: list[str]) -> dict[str, Stamp]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        endings = tuple(suffixes)
        return {entry.name: stamp_of(entry) for entry in entries if entry.name.lower().endswith(endings)}
    return {}
