"""The generous rule, for the splits that sbg draws: images that look alike stay on one side.

A group that is too large costs nothing but a slightly different draw, so weak evidence is enough here.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from sbg.boxes import MATCH_IOU, inclusive_iou
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array
from sbg.overlap.chance import fractions

Link = tuple[int, int]

# The largest difference between look-alikes: of a corner as a fraction of the image, and of a pixel of 255.
_CORNER_DISTANCE, _PIXEL_DISTANCE = 0.04, 10
_NEAREST = 8


def group_look_alikes(
    images: Sequence[AnnotatedImage], thumbnails: Sequence[Array | None]
) -> list[list[int]]:
    """Group near-copies, resized copies and neighbouring video frames. Every row is in exactly one group.

    Args:
        thumbnails: for each image, a small picture of one fixed shape; None if it has none or is blank.

    Returns:
        The rows of each group, in the order of their file names.
    """
    order = sorted(range(len(images)), key=lambda row: _natural_order(images[row].file_name))
    pictures = {row: picture.ravel() for row in order if (picture := thumbnails[row]) is not None}
    links = [
        *_link_layouts(images, order),
        *_link_close(pictures, _PIXEL_DISTANCE),
        *(pair for pair in pairwise(order) if _are_neighbouring_frames(images[pair[0]], images[pair[1]])),
    ]
    groups, labels = defaultdict(list), connected_labels(len(images), links)
    for row in order:
        groups[labels[row]].append(row)
    return list(groups.values())


def connected_labels(count: int, links: Iterable[Link]) -> list[int]:
    """A label for each of `count` rows. Two rows have the same label if a chain of `links` joins them."""
    from scipy.sparse import coo_array  # It is slow to import, and most commands group nothing.
    from scipy.sparse.csgraph import connected_components

    ends = np.array(list(links), np.int32).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count))
    return connected_components(graph, directed=False)[1].tolist()


def _link_layouts(images: Sequence[AnnotatedImage], rows: Iterable[int]) -> Iterator[Link]:
    """Link the images that have the same classes in nearly the same places, whatever their relations are."""
    by_classes: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row in rows:
        by_classes[tuple(sorted(images[row].labels.tolist()))].append(row)
    for classes, members in by_classes.items():
        if len(classes) > 1 and len(members) > 1:
            # Sorting each coordinate within each class needs no matching of boxes, and keeps close ones
            # close.
            layouts = {
                row: np.sort(fractions(images[row])[0] + 2 * images[row].labels[:, None], axis=0).ravel()
                for row in members
            }
            yield from _link_close(layouts, _CORNER_DISTANCE)


def _link_close(vectors: dict[int, Array], distance: float) -> Iterator[Link]:
    """Link each vector to its nearest ones, as far as no entry differs by more than `distance`."""
    from scipy.spatial import KDTree

    # A scene that stands still would fill every list of nearest vectors, so one vector stands for it.
    cells: dict[bytes, int] = {}
    for row, vector in vectors.items():
        yield row, cells.setdefault((2 * vector / distance).astype(np.int32).tobytes(), row)
    if len(rows := list(cells.values())) > 1:
        points = np.array([vectors[row] for row in rows], np.float64)
        # In a crowd, any close vectors will do as well as the very nearest, and are found much sooner.
        distances, nearest = KDTree(points).query(
            points, k=_NEAREST, eps=1, p=np.inf, distance_upper_bound=2 * distance
        )
        for position, rank in zip(*np.nonzero(distances <= distance), strict=True):
            yield rows[position], rows[nearest[position, rank]]


def _are_neighbouring_frames(image: AnnotatedImage, following: AnnotatedImage) -> bool:
    """Whether their names differ only in a number, and most objects of both have barely moved."""
    if len({re.sub(r"\d+(?=[^/]*$)", "0", each.file_name) for each in (image, following)}) > 1:
        return False
    overlaps = inclusive_iou(image.boxes[:, None], following.boxes[None]) >= MATCH_IOU
    stays = overlaps & (image.labels[:, None] == following.labels)
    count = min(stays.any(axis=0).sum(), stays.any(axis=1).sum())
    return bool(count > 1 and count > max(stays.shape) / 2 and image.size == following.size)


def _natural_order(name: str) -> list[str | int]:
    """A sort key that puts frame 9 before frame 10."""
    return [
        *(int(run) if position % 2 else run for position, run in enumerate(re.split(r"(\d+)", name))),
        -1,
        name,
    ]
