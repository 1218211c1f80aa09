"""Class and predicate names, and the mapping from a file's ids to their indices."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from sbg.cache_schema.header import BACKGROUND
from sbg.core import limits
from sbg.core.conventions import is_background, strip_background
from sbg.core.errors import UserError

Kind = Literal["classes", "predicates"]


@dataclass(frozen=True)
class NamesById:
    """The classes or the predicates of a file.

    Attributes:
        names: the names, with the background first.
        indices: the position in `names` of each id of the file.
    """

    names: tuple[str, ...]
    indices: dict[str, int]

    @classmethod
    def from_ids(
        cls, path: Path, kind: Kind, entries: Iterable[tuple[str, str]], in_use: Collection[str] = ()
    ) -> Self:
        """Number (id, name) entries by the rank of their ids. Ids that share a name are one class.

        An id is the background only if its name says so. A class must also have id 0 to be the background,
        because "background" may be a real class, and an unused class changes no metric.

        Args:
            in_use: the ids that are known to be real predicates, even if they have a name such as "none".
        """
        named: dict[str, str] = {}
        for key, name in entries:
            if named.setdefault(key, name) != name:
                raise UserError(
                    f"{path}: the {kind} {named[key]!r} and {name!r} share the id {key!r}; "
                    "give each name a different id"
                )
        positions = {BACKGROUND: 0}
        indices = {}
        keys = sorted(named, key=_numbers_by_value)
        for key in keys:
            if kind == "classes":
                means_background = key == "0" and is_background(named[key], is_in_use=True)
            else:
                at_an_end = key in (keys[0], keys[-1])
                means_background = is_background(named[key], at_an_end=at_an_end, is_in_use=key in in_use)
            indices[key] = positions.setdefault(
                BACKGROUND if means_background else named[key], len(positions)
            )
        return cls(with_background(path, kind, list(positions)[1:]), indices)


def listed_classes(path: Path, names: Sequence[str]) -> tuple[tuple[str, ...], int]:
    """Return the names with the background first, and the first real class's id. Ids are list positions."""
    first = int(bool(names) and is_background(names[0], is_in_use=True))
    return with_background(path, "classes", names[first:]), first


def listed_predicates(
    path: Path, names: Sequence[str], in_use: Collection[int]
) -> tuple[tuple[str, ...], int]:
    """Return the names with the background first, and the first real predicate's id. Ids are list positions.

    Args:
        in_use: the positions that the annotations refer to.
    """
    real, place = strip_background(names, in_use)
    return with_background(path, "predicates", real), int(place == "first")


def with_background(path: Path, kind: Kind, names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` with the background put first. Refuse a list that is empty or over the limit."""
    limit = limits.MAX_CLASSES if kind == "classes" else limits.MAX_PREDICATES
    if not names:
        raise UserError(f"{path}: no {kind} are listed; list at least one")
    if len(names) > limit:
        raise UserError(
            f"{path}: there are {len(names):,} {kind}, over the limit of {limit:,}; remove the rarest ones"
        )
    return (BACKGROUND, *names)


def _numbers_by_value(key: str) -> tuple[int, str]:
    """Return a sort key that puts "9" before "10", and "c9" before "c10"."""
    return len(key), key
