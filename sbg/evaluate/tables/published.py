"""Rows that are quoted from papers, read from a CSV file with the headings and cells that papers print."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from sbg.core.errors import UserError
from sbg.evaluate.text import all_listed
from sbg.evaluate.values import APPROXIMATE, Column

QUOTED = "†"

_FORM = "the first line must name the columns, as in: model,method,source,predcls R@50,predcls mR@50"
_LABELS = {"model": "model", "method": "method", "source": "source", "testset": "test_set"}
# table.csv has these columns beside its values.
_DETAILS = re.compile(r"approximate|quoted|note|warning|.*@\d+ (ci_|seed_|difference)\w*")
_TASKS = {
    "predcls": r"pred\W?cls|predicate classification",
    "sgcls": r"sg\W?cls|scene graph classification",
    "sgdet": r"sg\W?det|sg\W?gen|scene graph (?:detection|generation)",
}
_SYNONYMS = {"zsr": "zR", "ngzsr": "ng-zR"}
_HEADING = re.compile(r"(?P<metric>[^@]+)@\s*(?P<ks>\d+(?:\s*/\s*(?:(?P=metric)@\s*)?\d+)*)[\s↑(%)]*")
# No percentage has a separator of thousands, so a comma is a decimal comma. A spread, an interval or a
# difference may follow the number.
_VALUE = re.compile(
    r"\**(~?)(\d*[.,]?\d+(?:[eE][+-]?\d\d?)?)\s*%?[*†‡]*\s*(?:±\s*[\d.,]+)?\s*(?:\[.*\])?\s*(?:\(.*\))?"
)
_EMPTY_CELLS = ("", "-", "--", "–", "—", "−", "n/a")


class QuotedRow(NamedTuple):
    """One line of the file. `source` and `test_set` are empty if it does not give them."""

    model: str
    method: str
    source: str
    test_set: str
    values: dict[Column, Decimal]
    approximate: set[Column]


def read_published(path: Path | str, tasks: Collection[str], metrics: Collection[str]) -> list[QuotedRow]:
    """Read every row of the file.

    Args:
        tasks: the tasks of the table. A heading may leave out its task if there is only one.
        metrics: the metrics that the table could show. A heading must name one of them.
    """
    headings, lines = _read_lines(path)
    labels = {_LABELS[_letters(text)]: text for text in headings if _letters(text) in _LABELS}
    columns = {
        text: _columns(path, text, tasks, metrics)
        for text in headings
        if _letters(text) not in _LABELS and not _DETAILS.fullmatch(text)
    }
    meanings = [(text, each) for text in headings for each in columns.get(text, [_letters(text)])]
    if repeated := [text for text, each in meanings if sum(each == other for _, other in meanings) > 1]:
        raise UserError(f"{path} has the column {repeated[-1]!r} twice; keep one of them")
    rows = [_row(path, labels, columns, dict(zip(headings, line, strict=True))) for line in lines]
    if not rows:
        raise UserError(f"{path} has no line below its headings; add a line for each quoted row")
    recalls = [value for row in rows for column, value in row.values.items() if column.metric in ("R", "mR")]
    if recalls and max(recalls) <= 1:
        raise UserError(
            f"{path}: the recalls look like fractions, because all of them are 1 or less; "
            "give the values in percent, such as 65.2 in place of 0.652"
        )
    return rows


def _read_lines(path: Path | str) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the other lines, without empty lines and empty columns."""
    try:
        text = unicodedata.normalize("NFC", Path(path).read_text(encoding="utf-8-sig")).lstrip("\n")
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    # Spreadsheets in many countries write semicolons.
    separator = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        headings, *lines = [
            cells for line in reader if any(cells := [" ".join(x.split()) for x in line])
        ] or [[]]
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as CSV ({error}); {_FORM}") from None
    if not {"model", "method"} <= set(map(_letters, headings)):
        first = f"its first line is {separator.join(headings)[:80]!r}" if headings else "it is empty"
        raise UserError(f"{path} lacks the column model or the column method, because {first}; {_FORM}")
    named = [index for index, heading in enumerate(headings) if heading]
    for line in lines:
        if len(line) <= named[-1] or any(cell for index, cell in enumerate(line) if index not in named):
            raise UserError(
                f"{path} cannot be read as CSV, because the cells of the line {separator.join(line)!r} "
                f"do not match the {len(named)} headings; give each line one cell for each heading, "
                f"even if the cell is empty, and put a cell that holds {separator!r} in double quotes"
            )
    return [headings[index] for index in named], [[line[i] for i in named] for line in lines]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold()


