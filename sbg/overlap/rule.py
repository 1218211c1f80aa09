"""The one rule for "these two are the same image". It asks for strong evidence.

1. If both images have a file, the pixels decide.
2. Otherwise their boxes and relations must agree, and chance must not explain that. Chance does not explain
   it if the two also have the same path, if the boxes that they share are rare, or if both splits agree
   image by image.

The verdict on two splits depends on those two splits alone, and not on which of them is named first.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product

import numpy as np

from sbg.cache_schema.images import AnnotatedImage, ImageDigests
from sbg.cache_schema.part import Array
from sbg.overlap.chance import EXACT, MOST_COPIES, ROUNDED, BoxIndex, Tolerance, fractions
from sbg.overlap.paths import PathIndex

Images = Sequence[AnnotatedImage]

# Of the matches that are accepted, chance is expected to have made at most this share.
_FALSE_DISCOVERY_RATE = 0.01
_LEAST_SHARED_BOXES = 0.75
# An order is evidence if shifting it, by any number of images up to the second, spoils this many of its
# pairs.
_SPOILED_PAIRS, _LONGEST_SHIFT = 10, 100


def find_same_images(images: Images, others: Images, *, by_labels: bool = True) -> list[tuple[int, int]]:
    """Every row of `images` and row of `others` that are the same image, in order.

    Args:
        by_labels: False compares no classes and predicates, for two sources that may number them differently.
    """
    pairs = set(_join(_rows_by_pixels(images), _rows_by_pixels(others)))
    if images and others and not all(image.pixel_digest for image in (*images, *others)):
        pairs.update(
            (row, other)
            for find in (_same_by_path, _same_by_boxes, _same_by_order)
            for row, other in find(images, others, by_labels)
            if not (images[row].pixel_digest and others[other].pixel_digest)
        )
    return sorted(pairs)


def find_shared(images: Images, splits: Sequence[Images]) -> set[int]:
    """The rows that `images` must lose so that the others share no image with any of `splits`."""
    kept = list(range(len(images)))
    # Boxes become rarer as images leave, so the rule is applied again to those that stay.
    while shared := {
        position for split in splits for position, _ in find_same_images([images[row] for row in kept], split)
    }:
        kept = [row for position, row in enumerate(kept) if position not in shared]
    return set(range(len(images))).difference(kept)


def find_copies(images: Images) -> set[int]:
    """The rows of one split that are exact copies of an earlier row. Near-copies do no harm there."""
    copies = {row for rows in _rows_by_pixels(images).values() for row in rows[1:]}
    repeated = {
        digest: rows
        for digest, rows in _rows_by_annotation(images).items()
        if len(rows) > 1 and not all(images[row].pixel_digest for row in rows)
    }
    for digest in _rare_annotations(images, repeated):
        rows = repeated[digest]
        first = next((row for row in rows if images[row].pixel_digest), rows[0])
        copies.update(row for row in rows if row != first and not images[row].pixel_digest)
    return copies


def could_be_fitted_on(digests: ImageDigests, fitted_on: ImageDigests, compared: ImageDigests) -> bool:
    """False if `count_fitted_on` is 0 for the images with these `digests`, whatever their boxes are."""
    return bool(np.isin(digests[digests > 0], _not_compared(fitted_on, compared)).any())


def count_fitted_on(images: Images, fitted_on: ImageDigests, compared: ImageDigests) -> int:
    """How many of `images` a model or a correction was fitted on, which kept only the digests `fitted_on`.

    Args:
        compared: the images of train and val. `find_same_images` judges those, with all their boxes at hand.
    """
    annotations, pixels = _not_compared(fitted_on, compared).T
    known_pixels, known_annotations = set(pixels.tolist()) - {0}, set(annotations.tolist())
    without_pixels = set(annotations[pixels == 0].tolist())
    by_pixels = {row for row, image in enumerate(images) if image.pixel_digest in known_pixels}
    by_annotation = {
        row
        for row, image in enumerate(images)
        if image.digest in (without_pixels if image.pixel_digest else known_annotations)
    }
    is_certain = by_pixels or _rare_annotations(images, (images[row].digest for row in by_annotation))
    return len(by_pixels | by_annotation) if is_certain else 0


def _not_compared(fitted_on: ImageDigests, compared: ImageDigests) -> ImageDigests:
    return fitted_on[~np.isin(fitted_on[:, 0], compared[:, 0])]


def coinciding(
    image: AnnotatedImage, other: AnnotatedImage, tolerance: Tolerance = ROUNDED
) -> tuple[Array, Array]:
    """(N, other N) which of their boxes lie on each other, and (R, other R) which related pairs do."""
    (boxes, sides), (other_boxes, other_sides) = fractions(image), fractions(other)
    slack = tolerance.slack(np.minimum(sides, other_sides))
    is_close = (np.abs(boxes[:, None] - other_boxes) <= slack).all(axis=2)
    subjects, objects = (is_close[np.ix_(image.relations[:, end], other.relations[:, end])] for end in (0, 1))
    return is_close, subjects & objects


def annotations_agree(
    image: AnnotatedImage, other: AnnotatedImage, by_labels: bool = True, tolerance: Tolerance = ROUNDED
) -> bool:
    """Whether one has most of the boxes and relations of the other. A program may have dropped some."""
    if not (len(image.relations) and len(other.relations)):
        return False
    boxes, relations = coinciding(image, other, tolerance)
    if by_labels:
        boxes &= image.labels[:, None] == other.labels
        relations &= image.relations[:, 2, None] == other.relations[:, 2]
    return _covered_share(boxes) >= _LEAST_SHARED_BOXES and _covered_share(relations) > 0.5


def _covered_share(coincide: Array) -> float:
    return max(coincide.any(axis=0).mean(), coincide.any(axis=1).mean())


def _same_by_path(images: Images, others: Images, by_labels: bool) -> Iterator[tuple[int, int]]:
    """A path counts only if it names exactly one image of each split."""
    index, other_index = (
        PathIndex((row, image.file_name) for row, image in enumerate(split) if len(image.relations))
        for split in (images, others)
    )
    for row, image in enumerate(images):
        found = other_index.find(image.file_name)
        is_mutual = len(found) == 1 and index.find(others[found[0]].file_name) == [row]
        if is_mutual and annotations_agree(image, others[found[0]], by_labels):
            yield row, found[0]


def _same_by_order(images: Images, others: Images, by_labels: bool) -> list[tuple[int, int]]:
    """The pairs of two splits that begin with the same sequence of images, which no file name contradicts."""
    rows, other_rows = (
        [row for row, image in enumerate(split) if len(image.relations)] for split in (images, others)
    )

    def disagreements(first: Sequence[int], second: Sequence[int]) -> Iterator[bool]:
        pairs = zip(first, second, strict=False)
        return (True for row, other in pairs if not annotations_agree(images[row], others[other], by_labels))

    pairs = list(zip(rows, other_rows, strict=False))
    are_named = any(images[row].file_name and others[other].file_name for row, other in pairs)
    if are_named or len(pairs) < 2 * _SPOILED_PAIRS or any(disagreements(rows, other_rows)):
        return []
    # A scene that stands still, or that repeats itself, agrees with itself in other alignments too.
    for shift in range(1, min(_LONGEST_SHIFT, len(pairs) // 3)):
        shifted = chain(disagreements(rows[shift:], other_rows), disagreements(rows, other_rows[shift:]))
        if sum(islice(shifted, _SPOILED_PAIRS)) < _SPOILED_PAIRS:
            return []
    return pairs


def _same_by_boxes(images: Images, others: Images, by_labels: bool) -> list[tuple[int, int]]:
    """Equal annotations are judged once, so that the copies of an image do not make its boxes common."""
    rows, other_rows = _rows_by_annotation(images), _rows_by_annotation(others)
    if (len(rows), sorted(rows)) > (len(other_rows), sorted(other_rows)):
        return [(row, other) for other, row in _same_by_boxes(others, images, by_labels)]
    by_digest = {image.digest: image for image in (*images, *others) if image.digest}
    copies = {digest: len(rows.get(digest, ())) + len(other_rows.get(digest, ())) for digest in by_digest}
    related = [image for _, image in sorted(by_digest.items()) if len(image.relations)]
    # An image without relations is never scored, so it must not sway the verdict on those that are.
    pairs = [
        (digest, digest) for digest in rows if digest in other_rows and not len(by_digest[digest].relations)
    ]
    pairs += _unlikely_pairs(related, rows, other_rows, by_labels)
    return [
        pair
        for digest, other in pairs
        if max(copies[digest], copies[other]) <= MOST_COPIES
        for pair in product(rows[digest], other_rows[other])
    ]


def _unlikely_pairs(
    annotations: Images, first: Iterable[int], second: Iterable[int], by_labels: bool
) -> list[tuple[int, int]]:
    """The pairs of a digest of `first` and one of `second` that agree better than chance explains."""
    digests = np.array([image.digest for image in annotations], np.uint64)
    in_first, in_second = (np.isin(digests, np.fromiter(split, np.uint64)) for split in (first, second))
    if not (comparisons := int(in_first.sum()) * int(in_second.sum())):
        return []
    index = BoxIndex(annotations)
    expected: dict[tuple[int, int], float] = {}
    for tolerance in (EXACT, ROUNDED):
        pairs, chances = index.chances(np.flatnonzero(in_first).tolist(), tolerance)
        counts = chances * comparisons  # How many pairs like this one chance would make.
        is_candidate = in_second[pairs[:, 1]] & (counts <= _FALSE_DISCOVERY_RATE * in_first.sum())
        for (row, other), count in zip(pairs[is_candidate].tolist(), counts[is_candidate], strict=True):
            if (row, other) in expected:
                expected[row, other] = min(count, expected[row, other])
            elif row == other or annotations_agree(
                annotations[row], annotations[other], by_labels, tolerance
            ):
                expected[row, other] = count
    # Benjamini and Hochberg's procedure: many weak matches together are as telling as one strong match.
    ranked = sorted(expected, key=expected.__getitem__)
    ranks = (rank for rank, pair in enumerate(ranked, 1) if expected[pair] <= _FALSE_DISCOVERY_RATE * rank)
    return [
        (annotations[row].digest, annotations[other].digest) for row, other in ranked[: max(ranks, default=0)]
    ]


def _rare_annotations(images: Images, digests: Iterable[int]) -> set[int]:
    """Those of `digests` that are unlikely to belong to two different `images`."""
    rows = _rows_by_annotation(images)
    wanted = {digest for digest in digests if 0 < len(rows.get(digest, ())) <= MOST_COPIES}
    if not wanted:
        return set()
    annotations = [images[own[0]] for own in rows.values()]
    positions = [position for position, image in enumerate(annotations) if image.digest in wanted]
    pairs, chances = BoxIndex(annotations).chances(positions, EXACT)
    is_rare = (pairs[:, 0] == pairs[:, 1]) & (chances * len(annotations) <= _FALSE_DISCOVERY_RATE)
    return {annotations[position].digest for position in pairs[is_rare, 0]}


def _rows_by_pixels(images: Images) -> dict[int, list[int]]:
    return rows_by_digest(image.pixel_digest for image in images)


def _rows_by_annotation(images: Images) -> dict[int, list[int]]:
    return rows_by_digest(image.digest for image in images)


def rows_by_digest(digests: Iterable[int]) -> dict[int, list[int]]:
    """The positions of each digest but 0, which stands for none."""
    rows = defaultdict(list)
    for row, digest in enumerate(digests):
        if digest:
            rows[digest].append(row)
    return dict(rows)


def _join(rows: dict[int, list[int]], other_rows: dict[int, list[int]]) -> Iterator[tuple[int, int]]:
    return (pair for digest in rows.keys() & other_rows for pair in product(rows[digest], other_rows[digest]))
