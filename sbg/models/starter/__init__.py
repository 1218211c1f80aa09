"""The relation model and generator that ship with sbg. `make starter` trains them."""

import filecmp
from pathlib import Path

NAME = "starter"
MODEL = Path(__file__).with_name("model.safetensors")
GENERATOR = Path(__file__).with_name("generator.safetensors")


def is_starter(weights: Path) -> bool:
    """Return whether the file `weights` is the starter model or a copy of it."""
    return filecmp.cmp(weights, MODEL, shallow=False)
