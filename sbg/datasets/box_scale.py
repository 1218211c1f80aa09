"""The check that a file's boxes are measured at the size of their images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sbg.core.boxes import BoxFormat, to_corners
from sbg.core.conventions import (
    FAR_OUTSIDE,
    FEWEST_TO_JUDGE,
    PIXEL_FORMATS,
    as_written,
    is_common,
    misfits,
    option,
)

# This share of the boxes may be flawed without hiding what all others show.
_OUTLIERS = 0.02
# A box lies in the top left corner of its image about as often as that corner is large. The boxes are refused
# only if chance would put them all there less often than this.
_CHANCE = 1e-6
# A corner that covers more of an image's sides than this holds most boxes anyway, so it proves nothing.
_LARGEST_CORNER = 0.88
# Nothing in the file hints at a resized image, so this refusal needs more evidence than chance alone.
_FEWEST_IN_A_QUARTER = 100


@dataclass(frozen=True)
class ScaleCheck:
    """The boxes of one file.

    Attributes:
        corners: (N, 4) x1, y1, x2, y2 in pixels, as the boxes were read.
        sizes: (N, 2) the width and height of each box's image.
    """

    corners: NDArray
    sizes: NDArray

    def pixels_problem(self, scale: int, box_format: BoxFormat) -> str | None:
        """Return a message if boxes that were scaled from a longer side of `scale` seem to be in pixels."""
        shares = self.sizes.max(axis=1) / scale
        written = as_written(self.corners / shares[:, None], box_format)
        counts = {
            name: misfits(to_corners(written, name, None), self.sizes).sum()
            for name in (box_format, *PIXEL_FORMATS)
        }
        best = min(counts, key=counts.__getitem__)
        is_misread = self._are_many_outside or self._is_beyond_chance(shares)
        if counts[best] > _OUTLIERS * len(self.sizes) or not is_misread:
            return None
        options = option("box_scale", "pixels") + f" and {option('box_format', best)}" * (best != box_format)
        return (
            f"the boxes should be measured in an image whose longer side is {scale}, but they seem to be in "
            f"the pixels of their own images; pass {options}, or --box-scale {scale} if the boxes are right"
        )

    def problem(self, is_format_declared: bool, is_scale_declared: bool) -> str | None:
        """Return a message if the boxes are far too large or far too small for their images."""
        fix = (
            "correct the sizes of the images, or give --box-scale N "
            "if the boxes were measured in images that were resized to a longer side of N"
        )
        total, outside = len(self.sizes), self._outside
        is_declared = is_format_declared or is_scale_declared
        if self._are_many_outside and (outside > total / 2 or not is_declared):
            return f"{outside:,} of {total:,} boxes lie far outside their images; {fix}"
        is_in_corner = (self.corners[:, 2:] <= self.sizes / 2).all(axis=1)
        if is_scale_declared or is_in_corner.sum() < (1 - _OUTLIERS) * total:
            return None
        if len(np.unique(self.corners, axis=0)) >= _FEWEST_IN_A_QUARTER:
            return (
                f"nearly all {total:,} boxes lie in the top left quarter of their images; {fix}, "
                "or --box-scale pixels if the boxes are right"
            )
        return None

    @cached_property
    def _outside(self) -> int:
        return int(misfits(self.corners, self.sizes, FAR_OUTSIDE).sum())

    @property
    def _are_many_outside(self) -> bool:
        return self._outside >= FEWEST_TO_JUDGE and is_common(self._outside, len(self.sizes))

    def _is_beyond_chance(self, shares: NDArray) -> bool:
        """Return whether chance would hardly keep all boxes within (N,) `shares` of their images' sides."""
        distinct = shares[np.unique(self.corners, axis=0, return_index=True)[1]]
        return bool(np.log(distinct[distinct <= _LARGEST_CORNER]).sum() < np.log(_CHANCE))
