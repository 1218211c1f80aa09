"""The style of the figures, and rendering them as PDF, SVG or PNG."""

import io
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import cycle
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from sbg.evaluate.text import one_line

POINTS_PER_INCH = 72.27
"""These are the points of TeX, in which a paper's line width is given."""

# Text stays text, so that a browser draws names in any script and a PDF has no bitmap fonts.
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["DejaVu Sans"],
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "sbg",
    "text.parse_math": False,
    "text.usetex": False,
}
# Without a date in it, the same figure gives the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    "pdf": {"CreationDate": None, "Creator": None},
    "png": {},
    "svg": {"Date": None, "Creator": None},
}
FORMATS = tuple(_METADATA)
# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
_BASELINE_COLOURS = {"none": "#777777", "logit-adjust": "#e69f00", "dlfe": "#009e73", "reweight": "#0072b2"}
_OTHER_COLOURS = ("#d55e00", "#cc79a7", "#56b4e9", "#000000", "#882255", "#999933")
_LONGEST_LABEL = 26
_NOTEBOOK_DPI = 200


class NotebookFigure(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png", dpi=_NOTEBOOK_DPI)
        return file.getvalue()


def styled(font_size: float) -> AbstractContextManager[None]:
    """Return the context in which figures are drawn."""
    return mpl.rc_context(_STYLE | {"font.size": font_size})


def render(draw: Callable[[], Figure], file_format: str, font_size: float) -> tuple[bytes, bool]:
    """Return the bytes of the figure that `draw` makes, and whether the font had all of its characters."""
    file = io.BytesIO()
    with styled(font_size), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        draw().savefig(file, format=file_format, metadata=_METADATA[file_format], dpi=300)
    return file.getvalue(), not any(re.match("Glyph .* missing", str(warning.message)) for warning in caught)


def colours_of(methods: Iterable[str]) -> dict[str, str]:
    """Return a colour for each method. A baseline has the same colour in every figure."""
    names = [*dict.fromkeys(methods)]
    others = [name for name in names if name not in _BASELINE_COLOURS]
    return _BASELINE_COLOURS | dict(zip(others, cycle(_OTHER_COLOURS), strict=False))


def short_label(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…"
