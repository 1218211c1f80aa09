"""Which image is in which split: what a split file says, and what an earlier `sbg init` saved."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from sbg.datasets.records import FileName, read_json
from sbg.datasets.scene import SPLITS, Scene, Splits
from sbg.datasets.split_names import splits_in
from sbg.errors import UserError
from sbg.overlap import PathIndex

_SplitFile = dict[Literal["train", "val", "test"], list[FileName]]


def read_split_file(path: Path, scenes: list[Scene]) -> Splits:
    """The scenes that a split file names, in its order: by file name, with or without folders, or by id."""
    names = read_json(path, _SplitFile)
    if "train" not in names:
        raise UserError(f"{path}: `train` is missing; list the training images under it")
    by_path, by_id = index_by_path(scenes), defaultdict(list)
    for row, scene in enumerate(scenes):
        # The second is what Visual Genome's layout calls an image, whatever its file is called.
        for key in (scene.image_id, f"{scene.image_id}.jpg"):
            by_id[key].append(row)
    homes: dict[int, str] = {}
    splits: Splits = {}
    for split, listed in names.items():
        splits[split] = []
        for position, name in enumerate(listed):
            place = f"{path}: {split}[{position}] names {name!r}"
            matches = [scenes[row] for row in by_path.find(name) or by_id.get(name, [])]
            if not matches:
                raise UserError(f"{place}, which the annotations lack; fix the name or remove it")
            if len(matches) > 1:
                raise UserError(
                    f"{place}, which fits {len(matches)} images; write it as {matches[0].file_name!r}"
                )
            if id(matches[0]) not in homes:
                splits[split].append(matches[0])
            if (home := homes.setdefault(id(matches[0]), split)) != split:
                raise UserError(f"{place}, which is also in {home}; keep each image in one split")
    return splits


def split_files(path: Path, splits: Splits) -> dict[Path, str]:
    """The text of the split file `path`, and of a file beside it by which renamed images are known again."""
    names = {split: [scene.file_name for scene in splits[split]] for split in SPLITS}
    digests = {scene.file_name: _hex_digests(scene) for split in SPLITS for scene in splits[split]}
    return {
        file: json.dumps(contents, indent=1, ensure_ascii=False) + "\n"
        for file, contents in ((path, names), (_digests_path(path), digests))
    }


@dataclass(frozen=True)
class EarlierSplit:
    """The split that a project had before `sbg init` was run again.

    Attributes:
        positions: by name, each image's split and its position there.
        digests: by name, those of its annotation and its file, where they were saved.
    """

    path: Path
    positions: dict[str, tuple[str, int]]
    digests: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        names = read_json(path, _SplitFile)
        positions = {name: (split, row) for split, own in names.items() for row, name in enumerate(own)}
        digests = read_json(_digests_path(path), dict[str, str]) if _digests_path(path).is_file() else {}
        return cls(path, positions, {name: digest for name, digest in digests.items() if name in positions})

    def arrange(self, scenes: list[Scene]) -> dict[int, str]:
        """Put the known `scenes` first, and return the split of each by its `id`.

        They get their old order, ahead of their copies, so that a split without new images is unchanged.
        """
        positions = self._find(scenes)
        last = "", len(self.positions)
        scenes.sort(
            key=lambda scene: (positions.get(id(scene), last)[1], scene.file_name not in self.positions)
        )
        return {key: split for key, (split, _) in positions.items()}

    def _find(self, scenes: list[Scene]) -> dict[int, tuple[str, int]]:
        """The place of each known scene, by its `id`: by its content, its path, or half its content."""
        halves = [
            {name: digest.split("-")[half] for name, digest in self.digests.items()} for half in (0, -1)
        ]
        by_content, by_annotation, by_file = map(_sole_owners, (self.digests, *halves))
        names = {}
        for row, scene in enumerate(scenes):
            is_namesake = self.digests.get(scene.file_name) == _hex_digests(scene)
            if name := scene.file_name if is_namesake else by_content.get(_hex_digests(scene)):
                names[row] = name
        by_path, found = index_by_path(scenes), set(names.values())
        for name in self.positions:
            rows = by_path.find(name)
            if len(rows) == 1:
                names.setdefault(rows[0], name)
            elif rows and name not in found:
                raise UserError(
                    f"{self.path}: the name {name!r} now fits {len(rows)} images; write it as "
                    f"{scenes[rows[0]].file_name!r}, or delete this file for a new draw"
                )
        for row, scene in enumerate(scenes):
            annotation, file = _hex_digests(scene).split("-")
            candidates = (
                scene.image_id,
                by_file.get(file) if scene.file_digest else None,
                by_annotation.get(annotation) if scene.annotation_digest else None,
            )
            if name := next((name for name in candidates if name in self.positions), None):
                names.setdefault(row, name)
        return {id(scenes[row]): self.positions[name] for row, name in names.items()}


def _digests_path(split_file: Path) -> Path:
    return split_file.with_suffix(".digests.json")


def _hex_digests(scene: Scene) -> str:
    return f"{scene.annotation_digest:016x}-{scene.file_digest:016x}"


def _sole_owners(keys: Mapping[str, Hashable]) -> dict[Hashable, str]:
    uses = Counter(keys.values())
    return {key: name for name, key in keys.items() if uses[key] == 1}


def index_by_path(scenes: Sequence[Scene]) -> PathIndex:
    """An index of the rows of `scenes`.

    sbg puts a split's own folder before the file names in it, and the images may lie elsewhere.
    """
    paths = [(row, scene.file_name) for row, scene in enumerate(scenes)]
    parted = [(row, *path.partition("/")) for row, path in paths]
    taken = {"", *(path for _, path in paths)}
    return PathIndex(
        [*paths, *((row, rest) for row, folder, _, rest in parted if rest not in taken and splits_in(folder))]
    )


def validation_sample(scenes: list[Scene], count: int) -> list[Scene]:
    """At most `count` of the related `scenes`, in their order and the same in every run."""
    related = [scene for scene in scenes if len(scene.relations)]
    return [related[row] for row in sorted(np.random.default_rng(0).permutation(len(related))[:count])]
