"""The files that training writes: finished weights as safetensors, and the state that a run resumes from.

Both are encoded in memory and written by Python, because the libraries' own writers hide a full disk behind
errors of their own.
"""

import io
import json
import time
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sbg.cache_schema.weights import checksum, digest_tensors, encode_weights
from sbg.errors import UserError
from sbg.files import replacing

MODEL_KEY, DETECTOR_KEY = "sbg.model", "sbg.detector"


def save_tensors(path: Path, tensors: Mapping[str, Tensor], key: str, header: Mapping[str, Any]) -> None:
    """Write `tensors`, with `header` as the JSON of the metadata entry `key`."""
    stored = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(encode_weights(stored, key, header))


def read_metadata(path: Path, key: str) -> dict[str, Any] | None:
    """The header that `save_tensors` wrote; None if the file is missing, cut short or of another kind."""
    if not path.is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            return dict(json.loads((file.metadata() or {})[key]))
    except (SafetensorError, KeyError, ValueError):
        return None


def load_tensors(path: Path, header: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors of the file that has `header`. Files of earlier releases have no checksum to compare."""
    tensors = safetensors.torch.load_file(path)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    if "checksum" in header and header["checksum"] != checksum(arrays, header):
        raise UserError(f"{path}: altered since it was saved; copy it again, or train it again with --force")
    return tensors


def tensors_digest(path: Path, prefix: str = "") -> str:
    """Of the names, less `prefix`, and values of those tensors of a whole file that have that prefix."""
    with safe_open(path, "np") as file:
        names = sorted(name for name in file.keys() if name.startswith(prefix))  # noqa: SIM118 (not a dict)
        return digest_tensors((name.removeprefix(prefix), file.get_tensor(name)) for name in names)


def digest(description: Any, tensors: Mapping[str, Tensor]) -> str:
    """A digest of some JSON and some named tensors, wherever and however those lie in memory."""
    state = xxhash.xxh3_128(json.dumps(description, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        state.update(name.encode())
        state.update(tensor.detach().cpu().flatten().numpy().data)
    return state.hexdigest()


@dataclass
class ResumeFile:
    """The state of an unfinished training.

    Attributes:
        parts: by name, all that has a `state_dict`: modules, optimisers and schedulers.
        run: what is being trained, unless `path` says so. The state of another run is never restored.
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
        """Load the parts and return the `progress` that was saved; None if the file has none of this run."""
        if not self.path.is_file():
            return None
        try:
            # torch does not compare the archive's checksums, and would resume from altered weights.
            with zipfile.ZipFile(self.path) as archive:
                is_whole = archive.testzip() is None
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception:  # A damaged archive fails in many ways.
            is_whole = False
        if not is_whole or not isinstance(state, dict) or not state.keys() >= self.parts.keys():
            raise UserError(f"{self.path}: damaged, so training cannot resume; delete it to start again")
        if state.pop("run", None) != self.run:
            return None
        for name, part in self.parts.items():
            part.load_state_dict(state.pop(name))
        return state
