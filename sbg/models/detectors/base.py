"""The interface between a frozen detector and a relation model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor, nn

Size = tuple[int, int]
"""Width and height in pixels."""


@dataclass(frozen=True)
class PreprocessedImage:
    """An image that is prepared for a detector.

    Attributes:
        pixels: (3, H, W) the resized, normalised and padded image, or None for a detector that reads no
            pixels.
        size: The width and height of the resized image before padding. Boxes inside a model are in the pixels
            of this image.
        original_size: The width and height of the image before resizing.
    """

    pixels: Tensor | None
    size: Size
    original_size: Size


@dataclass(frozen=True)
class Transform:
    """A detector's preprocessing: resizing with Pillow's bilinear filter, normalising and padding.

    The padding consists of zeros at the right and the bottom.

    Attributes:
        short_side: The short side of the resized image, unless the long side would then exceed `long_side`.
        long_side: The limit on the long side of the resized image.
        mean: Each channel's mean for values from 0 to 255, in the detector's channel order.
        std: Each channel's standard deviation, in the same units and order.
        bgr: Whether the detector's channel order is BGR instead of RGB.
        multiple: The sides of the padded image are multiples of this number.
    """

    short_side: int
    long_side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    multiple: int = 32

    def resized_size(self, original_size: Size) -> Size:
        """Return the width and height after resizing.

        The rounding is Scene-Graph-Benchmark's, so a limited long side can miss the limit by a few pixels.
        """
        low, high = sorted(original_size)
        capped = high / low * self.short_side > self.long_side
        short = round(self.long_side * low / high) if capped else self.short_side
        short, long = (short, int(short * high / low)) if short else (1, self.long_side)
        return (short, long) if original_size[0] == low else (long, short)

    def pad(self, size: Size) -> Size:
        width, height = (math.ceil(side / self.multiple) * self.multiple for side in size)
        return width, height

    def apply(self, image: Image, size: Size) -> PreprocessedImage:
        """Resize an RGB `image` to `size`, and then normalise and pad it."""
        values = np.asarray(image.resize(size, Resampling.BILINEAR))
        width, height = self.pad(size)
        pixels = np.zeros((height, width, 3), dtype=np.float32)
        ordered = values[..., ::-1] if self.bgr else values
        mean, std = np.array([self.mean, self.std], dtype=np.float32)
        pixels[: size[1], : size[0]] = (ordered - mean) / std
        return PreprocessedImage(torch.from_numpy(pixels).permute(2, 0, 1), size, image.size)


@dataclass(frozen=True)
class Detections:
    """One image's detections, in the pixels of the resized image. Class 0 is the background.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2.
        logits: (N, C + 1) class logits.
        boxes_per_class: (N, C + 1, 4) each detection's box as regressed for each class.
        labels: (N,) the class in which each detection passed NMS, or None if the detector does not report it.
    """

    boxes: Tensor
    logits: Tensor
    boxes_per_class: Tensor
    labels: Tensor | None = None


class Detector(nn.Module, ABC):
    """The base class of detectors, which turn images into feature maps, class scores and detections.

    Attributes:
        strides: The strides of the maps that boxes are pooled from, finest first. It is empty for a detector
            that reads no pixels.
        channels: The number of channels of each of those maps.
        aligned: The `aligned` argument with which `roi_align` reads those maps.
        num_classes: C + 1 for a detector with a trained box head, and None for a bare backbone.
        inclusive_boxes: True if boxes are clipped to width - 1 and height - 1, and false if they are clipped
            to the width and height.
        has_patch_maps: Whether the maps are a vision transformer's patch tokens.
    """

    inclusive_boxes: bool = True
    has_patch_maps: bool = False
    strides: tuple[int, ...]
    channels: tuple[int, ...]
    aligned: bool
    num_classes: int | None
    transform: Transform

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return JSON data from which `rebuild_detector` builds this architecture.

        The data must be enough by itself, with no other file and no download.
        """

    def padded_size(self, original_size: Size) -> Size:
        """Return the padded size that `prepare` gives. Only images with the same one may share a batch."""
        return self.transform.pad(self.transform.resized_size(original_size))

    def prepare(self, image: Image | None, original_size: Size) -> PreprocessedImage:
        """Resize, normalise and pad an RGB image on the CPU. Several threads may call this at once.

        Without `image`, only the sizes are prepared, for a model that reads no pixels.
        """
        size = self.transform.resized_size(original_size)
        return self.transform.apply(image, size) if image else PreprocessedImage(None, size, original_size)

    @abstractmethod
    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """Turn (B, 3, H, W) pixels into one (B, channels, H / stride, W / stride) map for each stride."""

    def classify(self, maps: list[Tensor], boxes: Tensor, size: Size) -> Tensor:
        """Return the (N, C + 1) class logits of (N, 4) boxes, given one image's maps (B = 1).

        Only a detector whose `num_classes` is not None implements this.
        """
        raise NotImplementedError

    def detect(self, maps: list[Tensor], size: Size) -> Detections:
        """Detect the objects in one image's maps (B = 1). There may be none.

        Only a detector whose `num_classes` is not None implements this.
        """
        raise NotImplementedError

    def store_outputs(self, folder: Path) -> None:
        """Start to keep in `folder` any outputs that are too costly to compute again in each stage."""

    def box_mlp(self) -> tuple[nn.Linear, nn.Linear] | None:
        """Return the box head's two hidden layers, or None. A relation model of equal width copies them."""
        return None


def rows_by_shape(pixels: Iterable[Tensor | None]) -> list[list[int]]:
    """Group the indices of the images by shape. Each group can share a batch without more padding."""
    rows: dict[torch.Size | None, list[int]] = {}
    for row, image in enumerate(pixels):
        rows.setdefault(None if image is None else image.shape, []).append(row)
    return list(rows.values())
