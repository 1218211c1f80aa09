"""Loading a data set's files into three clean, disjoint splits."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from sbg.cache_schema.header import Vocabulary
from sbg.core.errors import UserError
from sbg.datasets.building import Annotations
from sbg.datasets.drawing import draw_missing_splits
from sbg.datasets.formats import FORMATS, recognise, vg_json
from sbg.datasets.image_files import ImageFiles
from sbg.datasets.scene import SPLITS, Dataset, Scene, Splits
from sbg.datasets.source import Source
from sbg.datasets.splits import EarlierSplit, read_split_file
from sbg.overlap.rule import find_copies, find_shared
from sbg.settings import DataSettings, Exif


def load_dataset(
    data: DataSettings,
    keep_unrelated: bool = False,
    *,
    keep_copies: bool = False,
    earlier: EarlierSplit | None = None,
    draw: bool = True,
) -> Dataset:
    """Read a data set in any supported format, and return its scenes by split.

    No split is empty, and image ids and file names are unique. No image is in two splits, unless
    `data.allow_overlap` is set. Boxes are clamped to their images.

    Args:
        data: the `[data]` section of the settings, such as `sbg.load_settings().data`.
        keep_unrelated: keep the images that have no relation, which a detector can learn from. This does not
            change the split of any other image.
        keep_copies: keep the copies of an image that are in the same split as the image. With a split file,
            such copies are kept anyway. They are always left out before a missing split is drawn.
        earlier: the splits of an earlier `sbg init`. If splits must be drawn, the images that are listed
            there stay in their splits.
        draw: whether to draw the splits that the data set lacks. False returns only the splits that the data
            set has, and does not use val as a missing test split.

    Returns:
        The data set, with its class and predicate names, the scenes of each split, and a count of each kind
            of flaw that was found in its files.

    Raises:
        UserError: if a file is missing or malformed, the format or the split of a file is unclear, or a split
            has no image with a relation.
    """
    source = _source(data)
    annotations, files = _read(source), ImageFiles(data.image_digests)
    repairs = annotations.repairs.copy()
    splits, unplaced = _given_splits(data, annotations, files, repairs)
    origin = data.splits or data.path
    _require_relations(origin, splits)
    if draw and "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
        repairs["validation images are used as test, because the data set has no test split"] += len(
            splits["test"]
        )

    splits = files.identify({split: splits[split] for split in SPLITS if split in splits})
    known = earlier.arrange(splits["train"]) if earlier and len(splits) < len(SPLITS) else {}
    if not data.allow_overlap:
        splits = _without_shared_images(splits, repairs)
    if "val" in splits and not any(len(scene.relations) for scene in splits["val"]):
        del splits["val"]  # The val split was a copy of test.
    seeded = tuple(split for split in SPLITS if draw and split not in splits)
    if (seeded or not (data.splits or keep_copies)) and not data.allow_overlap:
        splits = _without_copies(splits, repairs)
    _require_relations(origin, splits, is_without_duplicates=True)
    if seeded:
        splits = draw_missing_splits(origin, splits, known, repairs)
        # Later commands read these splits from a file, and must not find more duplicates to leave out.
        if not data.allow_overlap:
            splits = _without_shared_images(files.identify(splits), repairs)
        _require_relations(origin, splits, is_without_duplicates=True)

    splits = _with_unique_ids(splits)
    has_image_files = source.found_an_image or data.images is not None
    exif = data.exif or ("raw" if annotations.is_public else None)
    for split, scenes in splits.items():
        related = [scene for scene in scenes if len(scene.relations)]
        repairs["images have no relation, so only `sbg train-detector` uses them"] += len(scenes) - len(
            related
        )
        splits[split] = _clamp_and_count_flaws(
            scenes if keep_unrelated else related, has_image_files, exif, repairs
        )
    return Dataset(
        annotations.classes,
        annotations.predicates,
        splits,
        +repairs,
        seeded,
        tuple(dict.fromkeys([*source.files, *([data.splits] if data.splits else [])])),
        unplaced,
        source.measured_sizes,
        files.record(),
        *source.image_places(),
        test_notes=annotations.test_notes if _has_own_test(annotations, splits) else (),
    )


def _has_own_test(annotations: Annotations, splits: Splits) -> bool:
    """Return whether the test split is the data set's own, even if a split file names its images."""
    own, used = ({scene.file_name for scene in each.get("test", ())} for each in (annotations.splits, splits))
    return not own or used <= own


