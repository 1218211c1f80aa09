"""What a correction sees."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Header, Part
from sbg.cache_schema.header import ScoreKind
from sbg.errors import NO_LOGITS, CannotFitError


@dataclass(frozen=True)
class Layout:
    """The objects that a batch of pairs is made of.

    Attributes:
        pair_indices: (pairs, 2) subject and object, as indices into the tensors below.
        labels: (objects,) classes as the model reports them.
        boxes: (objects, 4) x1, y1, x2, y2 as fractions of the image's width and height.
        images: (objects,) the image of each object, counted from 0 within the batch.
        context_labels: (objects,) the labels that index the model's frequency table, if it has one.
    """

    pair_indices: Tensor
    labels: Tensor
    boxes: Tensor
    images: Tensor
    context_labels: Tensor | None = None

    def clone(self) -> Self:
        return replace(self, **{name: each.clone() for name, each in vars(self).items() if each is not None})


class Pairs:
    """The pairs of some whole images, without any ground truth.

    Features are float16, as in the cache, and None unless the correction's `feature_arrays` name them.

    Attributes:
        has_logits: False for the pairs of a split that was imported from annotations.
        features: (pairs, `Header.feature_width`) union features.
        image_features: (images, width).
        object_features: (objects, width), in the order of `layout`.
        memo: where a correction may leave work that its other strengths can use for these same pairs.
    """

    def __init__(
        self,
        logits: Tensor | None,
        features: Tensor | None = None,
        layout: Layout | None = None,
        image_features: Tensor | None = None,
        object_features: Tensor | None = None,
        score_kind: ScoreKind = "softmax",
        has_background: bool = True,
    ) -> None:
        self._logits, self.has_logits, self.layout = logits, logits is not None, layout
        self.features, self.image_features, self.object_features = features, image_features, object_features
        self.score_kind, self.has_background = score_kind, has_background
        self.memo: dict[object, Any] = {}

    @classmethod
    def from_part(cls, part: Part, header: Header, device: torch.device) -> Self:
        def moved(array: np.ndarray | None) -> Any:
            return None if array is None else torch.from_numpy(array).to(device)

        images = part.images_of("object")
        first_objects = np.repeat(part.object_offsets[:-1], np.diff(part.pair_offsets))
        layout = Layout(
            pair_indices=moved(part.pairs + first_objects[:, None]),
            labels=moved(part.object_labels).long(),
            boxes=moved(part.object_boxes / np.tile(part.image_sizes, 2)[images].astype(np.float32)),
            images=moved(images),
            context_labels=None if part.context_labels is None else moved(part.context_labels).long(),
        )
        return cls(
            logits=moved(part.logits),
            layout=layout,
            score_kind=header.score_kind,
            has_background=header.has_background,
            features=moved(part.union_features),
            image_features=moved(part.image_features),
            object_features=moved(part.object_features),
        )

    @property
    def logits(self) -> Tensor:
        """(pairs, `Header.logit_width`). Raises `CannotFitError` unless the split `has_logits`."""
        if self._logits is None:
            raise CannotFitError(f"it reads the logits or probabilities of train, but {NO_LOGITS}")
        return self._logits

    @cached_property
    def probabilities(self) -> Tensor:
        """(pairs, P), column 0 for predicate 1. The background takes part in the softmax, and is left out."""
        return self.activate(self.logits).contiguous()

    def activate(self, logits: Tensor) -> Tensor:
        """The (pairs, P) probabilities that the model would make of `logits`."""
        probabilities = logits.softmax(dim=1) if self.score_kind == "softmax" else logits.sigmoid()
        return probabilities[:, 1:] if self.has_background else probabilities

    def select(self, indices: slice | Tensor) -> "Pairs":
        """Some of the pairs, with all the objects."""
        return Pairs(
            self.logits[indices] if self.has_logits else None,
            None if self.features is None else self.features[indices],
            self.layout and replace(self.layout, pair_indices=self.layout.pair_indices[indices]),
            self.image_features,
            self.object_features,
            self.score_kind,
            self.has_background,
        )


class CopiedPairs(Pairs):
    """One correction's own copy of some pairs, which it may edit. It has only the features that are named.

    A table has dozens of corrections, and most read one tensor. So a tensor is cloned when it is first read.
    """

    def __init__(self, original: Pairs, feature_arrays: Collection[str], memo: dict[object, Any]) -> None:
        self._original, self._feature_arrays, self.memo = original, feature_arrays, memo
        self.has_logits, self.has_background = original.has_logits, original.has_background
        self.score_kind = original.score_kind

    @cached_property
    def logits(self) -> Tensor:
        return self._original.logits.clone()

    @cached_property
    def probabilities(self) -> Tensor:
        is_maybe_edited = "logits" in vars(self)
        return super().probabilities if is_maybe_edited else self._original.probabilities.clone()

    @cached_property
    def layout(self) -> Layout | None:  # type: ignore[override]
        return self._original.layout and self._original.layout.clone()

    @cached_property
    def features(self) -> Tensor | None:  # type: ignore[override]
        return self._clone_if_named("union_features", self._original.features)

    @cached_property
    def image_features(self) -> Tensor | None:  # type: ignore[override]
        return self._clone_if_named("image_features", self._original.image_features)

    @cached_property
    def object_features(self) -> Tensor | None:  # type: ignore[override]
        return self._clone_if_named("object_features", self._original.object_features)

    def _clone_if_named(self, name: str, features: Tensor | None) -> Tensor | None:
        return features.clone() if features is not None and name in self._feature_arrays else None
