"""The notes and the verdict under the table of one evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from sbg.cache_schema import Cache
from sbg.evaluate.results import Results
from sbg.evaluate.text import listed, one_line
from sbg.evaluate.values import Method
from sbg.metrics.intervals import relation_gains
from sbg.metrics.scores import Key

_NAMED_PREDICATES = 3


def _caveats(cache: Cache, results: Results) -> list[str]:
    """Return the notes on the whole table that limit a comparison with other tables."""
    split, ground_truth, manifest = results.split, results.ground_truth, cache.manifest(results.split)
    caveats = list(manifest.notes)
    methods = results.methods.values()
    if fitted_here := [method.name for method in methods if split in method.records[0].fitted_splits]:
        caveats.append(
            "These methods were fitted or tuned on this split, so their values are optimistic: "
            f"{listed(fitted_here)}."
        )
    if "graph" not in results.scores[0].ranks:
        caveats.append(
            f"Only accuracy metrics are reported. Split {split} holds only {manifest.coverage} pairs, "
            "which were chosen with the ground truth, so a recall on those pairs would be too high."
        )
    if absent := _absent_predicates(results):
        cap = 100 - 100 * len(absent) / ground_truth.num_predicates
        caveats.append(
            f"{results.family.columns[1]} is capped at {cap:.1f}, because {split} lacks {len(absent):,} of "
            f"the {ground_truth.num_predicates:,} predicates, and each missing predicate counts as 0."
        )
    return list(map(one_line, caveats))


def with_all_notes(results: Results, cache: Cache) -> Results:
    """Return `results` with their caveats, and with every note for the report."""
    results = replace(results, omissions=[*results.omissions, *_on_other_generators(results, cache)])
    caveats = _caveats(cache, results)
    remarks = (
        f"{scores.method if scores.seed is None else f'{scores.method}, seed {scores.seed}'}: {remark}"
        for scores, record in zip(results.scores, results.records, strict=True)
        for remark in record.remarks
    )
    lines = [*results.omissions, *remarks, *caveats, *_other_notes(results), *_on_dropped_pairs(results)]
    return replace(results, caveats=caveats, notes=list(dict.fromkeys(map(one_line, lines))))


def limiting_notes(results: Results, methods: Sequence[Method]) -> list[str]:
    """Return only the notes that limit a comparison of `methods`, for the terminal."""
    caveats = (
        f"{method.name}: {caveat}"
        for method in methods
        for record in method.records
        for caveat in record.caveats
    )
    lines = [*results.warnings, *results.omissions, *caveats, *results.caveats]
    lines += _on_missing_values(methods, [*results.summary_keys, *results.open_images_keys])
    if not all(method.is_exact(*results.summary_keys) for method in methods):
        lines += _on_dropped_pairs(results)
    return list(dict.fromkeys(map(one_line, lines)))


def _on_other_generators(results: Results, cache: Cache) -> list[str]:
    """Return a note on the cache's generators that have no row, because `evaluate` was not given them."""
    scored = {name for record in results.records for name in record.lineage.generators}
    if not (others := [name for name in cache.generator_names() if name not in scored]):
        return []
    return [
        f"These generators of the cache are left out: {listed(others)}. To add them, "
        "give `sbg.train_bgan.load_generators(cache)` to `evaluate` as its `corrections`, or run `sbg eval`."
    ]


def _other_notes(results: Results) -> list[str]:
    """Return the notes on what the results lack, and on unadjusted predicates."""
    notes, scores, counts = [], results.scores, results.train_counts or ()
    untrained = [name for name, count in zip(results.predicates, counts, strict=False) if not count]
    if any(counts) and untrained:
        notes.append(
            f"These predicates have no training relations, so they are not adjusted: {listed(untrained)}."
        )
    if absent := _absent_predicates(results):
        notes.append(f"These predicates do not occur in {results.split}: {listed(absent)}.")
    if results.ground_truth.is_unseen is None and "graph" in scores[0].ranks:
        notes.append(
            "The metrics zR, zmR and wIMR are left out. They depend on which triplets occur in training, "
            "and the cache has no list of those triplets."
        )
    if older := [*dict.fromkeys(row.method for row in scores if row.predictions is None)]:
        notes.append(
            f"An older sbg scored {listed(older)}, and did not save which predicates were confused. "
            "To count the confusions, run `sbg eval` with the same --method again."
        )
    return notes + _on_missing_values(results.methods.values(), results.keys)


def _on_missing_values(methods: Iterable[Method], keys: Sequence[Key]) -> list[str]:
    notes = []
    for method in methods:
        lacking = [f"{name}@{k}" for name, k in keys if not all(row.has(name, k) for row in method.seeds)]
        if lacking:
            more = " and other metrics" if len(lacking) > 1 else ""
            notes.append(
                f"{method.name} was scored without {lacking[0]}{more}; "
                "to add the missing values, run `sbg eval` with the same --method again."
            )
    return notes


def _on_dropped_pairs(results: Results) -> list[str]:
    if not results.dropped_pairs:
        return []
    unproven = [
        name for name, method in results.methods.items() if not method.is_exact(*results.summary_keys)
    ]
    return [
        "The cache keeps only each image's best pairs. "
        f"The dropped pairs could change the values of {listed(unproven)}; "
        "see the column `approximate` in the CSV files."
        if unproven
        else "The cache keeps only each image's best pairs. No dropped pair could change this table."
    ]


def _absent_predicates(results: Results) -> list[str]:
    return list(compress(results.predicates, results.ground_truth.predicate_counts() == 0))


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