def read_names(data: DataSettings) -> Vocabulary:
    """Return the data set's class and predicate names, without opening an image file."""
    annotations = _read(_source(data.model_copy(update={"image_sizes": data.image_sizes or {}})))
    return Vocabulary(annotations.classes, annotations.predicates)


def _without_shared_images(splits: Splits, repairs: Counter[str]) -> Splits:
    """Keep each image only in the last split that has it (train, val, test), so that test never changes."""
    kept: Splits = {}
    for split in (split for split in reversed(SPLITS) if split in splits):
        later = [[scene.annotated_image() for scene in scenes] for scenes in kept.values()]
        shared = find_shared([scene.annotated_image() for scene in splits[split]], later)
        kept[split] = _leave_out(split, splits[split], [splits[split][index] for index in shared], repairs)
    return dict(reversed(kept.items()))


def _without_copies(splits: Splits, repairs: Counter[str]) -> Splits:
    """Remove the copies of an image within train and within val."""
    splits = dict(splits)
    for split in splits.keys() - {"test"}:
        # The first of several copies is kept, so the images that have relations come first.
        scenes = sorted(splits[split], key=lambda scene: not len(scene.relations))
        copies = find_copies([scene.annotated_image() for scene in scenes])
        splits[split] = _leave_out(split, splits[split], [scenes[index] for index in copies], repairs)
    return splits


def _leave_out(
    split: str, scenes: list[Scene], duplicates: list[Scene], repairs: Counter[str]
) -> list[Scene]:
    repairs[f"duplicates of other images were left out of {split}"] += len(duplicates)
    left_out = set(map(id, duplicates))
    return [scene for scene in scenes if id(scene) not in left_out]


def _read(source: Source) -> Annotations:
    data = source.data
    name = data.format or recognise(data.path)
    if name != "vg" and (entry := next((key for key in vg_json.ENTRIES if getattr(data, key)), None)):
        raise UserError(
            f"{data.path}: --{entry.replace('_', '-')} (`{entry}` under [data] in the settings file) "
            "applies only to Visual Genome's own JSON, "
            f"but this data set has the format {name}; leave that option out"
        )
    return FORMATS[name].read(source)


def _require_relations(origin: Path, splits: Splits, is_without_duplicates: bool = False) -> None:
    for split, scenes in splits.items():
        if any(len(scene.relations) for scene in scenes):
            continue
        if is_without_duplicates:
            raise UserError(
                f"{origin}: the {split} split is empty, because all its images that have a relation "
                f"are duplicates of images in val or test; put other images into {split}, "
                "or run `sbg init --allow-overlap` if the images only look alike"
            )
        raise UserError(
            f"{origin}: the {split} split is empty (it has no image with a relation); "
            f"add annotated images to {split}"
        )


def _source(data: DataSettings) -> Source:
    if not data.path.exists():
        raise UserError(
            f"{data.path}: no such data set; "
            "fix `path` under [data] in the settings file, or run `sbg init` again"
        )
    if data.images and not data.images.is_dir():
        raise UserError(
            f"{data.images}: no such folder of images; "
            "fix --images, or `images` under [data] in the settings file"
        )
    if data.format and data.format not in FORMATS:
        raise UserError(
            f"{data.path}: the format {data.format!r} is unknown; set `format` to one of {', '.join(FORMATS)}"
        )
    return Source(data)