def _columns(
    path: Path | str, heading: str, tasks: Collection[str], metrics: Collection[str]
) -> list[Column]:
    """Return the columns that a heading such as `PredCls R@50/100` stands for."""
    task, rest = None, heading
    for name, pattern in _TASKS.items():
        if not task and (found := re.search(rf"\(?(?:{pattern})\)?[\s:_-]*", heading, re.IGNORECASE)):
            task, rest = name, heading.replace(found[0], "").strip()
    match = _HEADING.fullmatch(rest)
    written = match["metric"].strip() if match else ""
    written = _SYNONYMS.get(_letters(written), written)
    names = [written] if written in metrics else [x for x in metrics if _letters(x) == _letters(written)]
    if not match or len(names) != 1:
        raise UserError(
            f"{path}: the column {heading!r} is not known; a column is one of "
            f'{all_listed(_LABELS.values())}, or a task and a metric, such as "predcls mR@50". '
            f"These results have {all_listed(metrics)}"
        )
    if not task and len(tasks) > 1:
        raise UserError(
            f"{path}: the column {heading!r} names no task, but the table has several tasks; "
            f'add the task, as in "predcls {heading}"'
        )
    ks = (int(part.rpartition("@")[2]) for part in match["ks"].split("/"))
    return [Column(task or next(iter(tasks)), names[0], k) for k in ks]


def _row(
    path: Path | str, labels: dict[str, str], columns: dict[str, list[Column]], cells: dict[str, str]
) -> QuotedRow:
    # sbg's own CSV files put an apostrophe before a name such as +TDE, and a mark after a quoted method.
    names = (
        re.sub(r"^'(?=[=+\-@\d])", "", cells.get(labels.get(label, ""), "")) for label in _LABELS.values()
    )
    model, method, source, test_set = names
    if not (model and method):
        raise UserError(f"{path}: the line {','.join(cells.values())!r} has no model or no method; give both")
    row = QuotedRow(model, method.removesuffix(QUOTED), source, test_set, {}, set())
    place = f"{path}: {model}/{method} has"
    for heading, wanted in columns.items():
        if (cell := cells[heading]).casefold() in _EMPTY_CELLS:
            continue
        if len(parts := [part.strip() for part in cell.split("/")]) != len(wanted):
            raise UserError(
                f"{place} {cell!r} for {heading}; give one number for each K, or - for a missing one"
            )
        for column, part in zip(wanted, parts, strict=True):
            if part in _EMPTY_CELLS:
                continue
            if not (match := _VALUE.fullmatch(part)) or (value := Decimal(match[2].replace(",", "."))) > 100:
                raise UserError(
                    f"{place} {cell!r} for {heading}; "
                    "give a percentage from 0 to 100, or leave the cell empty"
                )
            row.values[column] = value
            if match[1] == APPROXIMATE or cells.get("approximate") == "True":
                row.approximate.add(column)
    _require_mean_of_recalls(place, row.values)
    return row


def _require_mean_of_recalls(place: str, values: dict[Column, Decimal]) -> None:
    for column, value in values.items():
        recalls = [values.get(column._replace(metric=name)) for name in ("R", "mR")]
        if column.metric != "A" or len(given := [each for each in recalls if each is not None]) < 2:
            continue
        # Each value may be rounded. A spreadsheet drops final zeros, so the finest value shows by how much.
        step = min(Decimal(1).scaleb(int(each.as_tuple().exponent)) for each in (value, *given))
        if abs(value - (mean := (given[0] + given[1]) / 2)) > max(step, Decimal("0.1")):
            raise UserError(
                f"{place} {value} for A@{column.k}, but its R and mR give an A of {mean:.1f}; "
                "A is the mean of R and mR here, while some papers use A for an accuracy, "
                "so correct the value or remove the column"
            )
