"""The annotation formats, and how each is recognised."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sbg.core.errors import UserError
from sbg.datasets.building import Annotations
from sbg.datasets.contents import Contents
from sbg.datasets.formats import coco, gqa200, gqa_raw, open_images, psg, reltr, vg_h5, vg_json, vrd
from sbg.datasets.records import read_json
from sbg.datasets.source import Source
from sbg.settings import DataSettings


@dataclass(frozen=True)
class Format:
    """An annotation format: its reader, and the kinds of file that it consists of.

    Attributes:
        annotations: the kinds of file that hold the relations. The format is recognised by these.
        companions: the other kinds of file that the reader reads.
    """

    read: Callable[[Source], Annotations]
    annotations: tuple[Contents, ...]
    companions: tuple[Contents, ...] = ()


FORMATS = {
    "coco": Format(coco.read, (Contents.COCO,)),
    "reltr": Format(reltr.read, (Contents.RELTR_RELATIONS,), (Contents.COCO_WITHOUT_RELATIONS,)),
    "vg-h5": Format(vg_h5.read, (Contents.VG_H5,), (Contents.VG_NAMES, Contents.VG_IMAGES)),
    "vg1800": Format(vg_h5.read_vg1800, (Contents.VG_H5,), (Contents.VG_NAMES, Contents.VG_IMAGES)),
    "vg": Format(vg_json.read, vg_json.CONTENTS, (Contents.VG_OBJECTS, Contents.VG_IMAGES)),
    "gqa": Format(gqa_raw.read, (Contents.GQA,)),
    "gqa200": Format(gqa200.read, (Contents.GQA200,), (Contents.GQA200_NAMES,)),
    "open-images": Format(open_images.read, (Contents.OPEN_IMAGES,), (Contents.OPEN_IMAGES_NAMES,)),
    "psg": Format(psg.read, (Contents.PSG,)),
    "vrd": Format(vrd.read, (Contents.VRD,)),
}

# If only one of these files is found, the reader of its format reports which annotations are missing.
_INCOMPLETE = {
    Contents.COCO_WITHOUT_RELATIONS: "coco",
    Contents.VG_NAMES: "vg-h5",
    Contents.VG_OBJECTS: "vg",
    Contents.GQA200_NAMES: "gqa200",
    Contents.OPEN_IMAGES_NAMES: "open-images",
}


def recognise(path: Path) -> str:
    """Recognise a data set's format by contents, and return its name. `path` is a folder or a file."""
    if not path.exists():
        raise UserError(f"{path}: no such data set; check the path")
    source = Source(DataSettings(path=path))
    if path.is_dir():
        files = source.files_at(0)
        if not (found := _formats_of(source, files)):
            found = _formats_of(source, files := [*files, *source.files_at(1)])
    elif not (found := _formats_of(source, files := [path])):
        possible = [
            name for name, data_format in FORMATS.items() if source.contents(path) in data_format.companions
        ]
        beside = _formats_of(source, source.files_at(0)) if possible else {}
        found = {name: file for name, file in beside.items() if name in possible}
    if len(found) > 1:
        listed = " and ".join(f"{file.relative_to(source.folder)} ({name})" for name, file in found.items())
        raise UserError(
            f"{path}: {listed} are different data sets; "
            "give one of these files as the data set, or choose one with --format"
        )
    if found:
        return next(iter(found))
    held = {source.contents(file): file for file in reversed(files)}
    if damaged := held.get(Contents.DAMAGED):
        if damaged.suffix.lower() != ".json":
            return "vg-h5"
        read_json(damaged, Any)  # This raises an error that says where the file is broken.
    for contents, name in _INCOMPLETE.items():
        if contents in held:
            return name
    raise UserError(
        f"{path}: sbg found no annotations in a known format; "
        "`sbg init --help` and docs/reference/data.md list the formats"
    )


def unread_annotations(
    data: DataSettings, read: Collection[Path], *, any_format: bool = False
) -> dict[Path, list[str]]:
    """Return the files near a data set that hold annotations of its format but are not among `read`.

    Each file is mapped to the splits that its name mentions. With `any_format`, all formats count.
    """
    names = FORMATS if any_format else [data.format or recognise(data.path)]
    source, wanted = Source(data), {contents for name in names for contents in FORMATS[name].annotations}
    # A file that the user named may be anywhere, even in a home folder, so only its own folder is searched.
    nearby = (path for depth in range(3 if data.path.is_dir() else 1) for path in source.files_at(depth))
    return {
        path: source.splits_of(path)
        for path in nearby
        if path not in read and source.contents(path) in wanted
    }


def _formats_of(source: Source, files: list[Path]) -> dict[str, Path]:
    """Return each format that has an annotation file among `files`, with the first such file."""
    found: dict[str, Path] = {}
    for file in files:
        names = [
            name for name, data_format in FORMATS.items() if source.contents(file) in data_format.annotations
        ]
        if "vg1800" in names and vg_h5.is_vg1800(file):
            found.setdefault("vg1800", file)
        elif names:
            found.setdefault(names[0], file)
    return found
