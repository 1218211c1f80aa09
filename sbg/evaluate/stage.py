"""`sbg eval`: fitting the corrections, scoring them on a split, and writing the results."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from PIL import Image

from sbg.cache_schema import Cache, Coverage, Header, Lineage, Part
from sbg.cache_schema.header import FITTED_SPLITS
from sbg.cache_schema.lineage import relative_path
from sbg.cache_schema.part import Array
from sbg.core.devices import explain_out_of_memory, pick_device
from sbg.core.digests import digest
from sbg.core.errors import NO_LOGITS, UserError
from sbg.core.files import replacing_together
from sbg.core.limits import MAX_K
from sbg.corrections import Correction
from sbg.corrections.baselines import new_baselines
from sbg.corrections.names import check_name
from sbg.corrections.splits import fit_lineage, replaced_split
from sbg.corrections.user_code import digest_file
from sbg.evaluate.folder import remove_outdated_files, replaceable_records, written_files
from sbg.evaluate.groups import read_groups
from sbg.evaluate.notes import with_all_notes
from sbg.evaluate.records import Record
from sbg.evaluate.results import RUN_FILE, Results
from sbg.evaluate.rows import (
    Row,
    at_further_strengths,
    new_rows,
    require_correction,
    require_working_strength,
    score_rows,
)
from sbg.evaluate.stored_rows import Inputs, is_replaced, with_stored_rows
from sbg.evaluate.text import with_notes, write_csv
from sbg.metrics.scores import Scores
from sbg.metrics.scoring import allowed_rankings, score_rankings
from sbg.metrics.tallies import DEFAULT_DEPTH
from sbg.overlap.splits import require_unseen

_LOCK_FILE = ".sbg-lock"


@explain_out_of_memory()
def evaluate(
    cache: Cache | Path | str,
    corrections: Sequence[Correction] = (),
    split: str = "test",
    out: Path | str | None = None,
    *,
    strengths: Sequence[float] = (),
    ks: Sequence[int] = (),
    dlfe_frequencies: Path | str | None = None,
    groups: Path | str | None = None,
    report: bool = True,
    wmap: bool | None = None,
    model: str | None = None,
    dataset: str | None = None,
    keep_methods: bool = True,
    refit: bool = False,
    find_image: Callable[[str], Image.Image | None] | None = None,
    lineage: Lineage | None = None,
    command: str | None = None,
) -> Results:
    """Score the uncorrected model, the dataset-level corrections and `corrections` in one pass over `split`.

    A dataset-level correction that cannot be fitted on the cache is left out, and a note in the results says
    why.

    Args:
        cache: the cache, or its location.
        corrections: instances of `sbg.Correction`. Those that are not fitted yet are fitted here, in place.
            The cache's generators are scored only if they are among these, as `load_generators(cache)` gives
            them.
        split: the split to score.
        out: the folder for the tables, run.json, the figures and report.html. The rows that earlier runs have
            scored there stay in the tables while they are current. With None, no results are written.
        strengths: further strengths to score. Each adds a row `<method>@<strength>` for every correction in
            `corrections` that has a strength.
        ks: further values of K to report beside the usual ones, such as 1,000.
        dlfe_frequencies: a JSON file with DLFE's `c`, to use in place of the estimate from training.
        groups: a JSON file with groups of predicates. By default, the predicates are divided into head, body
            and tail by their number of training relations.
        report: whether to write the figures and report.html. False also saves the time of scoring the curves
            of the trade-off figure.
        wmap: whether to add the wmAP and the weighted score of Open Images. By default, they are added if the
            cache has the predicates of Open Images.
        model: the name of the model in tables. The default is the name in the cache.
        dataset: the name of the data set in tables. The default is the name in the cache.
        keep_methods: whether to keep the rows that earlier runs wrote to `out`, with their `strengths` and
            `dlfe_frequencies`. False deletes those rows.
        refit: whether to fit and score the baselines, and to score the generators, even if `out` holds their
            rows and their inputs are unchanged.
        find_image: a function that returns the picture for an image id of `split`, or None if it has no such
            picture. The report draws its examples on these pictures.
        lineage: what the caller knows about the settings and inputs, to be recorded with the results.
        command: the command line, to be recorded in run.json.

    Returns:
        The `Results`, which hold the scores of every row.

    Raises:
        UserError: if an argument is invalid, if the split cannot be scored, if a correction cannot be fitted,
            is out of date or returns invalid scores, or if `out` holds the results of another model or test
            split, or a file that sbg must not replace.
        CacheError: if the cache cannot be read, has no such split, or has splits that overlap.
    """
    cache, folder = cache if isinstance(cache, Cache) else Cache(cache), None if out is None else Path(out)
    given, header, lineage = list(map(require_correction, corrections)), cache.header, lineage or Lineage()
    model, project = model or header.model, lineage.owner if header.fingerprints else None

    # Refuse what cannot be scored or written, before the long work.
    _check_request(cache, split, given, ks, wmap)
    warnings = check_lineage(cache, split, given)
    predicate_groups = read_groups(groups, header.predicates[1:]) if groups else None
    read_stored = partial(replaceable_records, folder, split, report, cache, model, project)
    earlier = read_stored()

    # Fit the corrections, and score the rows that have no current record.
    inputs = Inputs(folder or Path(), cache, split)
    rows = _rows(cache, inputs, given, strengths, dlfe_frequencies, earlier if keep_methods else [])
    depth, with_curves = int(max([DEFAULT_DEPTH, *ks])), report and folder is not None
    records, omissions = score_rows(rows, [] if refit else earlier, inputs, depth, wmap, with_curves)
    results = replace(
        new_results(cache, split, [each.model_copy(update={"command": command}) for each in records]),
        model=model,
        dataset=dataset or _dataset_name(cache, split),
        lineage=_lineage(cache, inputs, given, groups, lineage),
        further_ks=sorted(set(map(int, ks))),
        warnings=warnings,
        omissions=omissions,
    ).with_groups(predicate_groups)
    if folder is None:
        return with_all_notes(results, cache)

    # Add the stored rows, and write. They are read again, because a parallel run may have written more.
    with FileLock(folder / _LOCK_FILE):
        stored = [old for old in read_stored() if keep_methods and not is_replaced(old, records, inputs)]
        results = with_all_notes(with_stored_rows(results, stored, inputs), cache)
        return _write(results, folder, cache, command, report, given, find_image)


def new_results(cache: Cache, split: str, records: Sequence[Record]) -> Results:
    """Return results with these `records`, and with what the cache says about the model and the split."""
    header, counts = cache.header, cache.predicate_counts()
    return Results(
        model=header.model,
        task=header.task,
        split=split,
        ground_truth_digest=cache.manifest(split).ground_truth,
        predicates=header.predicates[1:],
        train_counts=None if counts is None else counts.tolist(),
        ground_truth=records[0].scores.ground_truth,
        records=records,
        test_set=digest(np.sort(cache.images(split)[:, 0]).tolist()),
        classes=header.classes[1:],
    )


def score_parts(
    header: Header,
    parts: Iterable[Part],
    corrections: Sequence[Correction],
    *,
    coverage: Coverage = "all",
    seen_triplets: Array | None = None,
    quick: bool = False,
    device: torch.device | None = None,
) -> list[Scores]:
    """Score fitted corrections on parts of a split, and read each part only once.

    Unlike `evaluate`, this function fits nothing, adds no baselines and writes no files.

    Args:
        header: the header of the cache that the parts belong to.
        parts: the parts to score, such as `cache.parts("val")`. There must be at least one, and the parts
            must hold the features that the corrections read.
        corrections: the fitted corrections.
        coverage: which pairs the parts hold: `all`, `best`, `sampled` or `annotated`. The last two give only
            the accuracy metrics.
        seen_triplets: (n, 3) the subject class, object class and predicate of each training triplet. zR,
            ng-zR, zmR and wIMR need them.
        quick: whether to compute only R, mR, A, F, zR and zmR. If the pairs cannot be ranked, only Acc, mAcc
            and F-Acc are computed.
        device: the device on which the corrections receive their pairs. The default is the GPU, if there is
            one.

    Returns:
        The `Scores` of each correction, in the order of `corrections`.

    Raises:
        UserError: if an item of `corrections` is not a correction, if a correction returns invalid scores, or
            if the task is SGDet and `coverage` is `sampled` or `annotated`.
    """
    rankings = allowed_rankings(header, coverage, quick)
    jobs = [(require_correction(correction), rankings) for correction in corrections]
    return score_rankings(header, parts, jobs, seen_triplets, device)


def _check_request(
    cache: Cache, split: str, corrections: Sequence[Correction], ks: Sequence[int], wmap: bool | None
) -> None:
    """Refuse a split, a correction or a K that cannot be scored, before the long work."""
    if wrong := [k for k in ks if not 1 <= k <= MAX_K or k != int(k)]:
        raise UserError(f"K cannot be {wrong[0]}; give a whole number from 1 to {MAX_K:,}")
    manifest = cache.manifest(split)
    if "ng" not in allowed_rankings(cache.header, manifest.coverage) and wmap:
        raise UserError(
            f"{cache.location}: wmAP cannot be computed on split {split!r}, "
            f"because the split holds only {manifest.coverage} pairs, "
            "which were chosen with the ground truth; leave out --wmap, or score a split that holds all pairs"
        )
    if not manifest.has_logits:
        raise UserError(
            f"{cache.location}: {NO_LOGITS}, so it cannot be scored; give --split val or --split test"
        )
    if not manifest.relations:
        raise UserError(
            f"{cache.location}: split {split!r} has no relations in its annotations, so it cannot be scored; "
            "choose another split with --split"
        )
    for correction in corrections:
        check_name(correction)
        if missing := sorted(set(correction.feature_arrays) - set(manifest.arrays)):
            raise UserError(
                f"{cache.location}: split {split!r} lacks {missing[0]}, which {correction.method} reads; "
                "extract or import the split with these features"
            )


def _rows(
    cache: Cache,
    inputs: Inputs,
    given: list[Correction],
    strengths: Sequence[float],
    dlfe_file: Path | str | None,
    kept: list[Record],
) -> list[Row]:
    """Fit the `given` corrections, and return all rows. A baseline is fitted only when it is needed."""
    baselines = new_baselines(cache.header, dlfe_file or inputs.dlfe_file(kept))
    for row in new_rows(given, cache, inputs):
        if row.key.source.kind != "own":  # A generator's settings depend on the data.
            row.fitted()
    originals = new_rows([*baselines, *given], cache, inputs)
    rows = [row.at(strength) for row in originals for strength in row.declared_strengths()]
    rows += at_further_strengths(originals[len(baselines) :], strengths, kept)
    for row in originals[len(baselines) :]:
        row.fitted()
    for row in rows:
        require_working_strength(row, inputs.split)
    return rows


def _dataset_name(cache: Cache, split: str) -> str | None:
    """Return the data set's name. An imported split has none, but a train split from annotations has one."""
    names = (cache.manifest(name).dataset for name in (split, "train") if name in cache.splits())
    return next(filter(None, names), None)


