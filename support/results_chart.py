"""Draw the chart of the manual's results page from the first table of figures on that page."""

import re
from pathlib import Path

import pandas as pd

from sbg.evaluate.figures.style import NotebookFigure, render

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "No correction": "#777777",
    "The paper's method": "#cc79a7",
    "Best other method": "#0072b2",
    "The default": "#d55e00",
}


def draw():
    section = (DOCS / "concepts/results.md").read_text(encoding="utf-8").partition("## In short")[2]
    rows = re.findall(
        r"^\| (\S+) \|" + r" \**([\d.]+)\** \|" * 4, section.partition("\n## ")[0], re.MULTILINE
    )
    values = pd.DataFrame(rows, columns=["benchmark", *COLOURS]).set_index("benchmark").astype(float)
    figure = NotebookFigure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    for (name, colour), marker in zip(COLOURS.items(), "os^D", strict=True):
        axes.plot(values[name], values.index, marker, color=colour, markersize=7, label=name)
    axes.set(xlabel="Mean of A@50 and A@100 in PredCls (%)", ylim=(len(values) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=len(COLOURS), handletextpad=0)
    return figure


if __name__ == "__main__":
    (DOCS / "images/results.png").write_bytes(render(draw, "png", 9)[0])
