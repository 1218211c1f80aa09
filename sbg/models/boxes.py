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

from sbg.core.boxes import inclusive_iou

LateNmsVariant = Literal["motif", "transformer", "final"]

_MAX_LOG_GROWTH = math.log(1000 / 16)


def box_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) widths and heights of `boxes`."""
    return boxes[..., 2:] - boxes[..., :2] + 1


def box_centres(boxes: Tensor) -> Tensor:
    """Return the (..., 2) x and y of the centres of `boxes`."""
    return boxes[..., :2] + 0.5 * box_sizes(boxes)


def box_areas(boxes: Tensor) -> Tensor:
    return box_sizes(boxes).prod(dim=-1)


def union_boxes(first: Tensor, second: Tensor) -> Tensor:
    """Return the smallest box that encloses each box of `first` and the corresponding box of `second`."""
    return torch.cat([first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])], -1)


def intersection_boxes(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection of each box of `first` with the corresponding box of `second`.

    If two boxes do not intersect, the result has x2 < x1 or y2 < y1.
    """
    return torch.cat([first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])], -1)


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the (N, M) intersection over union of (N, 4) and (M, 4) boxes."""
    return inclusive_iou(first[:, None], second[None])


def clip_boxes(boxes: Tensor, size: tuple[int, int], inclusive: bool = True) -> Tensor:
    """Clip `boxes` to an image of `size` (width, height).

    The largest coordinates are width - 1 and height - 1, or the width and height if `inclusive` is false.
    """
    return boxes.clamp(min=0).minimum(boxes.new_tensor([*size, *size]) - int(inclusive))


def decode_boxes(deltas: Tensor, boxes: Tensor, weights: tuple[float, ...] = (1, 1, 1, 1)) -> Tensor:
    """Move and stretch `boxes` by (..., 4) `deltas` (dx, dy, dw, dh), with which they must broadcast."""
    deltas = deltas / deltas.new_tensor(weights)
    sizes = box_sizes(boxes)
    centres = deltas[..., :2] * sizes + box_centres(boxes)
    halves = 0.5 * deltas[..., 2:].clamp(max=_MAX_LOG_GROWTH).exp() * sizes
    return torch.cat([centres - halves, centres + halves - 1], dim=-1)


def exclusive_corners(boxes: Tensor) -> Tensor:
    """Convert `boxes` to torchvision's convention, in which the width is x2 - x1."""
    return boxes + boxes.new_tensor([0, 0, 1, 1])


def nms(boxes: Tensor, scores: Tensor, threshold: float, inclusive: bool = True) -> Tensor:
    """Run non-maximum suppression, and return the indices of the kept boxes in ascending order.

    A box is dropped if its IoU with a better box that is kept exceeds `threshold`.
    """
    corners = exclusive_corners(boxes) if inclusive else boxes
    return torchvision.ops.nms(corners, scores, threshold).sort().values


def late_nms(logits: Tensor, boxes_per_class: Tensor, threshold: float, variant: LateNmsVariant) -> Tensor:
    """Label every object, best score first, so that overlapping objects get different classes.

    Args:
        logits: (N, C + 1) class logits, background first. Ties go to the first in row-major order.
        boxes_per_class: (N, C + 1, 4) each object's box for each class.
        threshold: Once an object has a class, the objects that overlap it by at least this IoU lose that
            class.
        variant: The variants differ only when an object has lost all its classes, so that its label can stay
            0. `transformer` never picks the background, and `final` never replaces a label.

    Returns:
        (N,) labels on the device of `logits`.
    """
    # This runs on the CPU: each step depends on the previous one, so a GPU would only add a wait to each.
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
