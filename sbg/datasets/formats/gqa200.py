"""GQA-200 (Dong et al., 2022): five parallel lists for each split."""

from dataclasses import dataclass
from pathlib import Path

from sbg.datasets.records import Box, FileName, Index, Name, Side, read_json
from sbg.datasets.scene import Scene
from sbg.datasets.source import Annotations, SceneBuilder, Source
from sbg.datasets.vocabulary import with_background
from sbg.errors import UserError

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
    """There is no `val`: the usual one lies inside the test set, so ours is cut from train."""
    classes, predicates = read_names(source.require("the dictionary", "GQA_200_ID_Info.json"))
    source.require("the annotation file", "GQA_200_Train.json", "GQA_200_Test.json")
    splits = {
        split: _read_split(source, SceneBuilder(path, classes, predicates))
        for split in ("train", "test")
        if (path := source.find(f"GQA_200_{split.title()}.json"))
    }
    test = splits.get("test", [])
    is_published = len(test) > _SKIPPED_POSITION and test[_SKIPPED_POSITION].file_name == _SKIPPED_NAME
    withheld = [test.pop(_SKIPPED_POSITION)] if is_published else []
    return Annotations(classes, predicates, splits, withheld=withheld)


def read_names(path: Path) -> tuple[tuple[str, ...], tuple[str, ...]]:
    names = read_json(path, _Names)
    return (
        with_background(path, "classes", names.ind_to_classes[1:]),
        with_background(path, "predicates", names.ind_to_predicates[1:]),
    )


def _read_split(source: Source, builder: SceneBuilder) -> list[Scene]:
    lists = vars(read_json(builder.path, _Split))
    images = len(lists["filenames_all"])
    for key, entries in lists.items():
        if len(entries) != images:
            raise UserError(
                f"{builder.path}: {key} has {len(entries)} entries for {images} file names; "
                "give each image one"
            )
    return [
        builder.build(
            Path(name).stem, name, (size.width, size.height), boxes, labels, relations, source.picture(name)
        )
        for name, size, boxes, labels, relations in zip(*lists.values(), strict=True)
    ]
