"""Split files: reading the user's, and writing and reading the one that `sbg init` saves."""

import json
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from sbg.core.errors import UserError
from sbg.datasets.records import FileName, read_json
from sbg.datasets.scene import SPLITS, Scene, Splits
from sbg.datasets.split_names import splits_in
from sbg.overlap.paths import PathIndex

_SplitFile = dict[Literal["train", "val", "test"], list[FileName]]
_DIGESTS_SUFFIX = ".digests.json"


def read_split_file(
    path: Path, scenes: list[Scene], corrupt_ids: Container[str], repairs: Counter[str]
) -> Splits:
    """Return the scenes that a split file lists, in the file's order.

    An image may be listed by its file name, with or without folders, or by its id.
    """
    names = read_json(path, _SplitFile)
    if "train" not in names:
        raise UserError(f"{path}: `train` is missing; list the training images under it")
    by_path, by_id = index_by_path(scenes), defaultdict(list)
    for index, scene in enumerate(scenes):
        # Visual Genome's layout calls an image `<id>.jpg`, whatever the name of its file is.
        for key in (scene.image_id, f"{scene.image_id}.jpg"):
            by_id[key].append(index)
    split_of: dict[int, str] = {}
    splits: Splits = {}
    for split, listed in names.items():
        splits[split] = []
        for position, name in enumerate(listed):
            place = f"{path}: {split}[{position}] names {name!r}"
            matches = [scenes[index] for index in by_path.find(name) or by_id.get(name, [])]
            if not matches and Path(name).stem in corrupt_ids:
                repairs[
                    "images of the split file were left out, because they are corrupt in Visual Genome"
                ] += 1
                continue
            if not matches:
                raise UserError(f"{place}, which is not in the annotations; fix the name or remove it")
            if len(matches) > 1:
                raise UserError(
                    f"{place}, which matches {len(matches)} images; "
                    f"write the full name, such as {matches[0].file_name!r}"
                )
            if id(matches[0]) not in split_of:
                splits[split].append(matches[0])
            if (first_split := split_of.setdefault(id(matches[0]), split)) != split:
                raise UserError(f"{place}, which is also in {first_split}; keep each image in one split")
    return splits


def split_files(splits: Splits) -> dict[str, str]:
    """Return the texts of a split file and of the digests that identify renamed images, by their suffixes."""
    names = {split: [scene.file_name for scene in splits[split]] for split in SPLITS}
    digests = {scene.file_name: _hex_digests(scene) for split in SPLITS for scene in splits[split]}
    return {
        suffix: json.dumps(contents, indent=1, ensure_ascii=False) + "\n"
        for suffix, contents in ((".json", names), (_DIGESTS_SUFFIX, digests))
    }


def is_saved_split(path: Path) -> bool:
    """Return whether `sbg init` saved the split file `path`, so that it may add new images to the splits."""
    return _digests_path(path).is_file()


@dataclass(frozen=True)
class EarlierSplit:
    """The splits that a project had before `sbg init` was run again.

    Attributes:
        positions: each image's split and its position in that split, by file name.
        digests: the digests of each image's annotation and file, by file name, if they were saved.
    """

    path: Path
    positions: dict[str, tuple[str, int]]
    digests: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        names = read_json(path, _SplitFile)
        positions = {
            name: (split, index) for split, listed in names.items() for index, name in enumerate(listed)
        }
        digests = read_json(_digests_path(path), dict[str, str]) if _digests_path(path).is_file() else {}
        return cls(path, positions, {name: digest for name, digest in digests.items() if name in positions})

    def arrange(self, scenes: list[Scene]) -> dict[int, str]:
        """Sort the known `scenes` to the front, in place, and return their splits, keyed by `id(scene)`.

        The known scenes get their earlier order and come before their copies. So a split without new images
        stays unchanged.
        """
        positions = self._find(scenes)
        last = "", len(self.positions)
        scenes.sort(
            key=lambda scene: (positions.get(id(scene), last)[1], scene.file_name not in self.positions)
        )
        return {key: split for key, (split, _) in positions.items()}

    def require_kept(self, splits: Splits) -> None:
        """Refuse `splits` if they put a known image into another split than it had."""
        known = self._find([scene for scenes in splits.values() for scene in scenes])
        for split, scenes in splits.items():
            for scene in scenes:
                if (before := known.get(id(scene), (split, 0))[0]) != split:
                    raise UserError(
                        f"{self.path} has the image {scene.file_name!r} in {before}, but the data set's own "
                        f"split would move it to {split}; give the splits that you want with --splits, "
                        f"or rename {self.path.name} to use the data set's own split"
                    )

    def _find(self, scenes: list[Scene]) -> dict[int, tuple[str, int]]:
        """Return the earlier split and position of each known scene, keyed by `id(scene)`.

        A scene is recognised by both its digests, or else by its path, its image id or one of its digests.
        """
        halves = [
            {name: digest.split("-")[half] for name, digest in self.digests.items()} for half in (0, -1)
        ]
        by_content, by_annotation, by_file = map(_names_by_unique_key, (self.digests, *halves))
        names = {}
        for index, scene in enumerate(scenes):
            is_unchanged = self.digests.get(scene.file_name) == _hex_digests(scene)
            if name := scene.file_name if is_unchanged else by_content.get(_hex_digests(scene)):
                names[index] = name
        by_path, found = index_by_path(scenes), set(names.values())
        for name in self.positions:
            indices = by_path.find(name)
            if len(indices) == 1:
                names.setdefault(indices[0], name)
            elif indices and name not in found:
                raise UserError(
                    f"{self.path}: the name {name!r} now matches {len(indices)} images; "
                    f"write the full name, such as {scenes[indices[0]].file_name!r}, "
                    "or rename this file to draw new splits"
                )
        for index, scene in enumerate(scenes):
            annotation, file = _hex_digests(scene).split("-")
            candidates = (
                scene.image_id,
                by_file.get(file) if scene.file_digest else None,
                by_annotation.get(annotation) if scene.annotation_digest else None,
            )
            if name := next((name for name in candidates if name in self.positions), None):
                names.setdefault(index, name)
        return {id(scenes[index]): self.positions[name] for index, name in names.items()}


def _digests_path(split_file: Path) -> Path:
    return split_file.with_suffix(_DIGESTS_SUFFIX)


def _hex_digests(scene: Scene) -> str:
    return f"{scene.annotation_digest:016x}-{scene.file_digest:016x}"


def _names_by_unique_key(keys: Mapping[str, Hashable]) -> dict[Hashable, str]:
    uses = Counter(keys.values())
    return {key: name for name, key in keys.items() if uses[key] == 1}


def index_by_path(scenes: Sequence[Scene]) -> PathIndex:
    """Build an index that finds the positions of `scenes` by path.

    sbg puts a split's folder before the file names of that split, but the images may be stored elsewhere. So
    each scene can also be found without that folder.
    """
    paths = [(index, scene.file_name) for index, scene in enumerate(scenes)]
    partitioned = [(index, *path.partition("/")) for index, path in paths]
    taken = {"", *(path for _, path in paths)}
    return PathIndex(
        [
            *paths,
            *(
                (index, rest)
                for index, folder, _, rest in partitioned
                if rest not in taken and splits_in(folder)
            ),
        ]
    )


def validation_sample(scenes: list[Scene], count: int) -> list[Scene]:
    """Return at most `count` scenes that have relations, in their order. Every run gets the same sample."""
    related = [scene for scene in scenes if len(scene.relations)]
    return [related[index] for index in sorted(np.random.default_rng(0).permutation(len(related))[:count])]
