"""Recording the user's files that shaped a result, and noticing that one of them has changed."""

import ast
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash


def parse_code(path: Path) -> ast.Module | None:
    """A Python file without its comments and docstrings. None for any other file, and for broken code."""
    if path.suffix != ".py":
        return None
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not _is_without_effect(line)]
    return tree


def digest_file(path: Path) -> str:
    """A digest of the file's contents. In Python code, comments, docstrings and layout do not count."""
    tree = parse_code(path)
    return _digest_bytes(path) if tree is None else xxhash.xxh3_64_hexdigest(ast.unparse(tree).encode())


def recorded(digests: Mapping[Path, str], folder: Path) -> dict[str, str]:
    """`digests` by each file's way from `folder`, so that the record survives a move of the project."""
    record = {}
    for path in sorted(digests):
        with suppress(ValueError):  # Windows has no way from one drive to another.
            record[Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()] = digests[path]
    return record


def changed_file(record: Mapping[str, str], folder: Path) -> Path | None:
    """A file of `record` whose contents have changed. A missing file has not, so results can be copied."""
    for name, digest in record.items():
        path = (folder.resolve() / name).resolve()
        # Some results hold a digest of a Python file's bytes.
        if path.is_file() and digest != digest_file(path) and digest != _digest_bytes(path):
            return path
    return None


def _digest_bytes(path: Path) -> str:
    algorithm: Any = xxhash.xxh3_64
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _is_without_effect(line: ast.AST) -> bool:
    return isinstance(line, ast.Pass) or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
