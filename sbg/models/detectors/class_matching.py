"""Matching a pretrained detector's labels to a model's classes by name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sbg.datasets.records import Name, read_json

# This maps a label of COCO or VOC to the classes that may replace it, with the closest class first.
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
# Some of COCO's labels, each with the classes of things that people use in the same way, the closest first.
# In `sbg predict`, they replace the `SYNONYMS` of a label: the class "glass" also holds spectacles, and a
# toy is not a "bear". A cache never uses them, because a spoon must not be scored as a fork.
STAND_INS = {
    "baseball bat": ("bat", "racket"),
    "mouse": ("keyboard",),
    "oven": ("stove", "cabinet"),
    "refrigerator": ("fridge", "cabinet"),
    "remote": ("remote control", "cell phone", "phone"),
    "scissors": ("knife",),
    "snowboard": ("board", "skateboard", "surfboard"),
    "spoon": ("fork",),
    "teddy bear": ("stuffed animal", "toy", "pillow"),
    "wine glass": ("cup", "glass"),
}
# Detectors give these labels to the class numbers that their data set does not use.
_PLACEHOLDERS = frozenset({"", "n/a", "background", "none"})
# These words mean something else without their final s.
_NOT_PLURALS = frozenset({"glasses", "shorts"})


@dataclass(frozen=True)
class ClassMatch:
    """The result of matching a detector's labels to a model's classes.

    Attributes:
        classes: For each of the detector's labels, the model's class from 1, or 0 if no class matches.
        unmatched: The labels that match no class, apart from placeholders such as "N/A".
    """

    classes: tuple[int, ...]
    unmatched: tuple[str, ...]


def read_synonyms(path: Path | str) -> dict[str, str]:
    """Read a JSON object that maps a detector's labels to a model's classes."""
    return read_json(Path(path), dict[Name, Name])


def match_classes(
    labels: Sequence[str],
    classes: Sequence[str],
    synonyms: Mapping[str, str] | None = None,
    with_stand_ins: bool = False,
) -> ClassMatch:
    """Find each of a detector's `labels` among `classes` (background first).

    A label that the user's `synonyms` map to a class is looked up under that name only. Any other label is
    looked up under its own name first, and then under `SYNONYMS` or `STAND_INS`. Case, spaces, hyphens and
    underscores are ignored. A plural s is ignored only if no class matches with it.
    """
    exact = {name: index for index, name in enumerate(classes) if index}
    plain = _first_indices((_plain(name), index) for name, index in exact.items())
    singular = _first_indices((_singular(name), index) for name, index in plain.items())
    alternatives = SYNONYMS | STAND_INS if with_stand_ins else SYNONYMS
    built_in = {_plain(label): names for label, names in alternatives.items()}
    user_synonyms = {_plain(label): name for label, name in (synonyms or {}).items()}

    def find(label: str) -> int:
        key = _plain(label)
        for name in [user_synonyms[key]] if key in user_synonyms else [label, *built_in.get(key, ())]:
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
