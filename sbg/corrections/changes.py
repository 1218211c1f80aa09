"""What a correction does to each pair's best predicate, which is all that the reader of a graph sees.

A@K gives up many frequent predicates for one rare hit, so a correction can raise it and spoil a graph.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from sbg.console import progress
from sbg.corrections.base import Correction
from sbg.corrections.splits import Split, foreground_rows
from sbg.pairs import Pairs

_STRENGTHS = (0.0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_SMALLEST_GAIN = 5


class ChangedPredicates(NamedTuple):
    """Of the annotated `pairs` of a split, how many got another best predicate at `strength`.

    Attributes:
        right, wrong: the changes that found an annotated predicate, and those that lost one.
        error: the standard error of `right - wrong` over images, if either were as likely.
    """

    strength: float
    pairs: int
    changed: int
    right: int
    wrong: int
    error: float

    @property
    def is_gain(self) -> bool:
        """By more than a standard error, and by more than a handful, which two images could give."""
        return self.right - self.wrong > max(self.error, _SMALLEST_GAIN)

    def __str__(self) -> str:
        return (
            f"at strength {self.strength:g} it changes the best predicate of {self.changed:,} of "
            f"{self.pairs:,} annotated pairs: {self.right:,} become right and {self.wrong:,} wrong"
        )


def best_for_reading(changes: Sequence[ChangedPredicates]) -> ChangedPredicates | None:
    """None unless some strength is a gain. Then the greatest that makes more right than wrong."""
    if not any(each.is_gain for each in changes):
        return None
    return max(each for each in changes if each.right > each.wrong)


@torch.no_grad()
def count_changes(correction: Correction, split: Split) -> list[ChangedPredicates]:
    """The `ChangedPredicates` of `correction` at strengths from 0 to its own."""
    split = replace(split, features=frozenset(correction.feature_arrays), uses={})
    strengths = [strength for strength in _STRENGTHS if strength <= (correction.strength or 0)]
    corrections = [correction.with_strength(strength) for strength in strengths]
    totals = np.zeros((len(strengths), 5), np.int64)
    for part in progress(split.parts(), "Counting changed predicates", split.num_parts):
        rows, predicates = foreground_rows(part)
        if not len(rows):
            continue
        annotated, indices = np.unique(rows, return_inverse=True)
        is_true = np.zeros((len(annotated), split.header.num_predicates), bool)
        is_true[indices, predicates - 1] = True
        pairs = Pairs.from_part(part, split.header, split.device)
        pairs = pairs.select(torch.from_numpy(annotated).to(split.device))
        before, each = pairs.probabilities.argmax(dim=1).cpu().numpy(), np.arange(len(annotated))
        images = part.images_of("pair")[annotated]
        for total, moved in zip(totals, corrections, strict=True):
            after = moved.score(pairs).argmax(dim=1).cpu().numpy()
            gains = is_true[each, after].astype(int) - is_true[each, before]
            by_image = np.bincount(images, gains).astype(int)
            total += (
                len(each),
                (after != before).sum(),
                (gains > 0).sum(),
                (gains < 0).sum(),
                by_image @ by_image,
            )
    return [
        ChangedPredicates(strength, pairs, changed, right, wrong, variance**0.5)
        for strength, (pairs, changed, right, wrong, variance) in zip(strengths, totals.tolist(), strict=True)
    ]
