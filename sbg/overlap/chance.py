"""How likely it is that the boxes of two different images coincide by chance.

A box is evidence only as far as it is rare. The boxes of a fixed camera coincide in all its frames, and so
they show nothing. Each box is compared with its few nearest boxes only, which keeps the time about linear.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array

MOST_COPIES = 10
"""A box, an annotation or a file that more images than this share identifies none of them."""

# The box itself and its twin are among its neighbours too.
_NEIGHBOURS = MOST_COPIES + 2


class Tolerance(NamedTuple):
    """How far the corners of two boxes may differ.

    Attributes:
        pixels, fraction: the allowed distance is their sum. `fraction` is of the image's side.
        chance: that another image has a box so close, if no third image shows how common the box is.
    """

    pixels: float
    fraction: float
    chance: float

    def slack(self, sides: Array) -> Array:
        """The allowed distance as a fraction of `sides`."""
        return self.pixels / sides + self.fraction


EXACT = Tolerance(0, 1e-6, 1e-5)
# Rounding, clamping and the +1 of a side move a corner by up to two pixels. The h5 layout adds its grid.
ROUNDED = Tolerance(2, 0.002, 1e-4)


def fractions(image: AnnotatedImage) -> tuple[Array, Array]:
    """The (N, 4) clamped boxes as fractions of the image, and the (4,) sides that they were divided by."""
    sides = np.array([*image.size, *image.size], np.float32)
    return np.minimum(np.maximum(image.boxes, 0), sides) / sides, sides


class BoxIndex:
    """The boxes of at least one image, arranged for a search by position. Classes play no part."""

    def __init__(self, images: Sequence[AnnotatedImage]) -> None:
        from scipy.spatial import KDTree  # It is slow to import, and most commands compare no boxes.

        boxes, sides = zip(*map(fractions, images), strict=True)
        self._owners = np.repeat(np.arange(len(images)), list(map(len, boxes)))
        self._boxes, self._sides = np.concatenate(boxes, dtype=np.float32), np.array(sides)
        # A tree cannot divide equal boxes, so it would compare a box with every one of them.
        self._in_tree = np.flatnonzero(_count_earlier_copies(self._boxes) < _NEIGHBOURS)
        self._tree = KDTree(self._boxes[self._in_tree], balanced_tree=False)

    def chances(self, rows: Sequence[int], tolerance: Tolerance) -> tuple[Array, Array]:
        """Find the images that share a rare box with one of the images `rows`.

        Returns:
            (n, 2) one of `rows` and an image that shares rare boxes with it, which may be itself; and (n,)
            the chance that some other image has all those boxes.
        """
        boxes, twins = self._close_boxes(np.flatnonzero(np.isin(self._owners, rows)), tolerance)
        image_count = len(self._sides)
        is_rare = np.bincount(boxes)[boxes] < _NEIGHBOURS
        boxes, others = np.divmod(
            np.unique((boxes * image_count + self._owners[twins])[is_rare]), image_count
        )
        owners = self._owners[boxes]
        third_images = np.bincount(boxes, others != owners)[boxes] - (others != owners)
        log_chances = np.log(np.maximum(third_images / image_count, tolerance.chance))
        pairs, positions = np.unique(owners * image_count + others, return_inverse=True)
        return np.column_stack(np.divmod(pairs, image_count)), np.exp(np.bincount(positions, log_chances))

    def _close_boxes(self, boxes: Array, tolerance: Tolerance) -> tuple[Array, Array]:
        """Each of `boxes` once for each of its nearest boxes that is within `tolerance`, and those boxes."""
        slacks = tolerance.slack(self._sides)
        _, nearest = self._tree.query(
            self._boxes[boxes], k=_NEIGHBOURS, p=np.inf, distance_upper_bound=1.01 * slacks.max()
        )
        positions, ranks = np.nonzero(nearest < len(self._in_tree))
        boxes, twins = boxes[positions], self._in_tree[nearest[positions, ranks]]
        slack = np.maximum(slacks[self._owners[boxes]], slacks[self._owners[twins]])
        is_close = (np.abs(self._boxes[boxes] - self._boxes[twins]) <= slack).all(axis=1)
        return boxes[is_close], twins[is_close]


def _count_earlier_copies(boxes: Array) -> Array:
    """(N,) for each of the (N, 4) boxes, how many boxes before it are equal to it."""
    order = np.lexsort(boxes.view(np.uint64).T)
    is_first = np.append(True, (boxes[order[1:]] != boxes[order[:-1]]).any(axis=1))
    positions = np.arange(len(boxes))
    counts = np.empty_like(positions)
    counts[order] = positions - np.maximum.accumulate(positions * is_first)
    return counts
