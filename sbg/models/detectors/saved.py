"""The safetensors file of a detector that sbg trained: its weights, architecture, classes and training."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sbg.errors import UserError
from sbg.files import replacing
from sbg.models.detectors.base import Detector

SUFFIX = ".safetensors"
FORMAT_VERSION = 1
_METADATA_KEY = "sbg.detector"


@dataclass(frozen=True)
class SavedDetector:
    description: dict[str, Any]
    classes: tuple[str, ...]
    state: dict[str, Tensor]


def save_detector(detector: Detector, path: Path, classes: Sequence[str], training: dict[str, Any]) -> None:
    """Write `detector`, its `classes` (background first) and a JSON record of its `training`."""
    header = {
        "version": FORMAT_VERSION,
        "detector": detector.describe(),
        "classes": list(classes),
        "training": training,
    }
    state = {name: value.cpu().contiguous() for name, value in detector.state_dict().items()}
    with replacing(path) as scratch:
        save_file(state, scratch, {_METADATA_KEY: json.dumps(header)})


def read_detector(path: Path) -> SavedDetector:
    if not path.is_file():
        raise UserError(f"{path}: no such file; run `sbg train-detector`, or mend weights under [detector]")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, KeyError, json.JSONDecodeError):
        raise UserError(
            f"{path}: cut short, or not a detector from `sbg train-detector`; "
            "mend weights under [detector], or the kind if another program trained it"
        ) from None
    if header["version"] > FORMAT_VERSION:
        raise UserError(f"{path}: format version {header['version']} comes from a newer sbg; upgrade sbg")
    return SavedDetector(header["detector"], tuple(header["classes"]), state)
