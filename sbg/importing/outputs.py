"""`Outputs`, which every reader of a file of outputs returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sbg.cache_schema.images import AnnotatedImage
from sbg.core.errors import CacheError
from sbg.core.limits import MAX_CLASSES, MAX_PREDICATES


@dataclass(frozen=True)
class Outputs:
    """One model's outputs on some images, ready for `CacheWriter`.

    Attributes:
        count: the number of images.
        image: a function that returns the arguments of `CacheWriter.add` for the image at an index.
        options: the arguments of `CacheWriter` that follow from the file and from the user's options.
        notes: the notes to show with every table of these outputs.
        ground_truth: the ground truth of every image. A reader gives it if the file may be so large that a
            refusal should come before the writing.
    """

    count: int
    image: Callable[[int], dict[str, Any]]
    options: dict[str, Any]
    notes: Sequence[str] = ()
    ground_truth: Sequence[AnnotatedImage] = ()


def check_vocabulary_size(classes: int, predicates: int) -> None:
    for count, limit, kind in ((classes, MAX_CLASSES, "classes"), (predicates, MAX_PREDICATES, "predicates")):
        if not 1 <= count <= limit:
            raise CacheError(
                f"the file has {count:,} {kind}, but sbg supports only 1 to {limit:,}; "
                f"check the number of {kind} in the file"
            )
