"""Converting a path, a PIL image, an array or a tensor to the plain RGB image that a detector takes."""

from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sbg.cache_schema.record import as_numpy
from sbg.core.errors import UserError
from sbg.datasets.images import as_rgb, read_upright_image

ImageLike = str | PathLike[str] | Image.Image | NDArray | Tensor

_CHANNEL_COUNTS = (1, 3, 4)


def rgb_image(image: ImageLike) -> Image.Image:
    """Return `image` as an 8-bit RGB image.

    A file is turned upright by its EXIF tag. A PIL image is not turned, for two reasons: the caller's boxes
    refer to its pixels as they are, and Pillow keeps the tag on images that were already turned.
    """
    if isinstance(image, str | PathLike):
        return read_upright_image(Path(image))
    if not isinstance(image, Image.Image):
        return as_rgb(Image.fromarray(_eight_bit(_channels_last(image))))
    if image.mode in ("I", "F"):
        # Pillow's `convert` puts 8-bit levels into these modes. Other sources put 16 bits or fractions there.
        values = np.asarray(image)
        if values.min() >= 0 and 1 < values.max() <= 255:
            return image.convert("RGB")
        if image.mode == "F":
            return rgb_image(values)
    return as_rgb(image)


def _channels_last(image: NDArray | Tensor) -> NDArray:
    """Return `image` as an array of shape (H, W), (H, W, 3) or (H, W, 4)."""
    values = as_numpy(image)
    if values.dtype.kind not in "biuf":
        raise UserError(
            f"the image is a {type(image).__name__} and holds no numbers; "
            "give a path, an array of numbers or a PIL image"
        )
    if values.size and values.ndim == 2:
        return values
    axes = [axis for axis in (0, 2) if values.ndim == 3 and values.shape[axis] in _CHANNEL_COUNTS]
    if len(axes) == 2:
        raise UserError(
            f"the image has shape {values.shape}, so sbg cannot tell whether the channels are first or last; "
            "give a PIL image"
        )
    if not axes or not values.size:
        raise UserError(
            f"the image has shape {values.shape}; give one image as (H, W), (H, W, C) or (C, H, W), "
            "with 1, 3 or 4 channels"
        )
    values = np.moveaxis(values, axes[0], 2)
    return values[..., 0] if values.shape[2] == 1 else values


def _eight_bit(values: NDArray) -> NDArray[np.uint8]:
    if values.dtype.type is np.uint16:
        return (values >> 8).astype(np.uint8)
    levels = np.rint(values * np.float32(255)) if values.dtype.kind in "bf" else values
    if not 0 <= levels.min() <= levels.max() <= 255:
        raise UserError(
            f"the image has {values.dtype} values from {values.min():g} to {values.max():g}; "
            "give floats from 0 to 1 or integers from 0 to 255 that are not normalised"
        )
    return levels.astype(np.uint8)
