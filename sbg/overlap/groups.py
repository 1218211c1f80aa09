"""The lenient rule, for the splits that sbg draws: images that look alike stay in the same split.

A group that is too large costs nothing but a slightly different draw, so weak evidence is enough here.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array
from sbg.core.boxes import MATCH_IOU, inclusive_iou
from sbg.overlap.chance import ROUNDED, fractions

Link = tuple[int, int]

# How much look-alikes may differ: in a corner, as a fraction of the image, and in a pixel from 0 to 255.
_CORNER_DISTANCE, _PIXEL_DISTANCE = 0.04, 10
_NEAREST = 8
# Fewer folders than this are more likely the parts of a download than one folder for each video.
_MANY_FOLDERS = 4
# The axes that a mirror reverses: 0 is x, and 1 is y.
_MIRRORS = ((0,), (1,), (0, 1))


def group_look_alikes(
    images: Sequence[AnnotatedImage], thumbnails: Sequence[Array | None]
) -> list[list[int]]:
    """Group near-copies, resized and mirrored copies, neighbouring video frames, and each of many folders.

    Each image is in exactly one group.

    Args:
        thumbnails: a small picture of each image, all of one shape. It is None for an image that is blank or
            has no file.

    Returns:
        The indices of the images of each group, in the order of their file names.
    """
    order = sorted(range(len(images)), key=lambda index: _natural_order(images[index].file_name))
    pictures = {index: picture for index in order if (picture := thumbnails[index]) is not None}
    links = [
        *_link_layouts(images, order),
        *_link_close(pictures, _PIXEL_DISTANCE),
        *_link_close(
            pictures,
            _PIXEL_DISTANCE,
            lambda index, axes: np.flip(pictures[index], tuple(1 - axis for axis in axes)),
        ),
        *(
            link
            for indices in many_folders([image.file_name for image in images])
            for link in pairwise(indices)
        ),
        *(pair for pair in pairwise(order) if _are_neighbouring_frames(images[pair[0]], images[pair[1]])),
    ]
    groups, labels = defaultdict(list), connected_labels(len(images), links)
    for index in order:
        groups[labels[index]].append(index)
    return list(groups.values())


def many_folders(file_names: Sequence[str]) -> list[list[int]]:
    """Return the indices of the images in each folder, or nothing if there are only a few folders."""
    folders = defaultdict(list)
    for index, name in enumerate(file_names):
        folders[name.rpartition("/")[0]].append(index)
    return list(folders.values()) if len(folders) >= _MANY_FOLDERS else []


def connected_labels(count: int, links: Iterable[Link]) -> list[int]:
    """Return a label for each of `count` items. Items share a label if a chain of `links` joins them."""
    from scipy.sparse import coo_array  # It is slow to import, and most commands group nothing.
    from scipy.sparse.csgraph import connected_components

    ends = np.array(list(links), np.int32).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count))
    return connected_components(graph, directed=False)[1].tolist()


def _link_layouts(images: Sequence[AnnotatedImage], indices: Iterable[int]) -> Iterator[Link]:
    """Link the images that have the same classes in nearly the same places, whatever their relations are."""
    by_classes: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index in indices:
        by_classes[tuple(sorted(images[index].labels.tolist()))].append(index)
    for classes, members in by_classes.items():
        if len(classes) > 1 and len(members) > 1:
            layouts = {index: _layout(images[index]) for index in members}
            yield from _link_close(layouts, _CORNER_DISTANCE)
            # Real scenes are often mirror images by chance, so a mirrored copy may differ only by rounding.
            rounding = float(ROUNDED.slack(np.min([images[index].size for index in members])))
            distance = min(rounding, _CORNER_DISTANCE)
            yield from _link_close(layouts, distance, lambda index, axes: _layout(images[index], axes))


def _layout(image: AnnotatedImage, mirrored_axes: Sequence[int] = ()) -> Array:
    """Return the boxes with each coordinate sorted within each class.

    Similar layouts then give similar arrays, and the boxes of two images need not be matched.
    """
    boxes = fractions(image)[0]
    for axis in mirrored_axes:
        boxes[:, [axis, axis + 2]] = 1 - boxes[:, [axis + 2, axis]]
    return np.sort(boxes + 2 * image.labels[:, None], axis=0)


def _link_close(
    vectors: dict[int, Array], distance: float, mirror: Callable[[int, Sequence[int]], Array] | None = None
) -> Iterator[Link]:
    """Link each vector to those of its nearest vectors from which no entry differs by over `distance`.

    Args:
        mirror: a function that mirrors the vector of an index along some axes. With it, each vector's mirror
            images are compared in its place.
    """
    from scipy.spatial import KDTree

    # The frames of a static scene would fill every list of nearest vectors, so one vector represents them.
    cells: dict[bytes, int] = {}
    for index, vector in vectors.items():
        yield index, cells.setdefault((2 * vector / distance).astype(np.int32).tobytes(), index)
    if len(indices := list(cells.values())) < 2:
        return
    tree = KDTree(np.array([vectors[index].ravel() for index in indices], np.float64))
    for axes in _MIRRORS if mirror else [()]:
        points = np.array([mirror(index, axes).ravel() for index in indices]) if mirror else tree.data
        # Where many vectors are close, any of them will do, and an approximate search is much faster.
        distances, nearest = tree.query(
            points, k=_NEAREST, eps=1, p=np.inf, distance_upper_bound=2 * distance
        )
        for position, rank in zip(*np.nonzero(distances <= distance), strict=True):
            yield indices[position], indices[nearest[position, rank]]


def _are_neighbouring_frames(image: AnnotatedImage, following: AnnotatedImage) -> bool:
    """Return whether two images' names differ only in a number, and most objects have barely moved."""
    if len({re.sub(r"\d+(?=[^/]*$)", "0", frame.file_name) for frame in (image, following)}) > 1:
        return False
    overlaps = inclusive_iou(image.boxes[:, None], following.boxes[None]) >= MATCH_IOU
    stays = overlaps & (image.labels[:, None] == following.labels)
    count = min(stays.any(axis=0).sum(), stays.any(axis=1).sum())
    return bool(count > 1 and count > max(stays.shape) / 2 and image.size == following.size)


def _natural_order(name: str) -> list[str | int]:
    """Return a sort key that puts frame 9 before frame 10."""
    return [
        *(int(run) if position % 2 else run for position, run in enumerate(re.split(r"(\d+)", name))),
        -1,
        name,
    ]
