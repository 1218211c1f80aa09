"""The boxes of PSG (Yang et al., 2022). Its masks are not read."""

from dataclasses import dataclass, field

from sbg.datasets.records import Box, FileName, Id, Index, Name, Side, read_json
from sbg.datasets.scene import Scene
from sbg.datasets.source import Annotations, SceneBuilder, Source
from sbg.datasets.vocabulary import with_background


@dataclass
class _Object:
    bbox: Box
    category_id: Index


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
    path = source.require("the annotation file", "psg.json", "psg*.json")
    file = read_json(path, _File)
    classes = with_background(path, "classes", file.thing_classes + file.stuff_classes)
    predicates = with_background(path, "predicates", file.predicate_classes)
    builder = SceneBuilder(path, classes, predicates, first_id=0)
    splits: dict[str, list[Scene]] = {}
    for image in file.data:
        scene = builder.build(
            image.image_id,
            image.file_name,
            (image.width, image.height),
            [entry.bbox for entry in image.annotations],
            [entry.category_id for entry in image.annotations],
            image.relations,
            source.picture(image.file_name, "coco", "../coco"),
        )
        splits.setdefault("test" if image.image_id in file.test_image_ids else "train", []).append(scene)
    return Annotations(classes, predicates, splits)
