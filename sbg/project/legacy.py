"""Reading the records that earlier releases stored."""

import os
from pathlib import Path

import xxhash

from sbg.cache_schema import Lineage

_BLOCK_BYTES = 4096
_COMPRESSED_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8")


def has_sampled_digests(lineage: Lineage) -> bool:
    """Whether `lineage` knows image files by `sampled_file_digest`, and not by all their bytes."""
    return any(name.endswith(" pictures") for name in lineage.inputs)


def sampled_file_digest(path: Path | None) -> int:
    """An image's digest as the input `pictures` records it: of three blocks of a compressed file."""
    if path is None or not path.is_file():
        return 0
    with path.open("rb", buffering=0) as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(_BLOCK_BYTES)
        state = xxhash.xxh3_64(head, seed=size)
        if size > 4 * _BLOCK_BYTES and head.startswith(_COMPRESSED_SIGNATURES):
            for start in (size // 2, size - _BLOCK_BYTES):
                file.seek(start)
                state.update(file.read(_BLOCK_BYTES))
        else:
            state.update(file.readall())
    return state.intdigest()
