"""The safetensors files of generators, models and detectors, each with a JSON header that has a checksum."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import safetensors.numpy
import xxhash
from safetensors import SafetensorError

from sbg.cache_schema.part import Array
from sbg.errors import CacheError, DamageError

GENERATOR_VERSION = 5
_GENERATOR_KEY = "sbg_generator"


def encode_weights(tensors: dict[str, Array], key: str, header: Mapping[str, Any]) -> bytes:
    """Return a safetensors file of `tensors`, with `header` and a checksum as JSON in the metadata `key`."""
    # There is only one entry, because safetensors writes several in an order that changes from run to run.
    return safetensors.numpy.save(
        tensors, {key: json.dumps({**header, "checksum": checksum(tensors, header)})}
    )


def checksum(tensors: Mapping[str, Array], header: Mapping[str, Any]) -> str:
    """Return the checksum of `tensors` and of `header`, without the header's own entry `checksum`.

    For a generator, the only part of the header that is covered is its `description`.
    """
    covered = header.get("description", {name: header[name] for name in header if name != "checksum"})
    return digest_tensors(((name, tensors[name]) for name in sorted(tensors)), json.dumps(covered))


def digest_tensors(tensors: Iterable[tuple[str, Array]], preamble: str = "") -> str:
    """Return a digest of the tensors' names and values, in the given order."""
    state = xxhash.xxh3_64(preamble.encode())
    for name, array in tensors:
        state.update(name.encode())
        state.update(array.ravel().view("u1").data)
    return state.hexdigest()


def encode_generator(tensors: dict[str, Array], description: dict[str, Any]) -> bytes:
    header = {"format_version": GENERATOR_VERSION, "checksum": None, "description": description}
    return encode_weights(tensors, _GENERATOR_KEY, header)


def decode_generator(data: bytes, origin: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the tensors and the description in the generator file `data`.

    `origin` is the name of the file in error messages.
    """
    damaged = DamageError(
        f"{origin} is cut short, was altered, or is not a safetensors file; "
        "copy the file again, or move it away and run `sbg train-bgan` again"
    )
    try:
        tensors = safetensors.numpy.load(data)
        # safetensors reads metadata only from a path; its header is JSON after an eight-byte length.
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__", {})
        header = json.loads(metadata.get(_GENERATOR_KEY, "null"))
    except (SafetensorError, ValueError):
        raise damaged from None
    if header is None:
        raise CacheError(f"{origin} is not a generator; name a file from a cache's generators folder")
    if header.get("format_version", 0) > GENERATOR_VERSION:
        raise CacheError(f"{origin} was written by a newer sbg; upgrade sbg")
    if header.get("checksum") != checksum(tensors, header):
        raise damaged
    return tensors, header["description"]