def check_lineage(cache: Cache, split: str, corrections: Sequence[Correction]) -> list[str]:
    """Refuse overlapping splits and corrections that are out of date. Return warnings of allowed overlaps."""
    fitted = {
        f"{correction.method} with seed {correction.seed}": correction.lineage
        for correction in corrections
        if correction.lineage
    }
    warnings = require_unseen(cache, split, fitted)
    for name, lineage in fitted.items():
        # A correction may be applied to a cache that does not have the split that it was fitted on.
        if (replaced := replaced_split(cache, lineage)) in cache.splits():
            raise UserError(
                f"{cache.location}: {name} is out of date: it was trained on another {replaced} split "
                "than the one that the cache holds now; "
                "run `sbg train-bgan` again, or fit your own correction again"
            )
    return warnings


def _lineage(
    cache: Cache, present: Inputs, rows: Sequence[Correction], groups: Path | str | None, given: Lineage
) -> Lineage:
    split, fitted = present.split, [name for name in FITTED_SPLITS if name in cache.splits()]
    from_cache = fit_lineage(cache, *fitted)
    inputs = from_cache.inputs | present.splits
    if groups:
        inputs |= present.of_files({Path(groups): digest_file(Path(groups))})
    extracted = [cache.manifest(name).lineage for name in (*fitted, split)] if cache.header.lineage else []
    lineage = Lineage(inputs=inputs, images=from_cache.images, owner=given.owner)
    # A generator may have been fitted on a split that has been deleted since.
    fits = [row.lineage for row in rows if row.lineage]
    parents = [Lineage(inputs=fit.inputs) for fit in fits]
    lineage = lineage.derived_from(*parents, cache.header.lineage, *extracted, given)
    return lineage.with_images(*(fit.fitted_on for fit in fits))


