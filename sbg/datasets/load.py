"""From a data set's files to three clean, disjoint splits."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from sbg.datasets.formats import FORMATS, recognise
from sbg.datasets.scene import SPLITS, Dataset, Scene
from sbg.datasets.source import Annotations, Source
from sbg.datasets.splits import Splits, base_name, cut_missing_splits, read_split_file
from sbg.errors import UserError
from sbg.settings import DataSettings


def load_dataset(data: DataSettings, keep_unrelated: bool = False) -> Dataset:
    """Read a data set. No split is empty, no image is in two, and ids and file names are unique.

    `keep_unrelated` keeps the images without a relation, which a detector can learn from. It moves
    no other image.
    """
    source = _source(data)
    annotations = FORMATS[data.format or recognise(data.path)].read(source)
    repairs = annotations.repairs.copy()
    splits = _given_splits(data, annotations, repairs)
    origin = data.splits or data.path
    for split, scenes in splits.items():
        if not any(len(scene.relations) for scene in scenes):
            raise UserError(
                f"{origin}: the {split} split is empty (none of its {len(scenes)} images has a relation); "
                "give it annotated images"
            )
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
        repairs["validation images of a data set without a test split: used as test"] += len(splits["test"])
    seeded = tuple(split for split in SPLITS if split not in splits)
    splits = _with_unique_ids(cut_missing_splits(origin, splits))
    _refuse_fractional_boxes(data.path, splits["train"])

    has_pictures = source.found_a_picture or data.images is not None
    for split, scenes in splits.items():
        related = [scene for scene in scenes if len(scene.relations)]
        repairs["images without a relation: used only by train-detector"] += len(scenes) - len(related)
        splits[split] = _tidied(scenes if keep_unrelated else related, has_pictures, repairs)
    return Dataset(annotations.classes, annotations.predicates, splits, +repairs, seeded)


def _source(data: DataSettings) -> Source:
    if not data.path.exists():
        raise UserError(f"{data.path}: no such data set; mend `path` under [data], or run `sbg init` again")
    if data.images and not data.images.is_dir():
        raise UserError(f"{data.images}: no such folder of pictures; mend --images, or `images` under [data]")
    if data.format and data.format not in FORMATS:
        raise UserError(
            f"{data.path}: unknown format {data.format!r}; set `format` to one of {', '.join(FORMATS)}"
        )
    return Source(data.path, data.images)


def _given_splits(data: DataSettings, annotations: Annotations, repairs: Counter[str]) -> Splits:
    """The split file's splits, or else the data set's own. `train` is among them."""
    splits = _without_copies(data.path, annotations.splits, repairs)
    scenes = [scene for split in SPLITS for scene in splits.get(split, [])]
    if data.splits:
        splits = read_split_file(data.splits, scenes + annotations.withheld)
    elif "train" not in splits:
        repairs["images of a data set without a train split: split anew"] += len(scenes)
        splits = {"train": scenes}
    unused = len(scenes) + len(annotations.withheld) - sum(map(len, splits.values()))
    repairs["images in no split: left out"] += unused
    return splits


def _without_copies(path: Path, splits: Splits, repairs: Counter[str]) -> Splits:
    """Keep one entry of an image that is listed twice, in the last of its splits.

    Folders for train and test often number their pictures alike, so equal base names mean one image
    only if the boxes are equal too.
    """
    kept: Splits = {}
    seen: set[tuple[str, bytes]] = set()
    names: set[str] = set()
    for split in (split for split in reversed(SPLITS) if split in splits):
        kept[split] = []
        for scene in splits[split]:
            identity = (base_name(scene) if len(scene.boxes) else scene.file_name, scene.boxes.tobytes())
            if identity in seen:
                repairs["images listed twice: kept once, in test before val before train"] += 1
                continue
            if scene.file_name in names:
                raise UserError(
                    f"{path}: image {scene.file_name!r} is listed twice with different boxes; "
                    "merge the two entries, or rename one picture"
                )
            seen.add(identity)
            names.add(scene.file_name)
            kept[split].append(scene)
        if splits[split] and not kept[split]:
            del kept[split]
    return kept


def _with_unique_ids(splits: Splits) -> Splits:
    """Where files for several splits reuse their ids, the file names serve as ids."""
    ids = [scene.image_id for scenes in splits.values() for scene in scenes]
    if len(set(ids)) == len(ids):
        return splits
    return {
        split: [replace(scene, image_id=scene.file_name) for scene in scenes]
        for split, scenes in splits.items()
    }


def _refuse_fractional_boxes(path: Path, scenes: list[Scene]) -> None:
    if all(scene.boxes.max(initial=0) < 2 for scene in scenes):
        raise UserError(
            f"{path}: no box is over 2 pixels wide, as if they were fractions; write boxes in pixels"
        )


def _tidied(scenes: list[Scene], has_pictures: bool, repairs: Counter[str]) -> list[Scene]:
    """Clamp boxes to their pictures, and count the flaws that stay because published results keep them."""
    box_counts = [len(scene.boxes) for scene in scenes]
    boxes = np.concatenate([scene.boxes for scene in scenes])
    sizes = np.array([(scene.width, scene.height) * 2 for scene in scenes], np.float32).repeat(
        box_counts, axis=0
    )
    repairs["boxes that leave their image: clamped"] += int(((boxes < 0) | (boxes > sizes)).any(axis=1).sum())
    boxes = boxes.clip(0, sizes - 1)
    without_area = (boxes[:, 2:] <= boxes[:, :2]).any(axis=1)
    repairs["boxes without area: kept as ground truth, hidden from models"] += int(without_area.sum())

    for scene in scenes:
        rows = list(map(tuple, scene.relations.tolist()))
        repairs["relations from a box to itself: kept as ground truth"] += sum(
            row[0] == row[1] for row in rows
        )
        repairs["repeated relations: kept"] += len(rows) - len(set(rows))
    return [
        replace(scene, boxes=own, picture=scene.picture if has_pictures else None)
        for scene, own in zip(scenes, np.split(boxes, np.cumsum(box_counts)[:-1]), strict=True)
    ]
