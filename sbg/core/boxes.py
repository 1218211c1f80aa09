"""The formats of boxes, and how much two boxes overlap.

Unless a format is named, boxes are (..., 4) x1, y1, x2, y2, and a side is `x2 - x1 + 1` long.
"""

from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

ArrayOrTensor = TypeVar("ArrayOrTensor", bound=Any)

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "normalized-xyxy", "normalized-xywh", "normalized-cxcywh"]
"""The names are torchvision's. `normalized` boxes are fractions of the image's width and height."""

MATCH_IOU = 0.5


def to_corners(boxes: NDArray, box_format: BoxFormat, size: Any) -> NDArray:
    """Convert (..., 4) boxes to x1, y1, x2, y2 in pixels. `size` is the image's width and height."""
    if box_format.startswith("normalized"):
        boxes = boxes * np.tile(size, 2)
    if box_format.endswith("xyxy"):
        return boxes
    start = boxes[..., :2] - (boxes[..., 2:] / 2 if box_format.endswith("cxcywh") else 0)
    return np.concatenate([start, start + boxes[..., 2:]], axis=-1)


def intersection_area(first: ArrayOrTensor, second: ArrayOrTensor) -> ArrayOrTensor:
    """Return the area that boxes share. Both are arrays or both tensors, and they must broadcast."""
    # `clip` gives the elementwise minimum and maximum with the same call in NumPy and in torch.
    sides = first[..., 2:].clip(max=second[..., 2:]) - first[..., :2].clip(min=second[..., :2]) + 1
    sides = sides.clip(min=0)
    return sides[..., 0] * sides[..., 1]


def inclusive_iou(first: ArrayOrTensor, second: ArrayOrTensor) -> ArrayOrTensor:
    """Return the IoU of boxes. Both are arrays or both tensors, and they must broadcast."""
    intersection = intersection_area(first, second)
    areas = [(boxes[..., 2:] - boxes[..., :2] + 1).prod(-1) for boxes in (first, second)]
    return intersection / (areas[0] + areas[1] - intersection)
