"""Which image is in which split: the data set's own, a split file's, or a seeded choice."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Literal

import numpy as np

from sbg.datasets.records import FileName, read_json
from sbg.datasets.scene import SPLITS, Scene
from sbg.errors import UserError

Splits = dict[str, list[Scene]]

TEST_SHARE = 0.30
VALIDATION_SHARE = 0.16
MAX_VALIDATION_IMAGES = 5_000
_SEED = 0


def read_split_file(path: Path, scenes: list[Scene]) -> Splits:
    """The scenes that a split file names, in its order: by file name, with or without folders, or by id."""
    names = read_json(path, dict[Literal["train", "val", "test"], list[FileName]])
    if "train" not in names:
        raise UserError(f"{path}: `train` is missing; list the training images under it")
    indexes = [defaultdict[str, list[Scene]](list) for _ in range(3)]
    for scene in scenes:
        for index, key in zip(indexes, (scene.file_name, base_name(scene), scene.image_id), strict=True):
            index[key].append(scene)
    homes: dict[int, str] = {}
    splits: Splits = {}
    for split, listed in names.items():
        splits[split] = []
        for position, name in enumerate(listed):
            place = f"{path}: {split}[{position}] names {name!r}"
            matches = next((index[name] for index in indexes if name in index), [])
            if not matches:
                raise UserError(f"{place}, which the annotations lack; mend the name or remove it")
            if len(matches) > 1:
                raise UserError(
                    f"{place}, which fits {len(matches)} images; write it as {matches[0].file_name!r}"
                )
            if id(matches[0]) not in homes:
                splits[split].append(matches[0])
            if (home := homes.setdefault(id(matches[0]), split)) != split:
                raise UserError(f"{place}, which is also in {home}; keep each image in one split")
    return splits


def split_file_text(splits: Splits) -> str:
    names = {split: [scene.file_name for scene in splits[split]] for split in SPLITS}
    return json.dumps(names, indent=1, ensure_ascii=False) + "\n"


def base_name(scene: Scene) -> str:
    return scene.file_name.rpartition("/")[2]


def cut_missing_splits(path: Path, splits: Splits) -> Splits:
    """`splits` with a missing `test`, then a missing `val`, cut from the related images of `train`."""
    splits = dict(splits)
    missing = [split for split in ("test", "val") if split not in splits]
    related = sum(len(scene.relations) > 0 for scene in splits["train"])
    if related <= len(missing):
        raise UserError(
            f"{path}: {related} training images with a relation are too few to cut "
            f"{' and '.join(missing)} from; annotate more"
        )
    for split in missing:
        share = related * (TEST_SHARE if split == "test" else VALIDATION_SHARE)
        count = max(1, round(share if split == "test" else min(share, MAX_VALIDATION_IMAGES)))
        held_out = _stratified_sample(splits["train"], count)
        splits[split] = [scene for scene in splits["train"] if id(scene) in held_out]
        splits["train"] = [scene for scene in splits["train"] if id(scene) not in held_out]
        related -= count
    return {split: splits[split] for split in SPLITS}


def _stratified_sample(scenes: list[Scene], count: int) -> set[int]:
    """The `id` of `count` related scenes, taken evenly from the groups that share their rarest predicate.

    Where the numbers allow it, each predicate leaves one image behind to be learned from.
    """
    related = sorted((scene for scene in scenes if len(scene.relations)), key=lambda scene: scene.file_name)
    # RandomState, unlike Generator, promises the same numbers in every NumPy version.
    related = [related[position] for position in np.random.RandomState(_SEED).permutation(len(related))]
    predicates = [set(scene.relations[:, 2].tolist()) for scene in related]
    images_with = Counter(predicate for own in predicates for predicate in own)
    rarest = [min((images_with[predicate], predicate) for predicate in own) for own in predicates]

    kept_predicates: set[int] = set()
    spare = len(related) - count
    candidates = []
    for position in sorted(range(len(related)), key=rarest.__getitem__):
        if spare and not predicates[position] <= kept_predicates:
            kept_predicates |= predicates[position]
            spare -= 1
        else:
            candidates.append(related[position])
    return {id(candidates[(2 * step + 1) * len(candidates) // (2 * count)]) for step in range(count)}
