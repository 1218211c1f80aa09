"""The charts of scores and of training. Widths are in inches."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sbg.evaluate.figures.style import NotebookFigure, colours_of, short_label
from sbg.evaluate.records import labels_of
from sbg.evaluate.tables.rows import Row
from sbg.evaluate.text import one_line
from sbg.evaluate.values import Method
from sbg.metrics.scores import Key

_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
_MOST_NAMED_PREDICATES = 150
_BINS = 36


def tradeoff(rows: Sequence[Row], k: int, width: float) -> Figure:
    """Draw R against mR. A mark is a row of the table, and a line follows a method as its strength grows."""
    results = rows[0].results
    pooled, by_predicate, blended = results.family.columns
    keys = [(pooled, k), (by_predicate, k)]
    figure = NotebookFigure(layout="constrained")
    axes, colours = figure.subplots(), _colours(rows, by_family=True)
    marks: list[Artist] = []
    for row, marker in zip(rows, cycle(_MARKERS), strict=False):
        if (curve := _curve(row, keys)) is not None:
            axes.plot(*curve.T, marker=".", markersize=3, linewidth=1, color=colours[row])
        style: dict[str, Any] = {"color": colours[row], "zorder": 3, "markeredgewidth": 0.5}
        samples = np.array([row.samples(key) for key in keys])
        if samples.shape[1] > 1:
            axes.plot(*samples, marker, markersize=3, markerfacecolor="none", **style)
        marks += axes.plot(*samples.mean(axis=1), marker, markersize=7, markeredgecolor="white", **style)
    labels = _labels(rows)
    if len(rows) > 1:
        best = max(rows, key=lambda row: row.as_method().mean((blended, k)))
        _point_at(axes, best, keys, f"best {blended}@{k}: {short_label(labels[rows.index(best)])}")
    if pooled == "R":
        x, y = (rows[0].as_method().mean(key) for key in keys)
        marks.append(axes.axline((x, y), slope=-1, color="#999", dashes=(4, 4), lw=0.8))
        labels.append(f"{blended}@{k} of {labels[0]}")
    axes.set(xlabel=_axis_label(rows, pooled, k), ylabel=_axis_label(rows, by_predicate, k))
    _finish(figure, marks, labels, width, min(0.75 * width, 4.2))
    return figure


def per_predicate(rows: Sequence[Row], k: int, width: float, baselines: Mapping[Row, Row] = {}) -> Figure:
    """Draw each predicate's recall, commonest first. With `baselines`, draw each row minus its baseline."""
    results, font_inches = rows[0].results, mpl.rcParams["font.size"] / 72
    pooled, by_predicate, _ = results.family.columns
    counts = results.ground_truth.predicate_counts()
    order = np.argsort(-np.asarray(results.train_counts or counts), kind="stable")
    order = order[counts[order] > 0]
    is_named = len(order) <= _MOST_NAMED_PREDICATES
    bins = np.array_split(order, len(order) if is_named else _BINS)
    if is_named:
        ticks = [short_label(results.predicates[index]) for index in order]
    else:
        ends = np.cumsum([*map(len, bins)])
        ticks = [f"{end - len(members) + 1}–{end}" for members, end in zip(bins, ends, strict=True)]

    def recalls(row: Row) -> np.ndarray:
        mean = np.mean([scores.by_predicate(by_predicate, k) for scores in row.seeds], axis=0)
        return np.array([mean[members].mean() for members in bins])

    def gains(row: Row) -> np.ndarray:
        return recalls(row.beside(baselines[row])) - recalls(baselines[row].beside(row))

    heights = np.array(list(map(gains if baselines else recalls, rows)))
    # A predicate needs the height of a line for its name, and some room for each of its bars.
    room = int((width - 0.6) / max(1.1 * font_inches, 0.04 * len(rows)))
    panels = np.array_split(np.arange(len(bins)), -(-len(bins) // max(room, 1)))
    figure, colours = NotebookFigure(layout="constrained"), list(_colours(rows).values())
    all_axes = figure.subplots(len(panels), squeeze=False, sharey=True)[:, 0]
    for axes, panel in zip(all_axes, panels, strict=True):
        bars = _grouped_bars(axes, heights[:, panel], colours)
        axes.set_xticks(range(len(panel)), [ticks[index] for index in panel], rotation=90)
        axes.set_xlim(-0.7, len(panels[0]) - 0.3)
        axes.axhline(0, color="black", linewidth=0.6)
    size: dict[str, Any] = {"fontsize": "medium"}
    if baselines:
        names = dict.fromkeys(short_label(baseline.method) for baseline in baselines.values())
        figure.supylabel(_axis_label(rows, pooled, k, f"minus {' or '.join(names)}"), **size)
    else:
        axes.set_ylim(0, 100)
        figure.supylabel(_axis_label(rows, pooled, k), **size)
    what = "Predicates" if is_named else "Ranks of predicates"
    axes.set_xlabel(f"{what}, commonest in {'training' if results.train_counts else results.split} first")
    names_height = 0.55 * font_inches * max(map(len, ticks))
    _finish(figure, bars, _labels(rows), width, 0.3 + len(panels) * (names_height + min(0.28 * width, 1.6)))
    return figure


def training(trained: Sequence[Method], width: float) -> Figure:
    """Draw the losses of each method, with a line for each seed.

    Each method gets its own row of panels, because the losses of different methods have different scales.
    """
    curves: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for method in trained:
        for history in (pd.DataFrame(record.history) for record in method.records):
            losses = history.set_index("iteration") if "iteration" in history else history
            for name in losses:
                curves[method.name][str(name)].append(losses[name].dropna().reset_index().to_numpy())
    figure, colours = (
        NotebookFigure(figsize=(width, 2.3 * len(curves)), layout="constrained"),
        colours_of(curves),
    )
    rows = figure.subfigures(len(curves), squeeze=False).flat
    for row, (label, panels) in zip(rows, curves.items(), strict=True):
        row.suptitle(short_label(label))
        for axes, (name, seeds) in zip(
            row.subplots(1, len(panels), squeeze=False).flat, panels.items(), strict=True
        ):
            for points in seeds:
                axes.plot(*points.T, ".-", markersize=3, linewidth=1, color=colours[label])
            axes.set(xlabel="iteration", ylabel=short_label(name.replace("_", " ")))
            axes.locator_params(nbins=4)
    return figure


def _point_at(axes: Axes, row: Row, keys: Sequence[Key], text: str) -> None:
    """Draw a ring around the row's mark, and an arrow to it from `text` in the upper right corner."""
    x, y = (row.as_method().mean(key) for key in keys)
    axes.plot(x, y, "o", markersize=14, markerfacecolor="none", markeredgecolor="black", zorder=4)
    axes.margins(0.06, 0.14)
    arrow = {"arrowstyle": "-", "linewidth": 0.6, "shrinkB": 7}
    axes.annotate(
        text,
        (x, y),
        (0.99, 0.99),
        textcoords="axes fraction",
        ha="right",
        va="top",
        weight="bold",
        arrowprops=arrow,
    )


def _curve(row: Row, keys: Sequence[Key]) -> np.ndarray | None:
    """Return the row's (strengths, 2) curve, as a mean over its relation models at their shared strengths."""
    curves = [row.runs[folder].curves.get(method.name, {}) for folder, method in row.methods.items()]
    strengths = sorted(set.intersection(*map(set, curves)))
    points = [[[curve[strength].get(key) for key in keys] for strength in strengths] for curve in curves]
    return np.mean(points, axis=0) if strengths else None


def _colours(rows: Sequence[Row], by_family: bool = False) -> dict[Row, str]:
    """Return each row's colour. With `by_family`, all strengths of a method have the colour of its curve."""
    keys = [row.key.model_copy(update={"strength": None}) if by_family else row.key for row in rows]
    names = dict(zip(rows, labels_of(keys), strict=True))
    names |= {row: f"{row.model}/{name}" for row, name in names.items() if row.model != rows[0].model}
    colours = colours_of(names.values())
    return {row: colours[name] for row, name in names.items()}


def _labels(rows: Sequence[Row]) -> list[str]:
    has_one_model = len({row.model for row in rows}) == 1
    return [one_line(row.method if has_one_model else f"{row.model}: {row.method}") for row in rows]


def _axis_label(rows: Sequence[Row], name: str, k: int, difference: str = "") -> str:
    """Return the label of an axis, which says so if the split is not test or a value is approximate.

    The label must say this itself, because a figure is often shown without its notes.
    """
    split, is_exact = rows[0].results.split, all(row.as_method().is_exact((name, k)) for row in rows)
    words = [f"{name}@{k}", difference, "" if split == "test" else f"on {split}"]
    unit = ("points" if difference else "%") + ("" if is_exact else ", approximate")
    return f"{' '.join(filter(None, words))} ({unit})"


def _grouped_bars(axes: Axes, heights: np.ndarray, colours: Sequence[str]) -> list[Artist]:
    """Draw bars of (methods, groups) heights. One outline for each method is much faster than single bars."""
    axes.xaxis.grid(False)
    width = 0.8 / len(heights)
    bars: list[Artist] = []
    for index, (row, colour) in enumerate(zip(heights, colours, strict=True)):
        lefts = np.arange(len(row)) - 0.4 + index * width
        edges = np.column_stack([lefts, lefts + width]).ravel()
        steps = np.column_stack([row, np.zeros(len(row))]).ravel()[:-1]
        bars.append(axes.stairs(steps, edges, fill=True, color=colour, linewidth=0))
    return bars


def _finish(
    figure: Figure, marks: Sequence[Artist], labels: Sequence[str], width: float, height: float
) -> None:
    """Put a legend above the chart, in as many columns as fit. The legend's height is added to `height`."""
    font_inches = mpl.rcParams["font.size"] / 72
    characters = int(width / (0.62 * font_inches))
    labels = [textwrap.fill(label, characters - 6) for label in labels]
    columns = max(1, min(len(labels), characters // (max(map(len, labels)) + 4)))
    figure.legend(
        marks,
        labels,
        loc="outside upper center",
        ncols=columns,
        handlelength=1.2,
        handletextpad=0.4,
        columnspacing=1,
    )
    lines = -(-sum(1 + label.count("\n") for label in labels) // columns)
    figure.set_size_inches(width, height + 1.5 * font_inches * lines)
