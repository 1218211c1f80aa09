"""Class and predicate names, and the way from a file's ids to their indices."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from sbg import limits
from sbg.datasets.scene import BACKGROUND
from sbg.errors import UserError

Kind = Literal["classes", "predicates"]

_SAYS_BACKGROUND = re.compile(r"[\W_]*(background|bg|no[\W_]?rel(ation(ship)?)?)[\W_]*", re.IGNORECASE)


@dataclass(frozen=True)
class Vocabulary:
    """`names` has the background first; `indices` maps each id of the file to a position in `names`."""

    names: tuple[str, ...]
    indices: dict[str, int]

    @classmethod
    def from_ids(cls, path: Path, kind: Kind, entries: Iterable[tuple[str, str]]) -> Self:
        """Number (id, name) entries by the rank of their ids. Ids that share a name are one class.

        Id 0 is the background only if its name says so.
        """
        named: dict[str, str] = {}
        for key, name in entries:
            if named.setdefault(key, name) != name:
                raise UserError(
                    f"{path}: the {kind} {named[key]!r} and {name!r} share the id {key!r}; give each its own"
                )
        positions = {BACKGROUND: 0}
        indices = {}
        for key in sorted(named, key=_numbers_by_value):
            name = BACKGROUND if key == "0" and _SAYS_BACKGROUND.fullmatch(named[key]) else named[key]
            indices[key] = positions.setdefault(name, len(positions))
        return cls(with_background(path, kind, list(positions)[1:]), indices)


def with_background(path: Path, kind: Kind, names: Sequence[str]) -> tuple[str, ...]:
    """`names` with the background put first, once their number is seen to be within the limit."""
    limit = limits.MAX_CLASSES if kind == "classes" else limits.MAX_PREDICATES
    if not names:
        raise UserError(f"{path}: it names no {kind}; list at least one")
    if len(names) > limit:
        raise UserError(f"{path}: {len(names):,} {kind} are over the limit of {limit:,}; drop the rarest")
    return (BACKGROUND, *names)


def _numbers_by_value(key: str) -> tuple[int, str]:
    """A sort key that puts "9" before "10", and "c9" before "c10"."""
    return len(key), key
