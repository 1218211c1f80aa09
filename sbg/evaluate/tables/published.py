"""Rows that are quoted from papers, read from a CSV file that has the columns of table.csv."""

import csv
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from sbg.errors import UserError
from sbg.evaluate.text import all_listed
from sbg.evaluate.values import TASK_TITLES, Column
from sbg.metrics.open_images import OPEN_IMAGES_KS
from sbg.metrics.scores import GROUPED, METRICS

_LABELS = ("model", "method", "source", "test_set")
_VALUE_COLUMN = re.compile(rf"(?:((?i:{'|'.join(TASK_TITLES)}))\s+)?(.+?)\s*@\s*([0-9]+)")
_EMPTY_CELLS = ("", "-", "--", "–", "—")


class QuotedRow(NamedTuple):
    """One line of the file. `source` and `test_set` are empty if it does not give them."""

    model: str
    method: str
    source: str
    test_set: str
    values: dict[Column, float]


def read_published(path: Path | str, tasks: Collection[str]) -> list[QuotedRow]:
    """Read every row of the file. A heading may leave out its task if `tasks` has only one."""
    form = "the first line must name the columns, as in: model,method,source,predcls R@50,predcls mR@50"
    try:
        # pandas finds the separator, since spreadsheets in many countries write semicolons.
        cells = pd.read_csv(
            path, sep=None, engine="python", header=None, dtype=str, na_filter=False, encoding="utf-8-sig"
        )
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path} cannot be read as CSV ({error}); {form}") from None
    cells = cells.fillna("").map(str.strip)
    headings, *lines = cells.loc[:, (cells != "").any()].to_numpy().tolist() or [[]]
    if not {"model", "method"} <= {heading.lower() for heading in headings}:
        raise UserError(f"{path} lacks the column model or the column method; {form}")
    columns = [
        heading.lower() if heading.lower() in _LABELS else _column(path, heading, tasks)
        for heading in headings
    ]
    if repeated := [
        heading for heading, column in zip(headings, columns, strict=True) if columns.count(column) > 1
    ]:
        raise UserError(f"{path} has the column {repeated[0]!r} twice; keep one of them")
    rows = [_row(path, columns, line) for line in lines if any(line)]
    if not rows:
        raise UserError(f"{path} has no line below its headings; add a line for each quoted row")
    recalls = [value for row in rows for column, value in row.values.items() if column.metric in ("R", "mR")]
    if recalls and max(recalls) <= 1:
        raise UserError(
            f"{path}: the recalls look like fractions, because all of them are 1 or less; "
            "give the values in percent, such as 65.2 in place of 0.652"
        )
    return rows


def _column(path: Path | str, heading: str, tasks: Collection[str]) -> Column:
    match = _VALUE_COLUMN.fullmatch(heading)
    if not match or not (match[2] in (*METRICS, *OPEN_IMAGES_KS) or match[2].rpartition("-")[2] in GROUPED):
        raise UserError(
            f"{path}: the column {heading!r} is not known; a column is one of {all_listed(_LABELS)}, "
            'or a task and a metric, such as "predcls mR@50"'
        )
    if not match[1] and len(tasks) > 1:
        raise UserError(
            f"{path}: the column {heading!r} names no task, but the table has several tasks; "
            f'add the task, as in "predcls {heading}"'
        )
    return Column(match[1].lower() if match[1] else next(iter(tasks)), match[2], int(match[3]))


def _row(path: Path | str, columns: Sequence[Column | str], line: Sequence[str]) -> QuotedRow:
    cells = dict(zip(columns, line, strict=True))
    model, method, source, test_set = (cells.get(label, "") for label in _LABELS)
    if not (model and method):
        raise UserError(f"{path}: the line {','.join(line)!r} has no model or no method; give both")
    values = {}
    for column, text in cells.items():
        if isinstance(column, Column) and text not in _EMPTY_CELLS:
            # No percentage has a separator of thousands, so a comma is a decimal comma.
            value = float(pd.to_numeric(text.replace(",", ".").removesuffix("%"), errors="coerce"))
            if math.isnan(value) or not 0 <= value <= 100:
                raise UserError(
                    f"{path}: {model}/{method} has {text!r} for {column.metric}@{column.k}; "
                    "give a percentage from 0 to 100, or leave the cell empty"
                )
            values[column] = value
    return QuotedRow(model, method, source, test_set, values)
