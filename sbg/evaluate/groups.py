"""Groups of predicates, each with its own mean recall: head, body and tail, or groups from a user's file."""

import json
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from sbg.core.errors import UserError
from sbg.evaluate.text import listed, one_line
from sbg.metrics.scores import GROUPED, METRICS
from sbg.metrics.tallies import PredicateGroups

_THIRDS = ("head", "body", "tail")


def thirds(train_counts: Sequence[int] | None) -> PredicateGroups:
    """Divide the predicates into head, body and tail by their number of training relations.

    The sorted predicates are cut after P // 3 and after 2P // 3. Among equal counts, the earlier predicate
    comes first. There are no groups without training counts, or with fewer than three predicates.
    """
    if train_counts is None or not any(train_counts) or len(train_counts) < len(_THIRDS):
        return {}
    order = np.argsort(-np.asarray(train_counts), kind="stable") + 1
    parts = np.split(order, [len(order) // 3, 2 * len(order) // 3])
    return {name: sorted(part.tolist()) for name, part in zip(_THIRDS, parts, strict=True)}


def read_groups(path: Path | str, predicates: Sequence[str]) -> PredicateGroups:
    """Read a JSON object that has a list of predicate names for each group. `predicates` are the P names."""
    form = 'write an object such as {"head": ["on", "has"], "tail": ["riding"]}'
    try:
        # The object is read as a tuple of entries, because a dict would hide a repeated name.
        entries = json.loads(Path(path).read_bytes(), object_pairs_hook=tuple)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file; give --groups the path of a JSON file") from None
    except ValueError as error:
        raise UserError(f"{path}: the file is not JSON ({error}); {form}") from None
    if not isinstance(entries, tuple) or not entries:
        raise UserError(f"{path}: the file holds no groups; {form}")

    numbers = {name: number for number, name in enumerate(predicates, start=1)}
    groups: dict[str, list[int]] = {}
    for given, names in entries:
        group = one_line(given).strip()
        if not group or group in groups or any(f"{group}-{name}" in METRICS for name in GROUPED):
            raise UserError(
                f'{path}: the group name "{group}" is empty, or is already used by a group or a metric; '
                "give the group another name"
            )
        if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
            raise UserError(f'{path}: group "{group}" is not a list of predicate names; {form}')
        if unknown := [name for name in names if name not in numbers]:
            nearest = get_close_matches(unknown[0], predicates, n=5, cutoff=0)
            raise UserError(
                f"{path}: {listed(unknown[:1])} is not a predicate; "
                f"the most similar names are {listed(nearest)}"
            )
        groups[group] = sorted(numbers[name] for name in names)
    name, count = Counter(name for _, names in entries for name in names).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path}: {listed([name])} is listed {count} times; put each predicate in one group")
    return groups


def describe_groups(groups: PredicateGroups, train_counts: Sequence[int] | None, num_predicates: int) -> str:
    """Describe how the predicates are grouped, for a caption."""
    if train_counts is not None and groups == thirds(train_counts):
        by_group = {
            name: [train_counts[number - 1] for number in members] for name, members in groups.items()
        }
        sizes = (
            f"{name} has {_predicates(len(counts))} ({max(counts):,} to {min(counts):,} relations each)"
            for name, counts in by_group.items()
        )
        return (
            "The groups are thirds of the predicates, sorted by their number of training relations: "
            f"{', '.join(sizes)}."
        )
    sizes = (f"{name} has {_predicates(len(members))}" for name, members in groups.items())
    rest = num_predicates - sum(map(len, groups.values()))
    others = f" The groups leave out {rest:,} of the predicates." if rest else ""
    return f"The groups of predicates come from a file: {', '.join(sizes)}.{others}"


def _predicates(count: int) -> str:
    return "1 predicate" if count == 1 else f"{count:,} predicates"
