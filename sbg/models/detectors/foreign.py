"""Reading weights that another program wrote, without running code from the file.

The tensors must match the model exactly.
"""

import pickle
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbg.core.errors import NO_YOLO, UserError
from sbg.core.weight_files import load_without_code

# A pickle of NumPy arrays calls only these names. NumPy 2 renamed `numpy.core` and still reads the old name.
_ARRAY_GLOBALS = re.compile(
    r"collections\.OrderedDict|_codecs\.encode|numpy\.(ndarray|dtype)"
    r"|numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)"
)


class ForeignWeights:
    """A file's tensors by name. Taking a tensor removes it, so that leftover tensors can be refused."""

    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        self.path = path
        self.tensors = dict(tensors)

    def has(self, fragment: str) -> bool:
        """Return whether the name of any remaining tensor contains `fragment`."""
        return any(fragment in name for name in self.tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise UserError(
                f"{self.path}: the tensor {name} is missing; "
                "use a complete checkpoint together with the config that it was trained with"
            )
        return tuple(self.tensors[name].shape)

    def take(self, name: str, shape: Sequence[int]) -> Tensor:
        """Remove the tensor `name`, which must have `shape`, and return it as float32."""
        if self.shape(name) != tuple(shape):
            raise UserError(
                f"{self.path}: the tensor {name} has shape {self.shape(name)}, "
                f"but the model needs {tuple(shape)}; "
                "use --model-config to name the config that this checkpoint was trained with"
            )
        return self.tensors.pop(name).float()

    def discard(self, pattern: str) -> None:
        """Drop the tensors whose names contain a match of the regular expression `pattern`."""
        self.tensors = {name: value for name, value in self.tensors.items() if not re.search(pattern, name)}

    def refuse_leftovers(self) -> None:
        if self.tensors:
            raise UserError(
                f"{self.path}: the checkpoint has {len(self.tensors)} tensor(s) that the model does not use, "
                f"such as {next(iter(self.tensors))}; "
                "use --model-config to name the config that the checkpoint was trained with. "
                "If the network was modified, import its outputs with `sbg import` instead"
            )


def read_foreign_weights(path: Path) -> ForeignWeights:
    """Read the state dict of a `torch.save` file or a model zoo's `.pkl` file.

    The state dict may be at the top level, or under the key `model` or `blobs`.
    """
    if not path.is_file():
        hint = (
            "give `sbg init --checkpoint` the run's folder"
            if path.parent.joinpath("last_checkpoint").is_file()
            else "check the path of the checkpoint"
        )
        raise UserError(f"{path}: no such file; {hint}")
    try:
        content = _unpickle(path)
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if code_name := re.search(r"GLOBAL ([\w.]+)", str(error)):
            if code_name[1].startswith(("ultralytics.", "models.yolo.")):
                raise UserError(f"{path}: {NO_YOLO}") from None
            raise UserError(
                f"{path}: loading this file would run code ({code_name[1]}), so sbg refuses it; "
                "if you trust the file, save only its state dict to a new file and use the new file"
            ) from None
        raise UserError(
            f"{path}: the file is cut short, or is not a checkpoint of plain tensors; "
            "download or copy the file again"
        ) from None
    state = content.get("model", content.get("blobs", content)) if isinstance(content, dict) else None
    entries = state.items() if isinstance(state, dict) else ()
    tensors = {
        str(name).removeprefix("module."): torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in entries
        if isinstance(value, Tensor | np.ndarray)
    }
    if not tensors:
        raise UserError(
            f"{path}: the file holds no state dict, either at its top level or under the key `model`; "
            "name a model's checkpoint"
        )
    return ForeignWeights(path, tensors)


def _unpickle(path: Path) -> Any:
    # NumPy and torch warn about old file formats, which the user cannot change.
    with warnings.catch_warnings(action="ignore"):
        if path.suffix != ".pkl":
            return load_without_code(path)
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _ARRAY_GLOBALS.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return super().find_class(module, name)
