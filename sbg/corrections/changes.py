"""Counting how a correction changes each pair's best predicate, the only one that a drawn graph shows.

One hit on a rare predicate can add more to A@K than many hits on frequent predicates. So a correction can
raise A@K and still make a graph worse.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from sbg.core.loops import long_loop
from sbg.corrections.base import Correction
from sbg.corrections.graph_rules import GraphRules
from sbg.corrections.splits import Split, foreground_rows
from sbg.pairs import Pairs

_STRENGTHS = (0.0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# Two images could give this many right changes by chance.
_RIGHT_BY_CHANCE = 5
_WRONG_FOR_EACH_RIGHT = 2


class ChangedPredicates(NamedTuple):
    """How many annotated pairs of a split get another best predicate from a correction.

    Attributes:
        strength: The strength of the correction.
        pairs: The number of annotated pairs.
        changed: The number of those pairs whose best predicate changed.
        right: The number of changes from a wrong predicate to an annotated predicate.
        wrong: The number of changes from an annotated predicate to a wrong predicate.
    """

    strength: float
    pairs: int
    changed: int
    right: int
    wrong: int

    def __str__(self) -> str:
        return (
            f"at strength {self.strength:g} the correction changes the best predicate "
            f"of {self.changed:,} of {self.pairs:,} annotated pairs: "
            f"{self.right:,} pairs become right and {self.wrong:,} become wrong"
        )


def best_for_reading(
    changes: Sequence[ChangedPredicates], are_finer: bool = True
) -> ChangedPredicates | None:
    """Return the counts of the greatest strength at which enough changes are right, or None.

    Args:
        changes: The counts at each strength that was tried.
        are_finer: Whether only changes to a finer predicate were counted. Many such changes count as wrong
            although they are true, because annotators often write "on" where "riding" is true.
    """
    allowance = _WRONG_FOR_EACH_RIGHT if are_finer else 1
    enough = (
        counts
        for counts in changes
        if counts.right > _RIGHT_BY_CHANCE and counts.wrong < allowance * counts.right
    )
    return max(enough, default=None)


@torch.no_grad()
def count_changes(correction: Correction, split: Split, rules: GraphRules) -> list[ChangedPredicates]:
    """Count the changes that `rules` allow `correction` to make, at strengths from 0 up to its strength."""
    split = replace(split, features=frozenset(correction.feature_arrays), uses={})
    strengths = [strength for strength in _STRENGTHS if strength <= (correction.strength or 0)]
    corrections = [correction.with_strength(strength) for strength in strengths]
    totals = np.zeros((len(strengths), 4), np.int64)
    for part in long_loop(split.parts(), "Counting changed predicates", split.num_parts):
        rows, predicates = foreground_rows(part)
        if not len(rows):
            continue
        annotated, indices = np.unique(rows, return_inverse=True)
        is_true = np.zeros((len(annotated), split.header.num_predicates), bool)
        is_true[indices, predicates - 1] = True
        pairs = Pairs.from_part(part, split.header, split.device)
        pairs = pairs.select(torch.from_numpy(annotated).to(split.device))
        probabilities = pairs.probabilities.cpu().numpy()
        before, positions = probabilities.argmax(axis=1), np.arange(len(annotated))
        for total, adjusted in zip(totals, corrections, strict=True):
            after = rules.refined(probabilities, adjusted.score(pairs).cpu().numpy())
            gains = is_true[positions, after].astype(int) - is_true[positions, before]
            total += len(positions), (after != before).sum(), (gains > 0).sum(), (gains < 0).sum()
    return [
        ChangedPredicates(strength, *counts)
        for strength, counts in zip(strengths, totals.tolist(), strict=True)
    ]
