"""Knowing the images of a data set by their files, also on a machine that does not have the files."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import xxhash

from sbg.datasets.images import thumbnail
from sbg.datasets.records import read_json
from sbg.datasets.scene import Scene, Splits
from sbg.overlap import find_same_images
from sbg.overlap.chance import MOST_COPIES
from sbg.overlap.groups import connected_labels
from sbg.overlap.rule import rows_by_digest

# In levels of 255: how far saving an image again, or resizing it, moves a pixel of its thumbnail.
_RESAVING_ERROR, _RESIZING_ERROR = 5, 24


@dataclass(frozen=True)
class _Digests:
    """Of one image's bytes, and of the picture that they show."""

    file: int = 0
    pixels: int = 0


def file_digest(path: Path | None) -> int:
    """Of all the bytes of a file; 0 if there is no file."""
    if path is None or not path.is_file():
        return 0
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, partial(xxhash.xxh3_64, seed=path.stat().st_size)).intdigest()


class ImageFiles:
    """The digests of a data set's image files. Each file is read once, when it is first asked for.

    Args:
        record: a file with the digests that `sbg init` found. They hold for the images whose files are
            absent or unchanged, so the same images count as copies on every machine.
    """

    def __init__(self, record: Path | None = None) -> None:
        stored = read_json(record, dict[str, tuple[int, int]]) if record and record.is_file() else {}
        self._recorded = {key: _Digests(*digests) for key, digests in stored.items()}
        self._digests: dict[str, _Digests] = {}
        self._present: set[str] = set()

    def record(self) -> str | None:
        """The text of the file `record`; None if no image has a file."""
        lines = [
            f"{json.dumps(key)}: [{digests.file}, {digests.pixels}]"
            for key, digests in sorted(self._digests.items())
            if digests.file
        ]
        return "{\n" + ",\n".join(lines) + "\n}\n" if lines else None

    def differ(self, first: Scene, second: Scene) -> bool:
        """Whether both images have a file, and the two files are not equal."""
        return len({self._of(first).file, self._of(second).file} - {0}) == 2

    def identify(self, splits: Splits) -> Splits:
        """`splits` with each scene's `file_digest` and `pixel_digest`."""
        scenes = [scene for own in splits.values() for scene in own]
        if not any(self._of(scene).file for scene in scenes):
            return splits
        self._separate_placeholders(scenes)
        self._join_pictures(scenes, list(self._links(splits, scenes)))
        return {split: list(map(self._identified, own)) for split, own in splits.items()}

    def _of(self, scene: Scene) -> _Digests:
        if (key := _key(scene)) not in self._digests:
            recorded, found = self._recorded.get(key, _Digests()), file_digest(scene.image_path)
            self._digests[key] = recorded if found in (0, recorded.file) else _Digests(found, found)
            if found:
                self._present.add(key)
        return self._digests[key]

    def _identified(self, scene: Scene) -> Scene:
        digests = self._of(scene)
        is_present = _key(scene) in self._present
        return replace(scene, file_digest=digests.file if is_present else 0, pixel_digest=digests.pixels)

    def _set_pixels(self, scene: Scene, digest: int) -> None:
        self._digests[_key(scene)] = replace(self._of(scene), pixels=digest)

    def _separate_placeholders(self, scenes: list[Scene]) -> None:
        """A file that is blank, or that many different annotations share, is no picture of any of them."""
        for digest, rows in rows_by_digest(self._of(scene).pixels for scene in scenes).items():
            annotations = {scenes[row].annotation_digest for row in rows} if len(rows) > 1 else ()
            is_everywhere = len(annotations) > min(MOST_COPIES, max(2, len(scenes) / 2))
            is_present = _key(scenes[rows[0]]) in self._present
            if len(annotations) > 1 and (
                is_everywhere or (is_present and thumbnail(scenes[rows[0]]) is None)
            ):
                for row in rows:
                    self._set_pixels(scenes[row], digest ^ scenes[row].annotation_digest)

    def _links(self, splits: Splits, scenes: list[Scene]) -> Iterator[tuple[Scene, Scene]]:
        """The scenes that their annotations call the same image, and whose files show the same picture."""
        groups = rows_by_digest(scene.annotation_digest for scene in scenes).values()
        pairs = [
            (scenes[one], scenes[other])
            for rows in groups
            if len(rows) <= MOST_COPIES
            for one, other in combinations(rows, 2)
        ]
        for first, second in combinations(splits.values(), 2):
            without_pixels = (
                [scene.annotated_image(with_pixels=False) for scene in own] for own in (first, second)
            )
            pairs += [(first[one], second[other]) for one, other in find_same_images(*without_pixels)]
        return (pair for pair in pairs if self.differ(*pair) and _show_one_picture(*pair))

    def _join_pictures(self, scenes: list[Scene], links: list[tuple[Scene, Scene]]) -> None:
        """Give the files that `links` join the lowest of their digests."""
        if not links:
            return
        digests = sorted({self._of(scene).pixels for link in links for scene in link})
        rows = {digest: row for row, digest in enumerate(digests)}
        edges = ((rows[self._of(one).pixels], rows[self._of(other).pixels]) for one, other in links)
        labels = connected_labels(len(digests), edges)
        lowest = dict(zip(reversed(labels), reversed(digests), strict=True))
        for scene in scenes:
            if (digest := self._of(scene).pixels) in rows:
                self._set_pixels(scene, lowest[labels[rows[digest]]])


def _key(scene: Scene) -> str:
    """The files of two splits may use the same names for different images."""
    return f"{scene.origin.name if scene.origin else ''}: {scene.file_name}"


def _show_one_picture(first: Scene, second: Scene) -> bool:
    pixels, other_pixels = thumbnail(first), thumbnail(second)
    if pixels is None or other_pixels is None:
        return False
    is_resized = (first.width, first.height) != (second.width, second.height)
    return bool(np.abs(pixels - other_pixels).max() <= (_RESIZING_ERROR if is_resized else _RESAVING_ERROR))
