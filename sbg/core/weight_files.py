"""The files that training writes: finished weights as safetensors, and the state that a run resumes from.

Both are encoded in memory and then written by Python. The libraries' writers would report a full disk as an
unclear error.
"""

import io
import json
import time
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sbg.core.digests import checksum, digest_tensors, encode_weights
from sbg.core.errors import UserError
from sbg.core.files import has_record, record_as_own, replacing, require_replaceable
from sbg.core.torch_file import load_older_format

MODEL_KEY, DETECTOR_KEY = "sbg.model", "sbg.detector"


def save_tensors(path: Path, tensors: Mapping[str, Tensor], key: str, header: Mapping[str, Any]) -> None:
    """Write `tensors` to `path`, and store `header` as JSON in the metadata entry `key`."""
    stored = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    with replacing(path, partial(are_intact_weights, key)) as scratch:
        scratch.write_bytes(encode_weights(stored, key, header))


def are_intact_weights(key: str, path: Path) -> bool:
    """Return whether `path` is a file that `save_tensors` wrote with `key`, and is unchanged."""
    if (header := read_metadata(path, key)) is None:
        return False
    try:
        load_tensors(path, header)
    except UserError:
        return False
    return True


def read_metadata(path: Path, key: str) -> dict[str, Any] | None:
    """Return the header that `save_tensors` wrote.

    Return None if the file is missing, is cut short or is another kind of file.
    """
    if not path.is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            return dict(json.loads((file.metadata() or {})[key]))
    except (SafetensorError, KeyError, ValueError):
        return None


def load_tensors(path: Path, header: Mapping[str, Any]) -> dict[str, Tensor]:
    """Load the tensors of a file, and check them against the checksum in the file's `header`.

    The files of earlier releases have no checksum, so they are not checked.
    """
    tensors = safetensors.torch.load_file(path)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    if "checksum" in header and header["checksum"] != checksum(arrays, header):
        raise UserError(
            f"{path}: the file was altered after it was saved; "
            "copy the file again, or rename it and train again"
        )
    return tensors


def load_without_code(path: Path) -> Any:
    """Load a file that another program wrote with `torch.save`. Its tensors may come as NumPy arrays.

    torch 2.16 loads the format from before torch 1.6 only by running the file's code. The published
    checkpoints of Scene-Graph-Benchmark have that format, so sbg reads it itself.
    """
    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            return torch.load(file, map_location="cpu", weights_only=True)
    return load_older_format(path)


def tensors_digest(path: Path, prefix: str = "") -> str:
    """Return a digest of the tensors whose names start with `prefix`, in a file that is known to be intact.

    The digest covers their values, and their names without the prefix.
    """
    with safe_open(path, "np") as file:
        names = sorted(name for name in file.keys() if name.startswith(prefix))  # noqa: SIM118 (not a dict)
        return digest_tensors((name.removeprefix(prefix), file.get_tensor(name)) for name in names)


def digest(description: Any, tensors: Mapping[str, Tensor]) -> str:
    """Return a digest of JSON data and named tensors. It does not depend on their device or memory layout."""
    state = xxhash.xxh3_128(json.dumps(description, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        state.update(name.encode())
        state.update(tensor.detach().cpu().flatten().numpy().data)
    return state.hexdigest()


@dataclass
class ResumeFile:
    """A file with the state of an unfinished training.

    Attributes:
        parts: The objects that have a `state_dict`, by name: modules, optimisers and schedulers.
        interval_seconds: The time after which the next save is due.
        run: A description of the run, needed only if `path` does not identify the run. The state of a run
            with another description is never restored.
    """

    path: Path
    parts: Mapping[str, Any]
    interval_seconds: float
    run: Any = None
    _saved_at: float = field(default_factory=time.monotonic, init=False)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.interval_seconds

    def save(self, **progress: Any) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        encoded = io.BytesIO()
        torch.save(state | progress | {"run": self.run}, encoded)
        with replacing(self.path) as scratch:
            scratch.write_bytes(encoded.getbuffer())
        self._saved_at = time.monotonic()

    def restore(self) -> dict[str, Any] | None:
        """Load the saved state into `parts`, and return the `progress` that was passed to `save`.

        Return None if the file does not exist or belongs to another run.
        """
        if not self.path.is_file():
            return None
        try:
            # torch does not compare the archive's checksums, and would resume from altered weights.
            with zipfile.ZipFile(self.path) as archive:
                is_intact = archive.testzip() is None
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception:  # A damaged archive fails in many ways.
            is_intact = False
        if not is_intact or not isinstance(state, dict) or not state.keys() >= self.parts.keys():
            raise UserError(
                f"{self.path}: the file is damaged, so training cannot resume; "
                "rename the file to start the training from the beginning"
            )
        if not has_record(self.path):  # The file was copied here, or an earlier release wrote it.
            record_as_own(self.path)
        require_replaceable([self.path], "train under another name for the weights")
        if state.pop("run", None) != self.run:
            return None
        for name, part in self.parts.items():
            part.load_state_dict(state.pop(name))
        return state
