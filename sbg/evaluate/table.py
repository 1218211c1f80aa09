"""Results of several caches as one table: models and methods down, tasks across."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from sbg.errors import UserError
from sbg.evaluate.grid import APPROXIMATE, TASK_TITLES, Grid, score_cells, score_headings
from sbg.evaluate.intervals import Resampling
from sbg.evaluate.metrics import Family
from sbg.evaluate.results import Method, Results, compared_keys, difference_table
from sbg.evaluate.text import write_csv, write_text

Section = tuple[str, Family]
"""A group of columns: a task, and the metrics that its results have."""

Rows = dict[str, dict[str, dict[Section, Method]]]
"""By model, method and section."""


@dataclass(frozen=True)
class Joined:
    """Several results as one table.

    Attributes:
        grid, frame: the table for people and for scripts. Seeds are averaged.
        differences: paired differences between all rows of a task that share their ground truth.
    """

    grid: Grid
    frame: pd.DataFrame
    differences: pd.DataFrame
    notes: list[str]

    def write(self, out: Path) -> None:
        write_csv(self.frame, out / "table.csv")
        write_text(self.grid.markdown(), out / "table.md")
        write_text(self.grid.latex(), out / "table.tex")
        write_csv(self.differences, out / "table_differences.csv")


def join_results(folders: Sequence[Path]) -> Joined:
    """Join folders that `sbg eval` wrote. A file in such a folder stands for it."""
    unique = {path.resolve(): path for path in (each.parent if each.is_file() else each for each in folders)}
    loaded = {folder: Results.load(folder) for folder in unique.values()}
    (first_folder, first), *_ = loaded.items()
    for folder, results in loaded.items():
        if results.split != first.split:
            raise UserError(
                f"{folder} scores split {results.split!r} and {first_folder} split {first.split!r};"
                " run `sbg eval` on the same split for both"
            )
    notes: list[str] = []
    loaded = _told_apart(loaded, notes)

    models: Rows = defaultdict(lambda: defaultdict(dict))
    for results in loaded.values():
        for method in results.methods.values():
            models[method.model][method.name][results.task, results.family] = method
    sections = sorted({(results.task, results.family) for results in loaded.values()})
    frame = _frame(models, sections)
    if "approximate" in frame:
        notes.append(f"{APPROXIMATE} marks a value that dropped pairs could change.")
    return Joined(_grid(models, sections), frame, _differences(loaded, notes), notes)


def _told_apart(loaded: dict[Path, Results], notes: list[str]) -> dict[Path, Results]:
    """Results that would fall on the same cells, renamed after their folders."""
    uses = Counter((results.model, results.task, results.family) for results in loaded.values())
    renamed = {
        folder: replace(results, model=f"{results.model} ({folder.as_posix()})")
        for folder, results in loaded.items()
        if uses[results.model, results.task, results.family] > 1
    }
    if renamed:
        notes.append("Results with the same model name and task are told apart by their folders.")
    return loaded | renamed


def _grid(models: Rows, sections: Sequence[Section]) -> Grid:
    columns: dict[str, list[str]] = defaultdict(list)
    for task, family in sections:
        columns[TASK_TITLES[task]] += score_headings(family)

    def cells(row: dict[Section, Method], section: Section) -> list[str]:
        return score_cells(row[section], section[1]) if section in row else ["-"] * len(section[1].columns)

    blocks = [
        [
            [model, name, *(cell for each in sections for cell in cells(row, each))]
            for name, row in rows.items()
        ]
        for model, rows in models.items()
    ]
    return Grid(["Model", "Method"], dict(columns), blocks)


def _frame(models: Rows, sections: Sequence[Section]) -> pd.DataFrame:
    frame = pd.DataFrame(
        {"model": model, "method": name}
        | {
            f"{task} {metric}@{k}": row[task, family].mean((metric, k)) if (task, family) in row else None
            for task, family in sections
            for metric, k in family.keys
        }
        | {"approximate": not all(method.is_exact(*family.keys) for (_, family), method in row.items())}
        for model, rows in models.items()
        for name, row in rows.items()
    )
    return frame if frame["approximate"].any() else frame.drop(columns="approximate")


def _differences(loaded: dict[Path, Results], notes: list[str]) -> pd.DataFrame:
    groups: dict[Section, dict[object, dict[Path, Results]]] = defaultdict(lambda: defaultdict(dict))
    for folder, results in loaded.items():
        identity = (results.ground_truth, results.truth.image_ids, len(results.predicates))
        groups[results.task, results.family][identity][folder] = results

    frames = []
    for (task, family), by_truth in groups.items():
        if len(by_truth) > 1:
            apart = " | ".join(", ".join(map(str, group)) for group in by_truth.values())
            notes.append(f"Not comparable, and not paired, as their images or annotations differ: {apart}.")
        for group in by_truth.values():
            methods = [method for results in group.values() for method in results.methods.values()]
            resampling = Resampling(
                [each for method in methods for each in method.seeds], compared_keys(family)
            )
            frames.append(difference_table(methods, task, next(iter(group.values())).split, resampling))
    frame = pd.concat([each for each in frames if len(each)] or frames, ignore_index=True)
    return frame.fillna({"approximate": False})
