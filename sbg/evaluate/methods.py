"""The methods of `--method`: loading one, and keeping its rows when the others are scored again."""

import inspect
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from sbg.cache_schema import Lineage
from sbg.cache_schema.lineage import split_key
from sbg.corrections import Correction, Inf
from sbg.errors import UserError
from sbg.evaluate.results import Results
from sbg.evaluate.rows import require_correction
from sbg.evaluate.text import listed
from sbg.metrics.scores import Scores

_ON_REQUEST = {kind.method: kind for kind in (Inf,)}


def load_method(address: str, seeds: Sequence[int] = ()) -> list[Correction]:
    """An instance of `FILE.py:CLASS` for each seed. Without seeds, one with its class's seed, or 0.

    The name of a built-in that is not in every table gives one instance, as it draws nothing at random.
    """
    if address in _ON_REQUEST:
        return [_ON_REQUEST[address]()]
    file, _, name = address.rpartition(":")
    if not file or not name.isidentifier():
        raise UserError(
            f"--method {address}: give the file and the class, as in mine.py:Mine, or"
            f" {listed([*_ON_REQUEST])}; the other built-in methods are scored without it"
        )
    module = _import(Path(file).expanduser())
    kind: Any = vars(module).get(name)
    if not isinstance(kind, type):
        found = [
            key
            for key, each in vars(module).items()
            if inspect.isclass(each) and each.__module__ == module.__name__
        ]
        raise UserError(f"{file} has no class {name}; it has {listed(found) if found else 'none'}")
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise UserError(f"{address} is made without arguments, but is {error}; give it a default") from None
    instances = [kind() for _ in set(seeds) or [0]]
    for instance, seed in zip(
        instances, sorted(set(seeds)) or [require_correction(instances[0]).seed or 0], strict=True
    ):
        vars(instance)["seed"] = seed
    return list(map(require_correction, instances))


def source_of(correction: Correction, folder: Path) -> dict[str, str] | None:
    """None unless it `is_requested`. Else a user's `file`, from `folder`, and its `digest`, if it has one."""
    kind = type(correction)
    if not correction.is_scored_on_request:
        return None
    with suppress(TypeError, OSError, ValueError):  # A notebook has no file, and another drive no way to it.
        file = Path(inspect.getfile(kind))
        return {
            "file": Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix(),
            "digest": _digest(file),
        }
    return {}


def edited_source(folder: Path, rows: Sequence[dict[str, Any]]) -> str | None:
    """Which file of the `rows` of a lineage has changed, in words. A missing one has not."""
    for source in (row["source"] for row in rows if row.get("source")):
        file = (folder.resolve() / source["file"]).resolve()
        if file.is_file() and _digest(file) != source["digest"]:
            return f"{file} has changed"
    return None


def earlier_rows(
    folder: Path, splits: dict[str, str], scored: Sequence[Correction]
) -> tuple[list[tuple[Scores, dict[str, Any]]], list[str], Lineage]:
    """The rows of `--method` in `folder` that still hold, with their records; notes; and their lineage.

    Their code is not run again, since sbg never loads code that the command line does not name.

    Args:
        splits: the present digest of each split that is used, as a lineage names it.
        scored: the corrections that are scored now, which replace rows of their names.
    """
    try:
        earlier = Results.load(folder)
    except UserError:
        return [], [], Lineage()
    lineage = earlier.lineage or Lineage()
    names = {each.method for each in scored}
    has_same_splits = all(lineage.inputs.get(name) == digest for name, digest in splits.items())
    kept, notes = [], []
    for scores, row in zip(earlier.scores, lineage.settings.get("rows", ()), strict=False):
        if row.get("source") is None or names & {row["name"], scores.method}:
            continue
        if change := edited_source(folder, [row]) if has_same_splits else "the cache's splits have changed":
            notes.append(f"{row['name']} is left out, as {change}; score it again with --method.")
        else:
            kept.append((scores, row))
            notes += [f"{row['name']} is kept from an earlier run; --fresh leaves it out.", *row["remarks"]]
    used = {split_key(split): digest for split, digest in lineage.splits.items()}
    return (
        kept,
        list(dict.fromkeys(notes)),
        Lineage(inputs=used, images=lineage.images) if kept else Lineage(),
    )


def _import(path: Path) -> ModuleType:
    """Run a file as Python would run a script, with its neighbours importable, but not as `__main__`."""
    if not path.is_file():
        raise UserError(f"{path}: no such file; give --method the path of a Python file")
    module = ModuleType(f"sbg_method_{xxhash.xxh32_hexdigest(bytes(path.resolve()))}")
    module.__file__ = str(path.resolve())
    try:
        # From the source, since Python's bytecode cache misses an edit that keeps the size and the second.
        code = compile(path.read_bytes(), module.__file__, "exec")
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}; fix the file") from None
    sys.modules[module.__name__] = module
    sys.path.append(str(path.resolve().parent))
    exec(code, vars(module))
    return module


def _digest(file: Path) -> str:
    return xxhash.xxh3_64_hexdigest(file.read_bytes())
