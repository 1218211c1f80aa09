"""Digests of values, files and arrays, and safetensors files that hold their own checksum."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
import xxhash
from numpy.typing import NDArray


def digest(value: Any) -> str:
    """Return a short digest of any value that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest_bytes(path: Path, algorithm: Any = xxhash.xxh3_64) -> str:
    """Return a digest of the bytes of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def digest_tensors(tensors: Iterable[tuple[str, NDArray]], preamble: str = "") -> str:
    """Return a digest of the tensors' names and values, in the given order."""
    state = xxhash.xxh3_64(preamble.encode())
    for name, array in tensors:
        state.update(name.encode())
        state.update(array.ravel().view("u1").data)
    return state.hexdigest()


def checksum(tensors: Mapping[str, NDArray], header: Mapping[str, Any]) -> str:
    """Return the checksum of `tensors` and of `header`, without the header's own entry `checksum`.

    For a generator, the only part of the header that is covered is its `description`.
    """
    covered = header.get("description", {name: header[name] for name in header if name != "checksum"})
    return digest_tensors(((name, tensors[name]) for name in sorted(tensors)), json.dumps(covered))


def encode_weights(tensors: dict[str, NDArray], key: str, header: Mapping[str, Any]) -> bytes:
    """Return a safetensors file of `tensors`, with `header` and a checksum as JSON in the metadata `key`."""
    # There is only one entry, because safetensors writes several in an order that changes from run to run.
    return safetensors.numpy.save(
        tensors, {key: json.dumps({**header, "checksum": checksum(tensors, header)})}
    )
