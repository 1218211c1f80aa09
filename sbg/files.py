"""Digesting files, and replacing them without a moment at which they are half written."""

import errno
import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from sbg.errors import UserError

_LOCK = ".lock"
_SCRATCH_PREFIX = ".sbg-scratch-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path with `path`'s suffix, which becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    with _explain_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def replacing_together(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a scratch folder whose files take the place of all `names` in `folder` if the block succeeds.

    Old and new files are never there at once. The last of `names` is removed first and written last, so the
    set is complete if that file exists. Other files in `folder` stay.
    """
    with _explain_full_disk(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        with (
            tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=folder) as scratch,
            FileLock(Path(scratch, _LOCK)),
        ):
            yield Path(scratch)
            for name in reversed(names):
                (folder / name).unlink(missing_ok=True)
            for name in names:
                if (file := Path(scratch, name)).exists():
                    file.replace(folder / name)


def _remove_abandoned(folder: Path) -> None:
    """Remove the scratch folders of killed commands. A running command still holds its folder's lock."""
    for lock in list(folder.glob(f"{_SCRATCH_PREFIX}*/{_LOCK}")):
        with suppress(OSError):  # filelock's `Timeout` is an `OSError` too.
            with FileLock(lock, timeout=0):
                pass
            shutil.rmtree(lock.parent)


@contextmanager
def _explain_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(f"{path}: {error.strerror}; free some disk space and run the command again") from None


def digest_bytes(path: Path) -> str:
    """Return a digest of the bytes of a file."""
    algorithm: Any = xxhash.xxh3_64
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
