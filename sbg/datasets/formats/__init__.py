"""The annotation formats, and how each is recognised."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sbg.datasets.formats import coco, gqa200, gqa_raw, psg, vg_h5, vrd
from sbg.datasets.source import Annotations, Source
from sbg.errors import UserError


@dataclass(frozen=True)
class Format:
    """A reader, and the names of the files that give its format away.

    Attributes:
        companion: a file that must lie in the folder too, where other formats use the same names.
    """

    read: Callable[[Source], Annotations]
    file_patterns: tuple[str, ...]
    companion: str = "*"


# The first match wins, so a format with more particular file names stands earlier.
FORMATS = {
    "gqa200": Format(gqa200.read, ("GQA_200_*.json",)),
    "vg1800": Format(vg_h5.read_vg1800, ("VG.h5", "1000/VG.h5", "VG-dicts.json")),
    "vg-h5": Format(vg_h5.read, ("*-SGG*.h5", "*-dicts*.json")),
    "gqa": Format(gqa_raw.read, ("*sceneGraphs.json",)),
    "psg": Format(psg.read, ("psg*.json",)),
    "vrd": Format(vrd.read, ("annotations_*.json",), companion="predicates.json"),
    "coco": Format(coco.read, ("*.json", "*/_annotations.coco.json")),
}


def recognise(path: Path) -> str:
    """The name of the format of the data set at `path`, a folder or one of its annotation files."""
    if not path.exists():
        raise UserError(f"{path}: no such data set; check the path")
    source = Source(path)
    for name, candidate in FORMATS.items():
        patterns = candidate.file_patterns
        fits = source.find(*patterns) if path.is_dir() else any(map(path.match, patterns))
        if fits and source.find(candidate.companion):
            return name
    raise UserError(
        f"{path}: no annotations in a known format; name a COCO-style .json file, "
        "or the folder of a VG h5, GQA, GQA-200, PSG or VRD data set"
    )
