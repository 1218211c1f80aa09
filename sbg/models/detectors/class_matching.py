"""Matching a pretrained detector's labels to a model's classes by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sbg.datasets.records import Name, read_json

# A detector's label, and the classes that may stand for it, the closest first. Labels are COCO's and VOC's.
SYNONYMS = {
    "aeroplane": ("airplane", "plane"),
    "airplane": ("plane", "aeroplane"),
    "backpack": ("bag",),
    "baseball bat": ("bat",),
    "baseball glove": ("glove",),
    "bicycle": ("bike",),
    "carrot": ("vegetable", "food"),
    "cell phone": ("mobile phone", "phone"),
    "couch": ("sofa",),
    "dining table": ("table",),
    "donut": ("doughnut", "food"),
    "eye glasses": ("glasses",),
    "fire hydrant": ("hydrant",),
    "handbag": ("purse", "bag"),
    "hot dog": ("food",),
    "motorbike": ("motorcycle",),
    "motorcycle": ("motorbike",),
    "potted plant": ("plant",),
    "refrigerator": ("fridge",),
    "remote": ("remote control",),
    "sandwich": ("food",),
    "snowboard": ("board",),
    "sofa": ("couch",),
    "sports ball": ("ball",),
    "stop sign": ("sign",),
    "street sign": ("sign",),
    "suitcase": ("luggage", "bag"),
    "teddy bear": ("stuffed animal", "toy", "bear"),
    "tennis racket": ("racket",),
    "tv": ("television", "monitor", "screen"),
    "tv monitor": ("tv", "television", "monitor", "screen"),
    "wine glass": ("glass",),
}
# What detectors call the numbers that their data set left unused.
_PLACEHOLDERS = frozenset({"", "n/a", "background", "none"})
# A plural that is another thing than its singular.
_NOT_PLURALS = frozenset({"glasses", "shorts"})


@dataclass(frozen=True)
class ClassMatch:
    """
    Attributes:
        classes: for each of the detector's labels, the model's class from 1, or 0 if it has none.
        unmatched: the labels without a class, placeholders such as "N/A" aside.
    """

    classes: tuple[int, ...]
    unmatched: tuple[str, ...]


def read_synonyms(path: Path | str) -> dict[str, str]:
    """A JSON object from a detector's labels to a model's classes."""
    return read_json(Path(path), dict[Name, Name])


def match_classes(
    labels: Sequence[str],
    classes: Sequence[str],
    synonyms: Mapping[str, str] | None = None,
    alternatives: Mapping[str, Sequence[str]] = SYNONYMS,
) -> ClassMatch:
    """Find each of a detector's `labels` among `classes` (background first).

    The user's `synonyms`, from label to class, come first; then the label itself; then its `alternatives`.
    Case, spaces, hyphens and underscores do not count, nor does a plural s where no name matches as it is.
    """
    exact = {name: index for index, name in enumerate(classes) if index}
    plain = _first_indices((_plain(name), index) for name, index in exact.items())
    singular = _first_indices((_singular(name), index) for name, index in plain.items())
    built_in = {_plain(label): names for label, names in alternatives.items()}
    own = {_plain(label): name for label, name in (synonyms or {}).items()}

    def find(label: str) -> int:
        key = _plain(label)
        for name in [own[key]] if key in own else [label, *built_in.get(key, ())]:
            if index := exact.get(name) or plain.get(_plain(name)) or singular.get(_singular(_plain(name))):
                return index
        return 0

    found = tuple(map(find, labels))
    unmatched = (label for label, index in zip(labels, found, strict=True) if not index)
    named = (label for label in unmatched if _plain(label) not in _PLACEHOLDERS)
    return ClassMatch(found, tuple(dict.fromkeys(named)))


def _first_indices(entries: Iterable[tuple[str, int]]) -> dict[str, int]:
    return dict(reversed(list(entries)))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _singular(name: str) -> str:
    return name if name in _NOT_PLURALS or name.endswith("ss") else name.removesuffix("s")
