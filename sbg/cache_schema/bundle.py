"""Bundles: Zarr groups that are written once, are named after their content, and count only once committed.

Zarr reads a missing chunk as zeros, and two writers on one array lose data. So a bundle is encoded in memory,
and its `zarr.json` is stored last. That file is the commit: it lists the checksum of every other key. A
bundle's name ends in a digest of those checksums, so two writers that use the same name write the same bytes.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xxhash
import zarr
from numcodecs import blosc
from zarr.codecs import BloscCodec
from zarr.core.buffer import Buffer
from zarr.storage import MemoryStore

from sbg.cache_schema.part import Array
from sbg.cache_schema.store import Store
from sbg.core.digests import digest
from sbg.core.errors import DamageError

METADATA_KEY = "zarr.json"
TABLES = "tables"
PART_NAME = re.compile(r"part-\d+-[0-9a-f]+")
BUNDLE_NAME = re.compile(rf"{PART_NAME.pattern}|{TABLES}-[0-9a-f]+")
_CHUNK_BYTES = 64 << 20


def group_metadata(attributes: Mapping[str, Any]) -> bytes:
    """Return the bytes of the `zarr.json` of a group with these attributes."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=1).encode()


def read_attributes(store: Store, key: str) -> dict[str, Any] | None:
    """Return the attributes in the `zarr.json` at `key`, or None if there is no such key."""
    data = store.get(key)
    if data is None:
        return None
    try:
        return dict(json.loads(data).get("attributes", {}))
    except (ValueError, TypeError, AttributeError):
        raise _damage(store, key, "cut short or altered") from None


def write_bundle(
    store: Store,
    stem: str,
    arrays: Mapping[str, Array],
    attributes: Mapping[str, Any] | None = None,
    axes: Mapping[str, tuple[str, ...]] | None = None,
) -> str:
    """Store `arrays` as the group `<stem>-<digest>`, and return the path of that group.

    `axes` gives the names of each array's dimensions.
    """
    encoded: dict[str, Buffer] = {}
    group = zarr.create_group(MemoryStore(encoded))
    for name, array in arrays.items():
        chunk_count = max(1, math.ceil(array.nbytes / _CHUNK_BYTES))
        chunks = (math.ceil(len(array) / chunk_count), *array.shape[1:])
        stored = group.create_array(
            name,
            shape=array.shape,
            dtype=array.dtype,
            chunks=tuple(max(1, length) for length in chunks),
            # Floats shrink little under any codec, so they get the one that decodes fastest.
            compressors=BloscCodec(
                cname="lz4" if array.dtype.kind == "f" else "zstd", clevel=3, shuffle="shuffle"
            ),
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=axes[name] if axes else tuple(f"{name}_{axis}" for axis in range(array.ndim)),
            config={"write_empty_chunks": True},
        )
        # Zarr would copy and encode all the chunks at once.
        for start in range(0, len(array), chunks[0]) if array.size else ():
            stored[start : start + chunks[0]] = array[start : start + chunks[0]]
    del encoded[METADATA_KEY]
    commit = {
        **(attributes or {}),
        "stored_bytes": sum(map(len, encoded.values())),
        "checksums": {key: _checksum(value) for key, value in sorted(encoded.items())},
    }
    path = f"{stem}-{digest(commit)}"
    store.put_many({f"{path}/{key}": value for key, value in encoded.items()})
    store.put(f"{path}/{METADATA_KEY}", group_metadata(commit))
    return path


@dataclass(frozen=True)
class Bundle:
    """A committed bundle. The checksums of an array are verified before the array is decoded."""

    store: Store
    path: str
    attributes: dict[str, Any]

    @classmethod
    def open(cls, store: Store, path: str) -> Self:
        key = f"{path}/{METADATA_KEY}"
        attributes = read_attributes(store, key)
        if attributes is None:
            raise _damage(store, key, "missing")
        if not path.endswith(digest(attributes)):
            raise _damage(store, key, "altered")
        return cls(store, path, attributes)

    @property
    def array_names(self) -> set[str]:
        return {key.partition("/")[0] for key in self.attributes["checksums"]}

    def read(self, names: Collection[str]) -> dict[str, Array]:
        encoded = self._fetch(names)
        return {name: _decode(name, encoded) for name in names}

    def verify(self) -> None:
        """Verify the checksum of every key, and raise `DamageError` at the first one that is wrong."""
        self._fetch(self.array_names)

    def _fetch(self, names: Collection[str]) -> dict[str, Buffer]:
        checksums = self.attributes["checksums"]
        keys = [key for key in checksums if key.partition("/")[0] in names]
        values = {}
        for key, value in zip(keys, self.store.get_many(f"{self.path}/{key}" for key in keys), strict=True):
            if value is None or _checksum(value) != checksums[key]:
                fault = "missing" if value is None else "cut short or altered"
                raise _damage(self.store, f"{self.path}/{key}", fault)
            values[key] = value
        return values


def _damage(store: Store, key: str, fault: str) -> DamageError:
    is_in_split = "/" in key and not key.startswith(f"{TABLES}-")
    fix = (
        "run the command that wrote this split again" if is_in_split else "make a new cache in another place"
    )
    return DamageError(f"{store.location}/{key} is {fault}; {fix}, or copy the cache again")


def _decode(name: str, encoded: Mapping[str, Buffer]) -> Array:
    """Decompress straight into the result: Zarr's reader copies once more and takes twice as long."""
    metadata = json.loads(encoded[f"{name}/{METADATA_KEY}"].to_bytes())
    rows, *row_shape = metadata["shape"]
    chunk_rows = metadata["chunk_grid"]["configuration"]["chunk_shape"][0]
    chunks = np.empty((math.ceil(rows / chunk_rows), chunk_rows, *row_shape), metadata["data_type"])
    for index, chunk in enumerate(chunks if chunks.size else ()):
        blosc.decompress(encoded[f"{name}/c.{index}" + ".0" * len(row_shape)].as_numpy_array(), chunk)
    return chunks.reshape(len(chunks) * chunk_rows, *row_shape)[:rows]


def _checksum(value: Buffer) -> str:
    return xxhash.xxh3_64_hexdigest(value.as_numpy_array().data)