def _given_splits(
    data: DataSettings, annotations: Annotations, files: ImageFiles, repairs: Counter[str]
) -> tuple[Splits, int]:
    """Return the split file's splits, or else the data set's. `train` is always among them.

    The second result is the number of images with a relation that the split file leaves out.
    """
    splits = _listed_once(data.path, annotations.splits, files, repairs)
    scenes = [scene for split in SPLITS for scene in splits.get(split, [])]
    if data.splits:
        splits = read_split_file(data.splits, scenes + annotations.withheld, annotations.corrupt_ids, repairs)
    elif "train" not in splits:
        if len(splits) > 1:
            raise UserError(
                f"{data.path}: the data set has a val and a test split but no train split, "
                "and sbg never trains on a given test split; "
                "add the training annotations, or list each split's images with --splits"
            )
        repairs["images were divided into new splits, because the data set has no train split"] += len(scenes)
        splits = {"train": scenes}
    placed = {id(scene) for split_scenes in splits.values() for scene in split_scenes}
    repairs["images were left out, because they belong to no split"] += (
        len(scenes) + len(annotations.withheld) - len(placed)
    )
    return splits, sum(len(scene.relations) > 0 for scene in scenes if id(scene) not in placed)


def _listed_once(path: Path, splits: Splits, files: ImageFiles, repairs: Counter[str]) -> Splits:
    """Make the file names unique. Of two entries with one name and equal boxes, keep the later split's.

    The files for train and test often number their images in the same way. So equal names mean one image only
    if the image files do not differ.
    """
    kept: Splits = {}
    by_name: dict[str, Scene] = {}
    for split in (split for split in reversed(SPLITS) if split in splits):
        kept[split] = []
        for scene in splits[split]:
            if scene.file_name in by_name and files.differ(scene, by_name[scene.file_name]):
                scene = replace(scene, file_name=f"{split}/{scene.file_name}")
            if (first_with_name := by_name.setdefault(scene.file_name, scene)) is scene:
                kept[split].append(scene)
            elif np.array_equal(scene.boxes, first_with_name.boxes):
                repairs["images are listed twice; sbg kept one entry, preferring test, then val"] += 1
            else:
                raise UserError(
                    f"{path}: image {scene.file_name!r} is listed twice with different boxes; "
                    "merge the two entries, or rename one image"
                )
        if splits[split] and not kept[split]:
            del kept[split]
    return kept


def _with_unique_ids(splits: Splits) -> Splits:
    """Use the file names as ids if the ids are not unique, as when each split's file counts from 0."""
    ids = [scene.image_id for scenes in splits.values() for scene in scenes]
    if len(set(ids)) == len(ids):
        return splits
    return {
        split: [replace(scene, image_id=scene.file_name) for scene in scenes]
        for split, scenes in splits.items()
    }


def _clamp_and_count_flaws(
    scenes: list[Scene], has_image_files: bool, exif: Exif | None, repairs: Counter[str]
) -> list[Scene]:
    """Clamp boxes to their images, and count the flaws that are kept because published results keep them."""
    box_counts = [len(scene.boxes) for scene in scenes]
    boxes = np.concatenate([scene.boxes for scene in scenes])
    sizes = np.array([(scene.width, scene.height) * 2 for scene in scenes], np.float32).repeat(
        box_counts, axis=0
    )
    repairs["boxes extend beyond their image and were cut at its edge"] += int(
        ((boxes < 0) | (boxes > sizes)).any(axis=1).sum()
    )
    boxes = boxes.clip(0, sizes - 1)
    without_area = (boxes[:, 2:] <= boxes[:, :2]).any(axis=1)
    repairs["boxes have no area; they stay in the ground truth, but models do not see them"] += int(
        without_area.sum()
    )

    for scene in scenes:
        relations = list(map(tuple, scene.relations.tolist()))
        repairs["relations go from a box to itself; they stay in the ground truth"] += sum(
            relation[0] == relation[1] for relation in relations
        )
        repairs["relations repeat another relation; they stay in the ground truth"] += len(relations) - len(
            set(relations)
        )
    return [
        replace(scene, boxes=scene_boxes, image_path=scene.image_path if has_image_files else None, exif=exif)
        for scene, scene_boxes in zip(scenes, np.split(boxes, np.cumsum(box_counts)[:-1]), strict=True)
    ]
