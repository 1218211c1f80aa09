"""Taking over the results, tables and training records of releases that kept no record of their files."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sbg.console import note
from sbg.files import has_record, numbered, record_as_own


def take_over(folder: Path, names: Iterable[str]) -> None:
    """Record the files as sbg's own. The user may have edited them, so a copy of each is kept."""
    paths = [folder / name for name in names if (folder / name).is_file() and not has_record(folder / name)]
    copies = next(folder / name for name in numbered("earlier-release") if not (folder / name).exists())
    copies.mkdir(exist_ok=True)
    for path in paths:
        shutil.copy2(path, copies)
        record_as_own(path)
    note(f"sbg cannot tell whether you edited the files of an earlier release, so {copies} has a copy.")


def is_unrecorded_json(path: Path, *keys: str) -> bool:
    """Return whether `path` has no record, and is a JSON file with the `keys` that sbg writes there."""
    with suppress(OSError, ValueError, AttributeError):
        return not has_record(path) and json.loads(path.read_bytes()).keys() >= set(keys)
    return False
