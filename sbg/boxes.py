"""The formats of boxes, and how much two boxes overlap.

Unless a format is named, boxes are (..., 4) x1, y1, x2, y2, and a side is `x2 - x1 + 1` long.
"""

from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

ArrayOrTensor = TypeVar("ArrayOrTensor", bound=Any)

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "normalized-xyxy", "normalized-xywh", "normalized-cxcywh"]
"""torchvision's names. `normalized` boxes are fractions of the image's width and height."""

MATCH_IOU = 0.5


def to_corners(boxes: NDArray, box_format: BoxFormat, size: Any) -> NDArray:
    """(..., 4) boxes as x1, y1, x2, y2 in the pixels of an image whose `size` is its width and height."""
    if box_format.startswith("normalized"):
        boxes = boxes * np.tile(size, 2)
    if box_format.endswith("xyxy"):
        return boxes
    start = boxes[..., :2] - (boxes[..., 2:] / 2 if box_format.endswith("cxcywh") else 0)
    return np.concatenate([start, start + boxes[..., 2:]], axis=-1)


def intersection_area(first: ArrayOrTensor, second: ArrayOrTensor) -> ArrayOrTensor:
    """Of boxes that broadcast against each other, both arrays or both tensors."""
    # `clip` is the elementwise minimum and maximum that NumPy and torch spell alike.
    sides = first[..., 2:].clip(max=second[..., 2:]) - first[..., :2].clip(min=second[..., :2]) + 1
    sides = sides.clip(min=0)
    return sides[..., 0] * sides[..., 1]


def inclusive_iou(first: ArrayOrTensor, second: ArrayOrTensor) -> ArrayOrTensor:
    """IoU of boxes that broadcast against each other, both arrays or both tensors."""
    intersection = intersection_area(first, second)
    areas = [(boxes[..., 2:] - boxes[..., :2] + 1).prod(-1) for boxes in (first, second)]
    return intersection / (areas[0] + areas[1] - intersection)
