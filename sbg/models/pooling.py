"""ROIAlign from one image's feature pyramid: 7×7 cells, each the mean of 2×2 bilinear samples.

Throughout, `maps` are (1, channels, H / stride, W / stride), finest first, and `boxes` are (N, 4) in the
image's pixels. `aligned` is the argument of `torchvision.ops.roi_align`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from sbg.models.boxes import box_areas

POOLED_SIZE = 7
_SAMPLES = 2
# The FPN paper's rule: a box of 224 pixels a side is read at stride 2 ** 4.
_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 4


def pool_single_level(maps: Sequence[Tensor], boxes: Tensor, strides: Sequence[int], aligned: bool) -> Tensor:
    """(N, channels, 7, 7), each box read from the map that suits its size. The maps agree in channels."""
    if len(maps) == 1:
        return roi_align(maps[0], boxes, strides[0], aligned)
    wanted = torch.floor(_CANONICAL_LEVEL + torch.log2(box_areas(boxes).sqrt() / _CANONICAL_SIDE + 1e-6))
    levels = (2 ** wanted[:, None] >= boxes.new_tensor(strides[1:])).sum(dim=1)
    pooled = maps[0].new_empty(len(boxes), maps[0].shape[1], POOLED_SIZE, POOLED_SIZE)
    for level, (features, stride) in enumerate(zip(maps, strides, strict=True)):
        rows = torch.where(levels == level)[0]
        pooled[rows] = roi_align(features, boxes[rows], stride, aligned)
    return pooled


def pool_all_levels(maps: Sequence[Tensor], boxes: Tensor, strides: Sequence[int], aligned: bool) -> Tensor:
    """(N, sum of channels, 7, 7), each box read from every map."""
    levels = zip(maps, strides, strict=True)
    return torch.cat([roi_align(features, boxes, stride, aligned) for features, stride in levels], dim=1)


def roi_align(features: Tensor, boxes: Tensor, stride: int, aligned: bool) -> Tensor:
    """(N, channels, 7, 7) from one map, in its dtype. On the CPU, fastest for a channels-last map."""
    if features.device.type != "cpu":
        # Half precision cannot hold box coordinates, and the kernel wants one dtype for both.
        pooled = torchvision.ops.roi_align(
            features.float(), [boxes.float()], POOLED_SIZE, 1 / stride, _SAMPLES, aligned
        )
        return pooled.to(features.dtype)
    # torchvision's CPU kernel reads one channel at a time on one thread. A cell is a weighted sum of 16
    # pixels, which `embedding_bag` forms for all channels at once.
    _, channels, height, width = features.shape
    corners = boxes.detach().float() / stride - (0.5 if aligned else 0)
    columns, column_weights = _taps(corners[:, 0], corners[:, 2], width, aligned)
    rows, row_weights = _taps(corners[:, 1], corners[:, 3], height, aligned)
    pixels = rows[:, :, None, :, None] * width + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    taps = (2 * _SAMPLES) ** 2
    cells = F.embedding_bag(
        pixels.reshape(-1, taps),
        features[0].permute(1, 2, 0).reshape(-1, channels).contiguous(),
        per_sample_weights=weights.reshape(-1, taps).to(features.dtype),
        mode="sum",
    )
    return cells.view(len(boxes), POOLED_SIZE, POOLED_SIZE, channels).permute(0, 3, 1, 2)


def _taps(start: Tensor, end: Tensor, length: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each cell reads and their weights, both (N, 7, 4)."""
    extent = end - start if aligned else (end - start).clamp(min=1)
    steps = (torch.arange(POOLED_SIZE * _SAMPLES) + 0.5).view(POOLED_SIZE, _SAMPLES) / _SAMPLES
    samples = start[:, None, None] + steps * (extent / POOLED_SIZE)[:, None, None]
    inside = (samples >= -1) & (samples <= length)
    samples = samples.nan_to_num().clamp(0, length - 1)
    low, fraction = samples.long(), samples.frac()
    pixels = torch.cat([low, (low + 1).clamp(max=length - 1)], dim=2)
    return pixels, torch.cat([(1 - fraction) * inside, fraction * inside], dim=2) / _SAMPLES
