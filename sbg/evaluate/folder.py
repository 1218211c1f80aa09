"""The files in a folder of results, and whether a run may replace them."""

from pathlib import Path

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.header import FITTED_SPLITS
from sbg.cache_schema.lineage import relative_path
from sbg.core.console import note
from sbg.core.errors import UserError
from sbg.core.files import has_record, remove_if_own, require_replaceable, take_over
from sbg.evaluate.records import Record
from sbg.evaluate.results import FURTHER_FILES, RUN_FILE, TABLE_FILES, Results
from sbg.evaluate.tables.join import tables_made_from
from sbg.evaluate.tallies_file import TALLIES_FILE

EXAMPLE_FILE = "example.png"
"""The drawing that `sbg demo` puts beside its results."""

_REPORT_FILES = ("report.html", "tradeoff.svg", "per_predicate.svg", "training.svg")
_WAY_OUT = "choose another folder with --out or with `results` in the settings file"


def written_files(report: bool) -> list[str]:
    """Return the names of the files that a run writes. The last one marks the results as complete."""
    return [*(_REPORT_FILES if report else ()), *FURTHER_FILES, RUN_FILE, *TABLE_FILES]


def stored_results(folder: Path) -> Results | None:
    path = folder / TALLIES_FILE
    return Results.load(folder) if path.is_file() and path.stat().st_size else None


def replaceable_records(
    folder: Path | None, split: str, report: bool, cache: Cache | str, model: str | None, project: str | None
) -> list[Record]:
    """Return the records of the results in `folder`. Refuse if a run must not replace them or another file.

    Args:
        cache: the cache that will be scored, or its location if it is not made yet.
        model: the name of the model in tables, or None if it is not known yet.
        project: the path from `folder` to the settings file, if that project makes the cache.
    """
    if folder is None:
        return []
    folder.mkdir(parents=True, exist_ok=True)  # A place that cannot be written must fail before the work too.
    if earlier := stored_results(folder):
        if earlier.split not in (split, *FITTED_SPLITS):
            raise UserError(
                f"{folder} holds the results of split {earlier.split}, "
                f"and the results of split {split} would replace them; {_WAY_OUT}"
            )
        if not _is_same_model(earlier, folder, cache, model, project):
            raise UserError(
                f"{folder} holds the results of another model, {earlier.model} in {earlier.task}, "
                f"and the new results would replace them; {_WAY_OUT}"
            )
        if not has_record(folder / TALLIES_FILE):
            take_over(folder, [EXAMPLE_FILE, *written_files(report=True)])
    require_replaceable((folder / name for name in written_files(report)), _WAY_OUT)
    return [*earlier.records, *earlier.left_out] if earlier else []


def _is_same_model(
    earlier: Results, folder: Path, cache: Cache | str, model: str | None, project: str | None
) -> bool:
    """Return whether the cache has the outputs that were scored, or newer outputs in their place."""
    lineage, is_same_name = earlier.lineage or Lineage(), model in (None, earlier.model)
    if isinstance(cache, Cache):
        split = earlier.split
        if split in cache.splits() and lineage.splits.get(split) == cache.manifest(split).digest:
            return True
        is_same_name &= cache.header.task == earlier.task
        cache = cache.location
    # Results of format version 1 have no lineage.
    is_same_project = project is not None and (project == lineage.owner or earlier.lineage is None)
    return earlier.cache in (None, relative_path(cache, folder)) and (is_same_project or is_same_name)


def remove_outdated_files(folder: Path, report: bool) -> None:
    """Remove the figures and the joined table of an earlier run, which must not sit beside newer results."""
    names = [*tables_made_from(folder), *(() if report else _REPORT_FILES)]
    if kept := [name for name in names if not remove_if_own(folder / name)]:
        note(
            f"These files in {folder} do not show the new results: {', '.join(kept)}. "
            "sbg left them as they are, because they may hold your own work."
        )
