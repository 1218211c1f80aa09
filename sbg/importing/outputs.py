"""What every reader of a file of outputs returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sbg.cache_schema.images import AnnotatedImage
from sbg.errors import CacheError
from sbg.limits import MAX_CLASSES, MAX_PREDICATES


@dataclass(frozen=True)
class Outputs:
    """One model's outputs on some images, ready for `CacheWriter`.

    Attributes:
        image: gives the arguments of `CacheWriter.add` for a row from 0 to `count`.
        options: the arguments of `CacheWriter` that the file and the user's options have settled.
        notes: what the reader of a table of these outputs should know.
        ground_truth: of every image, if the file may be so large that a refusal should come before the
            writing.
    """

    count: int
    image: Callable[[int], dict[str, Any]]
    options: dict[str, Any]
    notes: Sequence[str] = ()
    ground_truth: Sequence[AnnotatedImage] = ()


def check_vocabulary_size(classes: int, predicates: int) -> None:
    for count, limit, kind in ((classes, MAX_CLASSES, "classes"), (predicates, MAX_PREDICATES, "predicates")):
        if not 1 <= count <= limit:
            raise CacheError(f"{count:,} {kind} are outside the supported 1 to {limit:,}")
