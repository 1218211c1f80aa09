"""The safetensors file of a generator or another fitted correction."""

import json
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError

from sbg.cache_schema.part import Array
from sbg.core.digests import checksum, encode_weights
from sbg.core.errors import CacheError, DamageError

GENERATOR_VERSION = 5
_GENERATOR_KEY = "sbg_generator"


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
