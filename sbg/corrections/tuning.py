"""Choosing a correction's strength on val. Every method that competes with a generator gets this search."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from sbg.core.errors import CannotFitError
from sbg.corrections.base import Correction
from sbg.corrections.splits import Split
from sbg.metrics.scorer import is_built_in

# While the best strength lies at an edge of the grid, the search tries these multiples of the edge.
_BEYOND_THE_EDGE = (1.25, 1.5, 2.0)


def best_on_val(
    val: Split | None,
    grid: Sequence[float],
    candidates: Callable[[float], list[Correction]],
    preferred: float,
    may_extend: bool = True,
) -> Correction:
    """Return the candidate with the best headline on `val`.

    Args:
        grid: The strengths that are tried first.
        candidates: A function that returns the corrections to try at a given strength.
        preferred: Of equally good strengths, the strength nearest to this value wins.
        may_extend: Whether the search may go beyond the grid.

    Raises:
        CannotFitError: If there is no val split, or if no metric can be computed on it.
    """
    if val is None:
        raise CannotFitError(
            "it needs a val split to choose its strength, "
            "and that split must have relations and must not be a copy of the test split"
        )
    tried: list[tuple[float, float, Correction]] = []
    while True:
        new = [(strength, candidate) for strength in grid for candidate in candidates(strength)]
        scored = val.evaluate([candidate for _, candidate in new])
        tried += [(scores.headline, *trial) for scores, trial in zip(scored, new, strict=True)]
        _, best, correction = max(tried, key=lambda trial: (trial[0], -abs(trial[1] - preferred)))
        strengths = [strength for _, strength, _ in tried]
        is_at_edge = best == max(strengths) > 0 or best == min(strengths) < 0
        if not (is_at_edge and may_extend):
            return correction
        grid = [best * factor for factor in _BEYOND_THE_EDGE]


def tuned_on_val(correction: Correction, val: Split | None) -> Correction:
    """Return a copy of a fitted correction at the best of its `tuning_strengths`.

    The search goes beyond those strengths only for sbg's own classes, for which any strength is valid.
    """
    assert correction.strength is not None
    started, val = time.perf_counter(), val and replace(val, uses={})
    grid = sorted({*map(float, correction.tuning_strengths), correction.strength})
    best = best_on_val(
        val,
        grid,
        lambda strength: [correction.with_strength(strength)],
        preferred=correction.strength,
        may_extend=is_built_in(type(correction)),
    )
    assert val is not None
    best.history, best.remarks = [], [f"the strength {best.strength:g} was chosen on val."]
    if not is_built_in(type(correction)) and best.strength == grid[-1]:
        best.remarks.append("that is the largest of its `tuning_strengths`, so a larger one may be better.")
    best.fit_seconds = (correction.fit_seconds or 0) + time.perf_counter() - started
    best.lineage, fitted = val.lineage(), correction.lineage
    if best.lineage and fitted:
        update = {"approximate": best.lineage.approximate or fitted.approximate}
        best.lineage = (
            best.lineage.derived_from(fitted).with_images(fitted.fitted_on).model_copy(update=update)
        )
    return best
