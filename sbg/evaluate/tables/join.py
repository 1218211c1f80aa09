"""Joining the results of several caches into one table, with rows for methods and columns for tasks."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import pandas as pd

from sbg.cache_schema.lineage import relative_path
from sbg.core.errors import UserError
from sbg.core.files import is_unrecorded_json, replacing_together, require_replaceable, take_over
from sbg.evaluate.differences import compared_keys, difference_table
from sbg.evaluate.groups import read_groups
from sbg.evaluate.results import Results
from sbg.evaluate.tables.caveats import caveats_of, omissions_of, warnings_of
from sbg.evaluate.tables.latex import ARTICLE_WIDTH, typeset
from sbg.evaluate.tables.published import QUOTED, read_published
from sbg.evaluate.tables.rows import Row, baselines_of, chosen_rows, pairing, table_rows
from sbg.evaluate.tables.selection import Selection
from sbg.evaluate.tables.zero_shot import read_triplets, with_zero_shot_list
from sbg.evaluate.text import all_listed, markdown, with_notes, write_csv
from sbg.evaluate.values import (
    APPROXIMATE,
    OTHER_TRIPLETS,
    SIGNIFICANT,
    Column,
    as_text,
    cells_of,
    spread,
    value_frame,
)
from sbg.metrics.intervals import Resampling
from sbg.metrics.scores import METRICS, Key, metric_named

_DIFFERENCE = ["difference", "difference_low", "difference_high"]
_SOURCES_FILE = "table_sources.json"
_FILES = ("table.csv", "table.md", "table.tex", "table_differences.csv", _SOURCES_FILE)


@dataclass(frozen=True)
class Joined:
    """The results of several evaluations as one table. `join_results` makes it.

    Every value is a mean over seeds.

    Attributes:
        grid: the table as a DataFrame of rounded text, which `sbg table` prints.
        frame: the table as a DataFrame of unrounded numbers, which goes into table.csv.
        markdown: the table as Markdown, with the warnings and caveats below it.
        latex: the table as LaTeX, with the warnings and caveats below it. It needs the package booktabs.
        differences: a DataFrame of paired differences. It compares the rows of each model with each other,
            each row with the same method on the first model, and each row with its `baseline`.
        notes: all notes that `sbg table` prints. They start with the warnings and the caveats.
        folders: the folders that the results came from.
        warnings: the reasons why the values may be wrong, each with the name of its model in front.
        caveats: the notes that limit a comparison.
    """

    grid: pd.DataFrame
    frame: pd.DataFrame
    markdown: str
    latex: str
    differences: pd.DataFrame
    notes: list[str]
    folders: list[Path]
    warnings: list[str]
    caveats: list[str]

    def write(self, out: Path) -> None:
        """Write table.csv, table.md, table.tex, table_differences.csv and table_sources.json.

        Args:
            out: the folder to write to. The files of an earlier table there are replaced.

        Raises:
            UserError: if one of these files is not sbg's, or was changed after sbg wrote it.
        """
        require_replaceable_table(out)
        sources = {"results": [relative_path(folder, out) for folder in self.folders], "notes": self.notes}
        with replacing_together(out, _FILES) as scratch:
            write_csv(with_notes(self.frame, self.warnings, self.caveats), scratch / "table.csv")
            (scratch / "table.md").write_bytes(self.markdown.encode())
            (scratch / "table.tex").write_bytes(self.latex.encode())
            write_csv(self.differences, scratch / "table_differences.csv")
            (scratch / _SOURCES_FILE).write_bytes(f"{json.dumps(sources, indent=1)}\n".encode())


def require_replaceable_table(out: Path) -> None:
    if is_unrecorded_json(out / _SOURCES_FILE, "results", "notes"):
        take_over(out, _FILES)
    require_replaceable((out / name for name in _FILES), "choose another folder with --out")


def tables_made_from(folder: Path) -> tuple[str, ...]:
    """Return the files of a joined table in `folder`, which new results in that folder make out of date.

    There are none if the table is known to be made only from other folders.
    """
    if not (folder / "table_differences.csv").is_file():
        return ()
    try:
        return _FILES if "." in json.loads((folder / _SOURCES_FILE).read_bytes())["results"] else ()
    except (OSError, ValueError, KeyError, TypeError):
        return _FILES


def join_results(
    loaded: Mapping[Path, Results], selection: Selection | None = None, width: float = ARTICLE_WIDTH
) -> Joined:
    """Join the results of several evaluations into one table, as `sbg table` does.

    Models and methods are the rows, and tasks and metrics are the columns. Nothing is written until you call
    `Joined.write`.

    Args:
        loaded: the results by their folders, as in `{Path("results"): Results.load("results")}`. There must
            be at least one. The folders tell apart models that have the same name.
        selection: the rows and metrics to show, and how to show them. The default is `Selection()`.
        width: the line width that the LaTeX table must fit, in points.

    Returns:
        The table in every format, with its notes.

    Raises:
        UserError: if the results are of different splits, if `selection` names a row, a metric or a K that
            the results lack, if a file that `selection` names is invalid, or if results that must be averaged
            or compared do not agree in their ground truth, train splits or groups.
    """
    selection = selection or Selection()
    if path := selection.groups:
        loaded = {
            folder: results.with_groups(read_groups(path, results.predicates))
            for folder, results in loaded.items()
        }
    if path := selection.zero_shot:
        triplets = read_triplets(Path(path))
        loaded = {
            folder: with_zero_shot_list(results, triplets, Path(path)) for folder, results in loaded.items()
        }
    all_keys = selection.keys(loaded.values())
    folder_keys = {folder: selection.keys_of(results, all_keys) for folder, results in loaded.items()}
    rows = table_rows(loaded, folder_keys, selection.rename)
    keys = {
        row: shared
        for row in chosen_rows(selection.rows, rows) or rows
        if (shared := [key for key in all_keys if all(key in folder_keys[folder] for folder in row.runs)])
    }
    if not keys:
        raise UserError("none of the chosen rows has any of the chosen metrics; change --row or --metric")
    columns = sorted(
        {Column(row.results.task, *key) for row, shown in keys.items() for key in shown},
        key=lambda column: (column.task, all_keys.index((column.metric, column.k))),
    )

    warnings, caveats = warnings_of(list(keys)), caveats_of(keys)
    baselines = baselines_of(rows, selection.baseline) if selection.baseline else {}
    resamplings = _resamplings(keys, baselines)
    values = _values(keys, baselines, resamplings, selection)
    unused: list[str] = []
    if selection.published:
        quoted, on_marks, unused = _quoted_values(columns, list(keys), selection)
        values = pd.concat([values, quoted], ignore_index=True)
        caveats += on_marks
    # The test set is named only if the table has several. The rows of a model stand together.
    title = ["model", "test_set"] if values["test_set"].nunique() > 1 else ["model"]
    values = values.iloc[values.groupby(title, sort=False).ngroup().argsort(kind="stable")]
    rivals = {"column": [*title[1:], "definition"], "model": [*title, "definition"]}.get(selection.bold)
    shown = values.assign(method=values["method"] + values["quoted"].map({True: QUOTED, False: ""}))
    cells = cells_of(shown, [*title, "method"], columns, selection.decimals, rivals)
    cells.index.names = [*("Model", "Test set")[: len(title)], "Method"]
    if values["approximate"].any():
        caveats.append(
            f"{APPROXIMATE} marks an approximate value. The cache keeps only each image's best pairs, "
            "and the dropped pairs could change that value."
        )
    below = [*warnings, *caveats, *_legend(selection, baselines.values())]

    (as_latex, fits_page), notes = typeset(cells, below, width), [*below, *omissions_of(loaded), *unused]
    if lacking := [str(folder) for folder in loaded if not folder_keys[folder]]:
        notes.append(
            f"These folders are left out, because they have none of the chosen metrics: {', '.join(lacking)}."
        )
    if not fits_page:
        notes.append(
            "table.tex may be taller than a page; "
            "put it outside LaTeX's `table` environment, or choose fewer rows with --row."
        )
    return Joined(
        grid=as_text(cells),
        frame=_unrounded(values, title, columns),
        markdown=_markdown(cells) + "".join(f"\n{markdown(line)}\n" for line in below),
        latex=as_latex,
        differences=_differences(keys, baselines, resamplings),
        notes=notes,
        folders=list(loaded),
        warnings=warnings,
        caveats=caveats,
    )


def _resamplings(keys: Mapping[Row, Sequence[Key]], baselines: Mapping[Row, Row]) -> dict[Row, Resampling]:
    """Return the resampling of each row. All rows that can be paired share one."""
    paired = defaultdict(list)
    for row in keys:
        paired[pairing(row.results)].append(row)
    resamplings: dict[Row, Resampling] = {}
    for group in paired.values():
        drawn = [*group, *(baselines[row] for row in group if row in baselines)]
        wanted = [*compared_keys(group[0].results.family), *(key for row in group for key in keys[row])]
        seeds = [scores for row in drawn for scores in row.seeds]
        resamplings |= dict.fromkeys(group, Resampling(seeds, wanted))
    return resamplings


def _values(
    keys: Mapping[Row, Sequence[Key]],
    baselines: Mapping[Row, Row],
    resamplings: Mapping[Row, Resampling],
    selection: Selection,
) -> pd.DataFrame:
    """Return a line for each row and metric. Only values with the same `definition` compete for bold."""
    frames = []
    models: dict[object, set[Path]] = defaultdict(set)
    for row in keys:
        models[row.model, pairing(row.results)].update(row.runs)
    for row, shown in keys.items():
        frame = value_frame([row.as_method()], shown, resamplings[row] if selection.intervals else None)
        frame = frame.drop(columns=["seed_std", "seed_min", "seed_max"])
        if selection.spread or len(row.runs) > 1:
            frame["seed_std"] = [spread(row.samples(key)) for key in shown]
        if baseline := baselines.get(row):
            ours, theirs = row.beside(baseline).seeds, baseline.beside(row).seeds
            frame[_DIFFERENCE] = [resamplings[row].difference(ours, theirs, [key]) for key in shown]
        has_all_models = len(row.runs) == len(models[row.model, pairing(row.results)])
        frame["definition"] = [row.definition(name) if has_all_models else None for name, _ in shown]
        frames.append(frame.assign(test_set=str(row.test_set), task=row.results.task, quoted=False))
    return pd.concat(frames, ignore_index=True)


def _unrounded(values: pd.DataFrame, title: list[str], columns: Sequence[Column]) -> pd.DataFrame:
    """Return the table of table.csv. The details come last, so that asking for them moves no value column."""
    labels = [*title, "method", "quoted"]
    details = [name for name in ("ci_low", "ci_high", "seed_std", *_DIFFERENCE) if name in values]
    frame = values.groupby(labels, sort=False)[["approximate"]].any()
    wide = values.pivot(index=labels, columns=list(Column._fields), values=["value", *details])
    wide = wide.reindex(frame.index)
    names = {column: "{} {}@{}".format(*column) for column in columns}
    numbers = {name: wide["value", *column] for column, name in names.items()}
    more = {f"{name} {detail}": wide[detail, *column] for column, name in names.items() for detail in details}
    frame = pd.DataFrame(numbers | dict(frame) | more).reset_index()
    frame["quoted"] = frame.pop("quoted")
    return frame.drop(columns=[mark for mark in ("approximate", "quoted") if not frame[mark].any()])


def _markdown(cells: pd.DataFrame) -> str:
    text, labels = as_text(cells, markdown, "**{}**"), cells.index.nlevels
    rule = ["---"] * labels + ["---:"] * (len(text.columns) - labels)
    return "".join(
        f"| {' | '.join(line)} |\n" for line in [list(text.columns), rule, *text.to_numpy().tolist()]
    )


def _differences(
    keys: Mapping[Row, Sequence[Key]], baselines: Mapping[Row, Row], resamplings: Mapping[Row, Resampling]
) -> pd.DataFrame:
    """Return `Joined.differences`. All pairs of rows would grow with the square of the number of models.

    Each line has the notes on its own two models, for the same reason.
    """
    blocks: dict[object, list[Row]] = defaultdict(list)
    first_rows: dict[object, Row] = {}
    for row in keys:
        blocks[row.model, resamplings[row]].append(row)
        first_rows.setdefault((row.method, resamplings[row]), row)
    frames = []
    for block in blocks.values():
        pairs = [(row, earlier) for earlier, row in combinations(block, 2)]
        pairs += [(row, first_rows[row.method, resamplings[row]]) for row in block]
        pairs += [(row, baselines[row]) for row in block if row in baselines]
        pairs = [(row, other) for row, other in dict.fromkeys(pairs) if row.can_be_compared_with(other)]
        methods = [(row.beside(other).as_method(), other.beside(row).as_method()) for row, other in pairs]
        results = block[0].results
        shared = (key for key in keys[block[0]] if all(key in keys[row] for row in block))
        compared = [*dict.fromkeys([*compared_keys(results.family), *shared])]
        frame = difference_table(methods, results, resamplings[block[0]], compared)
        involved = {row: keys[row] for pair in pairs for row in pair if row in keys} or {block[0]: ()}
        frames.append(with_notes(frame, warnings_of(list(involved)), caveats_of(involved)))
    frame = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
    marks = [name for name in ("approximate", "note", "warning") if name in frame]
    return frame[[*frame.columns.drop(marks), *marks]].fillna({"approximate": False})


def _quoted_values(
    columns: Sequence[Column], rows: Sequence[Row], selection: Selection
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Return the lines of the quoted rows, the notes on their marks, and a note on the values left out."""
    path, tasks = str(selection.published), {column.task for column in columns}
    metrics = dict.fromkeys([*METRICS, *(name for row in rows for name in row.results.metric_names)])
    quoted_rows = read_published(path, tasks, metrics)
    test_sets = {row.test_set.name: row.test_set for row in rows}
    lines, sources, seen = [], defaultdict(list), set()
    for quoted in quoted_rows:
        address = f"{quoted.model}/{quoted.method}"
        name = quoted.test_set or (next(iter(test_sets)) if len(test_sets) == 1 else "")
        if name not in test_sets:
            raise UserError(
                f"{path}: the column test_set of {address} must hold one of {all_listed(test_sets)}"
            )
        if quoted.values.keys().isdisjoint(columns):
            wanted = all_listed("{} {}@{}".format(*column) for column in columns)
            raise UserError(
                f"{path}: {address} has no value in any column of the table; "
                f"remove that line, or give it a value for one of {wanted}"
            )
        if (name, address) in seen:
            raise UserError(f"{path} has two lines for {address}; keep one, or give them different names")
        seen.add((name, address))
        names = {"model": quoted.model, "test_set": str(test_sets[name]), "method": quoted.method}
        lines += [
            names
            | column._asdict()
            | {"value": float(quoted.values[column])}
            | {"approximate": column in quoted.approximate}
            | {"has_other_triplets": _is_zero_shot(column.metric) and not selection.zero_shot}
            for column in columns
            if column in quoted.values
        ]
        sources[quoted.source].append(address)
    cited = "".join(
        f" {', '.join(names)}: {source.rstrip('.')}." for source, names in sources.items() if source
    )
    frame = pd.DataFrame(lines).assign(quoted=True)
    notes = [
        f"{QUOTED} These values are quoted, and were not computed here. "
        f"Their protocol may differ, so they are ignored when the best values are set in bold.{cited}"
    ]
    if frame["has_other_triplets"].any():
        notes.append(
            f"{OTHER_TRIPLETS} This quoted zero-shot value cannot be compared with those that were computed "
            "here, which count the triplets that the train split lacks. Most papers count "
            "Scene-Graph-Benchmark's list of triplets, which includes some triplets of the train split."
        )
    unused = ["{} {}@{}".format(*each) for row in quoted_rows for each in row.values if each not in columns]
    line = f"The table has no column for these values of {path}: {all_listed(unused)}."
    return frame, notes, [line] if unused else []


def _is_zero_shot(metric: str) -> bool:
    return any(name.startswith("zero_shot") for name in metric_named(metric).averages)


def _legend(selection: Selection, baselines: Iterable[Row]) -> list[str]:
    lines = []
    if selection.intervals:
        lines.append("Brackets hold 95% confidence intervals over images.")
    if selection.spread:
        lines.append(
            "In a row with several seeds of one relation model, ± is the standard deviation over the seeds."
        )
    if selection.baseline:
        addresses = {(row.model, row.method): f"{row.model}/{row.method}" for row in baselines}
        methods = " or ".join(dict.fromkeys(method for _, method in addresses))
        name = f"{methods} of the same model" if len(addresses) > 1 else "".join(addresses.values())
        lines.append(
            f"Parentheses hold the difference from {name or selection.baseline}. "
            f"A difference is marked with {SIGNIFICANT} if its paired 95% interval over images excludes zero."
        )
    return lines
