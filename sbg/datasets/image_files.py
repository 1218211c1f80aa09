"""Identifying images by the digests of their files, even on a machine that does not have the files."""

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
from sbg.overlap.chance import MOST_COPIES
from sbg.overlap.groups import connected_labels
from sbg.overlap.rule import find_same_images, indices_by_digest

# How much a thumbnail's pixel (0 to 255) may change when the image is saved again, and when it is resized.
_RESAVING_ERROR, _RESIZING_ERROR = 5, 24


@dataclass(frozen=True)
class _Digests:
    """The digest of an image file's bytes, and the digest of the picture that the file shows."""

    file: int = 0
    pixels: int = 0


def file_digest(path: Path | None) -> int:
    """Return a digest of all the bytes of a file, or 0 if there is no file."""
    if path is None or not path.is_file():
        return 0
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, partial(xxhash.xxh3_64, seed=path.stat().st_size)).intdigest()


class ImageFiles:
    """The digests of a data set's image files. Each file is read once, when its digest is first needed.

    Args:
        record: a file with the digests that `sbg init` saved. They are used for the images whose files are
            absent or unchanged, so the same images count as copies on every machine.
    """

    def __init__(self, record: Path | None = None) -> None:
        stored = read_json(record, dict[str, tuple[int, int]]) if record and record.is_file() else {}
        self._recorded = {key: _Digests(*digests) for key, digests in stored.items()}
        self._digests: dict[str, _Digests] = {}
        self._present: set[str] = set()

    def record(self) -> str | None:
        """Return the text to save as the `record` file, or None if no image has a file."""
        lines = [
            f"{json.dumps(key)}: [{digests.file}, {digests.pixels}]"
            for key, digests in sorted(self._digests.items())
            if digests.file
        ]
        return "{\n" + ",\n".join(lines) + "\n}\n" if lines else None

    def differ(self, first: Scene, second: Scene) -> bool:
        """Return whether both images have a file and the two files differ."""
        return len({self._digests_of(first).file, self._digests_of(second).file} - {0}) == 2

    def identify(self, splits: Splits) -> Splits:
        """Return `splits` with `file_digest` and `pixel_digest` set on each scene."""
        scenes = [scene for split_scenes in splits.values() for scene in split_scenes]
        if not any(self._digests_of(scene).file for scene in scenes):
            return splits
        self._separate_placeholders(scenes)
        self._join_pictures(scenes, list(self._links(splits, scenes)))
        return {split: list(map(self._identified, split_scenes)) for split, split_scenes in splits.items()}

    def _digests_of(self, scene: Scene) -> _Digests:
        if (key := _key(scene)) not in self._digests:
            recorded, found = self._recorded.get(key, _Digests()), file_digest(scene.image_path)
            self._digests[key] = recorded if found in (0, recorded.file) else _Digests(found, found)
            if found:
                self._present.add(key)
        return self._digests[key]

    def _identified(self, scene: Scene) -> Scene:
        digests = self._digests_of(scene)
        is_present = _key(scene) in self._present
        return replace(scene, file_digest=digests.file if is_present else 0, pixel_digest=digests.pixels)

    def _set_pixels(self, scene: Scene, digest: int) -> None:
        self._digests[_key(scene)] = replace(self._digests_of(scene), pixels=digest)

    def _separate_placeholders(self, scenes: list[Scene]) -> None:
        """Give different pixel digests to the scenes that share a placeholder, so that they are not copies.

        A placeholder is a file that is blank, or that many different annotations share.
        """
        for digest, indices in indices_by_digest(self._digests_of(scene).pixels for scene in scenes).items():
            annotations = {scenes[index].annotation_digest for index in indices} if len(indices) > 1 else ()
            is_everywhere = len(annotations) > min(MOST_COPIES, max(2, len(scenes) / 2))
            is_present = _key(scenes[indices[0]]) in self._present
            if len(annotations) > 1 and (
                is_everywhere or (is_present and thumbnail(scenes[indices[0]]) is None)
            ):
                for index in indices:
                    self._set_pixels(scenes[index], digest ^ scenes[index].annotation_digest)

    def _links(self, splits: Splits, scenes: list[Scene]) -> Iterator[tuple[Scene, Scene]]:
        """Yield the pairs of scenes whose annotations match and whose different files show one picture."""
        groups = indices_by_digest(scene.annotation_digest for scene in scenes).values()
        pairs = [
            (scenes[one], scenes[other])
            for indices in groups
            if len(indices) <= MOST_COPIES
            for one, other in combinations(indices, 2)
        ]
        for first, second in combinations(splits.values(), 2):
            without_pixels = (
                [scene.annotated_image(with_pixels=False) for scene in split_scenes]
                for split_scenes in (first, second)
            )
            pairs += [(first[one], second[other]) for one, other in find_same_images(*without_pixels)]
        return (pair for pair in pairs if self.differ(*pair) and _show_one_picture(*pair))

    def _join_pictures(self, scenes: list[Scene], links: list[tuple[Scene, Scene]]) -> None:
        """Give all the files that a chain of `links` joins the lowest of their pixel digests."""
        if not links:
            return
        digests = sorted({self._digests_of(scene).pixels for link in links for scene in link})
        indices = {digest: index for index, digest in enumerate(digests)}
        edges = (
            (indices[self._digests_of(one).pixels], indices[self._digests_of(other).pixels])
            for one, other in links
        )
        labels = connected_labels(len(digests), edges)
        lowest = dict(zip(reversed(labels), reversed(digests), strict=True))
        for scene in scenes:
            if (digest := self._digests_of(scene).pixels) in indices:
                self._set_pixels(scene, lowest[labels[indices[digest]]])


def _key(scene: Scene) -> str:
    """Return a key that includes the annotation file, since two splits may use one name for two images."""
    return f"{scene.origin.name if scene.origin else ''}: {scene.file_name}"


def _show_one_picture(first: Scene, second: Scene) -> bool:
    pixels, other_pixels = thumbnail(first), thumbnail(second)
    if pixels is None or other_pixels is None:
        return False
    is_resized = (first.width, first.height) != (second.width, second.height)
    return bool(np.abs(pixels - other_pixels).max() <= (_RESIZING_ERROR if is_resized else _RESAVING_ERROR))
