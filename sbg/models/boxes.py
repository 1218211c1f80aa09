"""Box arithmetic inside the models.

Boxes are (..., 4) x1, y1, x2, y2 with inclusive corners: a box from 3 to 5 is three pixels wide.
Scene-Graph-Benchmark's checkpoints were trained that way.
"""

import math
from typing import Literal

import numpy as np
import torch
import torchvision
from torch import Tensor

from sbg.boxes import inclusive_iou

LateNmsVariant = Literal["motif", "transformer", "final"]

_MAX_LOG_GROWTH = math.log(1000 / 16)


def box_sizes(boxes: Tensor) -> Tensor:
    """(..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2] + 1


def box_centres(boxes: Tensor) -> Tensor:
    """(..., 2) x and y."""
    return boxes[..., :2] + 0.5 * box_sizes(boxes)


def box_areas(boxes: Tensor) -> Tensor:
    return box_sizes(boxes).prod(dim=-1)


def union_boxes(first: Tensor, second: Tensor) -> Tensor:
    """The smallest box around each box of `first` and the same row of `second`."""
    return torch.cat([first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])], -1)


def intersection_boxes(first: Tensor, second: Tensor) -> Tensor:
    """What each box of `first` shares with the same row of `second`; x2 < x1 or y2 < y1 if nothing."""
    return torch.cat([first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])], -1)


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """(N, M) intersection over union of (N, 4) and (M, 4) boxes."""
    return inclusive_iou(first[:, None], second[None])


def clip_boxes(boxes: Tensor, size: tuple[int, int], inclusive: bool = True) -> Tensor:
    """`boxes` clamped to the pixels of an image of `size` (width, height), or else to its far edges."""
    return boxes.clamp(min=0).minimum(boxes.new_tensor([*size, *size]) - int(inclusive))


def decode_boxes(deltas: Tensor, boxes: Tensor, weights: tuple[float, ...] = (1, 1, 1, 1)) -> Tensor:
    """Move and stretch `boxes` by (..., 4) `deltas` (dx, dy, dw, dh), with which they must broadcast."""
    deltas = deltas / deltas.new_tensor(weights)
    sizes = box_sizes(boxes)
    centres = deltas[..., :2] * sizes + box_centres(boxes)
    halves = 0.5 * deltas[..., 2:].clamp(max=_MAX_LOG_GROWTH).exp() * sizes
    return torch.cat([centres - halves, centres + halves - 1], dim=-1)


def exclusive_corners(boxes: Tensor) -> Tensor:
    """`boxes` as torchvision measures them, with a width of x2 - x1."""
    return boxes + boxes.new_tensor([0, 0, 1, 1])


def nms(boxes: Tensor, scores: Tensor, threshold: float, inclusive: bool = True) -> Tensor:
    """The rows that no better survivor overlaps by more than `threshold`, in ascending order."""
    corners = exclusive_corners(boxes) if inclusive else boxes
    return torchvision.ops.nms(corners, scores, threshold).sort().values


def late_nms(logits: Tensor, boxes_per_class: Tensor, threshold: float, variant: LateNmsVariant) -> Tensor:
    """Label every object, best score first, so that overlapping objects get different classes.

    The variants differ only once the classes have run out, when a label can stay 0: `transformer`
    never picks the background, and `final` never replaces a label.

    Args:
        logits: (N, C + 1), background first. Ties go to the first in row-major order.
        boxes_per_class: (N, C + 1, 4).
        threshold: an IoU of at least this takes a class away from the other object.

    Returns:
        (N,) labels on the device of `logits`.
    """
    # Each step depends on the last, so a GPU would only add a wait to every one.
    scores = logits.detach().float().softmax(dim=1).cpu().numpy()
    class_boxes = boxes_per_class.detach().float().cpu().numpy()
    scores[:, 0] = -1 if variant == "transformer" else 0
    labels = np.zeros(len(scores), dtype=np.int64)
    for _ in range(len(scores)):
        row, label = divmod(int(scores.argmax()), scores.shape[1])
        if variant != "final" or labels[row] == 0:
            labels[row] = label
        boxes = class_boxes[:, label]
        scores[inclusive_iou(boxes[row], boxes) >= threshold, label] = 0
        scores[row] = -1
    return torch.from_numpy(labels).to(logits.device)
