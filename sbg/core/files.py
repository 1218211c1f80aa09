"""The one place that writes, replaces and deletes files outside a cache.

sbg replaces or deletes a file only if it wrote that file itself, for the same project or model, and the file
is unchanged since. No option lifts this rule. To know its files, sbg keeps a record of each in the folder
`.sbg` beside it. A file that has a checksum of its own, such as a file of weights, needs no record.
"""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import xxhash
from filelock import FileLock

from sbg.core.console import note
from sbg.core.digests import digest_bytes
from sbg.core.errors import UserError

RECORDS = ".sbg"
_SCRATCH_PREFIX = ".sbg-scratch-"
_OTHER_PLACE = "choose another place for the output"

Owner = str | Callable[[Path], bool]
"""Whom a file is written for. A text names the model, and goes into the file's record. A function takes the
place of a record: it reads an existing file, and tells whether that file may be replaced."""


def take_over(folder: Path, names: Iterable[str]) -> None:
    """Record the files of a release that kept no records as sbg's own, and keep a copy of each."""
    paths = [folder / name for name in names if (folder / name).is_file() and not has_record(folder / name)]
    copies = next(folder / name for name in numbered("earlier-release") if not (folder / name).exists())
    copies.mkdir(exist_ok=True)
    for path in paths:
        shutil.copy2(path, copies)
        record_as_own(path)
    note(f"sbg cannot tell whether you edited the files of an earlier release, so {copies} has a copy.")


def why_protected(path: Path, owner: Owner = "") -> str | None:
    """Say why `path` must not be replaced. Return None if it may be, or if there is nothing to lose."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        return "is a folder or a link"
    if not path.exists() or not path.stat().st_size:
        return None
    if callable(owner):
        return None if owner(path) else "is not an unchanged file that sbg wrote for this project or model"
    if not has_record(path):
        return "exists, and sbg has no record that it wrote this file"
    recorded = _recorded(path)
    if not recorded:
        return "was changed after sbg wrote it"
    return None if recorded[0] == _digest_text(owner) else "was written for another model"


def require_replaceable(paths: Iterable[Path], way_out: str = _OTHER_PLACE, owner: Owner = "") -> None:
    """Refuse if one of `paths` must not be replaced. Commands call this before their long work."""
    for path in paths:
        if cause := why_protected(path, owner):
            raise UserError(f"{path} {cause}, so sbg does not replace it; {way_out}, or rename it")


def numbered(stem: str) -> Iterator[str]:
    """Yield `stem`, `stem-2`, `stem-3` and so on, for a writer that may choose the names of its files."""
    return (stem if number == 1 else f"{stem}-{number}" for number in count(1))


@contextmanager
def replacing(path: Path, owner: Owner = "") -> Iterator[Path]:
    """Yield a scratch path with the name of `path`, which becomes `path` if the block succeeds."""
    with replacing_together(path.parent, [path.name], owner) as scratch, _explain_full_disk(path):
        yield scratch / path.name


@contextmanager
def replacing_together(folder: Path, names: Sequence[str], owner: Owner = "") -> Iterator[Path]:
    """Yield a scratch folder whose files take the place of all `names` in `folder` if the block succeeds."""
    with scratch_folder(folder) as scratch:
        yield scratch
        move_files(scratch, folder, names, owner)


def move_files(
    scratch: Path, folder: Path, names: Sequence[str], owner: Owner = "", inputs: str = ""
) -> None:
    """Replace all `names` in `folder` by the files that `scratch` has. Other files in `folder` stay.

    Old and new files are never there at once. The last of several `names` is removed first and written last,
    so the set is complete if that file exists. `inputs` is recorded for `is_made_from`.
    """
    require_replaceable((folder / name for name in names), owner=owner)
    written = [name for name in names if (scratch / name).exists()]
    for name in written if isinstance(owner, str) else ():
        # The record comes first and keeps its earlier lines, so a killed process leaves no unknown file.
        record_as_own(folder / name, str(owner), scratch / name, inputs)
    for name in reversed(names) if len(names) > 1 else ():
        (folder / name).unlink(missing_ok=True)
    for name in written:
        (scratch / name).replace(folder / name)


def remove_if_own(path: Path) -> bool:
    """Delete `path` and its record, unless the file is protected. Return whether the file is gone."""
    if why_protected(path):
        return False
    path.unlink(missing_ok=True)
    _record(path).unlink(missing_ok=True)
    return True


def record_as_own(path: Path, owner: str = "", contents: Path | None = None, inputs: str = "") -> None:
    """Record that sbg wrote `path`, with the bytes of the file `contents` if they are not there yet."""
    _record(path).parent.mkdir(exist_ok=True)
    with _record(path).open("a", encoding="ascii") as record:
        record.write(f"{digest_bytes(contents or path)} {_digest_text(owner)} {_digest_text(inputs)}\n")


def is_made_from(path: Path, inputs: str) -> bool:
    """Return whether sbg wrote `path` from the same `inputs`, and the file is unchanged since."""
    return path.is_file() and has_record(path) and _recorded(path)[1:] == [_digest_text(inputs)]


def _recorded(path: Path) -> list[str]:
    """Return the digests of the owner and of the inputs that the present bytes of `path` were written for."""
    lines = (line.split(" ") for line in _record(path).read_text("ascii").splitlines())
    return {contents: others for contents, *others in lines}.get(digest_bytes(path), [])


def has_record(path: Path) -> bool:
    return _record(path).is_file()


def _record(path: Path) -> Path:
    # With the file's own name, a search for `*.csv` would find the record too.
    return path.parent / RECORDS / _digest_text(path.name)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, and remove the ones that killed commands have left there."""
    scratch = parent / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex}"
    with _explain_full_disk(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for other in list(parent.glob(f"{_SCRATCH_PREFIX}*/")):
            # A running command holds the lock of its folder. filelock's `Timeout` is an `OSError` too.
            with suppress(OSError), _locked(other, timeout=0):
                shutil.rmtree(other)
        with _locked(scratch):
            scratch.mkdir()
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _locked(scratch: Path, timeout: float = -1) -> Iterator[None]:
    lock = FileLock(scratch.with_suffix(".lock"), timeout=timeout)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


@contextmanager
def _explain_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(f"{path}: {error.strerror}; free some disk space and run the command again") from None


def _digest_text(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def is_unrecorded_json(path: Path, *keys: str) -> bool:
    """Return whether `path` has no record, and is a JSON file with the `keys` that sbg writes there."""
    with suppress(OSError, ValueError, AttributeError):
        return not has_record(path) and json.loads(path.read_bytes()).keys() >= set(keys)
    return False
