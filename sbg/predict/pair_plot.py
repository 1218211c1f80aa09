"""One pair's predicate scores before and after the correction, and the bias between them."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from sbg.core.errors import UserError
from sbg.core.scene_graph import SceneGraph
from sbg.predict.canvas import CHANGED, GREY, INK, plain_text, save, shortened

_MOST_PREDICATES = 12
_BIAS_COLOUR = "#1f6fc5"


def draw_pair(graph: SceneGraph, pair: tuple[int, int], path: Path | str) -> None:
    """Plot the 12 likeliest predicates of one pair, and save the plot.

    If the graph has a correction, the plot shows the scores before and after it, each scaled to a total of
    100%. It also shows the bias, which is the logarithm of their ratio.

    Args:
        graph: The scene graph that holds the pair.
        pair: The indices of the subject and the object among the graph's objects.
        path: The file to write. Its suffix, such as `.png` or `.pdf`, gives the format.

    Raises:
        UserError: If the graph has no such pair.
    """
    rows = np.flatnonzero((graph.pairs == pair).all(axis=1))
    if not len(rows):
        raise UserError(
            f"the graph has no pair {pair[0]} {pair[1]} among its {len(graph.boxes)} objects; "
            "give --pair the `subject` and `object` numbers of a relation in the JSON file"
        )
    before, after = _shares(graph.uncorrected[rows[0]]), _shares(graph.corrected[rows[0]])
    shown = np.argsort(-np.maximum(before, after))[:_MOST_PREDICATES]
    shown = shown[np.argsort(-before[shown], kind="stable")]
    names = [shortened(graph.predicates[column + 1]) for column in shown]
    before, after = before[shown], after[shown]
    chosen = graph.columns[rows[0]]
    prediction = names[0] + (f" → {shortened(graph.predicates[chosen + 1])}" if chosen != shown[0] else "")
    title = f"{shortened(graph.object_name(pair[0]))}, {shortened(graph.object_name(pair[1]))}: {prediction}"

    with plain_text([title, graph.model, *names]):
        figure = Figure(figsize=(9, 1.7 + 0.34 * len(shown)), layout="constrained")
        panels = figure.subplots(1, 2 if graph.method else 1, sharey=True, squeeze=False)[0]
        positions = np.arange(len(shown))
        if graph.method:
            bars = [
                panels[0].barh(positions + offset, 100 * fractions, height=0.38, color=colour)
                for offset, fractions, colour in ((-0.19, before, GREY), (0.19, after, CHANGED))
            ]
            figure.legend(
                bars, ["before", f"after {graph.method}"], loc="outside lower left", ncols=2, frameon=False
            )
            panels[1].barh(positions, np.log(after) - np.log(before), height=0.6, color=_BIAS_COLOUR)
            panels[1].axvline(0, color=INK, linewidth=0.8)
            panels[1].set_xlabel("Bias: log(after / before)")
        else:
            panels[0].barh(positions, 100 * before, height=0.6, color=GREY)
        panels[0].set(xlabel="Share of the pair's scores (%)", ylim=(len(shown) - 0.4, -0.6))
        panels[0].set_yticks(positions, names)
        for panel in panels:
            panel.spines[["top", "right", "left"]].set_visible(False)
            panel.tick_params(left=False)
            panel.set_axisbelow(True)
            panel.grid(axis="x", color="#e6e6e6")
        figure.suptitle(title, weight="bold", color=INK)
        save(figure, Path(path))


def _shares(scores: NDArray[np.float32]) -> NDArray[np.float64]:
    floored = scores.astype(np.float64).clip(np.finfo(np.float32).tiny)
    return floored / floored.sum()
