"""The boxes of PSG (Yang et al., 2022). Its masks are not read."""

from dataclasses import dataclass, field

from sbg.datasets.building import Annotations, SceneBuilder
from sbg.datasets.contents import Contents
from sbg.datasets.records import Box, BoxMode, FileName, Id, Index, Name, Side
from sbg.datasets.scene import Scene
from sbg.datasets.source import Source
from sbg.datasets.vocabulary import listed_classes, listed_predicates


@dataclass
class _Object:
    bbox: Box
    category_id: Index
    bbox_mode: BoxMode | None = None


@dataclass
class _Image:
    image_id: Id
    file_name: FileName
    width: Side
    height: Side
    annotations: list[_Object]
    relations: list[tuple[Index, Index, Index]]


@dataclass
class _File:
    data: list[_Image]
    thing_classes: list[Name]
    stuff_classes: list[Name]
    predicate_classes: list[Name]
    test_image_ids: set[Id] = field(default_factory=set)


def read(source: Source) -> Annotations:
    """Read PSG. A relation that repeats in a test image counts once, as in OpenPSG."""
    path = source.annotation_file("psg.json", Contents.PSG)
    file = source.read_json(path, _File)
    classes, first_class = listed_classes(path, file.thing_classes + file.stuff_classes)
    in_use = {predicate for image in file.data for *_, predicate in image.relations}
    predicates, first_predicate = listed_predicates(path, file.predicate_classes, in_use)
    builder = SceneBuilder(source, path, classes, predicates, "xyxy", first_class, first_predicate)
    splits: dict[str, list[Scene]] = {}
    for image in file.data:
        scene = builder.build(
            image.image_id,
            image.file_name,
            (image.width, image.height),
            [entry.bbox for entry in image.annotations],
            [entry.category_id for entry in image.annotations],
            image.relations,
            source.image_path(image.file_name, "coco", "../coco"),
            [entry.bbox_mode for entry in image.annotations],
        )
        splits.setdefault("test" if image.image_id in file.test_image_ids else "train", []).append(scene)
    builder.checked([scene for scenes in splits.values() for scene in scenes])
    notes: tuple[str, ...] = ()
    if missing := file.test_image_ids - {image.image_id for image in file.data}:
        notes = (
            f"The test set is shortened: {len(missing):,} of the {len(file.test_image_ids):,} images in "
            f"`test_image_ids` are missing from {path.name}. "
            "Compare its figures only with figures for the same images.",
        )
    annotations = Annotations(classes, predicates, splits, is_public=True, test_notes=notes)
    annotations.merge_repeats("test")
    return annotations
