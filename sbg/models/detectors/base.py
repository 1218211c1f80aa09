"""What a relation model asks of a frozen detector."""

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
    """An image as a detector takes it.

    Attributes:
        pixels: (3, H, W), resized, normalised and padded; None for a detector that sees no pixels.
        size: the resized image before padding. Boxes inside a model are in its pixels.
    """

    pixels: Tensor | None
    size: Size
    original_size: Size


@dataclass(frozen=True)
class Transform:
    """Resize with Pillow's bilinear filter, normalise, then pad the right and bottom with zeros.

    Attributes:
        short_side: of the resized image, unless its long side would then pass `long_side`.
        mean, std: for values from 0 to 255, in the detector's channel order.
        multiple: the padded sides are multiples of this.
    """

    short_side: int
    long_side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    multiple: int = 32

    def resized_size(self, original_size: Size) -> Size:
        """Rounded as Scene-Graph-Benchmark rounds, so a capped long side can miss its cap by a few pixels."""
        low, high = sorted(original_size)
        capped = high / low * self.short_side > self.long_side
        short = round(self.long_side * low / high) if capped else self.short_side
        short, long = (short, int(short * high / low)) if short else (1, self.long_side)
        return (short, long) if original_size[0] == low else (long, short)

    def pad(self, size: Size) -> Size:
        width, height = (math.ceil(side / self.multiple) * self.multiple for side in size)
        return width, height

    def apply(self, image: Image, size: Size) -> PreprocessedImage:
        """An RGB `image`, resized to `size`."""
        values = np.asarray(image.resize(size, Resampling.BILINEAR))
        width, height = self.pad(size)
        pixels = np.zeros((height, width, 3), dtype=np.float32)
        ordered = values[..., ::-1] if self.bgr else values
        mean, std = np.array([self.mean, self.std], dtype=np.float32)
        pixels[: size[1], : size[0]] = (ordered - mean) / std
        return PreprocessedImage(torch.from_numpy(pixels).permute(2, 0, 1), size, image.size)


@dataclass(frozen=True)
class Detections:
    """One image's detections, in its resized pixels. Class 0 is the background.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2.
        logits: (N, C + 1).
        boxes_per_class: (N, C + 1, 4), each detection's box as regressed for each class.
        labels: (N,) the classes in which they passed NMS, if the detector tells.
    """

    boxes: Tensor
    logits: Tensor
    boxes_per_class: Tensor
    labels: Tensor | None = None


class Detector(nn.Module, ABC):
    """Images in; feature maps, class scores and detections out.

    Attributes:
        strides, channels: of the maps that boxes are pooled from, finest first. Empty without pixels.
        aligned: the `aligned` argument with which `roi_align` reads those maps.
        num_classes: C + 1 for a detector with a trained box head, None for a bare backbone.
        inclusive_boxes: False if it clips boxes to the image's far edges rather than to its last pixels.
        has_patch_maps: whether the maps are a vision transformer's patch tokens.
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
        """JSON from which `rebuild_detector` makes this architecture again, with no file or download."""

    def padded_size(self, original_size: Size) -> Size:
        """The size of the pixels that `prepare` gives. Only images that agree in it may share a batch."""
        return self.transform.pad(self.transform.resized_size(original_size))

    def prepare(self, image: Image | None, original_size: Size) -> PreprocessedImage:
        """Resize, normalise and pad an RGB image on the CPU. Safe to call from several threads."""
        assert image is not None, "this detector needs pixels"
        return self.transform.apply(image, self.transform.resized_size(original_size))

    @abstractmethod
    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """(B, 3, H, W) pixels to one (B, channels, H / stride, W / stride) map for each stride."""

    def classify(self, maps: list[Tensor], boxes: Tensor, size: Size) -> Tensor:
        """(N, C + 1) logits of (N, 4) boxes, from one image's maps (B = 1). Needs `num_classes`."""
        raise NotImplementedError

    def detect(self, maps: list[Tensor], size: Size) -> Detections:
        """The objects in one image's maps (B = 1), possibly none. Needs `num_classes`."""
        raise NotImplementedError

    def store_outputs(self, folder: Path) -> None:
        """From now on, keep in `folder` what is too costly to compute again in each stage, if anything is."""

    def box_mlp(self) -> tuple[nn.Linear, nn.Linear] | None:
        """The box head's two hidden layers, from which a relation model of equal width starts."""
        return None


def rows_by_shape(pixels: Iterable[Tensor | None]) -> list[list[int]]:
    """Group the positions of the images that can share a batch without further padding."""
    rows: dict[torch.Size | None, list[int]] = {}
    for row, image in enumerate(pixels):
        rows.setdefault(None if image is None else image.shape, []).append(row)
    return list(rows.values())
