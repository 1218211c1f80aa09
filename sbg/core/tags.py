"""Where the tag of each box goes in a drawing, so that no tag hides another. Lengths are in points."""

from collections.abc import Sequence
from itertools import count

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontProperties
from numpy.typing import NDArray

_GAP = 1
_DPI = 144


def place_tags(
    boxes: NDArray[np.floating], widths: Sequence[float], image_width: float, height: float
) -> NDArray[np.float64]:
    """Return (N, 4) x1, y1, x2, y2 of a tag for each of the (N, 4) `boxes`. Earlier boxes are served first.

    All tags have the same `height`, and none lies more than that height above the image.
    A tag goes to a free place at an edge of its box, and among those to the place where it hides the least of
    the objects. If no such place is free, the tag moves up or down, if necessary below the image.
    """
    tags = np.empty((0, 4))
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).clip(min=1)
    for (x1, y1, x2, y2), width in zip(boxes, widths, strict=True):
        lefts = [max(-1, min(x, image_width - width)) for x in (x1 - 1, x2 + 1 - width)]
        for step in count():
            distance = step * (height + _GAP) / 2
            tops = (y1 - height - distance, y2 + distance, y1 + distance, y2 - height - distance)
            places = np.array(
                [(left, top, left + width, top + height) for left in lefts for top in tops if top >= -height]
            )
            places = places[~_overlaps(places, tags + np.array([-_GAP, -_GAP, _GAP, _GAP])).any(axis=1)]
            if len(places):
                hidden = (_overlaps(places, boxes) / areas).sum(axis=1).round(2)
                tags = np.vstack([tags, places[hidden.argmin()]])
                break
    return tags


def _overlaps(first: NDArray[np.floating], second: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return (M, N) the area that each of M boxes shares with each of N boxes."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(min=0).prod(axis=2)


def text_width(text: str, size: float = 11, weight: str = "normal") -> float:
    font = FontProperties(size=size, weight=weight)
    return RendererAgg(1, 1, _DPI).get_text_width_height_descent(text, font, ismath=False)[0] * 72 / _DPI
