"""The answer of one evaluation: whether the best method beats the best baseline."""

import numpy as np

from sbg.evaluate.results import Results
from sbg.evaluate.text import one_line
from sbg.evaluate.values import Method
from sbg.metrics.intervals import relation_gains

_NAMED_PREDICATES = 3


def verdict(results: Results) -> str:
    """Return one or two sentences on the best method. If there are only baselines, they are about the best.

    The text is empty if the uncorrected model is the only row.
    """
    first, *others = results.methods.values()
    if methods := [method for method in others if not method.is_baseline]:
        best, rival = max(methods, key=lambda method: method.headline), results.best_baseline
        subject, rival_title = best.name, f"the best baseline, {rival.name}"
    elif others:
        best, rival = max(others, key=lambda method: method.headline), first
        subject, rival_title = f"the best baseline, {best.name},", "the uncorrected model"
    else:
        return ""
    family = results.family
    lead = results.headline_resampling.difference(best.seeds, rival.seeds, family.headline)
    if lead.value == 0:
        return one_line(f"In {family.columns[2]}, {subject} is exactly as good as {rival_title}.")
    side = "worse" if lead.value < 0 else "better"
    low, high = (-lead.high, -lead.low) if lead.value < 0 else (lead.low, lead.high)
    winner, loser = (rival, best) if lead.value < 0 else (best, rival)
    return one_line(
        f"In {family.columns[2]}, {subject} is {abs(lead.value):.1f} points {side} than {rival_title}, "
        f"and this difference is {'significant' if lead.is_significant else 'not significant'} "
        f"(95% interval: {low:z.1f} to {high:z.1f}). {_main_predicates(results, winner, loser)}"
    )


def _main_predicates(results: Results, winner: Method, loser: Method) -> str:
    """Name the predicates that add most to the winner's lead, until they make up half of all gains."""
    ground_truth = results.ground_truth
    by_relation = relation_gains(winner.seeds, loser.seeds, results.family.headline)
    gains = np.bincount(ground_truth.predicates - 1, by_relation, ground_truth.num_predicates).clip(min=0)
    order, counts = np.argsort(-gains, kind="stable"), ground_truth.predicate_counts()
    needed = 1 + int(np.searchsorted(gains[order].cumsum(), gains.sum() / 2))
    *names, last = (
        f'"{results.predicates[index]}" ({gains[index]:+.1f} points from {counts[index]:,} '
        f"{'relation' if counts[index] == 1 else 'relations'})"
        for index in order[: min(needed, _NAMED_PREDICATES)]
    )
    return f"{winner.name} gains most on {', '.join(names)}{' and ' if names else ''}{last}."
