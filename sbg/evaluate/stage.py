"""Stage 3 from end to end."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from sbg.cache_schema import Cache
from sbg.errors import UserError
from sbg.evaluate.baselines import Lineup, fit_baselines
from sbg.evaluate.metrics import Scores
from sbg.evaluate.results import Results
from sbg.evaluate.scoring import allowed_rankings, read_split, score_rankings
from sbg.evaluate.text import listed, one_line, write_csv
from sbg.pairs import Correction

_CURVE_STRENGTHS = (0, 0.5, 1, 2, 4)
_REPORT_FILES = ("report.html", "tradeoff.svg", "per_predicate.svg", "training.svg")


@runtime_checkable
class Adjustable(Protocol):
    """A correction that can be moved along the trade between R and mR. Strength 1 is as trained."""

    def with_strength(self, strength: float, /) -> Correction: ...


class _AtStrength:
    """An adjusted correction under a name of its own, such as `sbg-balanced@2`."""

    def __init__(self, correction: Correction, strength: float) -> None:
        assert isinstance(correction, Adjustable)
        moved = correction.with_strength(strength)
        self.method = f"{correction.method}@{strength:g}"
        self.seed = correction.seed
        self.feature_arrays = moved.feature_arrays
        self.score = moved.score
        self.ceilings = getattr(moved, "ceilings", None)


def evaluate(
    cache: Cache | Path | str,
    corrections: Sequence[Correction] = (),
    split: str = "test",
    out: Path | str | None = None,
    *,
    strengths: Sequence[float] = (),
    dlfe_frequencies: Path | None = None,
    report: bool = True,
) -> Results:
    """Score the uncorrected model, the dataset-level corrections and `corrections` in one pass over `split`.

    Args:
        corrections: anything that follows `sbg.pairs.Correction`, such as trained generators. If one has
            `remarks`, `history` or `with_strength`, they go into the notes and figures; `ceilings` let
            it be proven exact where pairs were dropped.
        out: a folder for the CSV files, the tallies, the figures and report.html. None writes nothing.
        strengths: adds a row `<method>@<strength>` for each correction that has `with_strength`.
        dlfe_frequencies: a JSON file with DLFE's `c`, in place of the estimate from the train split.
        report: False leaves out the figures and report.html, and the extra scoring that they need.
    """
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    header, manifest = cache.header, cache.manifest(split)
    if not manifest.relations:
        raise UserError(
            f"{cache.location}: split {split!r} has no relations to recall; score an annotated split"
        )
    rankings = allowed_rankings(header, manifest.coverage)
    rows = [*corrections, *_at_strengths(corrections, strengths)]
    features = frozenset().union(*(row.feature_arrays for row in rows))
    if missing := sorted(features - set(manifest.arrays)):
        raise UserError(
            f"{cache.location}: split {split!r} lacks {missing[0]}, which a correction reads; add it"
        )
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    report = report and out is not None

    lineup = fit_baselines(cache, split, dlfe_frequencies)
    lineup.rows += rows
    _check_names(lineup.rows)
    curves = lineup.curves | _curves(corrections) if report else {}
    # Tables need every ranking and curves only the first. A row on its own curve is scored once.
    jobs = {id(each): (each, rankings[:1]) for members in curves.values() for each in members.values()}
    jobs |= {id(row): (row, rankings) for row in lineup.rows}
    parts = read_split(cache, split, f"Scoring {split}", features)
    outcomes = score_rankings(header, parts, list(jobs.values()), cache.seen_triplets())
    scored = dict(zip(jobs, outcomes, strict=True))
    scores = [scored[id(row)] for row in lineup.rows]
    traced = {
        family: {strength: scored[id(each)] for strength, each in members.items()}
        for family, members in curves.items()
    }

    counts = cache.predicate_counts()
    results = Results(
        model=header.model,
        task=header.task,
        split=split,
        ground_truth=manifest.ground_truth,
        predicates=header.predicates[1:],
        train_counts=None if counts is None else counts.tolist(),
        notes=[one_line(line) for line in _notes(cache, split, lineup, scores)],
        scores=scores,
    )
    if out is not None:
        _write_tables(results, Path(out))
        if report:
            from sbg.evaluate.report import write_report  # matplotlib is slow to import

            write_report(Path(out), results, traced, cache, lineup.rows)
    return results


def _at_strengths(corrections: Sequence[Correction], strengths: Sequence[float]) -> list[Correction]:
    adjustable = [each for each in corrections if isinstance(each, Adjustable)]
    if strengths and not adjustable:
        raise UserError("--strength moves a trained generator, and there is none; run `sbg train-bgan` first")
    if not all(0 <= strength < np.inf for strength in strengths):
        raise UserError("--strength must be a finite number, 0 or more")
    return [_AtStrength(each, value) for value in sorted(set(strengths) - {1}) for each in adjustable]


def _curves(corrections: Sequence[Correction]) -> dict[str, dict[float, Correction]]:
    """The first seed of each adjustable method, at several strengths."""
    curves: dict[str, dict[float, Correction]] = {}
    for each in corrections:
        if isinstance(each, Adjustable) and each.method not in curves:
            curves[each.method] = {strength: each.with_strength(strength) for strength in _CURVE_STRENGTHS}
            curves[each.method][1] = each
    return curves


def _check_names(rows: Sequence[Correction]) -> None:
    ((method, seed), count), *_ = Counter((row.method, row.seed) for row in rows).most_common()
    if count > 1:
        raise UserError(f"{count} corrections are called {method!r} with seed {seed}; give each its own name")


def _notes(cache: Cache, split: str, lineup: Lineup, scores: Sequence[Scores]) -> list[str]:
    truth, family = scores[0].truth, scores[0].family
    notes = list(lineup.notes)
    for row in lineup.rows:
        name = row.method if row.seed is None else f"{row.method}, seed {row.seed}"
        notes += [f"{name}: {remark}" for remark in getattr(row, "remarks", ())]
    if split == "train" and len(lineup.rows) > 1:
        notes.append("The corrections were fitted on this split, which flatters them.")
    if split == "val" and any(row.seed is not None for row in lineup.rows):
        notes.append("Generators are validated on this split as they train, which flatters them.")
    if "graph" not in scores[0].ranks:
        notes.append(
            f"Only the Acc family is reported: {split} holds {cache.manifest(split).coverage} pairs, chosen"
            " with the ground truth, and ranking them would overstate recall."
        )
    if absent := list(compress(cache.header.predicates[1:], truth.predicate_counts() == 0)):
        notes.append(
            f"{family.columns[1]} is capped at {100 - 100 * len(absent) / truth.num_predicates:.1f}, because"
            f" predicates that are absent from {split} count as 0: {listed(absent)}."
        )
    if truth.is_unseen is None and "graph" in scores[0].ranks:
        notes.append("zR is left out: the cache does not know the triplets seen in training.")
    if scores[0].proven_depths is not None:
        unproven = list(dict.fromkeys(each.method for each in scores if not each.is_exact(*family.keys[-1])))
        notes.append(
            f"This split keeps only each image's best pairs. Dropped pairs could change {listed(unproven)}:"
            " see the column `approximate`."
            if unproven
            else "This split keeps only each image's best pairs. No dropped pair could change this table."
        )
    return notes


def _write_tables(results: Results, out: Path) -> None:
    tables = {
        "metrics.csv": results.metrics(),
        "summary.csv": results.summary(),
        "per_predicate.csv": results.per_predicate(),
        "differences.csv": results.differences(),
    }
    # An earlier run's figures must not sit beside this run's tables.
    for name in _REPORT_FILES:
        (out / name).unlink(missing_ok=True)
    for name, table in tables.items():
        write_csv(table, out / name)
    results.save(out)
