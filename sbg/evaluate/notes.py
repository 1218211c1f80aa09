"""The notes under the table of one evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

from sbg.cache_schema import Cache
from sbg.evaluate.results import Results
from sbg.evaluate.text import listed, one_line
from sbg.evaluate.values import Method
from sbg.metrics.scores import Key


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
