"""The annotation formats, and how each is recognised."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sbg.datasets.building import Annotations
from sbg.datasets.contents import Contents
from sbg.datasets.formats import coco, gqa200, gqa_raw, open_images, psg, reltr, vg_h5, vg_json, vrd
from sbg.datasets.records import read_json
from sbg.datasets.source import Source
from sbg.errors import UserError
from sbg.settings import DataSettings


@dataclass(frozen=True)
class Format:
    """A reader, and what its files hold.

    Attributes:
        annotations: the files with its relations, which give it away.
        companions: files that it reads beside those.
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

# Where the annotations themselves are missing, the reader of this format says what to add.
_INCOMPLETE = {
    Contents.COCO_WITHOUT_RELATIONS: "coco",
    Contents.VG_NAMES: "vg-h5",
    Contents.VG_OBJECTS: "vg",
    Contents.GQA200_NAMES: "gqa200",
    Contents.OPEN_IMAGES_NAMES: "open-images",
}


def recognise(path: Path) -> str:
    """The name of the format of the data set at `path`, a folder or one of its files, by their contents."""
    if not path.exists():
        raise UserError(f"{path}: no such data set; check the path")
    source = Source(DataSettings(path=path))
    if path.is_dir():
        files = source.files_at(0)
        if not (found := _formats_of(source, files)):
            found = _formats_of(source, files := [*files, *source.files_at(1)])
    elif not (found := _formats_of(source, files := [path])):
        served = [name for name, each in FORMATS.items() if source.contents(path) in each.companions]
        beside = _formats_of(source, source.files_at(0)) if served else {}
        found = {name: file for name, file in beside.items() if name in served}
    if len(found) > 1:
        listed = " and ".join(f"{file.relative_to(source.folder)} ({name})" for name, file in found.items())
        raise UserError(f"{path}: {listed} are different data sets; name one of these files, or say --format")
    if found:
        return next(iter(found))
    held = {source.contents(file): file for file in reversed(files)}
    if damaged := held.get(Contents.DAMAGED):
        if damaged.suffix.lower() != ".json":
            return "vg-h5"
        read_json(damaged, Any)  # Says where it breaks.
    for contents, name in _INCOMPLETE.items():
        if contents in held:
            return name
    raise UserError(
        f"{path}: no annotations in a known format; `sbg init --help` and docs/data.md list the formats"
    )


def unread_annotations(
    data: DataSettings, read: Collection[Path], *, any_format: bool = False
) -> dict[Path, list[str]]:
    """The files near a data set that hold annotations of its format and are not among `read`.

    Each comes with the splits that its name speaks of.
    """
    names = FORMATS if any_format else [data.format or recognise(data.path)]
    source, own = Source(data), {each for name in names for each in FORMATS[name].annotations}
    # A file that was named may lie anywhere, as in a home folder, so only its neighbours are looked at.
    nearby = (path for depth in range(3 if data.path.is_dir() else 1) for path in source.files_at(depth))
    return {
        path: source.splits_of(path) for path in nearby if path not in read and source.contents(path) in own
    }


def _formats_of(source: Source, files: list[Path]) -> dict[str, Path]:
    """Each format whose annotations are among `files`, with the first of them."""
    found: dict[str, Path] = {}
    for file in files:
        names = [name for name, each in FORMATS.items() if source.contents(file) in each.annotations]
        if "vg1800" in names and vg_h5.is_vg1800(file):
            found.setdefault("vg1800", file)
        elif names:
            found.setdefault(names[0], file)
    return found
