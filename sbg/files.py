"""Replacing a file without a moment at which it is half written."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path with `path`'s suffix, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        yield scratch
        # safetensors puts a file of its own there, which only its owner could read.
        scratch.chmod(usual_mode)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
