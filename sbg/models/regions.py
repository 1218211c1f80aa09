"""Reading the union boxes of pairs from feature maps, each distinct box once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sbg.models.batch import ObjectBatch
from sbg.models.boxes import exclusive_corners, union_boxes
from sbg.models.detectors.base import Detector

AVERAGED_LEVELS = 3
"""`average_cells` reads at most this many of the coarsest maps; a finer one costs much and adds little."""


def union_keys(boxes: Tensor, pairs: Tensor) -> Tensor:
    """(pairs,) numbers that are equal for pairs whose union box has its sides from the same objects.

    That holds for (i, j) and (j, i), and for all pairs of a box with those inside it. Keys ascend with
    the image.
    """
    first, second = pairs.sort(dim=1).values.unbind(1)
    reach = (boxes[second] - boxes[first]) * boxes.new_tensor([-1, -1, 1, 1])
    sides = torch.where(reach > 0, second[:, None], first[:, None])
    return (sides * len(boxes) ** torch.arange(4, device=boxes.device)).sum(1)


def pool_unions(
    objects: ObjectBatch, pairs: Tensor, pool: Callable[[list[Tensor], Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Apply `pool(one image's maps, boxes)` to the distinct union boxes of at least one pair.

    Returns:
        Its rows, and (pairs,) the row of each pair.
    """
    keys, rows = union_keys(objects.boxes, pairs).unique(return_inverse=True)
    examples = rows.new_empty(len(keys)).scatter_(0, rows, torch.arange(len(pairs), device=pairs.device))
    ends = pairs[examples]
    regions = union_boxes(*objects.boxes[ends].unbind(1))
    counts = objects.images[ends[:, 0]].bincount(minlength=len(objects.counts)).tolist()
    by_image = zip(objects.maps, regions.split(counts), strict=True)
    return torch.cat([pool(maps, boxes) for maps, boxes in by_image if len(boxes)]), rows


def average_cells(
    maps: Sequence[Tensor], boxes: Tensor, strides: Sequence[int], aligned: bool, grid: int
) -> Tensor:
    """(N, grid² · channels) the mean of the coarsest maps over each of grid × grid cells of (N, 4) boxes.

    The weights of a cell separate by axis, so two matrix products do the work of a dense ROIAlign.
    """
    corners = exclusive_corners(boxes)
    steps = torch.linspace(0, 1, grid + 1, device=boxes.device)
    borders = corners[:, :2, None] + steps * (corners[:, 2:] - corners[:, :2])[:, :, None]
    pooled = []
    for level, stride in zip(maps[-AVERAGED_LEVELS:], strides[-AVERAGED_LEVELS:], strict=True):
        _, channels, height, width = level.shape
        shares = _cell_shares(borders / stride + (0 if aligned else 0.5), width, height).to(level.dtype)
        bands = shares[:, 1, :, :height] @ level[0].permute(1, 2, 0).reshape(height, width * channels)
        cells = shares[:, 0, None, :, :width] @ bands.unflatten(2, (width, channels))
        pooled.append(cells.flatten(1))
    return torch.cat(pooled, dim=1)


def _cell_shares(borders: Tensor, width: int, height: int) -> Tensor:
    """(N, 2, cells, longer side) each map pixel's share of the cells between (N, 2, cells + 1) borders."""
    limits = borders.new_tensor([[width], [height]])
    starts = borders[..., :-1].clamp(min=0).minimum(limits - 0.01)
    stops = borders[..., 1:].maximum(starts + 0.01).minimum(limits)
    pixels = torch.arange(max(width, height), device=borders.device)
    overlaps = (stops[..., None] - pixels).clamp(0, 1) - (starts[..., None] - pixels).clamp(0, 1)
    return overlaps / (stops - starts)[..., None]


def backbone_grid(detector: Detector) -> int:
    """Cells a side of a `backbone` feature: narrow maps can afford more of them."""
    return 3 if sum(detector.channels[-AVERAGED_LEVELS:]) <= 256 else 2
