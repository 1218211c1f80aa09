"""Escaping a user's names, so that spreadsheets, Markdown, LaTeX, plots and terminals show them as text."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import pandas as pd

# This matches text that a spreadsheet would run as a formula, or turn into a date or another number.
_NOT_TEXT = re.compile(r"\s*[=+\-@]|[\t\r]|(?![1-9]\d{0,14}$|0$)\d[\d\s.,:/eE%+-]*$")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
        "‡": r"$^\ddagger$",
    }
)


def one_line(name: str) -> str:
    """Replace each control character in `name` by a space."""
    return _CONTROLS.sub(" ", name)


def markdown(name: str) -> str:
    """Escape `name` for Markdown."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", one_line(name))


def latex(name: str) -> str:
    """Escape `name` for LaTeX."""
    # LaTeX would join two hyphens, apostrophes or commas into one other character.
    return re.sub(r"([-',])(?=\1)", r"\1{}", one_line(name).translate(_LATEX))


def listed(names: Sequence[str], limit: int = 12) -> str:
    """Quote the names and join them with commas, for a sentence. Names beyond `limit` are only counted."""
    shown = ", ".join(f'"{one_line(name)}"' for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def all_listed(names: Iterable[str]) -> str:
    """Quote all the distinct names and join them with commas, for a sentence."""
    distinct = [*dict.fromkeys(names)]
    return listed(distinct, limit=len(distinct))


def with_notes(frame: pd.DataFrame, warnings: Sequence[str], caveats: Sequence[str] = ()) -> pd.DataFrame:
    """Put the `caveats` and `warnings` into the last columns, so that a copied row keeps them."""
    return frame.assign(
        **{name: " ".join(lines) for name, lines in (("note", caveats), ("warning", warnings)) if lines}
    )


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write a CSV file with four decimals. Text that a spreadsheet would convert gets an apostrophe."""
    frame = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map(lru_cache(_spreadsheet_text))
    text = frame.to_csv(index=False, float_format="{:z.4f}".format, lineterminator="\n")
    # Excel reads UTF-8 only after a byte-order mark. The mark can confuse scripts, so ASCII files get none.
    path.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _spreadsheet_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    return f"'{one_line(cell)}" if _NOT_TEXT.match(cell) else one_line(cell)
