"""GQA-200 (Dong et al., 2022): five parallel lists for each split."""

from dataclasses import dataclass
from pathlib import Path

from sbg.cache_schema.header import BACKGROUND
from sbg.core.conventions import strip_background
from sbg.core.errors import UserError
from sbg.datasets.building import Annotations, SceneBuilder
from sbg.datasets.contents import Contents
from sbg.datasets.records import Box, FileName, Index, Name, Side, read_json
from sbg.datasets.scene import Scene
from sbg.datasets.source import Source
from sbg.datasets.vocabulary import Kind, with_background

# Every box of this test image is zero, and published results leave it out.
_SKIPPED_POSITION, _SKIPPED_NAME = 5579, "2315749.jpg"


@dataclass
class _Names:
    ind_to_classes: list[Name]
    ind_to_predicates: list[Name]


@dataclass
class _Size:
    width: Side
    height: Side


@dataclass
class _Split:
    filenames_all: list[FileName]
    img_info_all: list[_Size]
    gt_boxes_all: list[list[Box]]
    gt_classes_all: list[list[Index]]
    relationships_all: list[list[tuple[Index, Index, Index]]]


def read(source: Source) -> Annotations:
    """Read GQA-200. Its usual val is a part of test and has no file, so sbg draws val from train instead."""
    dictionary = source.companion("the dictionary", Contents.GQA200_NAMES, "GQA_200_ID_Info.json")
    classes, predicates = read_names(source.note(dictionary))
    splits = {
        split: _read_split(source, SceneBuilder(source, path, classes, predicates, "xyxy", 1, 1))
        for split, path in source.by_split(Contents.GQA200, "GQA_200_{}.json").items()
    }
    test = splits.get("test", [])
    is_published = len(test) > _SKIPPED_POSITION and test[_SKIPPED_POSITION].file_name == _SKIPPED_NAME
    withheld = [test.pop(_SKIPPED_POSITION)] if is_published else []
    return Annotations(classes, predicates, splits, withheld=withheld, is_public=True)


def read_names(path: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Read the class and predicate names of a GQA-200 dictionary, background first."""
    names = read_json(path, _Names)
    return _real_names(path, "classes", names.ind_to_classes), _real_names(
        path, "predicates", names.ind_to_predicates
    )


def _real_names(path: Path, kind: Kind, names: list[str]) -> tuple[str, ...]:
    real, place = strip_background(names)
    if names and place != "first":
        raise UserError(
            f"{path}: ind_to_{kind} begins with {names[0]!r}, "
            "but sbg needs the background as the first name; "
            f"put {BACKGROUND!r} first, and only there"
        )
    return with_background(path, kind, real)


def _read_split(source: Source, builder: SceneBuilder) -> list[Scene]:
    lists = vars(source.read_json(builder.path, _Split))
    images = len(lists["filenames_all"])
    for key, entries in lists.items():
        if len(entries) != images:
            raise UserError(
                f"{builder.path}: {key} has {len(entries)} entries for {images} file names; "
                "give each image exactly one entry"
            )
    scenes = [
        builder.build(
            Path(name).stem,
            name,
            (size.width, size.height),
            boxes,
            labels,
            relations,
            source.image_path(name),
        )
        for name, size, boxes, labels, relations in zip(*lists.values(), strict=True)
    ]
    return builder.checked(scenes)
