"""The arrays that apply to a whole cache: training statistics, feature projection and frequency table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array

COMPACT_FEATURE_WIDTH = 256


def training_tables(num_predicates: int, images: Iterable[AnnotatedImage]) -> dict[str, Array]:
    """Count the predicates of the training images, and list their distinct triplets."""
    rows = (
        np.column_stack([image.labels[image.relations[:, :2]], image.relations[:, 2]]) for image in images
    )
    triplets = np.concatenate([np.empty((0, 3), np.int32), *rows], dtype=np.int32)
    counts = np.bincount(triplets[:, 2] - 1, minlength=num_predicates)
    return {"predicate_counts": counts.astype(np.int64), "seen_triplets": np.unique(triplets, axis=0)}


@dataclass(frozen=True)
class Projection:
    """A linear map that makes features narrower: `(features - mean) @ matrix`.

    `mean` has shape (full width,), and `matrix` has shape (full width, width).
    """

    mean: Array
    matrix: Array

    @classmethod
    def random(cls, full_width: int, width: int) -> Self:
        """Return a projection onto seeded random orthonormal directions. It needs no sample of features."""
        directions, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((full_width, width)))
        return cls(np.zeros(full_width, dtype=np.float32), directions.astype(np.float32))

    def tables(self) -> dict[str, Array]:
        return {"projection_mean": self.mean, "projection_matrix": self.matrix}

    def __call__(self, features: Array) -> Array:
        return (features.astype(np.float32, copy=False) - self.mean) @ self.matrix


class FrequencyTable(NamedTuple):
    """The frequency term that the model added to the logits, for each pair of context labels.

    Attributes:
        keys: (K, 2) subject class and object class.
        rows: (K, P + 1) the term for each key.
        default: (P + 1,) the term for the pairs of classes that are not among the keys.
    """

    keys: Array
    rows: Array
    default: Array

    def tables(self) -> dict[str, Array]:
        return {f"frequency_{name}": array for name, array in self._asdict().items()}
