"""Temporary files for the later sections of an export, which fill while the first section is written."""

import shutil
import tempfile
from pathlib import Path
from typing import IO


def new_spool(beside: IO[bytes]) -> IO[bytes]:
    """It lies beside the export, since the system's folder for temporary files may be small or in memory."""
    return tempfile.TemporaryFile(dir=Path(beside.name).parent)


def append_spool(file: IO[bytes], spool: IO[bytes]) -> None:
    spool.seek(0)
    shutil.copyfileobj(spool, file)