def _write(
    results: Results,
    folder: Path,
    cache: Cache,
    command: str | None,
    report: bool,
    given: Sequence[Correction],
    find_image: Callable[[str], Image.Image | None] | None,
) -> Results:
    """Replace all files of the results in `folder` at once, and return the results as they were stored."""
    results = replace(results, cache=relative_path(cache.location, folder), folder_name=folder.resolve().name)
    with replacing_together(folder, written_files(report)) as scratch:
        _write_tables(results, scratch, command)
        if report:
            from sbg.evaluate.report.page import write_report  # matplotlib is slow to import

            write_report(scratch, results, cache, {correction.method for correction in given}, find_image)
        remove_outdated_files(folder, report)
    return results


def _write_tables(results: Results, out: Path, command: str | None) -> None:
    tables = {
        "metrics.csv": results.metrics(),
        "summary.csv": results.summary(),
        "per_predicate.csv": results.per_predicate(),
        "differences.csv": results.differences(),
        "means.csv": results.means(),
        "confusions.csv": results.confusions(),
    }
    if results.group_keys:
        tables["groups.csv"] = results.groups()
    for name, table in tables.items():
        write_csv(with_notes(table, results.warnings), out / name)
    results.save(out)
    assert results.lineage is not None
    device = pick_device()
    run = {
        "versions": {name: version(name) for name in ("sbg", "torch", "numpy")},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "command": command,
        **{name: getattr(results, name) for name in ("model", "dataset", "task", "split")},
        "rows": [
            {"method": scores.method, "name": record.key.name, "seed": record.key.seed}
            | {"settings": {"class": record.key.source.class_name} | record.lineage.settings}
            | {"files": record.lineage.files}
            | record.model_dump(include={"command", "remarks", "caveats", "parameters", "fit_seconds"})
            for scores, record in zip(results.scores, results.records, strict=True)
        ],
        "settings": results.lineage.settings,
        "digests": results.lineage.inputs | {"test set": results.test_set},
    }
    (out / RUN_FILE).write_text(json.dumps(run, indent=2, default=str) + "\n")
