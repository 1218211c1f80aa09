"""The geometry of a pair's boxes, as the generator of recipe `balanced` reads it."""

import torch
from torch import Tensor

from sbg.pairs import Layout

GEOMETRY_WIDTH = 28
CROWD_COLUMNS = 3
_SHORTEST_SIDE = 1e-3


def pair_geometry(layout: Layout) -> Tensor:
    """Return (pairs, 28) values: where the two boxes lie, how they overlap and how crowded the image is."""
    first, second = layout.boxes[layout.pair_indices].unbind(dim=1)
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    first_sides, second_sides, union = (
        (end[:, 2:] - start[:, :2]).clamp(min=_SHORTEST_SIDE)
        for start, end in ((first, first), (second, second), (low, high))
    )
    overlap = low[:, 2:] - high[:, :2]
    intersection, first_area, second_area = (
        sides.prod(dim=1, keepdim=True) for sides in (overlap.clamp(min=0), first_sides, second_sides)
    )
    shift = (first - second).unflatten(1, (2, 2)).mean(dim=1)
    columns = [
        *(first, second, first_sides.log(), second_sides.log()),
        *((shift / first_sides).asinh(), (shift / second_sides).asinh()),
        *((first - second) / union.repeat(1, 2), overlap / union),
        *(intersection / area for area in (first_area, second_area, first_area + second_area - intersection)),
        _occurrences(layout.images * 2**32 + layout.labels)[layout.pair_indices].log(),
        _occurrences(layout.images)[layout.pair_indices[:, :1]].log(),
    ]
    return torch.cat(columns, dim=1)


def _occurrences(keys: Tensor) -> Tensor:
    """Count how often each key occurs.

    `unique` has no fixed shapes for `torch.export`, and ONNX has no `searchsorted`.
    """
    ordered, order = keys.sort()
    starts_run = (ordered != ordered.roll(1)).long()
    runs = starts_run.cumsum(dim=0) - starts_run[:1]
    lengths = torch.zeros_like(keys).scatter_add(0, runs, torch.ones_like(keys))
    return torch.zeros_like(keys).scatter(0, order, lengths[runs])
