"""A joined table as LaTeX that needs only booktabs.

Nothing is scaled. Long names wrap, and the columns that do not fit the line go into a further panel below.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import pandas as pd

from sbg.evaluate.text import latex, one_line
from sbg.evaluate.values import TASK_TITLES, Cell, Column, has_details

ARTICLE_WIDTH = 345.0
_LINES_ON_A_PAGE = 54  # This leaves room for a caption.
_POINTS_PER_CHARACTER = 4.25  # A digit of the table's 8-point type is this wide.
_NAME_POINTS = 68  # The names get at least this much room.
_WIDTHS = dict.fromkeys("MW~±+-@", 2.0) | dict.fromkeys(".,[] ()", 0.6)
_LONGEST_TITLE = 16  # A metric with a longer name wraps.
_LONGEST_WORD = 10  # A longer word may break anywhere.


def typeset(cells: pd.DataFrame, notes: Sequence[str], width: float = ARTICLE_WIDTH) -> tuple[str, bool]:
    """Return a table of `Cell`s for a line of `width` points, and whether it is likely to fit one page."""
    widths, tabulars, height = _column_widths(cells), [], _points(" ".join(notes)) / width
    for columns in _panels(widths, list(widths), width - _NAME_POINTS):
        shown = cells.loc[cells[columns].notna().any(axis=1) | cells.isna().all(axis=1), columns]
        name_width = width - sum(widths[column] for column in columns)
        tabulars.append(_tabular(shown, widths, name_width, width))
        titles = {", ".join(labels[:-1]) for labels in shown.index}
        height += 5 + sum(0.5 + math.ceil(_points(title) / width) for title in titles)
        for (*_, name), row in zip(shown.index, shown.to_numpy(), strict=True):
            value_lines = (1 + len(cell.details) for cell in row if cell)
            height += max(math.ceil(_points(name) / name_width), 1, *value_lines)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begingroup\fontsize{8}{9.5}\selectfont\setlength{\tabcolsep}{2pt}",
        r"\def\sbgvalue#1{\begin{tabular}[t]{@{}c@{}}#1\end{tabular}}",
        "\n\\par\\medskip\n".join(tabulars),
        r"\par\smallskip\raggedright",
        *(_breakable(note, 4 * _LONGEST_WORD) for note in notes),
        r"\par\endgroup",
    ]
    return "\n".join([*lines, ""]), height <= _LINES_ON_A_PAGE


def _points(text: str) -> float:
    """Estimate the width of `text`, from the usual widths of the kinds of letters."""
    digits = (_WIDTHS.get(each, 1.5 if each.isupper() else 0.85 if each.islower() else 1) for each in text)
    return _POINTS_PER_CHARACTER * sum(digits)


def _column_widths(cells: pd.DataFrame) -> dict[Column, float]:
    """Return the points that each column needs for its values, its share of the titles, and a gap."""
    widths = {}
    for column in map(Column._make, cells.columns):
        values = list(filter(None, cells[column]))
        numbers = (_points(cell.number) * (1.16 if cell.is_best else 1) for cell in values)  # Bold is wider.
        details = (_points(detail) * 0.94 for cell in values for detail in cell.details)
        widths[column] = 4.25 + max(_points(str(column.k)), *numbers, *details, 0)
    for depth in (2, 1):
        for run in _runs(list(widths), depth):
            needed = 4.25 + _points(_title(run[0], depth)[:_LONGEST_TITLE])
            lacking = max(needed - sum(widths[column] for column in run), 0)
            widths |= {column: widths[column] + lacking / len(run) for column in run}
    return widths


def _panels(
    widths: dict[Column, float], columns: list[Column], room: float, depth: int = 1
) -> list[list[Column]]:
    """Divide the columns into panels that fit `room`. A task or a metric is split only if it must be."""

    def fits(columns: list[Column]) -> bool:
        return len(columns) == 1 or sum(widths[column] for column in columns) <= room

    panels: list[list[Column]] = [[]]
    for run in _runs(columns, depth):
        for piece in [run] if fits(run) else _panels(widths, run, room, depth + 1):
            panels += [] if fits(panels[-1] + piece) else [[]]
            panels[-1] += piece
    return panels


def _tabular(cells: pd.DataFrame, widths: dict[Column, float], name_width: float, width: float) -> str:
    columns = list(map(Column._make, cells.columns))
    form = rf"@{{\extracolsep{{\fill}}}}l{('c' if has_details(cells) else 'r') * len(columns)}@{{}}"
    lines = [rf"\noindent\begin{{tabular*}}{{\linewidth}}{{{form}}}", r"\toprule"]
    for depth in (1, 2):  # The tasks, and then the metrics, each with a rule below it.
        titles, rules = [""], ""
        for run in _runs(columns, depth):
            is_last, first = run[-1] == columns[-1], columns.index(run[0]) + 2
            title, room = _title(run[0], depth), sum(widths[column] for column in run) - 4.25
            text = latex(title) if len(title) <= _LONGEST_TITLE else _wrapped(title, room)
            titles.append(rf"\multicolumn{{{len(run)}}}{{c{'@{}' * is_last}}}{{{text}}}")
            rules += rf"\cmidrule(l{{2pt}}{'r{2pt}' * (not is_last)}){{{first}-{first + len(run) - 1}}}"
        lines += [_line(titles), rules]
    lines.append(_line(["Method", *(str(column.k) for column in columns)]))
    for block, rows in groupby(zip(cells.index, cells.to_numpy(), strict=True), lambda row: row[0][:-1]):
        # The title is in a box of zero width, so that a long title does not widen the last column.
        lines += [r"\midrule", rf"\makebox[0pt][l]{{\itshape {_wrapped(', '.join(block), width)}}} \\"]
        for (*_, name), row in rows:
            lines.append(_line([_wrapped(name, name_width), *map(_cell, row)]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular*}"])


def _wrapped(name: str, points: float) -> str:
    """Return `name` as one line if it surely fits `points`, or else as a paragraph of that width."""
    if 2.1 * _POINTS_PER_CHARACTER * len(name) <= points:  # No letter is much wider than two digits.
        return latex(name)
    # Later lines are indented, so that they do not look like rows. A hyphen would change the name.
    style = r"\raggedright\hangindent=6pt"
    return rf"\parbox[t]{{{points:.1f}pt}}{{{style} \hyphenpenalty=10000 \strut {_breakable(name)}\strut}}"


def _breakable(text: str, longest_word: int = _LONGEST_WORD) -> str:
    """Return LaTeX in which a long word may break anywhere, as a last resort."""
    words = one_line(text).split()
    return " ".join(
        r"\penalty9999{}".join(map(latex, word)) if len(word) > longest_word else latex(word)
        for word in words
    )


def _runs(columns: Sequence[Column], depth: int) -> list[list[Column]]:
    """Group neighbouring columns by task (depth 1), by task and metric (2), or by task, metric and K (3)."""
    return [list(run) for _, run in groupby(columns, key=lambda column: column[:depth])]


def _title(column: Column, depth: int) -> str:
    return TASK_TITLES[column.task] if depth == 1 else f"{column.metric}@K"


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "--"
    number = r"$\sim$".join(map(latex, cell.number.split("~")))
    number = rf"\textbf{{{number}}}" if cell.is_best else number
    details = [latex(detail).replace(" ", r"\,").replace("-", "$-$") for detail in cell.details]
    lines = r"\\".join([number, *(rf"{{\fontsize{{7}}{{8}}\selectfont {detail}}}" for detail in details)])
    return rf"\sbgvalue{{{lines}}}" if details else number
