"""The one DataFrame from which every table is built, and its form as rounded text.

The frame has a line for each row of the table and each metric. `value_frame` lists its columns.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sbg.evaluate.records import Record
from sbg.evaluate.text import one_line
from sbg.metrics.intervals import Interval, Resampling
from sbg.metrics.scores import Key, Scores

APPROXIMATE, SIGNIFICANT, OTHER_TRIPLETS = "~", "*", "‡"
TASK_TITLES = {"predcls": "PredCls", "sgcls": "SGCls", "sgdet": "SGDet"}
INTERVAL = ["value", "ci_low", "ci_high"]


class Method(NamedTuple):
    """A row of a results table: one method on one model, with the `Scores` of each of its `seeds`."""

    model: str
    name: str
    seeds: list[Scores]
    records: list[Record]

    def __repr__(self) -> str:
        return f"Method({self.model!r}, {self.name!r}, seeds={self.seeds})"

    def mean(self, key: Key) -> float:
        """Return the mean of a metric over the seeds, or NaN if a seed lacks the metric."""
        return float(np.mean([scores.get(key) for scores in self.seeds]))

    def is_exact(self, *keys: Key) -> bool:
        """Return whether no dropped pair could change these metrics for any seed."""
        return all(scores.is_exact(*key) for scores in self.seeds for key in keys)

    @property
    def headline(self) -> float:
        return float(np.mean([scores.headline for scores in self.seeds]))

    @property
    def is_baseline(self) -> bool:
        return self.records[0].key.source.kind == "baseline"


def value_frame(
    methods: Iterable[Method], keys: Sequence[Key], resampling: Resampling | None = None
) -> pd.DataFrame:
    """Return a line for each method and key.

    The columns are `model`, `method`, the number of `seeds`, `metric`, `k`, the mean `value`, `seed_std`,
    `seed_min`, `seed_max` and `approximate`. With `resampling`, `ci_low` and `ci_high` follow the value.
    """

    def line(method: Method, key: Key) -> dict[str, Any]:
        values = [scores.get(key) for scores in method.seeds]
        interval = resampling.interval(method.seeds, [key])[1:] if resampling else ()
        return (
            {"model": method.model, "method": method.name, "seeds": len(values)}
            | {"metric": key[0], "k": key[1]}
            | dict(zip(INTERVAL, (np.mean(values), *interval), strict=False))
            | {"seed_std": spread(values), "seed_min": min(values), "seed_max": max(values)}
            | {"approximate": not method.is_exact(key)}
        )

    return pd.DataFrame([line(method, key) for method in methods for key in keys])


def spread(values: Sequence[float]) -> float:
    """Return the sample standard deviation, or NaN for a single value."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else np.nan


class Column(NamedTuple):
    task: str
    metric: str
    k: int


class Cell(NamedTuple):
    """The text of one value.

    Attributes:
        number: the rounded value, such as `65.4` or `~65.4`.
        details: texts such as `±0.3`, `[63.0, 67.1]` and `(+1.2*)`.
        is_best: whether the value is set in bold.
    """

    number: str
    details: Sequence[str]
    is_best: bool


def cells_of(
    frame: pd.DataFrame,
    labels: list[str],
    columns: Sequence[Column],
    decimals: int = 1,
    rivals: list[str] | None = None,
) -> pd.DataFrame:
    """Round the values of `frame`, and pivot them into a table that holds a `Cell` or None in each place.

    A cell has those of the details `seed_std`, `ci_low` and `difference` that are columns of `frame`.

    Args:
        labels: the columns that name a row. The rows keep their order.
        rivals: the columns in which values must agree to compete for bold. The best value is found after
            rounding, and needs at least one rival. With None, nothing is bold.
    """
    shown = f"{{:.{decimals}f}}".format
    rows, frame = pd.MultiIndex.from_frame(frame[labels].drop_duplicates()), frame.dropna(subset="value")
    frame = frame.assign(is_best=False)
    if rivals is not None:
        groups = frame.groupby([*rivals, *Column._fields])["value"]
        is_highest = frame["value"].map(shown) == groups.transform("max").map(shown)
        frame["is_best"] = is_highest & (groups.transform("size") > 1)

    def cell(line: dict[Any, Any]) -> Cell:
        known = {name: each for name, each in line.items() if isinstance(each, float) and pd.notna(each)}
        details = [f"±{shown(known['seed_std'])}"] if "seed_std" in known else []
        if "ci_low" in known:
            details.append(f"[{shown(known['ci_low'])}, {shown(known['ci_high'])}]")
        if "difference" in known:
            difference = Interval(known["difference"], known["difference_low"], known["difference_high"])
            details.append(f"({difference.value:+z.{decimals}f}{SIGNIFICANT * difference.is_significant})")
        mark = OTHER_TRIPLETS * (line.get("has_other_triplets") is True)
        return Cell(APPROXIMATE * line["approximate"] + shown(line["value"]) + mark, details, line["is_best"])

    frame["cell"] = pd.Series(map(cell, frame.to_dict("records")), frame.index, object)
    table = frame.set_index([*labels, *Column._fields])["cell"].to_dict()
    places = [[table.get((*row, *column)) for column in columns] for row in rows]
    return pd.DataFrame(places, rows, pd.MultiIndex.from_tuples(columns), object)


def has_details(cells: pd.DataFrame) -> bool:
    return any(cell and cell.details for cell in cells.to_numpy().flat)


def as_text(cells: pd.DataFrame, escape: Callable[[str], str] = one_line, bold: str = "{}") -> pd.DataFrame:
    """Return a table of text, with the labels as its first columns. `bold` is the format of a best value.

    If no value has details, all values of K of a metric share one cell, as in `65.4 / 67.2`.
    """

    def shown(cell: Cell | None) -> str:
        if cell is None:
            return "-"
        details = (detail.replace(SIGNIFICANT, escape(SIGNIFICANT)) for detail in cell.details)
        return " ".join([(bold if cell.is_best else "{}").format(escape(cell.number)), *details])

    text, depth = cells.index.to_frame(index=False).map(escape), 3 if has_details(cells) else 2
    for (task, metric, *_), run in groupby(cells.columns, lambda column: column[:depth]):
        columns: list[Any] = list(run)
        heading = f"{TASK_TITLES.get(task, '')} {escape(metric)}@{'/'.join(str(k) for *_, k in columns)}"
        text[heading.strip()] = [
            " / ".join(map(shown, row)) if any(row) else "-" for row in cells[columns].to_numpy()
        ]
    return text
