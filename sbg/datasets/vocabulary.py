"""Class and predicate names, and the way from a file's ids to their indices."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from sbg import limits
from sbg.conventions import is_background, strip_background
from sbg.datasets.scene import BACKGROUND
from sbg.errors import UserError

Kind = Literal["classes", "predicates"]


@dataclass(frozen=True)
class Vocabulary:
    """`names` has the background first; `indices` maps each id of the file to a position in `names`."""

    names: tuple[str, ...]
    indices: dict[str, int]

    @classmethod
    def from_ids(
        cls, path: Path, kind: Kind, entries: Iterable[tuple[str, str]], in_use: Collection[str] = ()
    ) -> Self:
        """Number (id, name) entries by the rank of their ids. Ids that share a name are one class.

        An id is the background only if its name says so. Among classes, where "background" may be a real
        one and an unused one changes no metric, it must be id 0 as well.

        Args:
            in_use: the ids that are known to be real predicates, even if they have a name such as "none".
        """
        named: dict[str, str] = {}
        for key, name in entries:
            if named.setdefault(key, name) != name:
                raise UserError(
                    f"{path}: the {kind} {named[key]!r} and {name!r} share the id {key!r}; give each its own"
                )
        positions = {BACKGROUND: 0}
        indices = {}
        keys = sorted(named, key=_numbers_by_value)
        for key in keys:
            if kind == "classes":
                says_nothing = key == "0" and is_background(named[key], is_in_use=True)
            else:
                at_an_end = key in (keys[0], keys[-1])
                says_nothing = is_background(named[key], at_an_end=at_an_end, is_in_use=key in in_use)
            indices[key] = positions.setdefault(BACKGROUND if says_nothing else named[key], len(positions))
        return cls(with_background(path, kind, list(positions)[1:]), indices)


def listed_classes(path: Path, names: Sequence[str]) -> tuple[tuple[str, ...], int]:
    """For a list whose positions are its ids: the names with the background first, and the first real id."""
    first = int(bool(names) and is_background(names[0], is_in_use=True))
    return with_background(path, "classes", names[first:]), first


def listed_predicates(
    path: Path, names: Sequence[str], in_use: Collection[int]
) -> tuple[tuple[str, ...], int]:
    """The same for predicates. `in_use` holds the positions that the annotations refer to."""
    real, place = strip_background(names, in_use)
    return with_background(path, "predicates", real), int(place == "first")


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
