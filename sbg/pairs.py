"""What a correction sees, and what it returns."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Header, Part
from sbg.cache_schema.header import ScoreKind
from sbg.errors import NO_LOGITS, CannotFitError

_FEATURE_FIELDS = {
    "union_features": "features",
    "image_features": "image_features",
    "object_features": "object_features",
}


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


class _Logits:
    """The field `Pairs.logits`. Reading it where it holds None is refused with the reason."""

    def __set__(self, pairs: "Pairs", logits: Tensor | None) -> None:
        vars(pairs)["logits"] = logits

    def __get__(self, pairs: "Pairs | None", owner: type) -> Tensor:
        if pairs is None or "logits" not in vars(pairs):
            raise AttributeError("logits")  # The field has no default, and a copy clones it on first use.
        if not pairs.has_logits:
            raise CannotFitError(f"it reads the logits or probabilities of train, but {NO_LOGITS}")
        return vars(pairs)["logits"]


@dataclass(frozen=True, eq=False)
class Pairs:
    """The pairs of some whole images, without any ground truth.

    Features are float16, as in the cache, and None unless the correction's `feature_arrays` name them.

    Attributes:
        logits: (pairs, `Header.logit_width`), if the split `has_logits`.
        features: (pairs, `Header.feature_width`) union features.
        image_features: (images, width).
        object_features: (objects, width), in the order of `layout`.
        memo: where a correction may leave work that its other strengths can use for these same pairs.
    """

    logits: _Logits = _Logits()
    # A plain default would be a class attribute, and hide the field from `__getattr__`.
    features: Tensor | None = field(default_factory=lambda: None)
    layout: Layout | None = field(default_factory=lambda: None)
    image_features: Tensor | None = field(default_factory=lambda: None)
    object_features: Tensor | None = field(default_factory=lambda: None)
    score_kind: ScoreKind = "softmax"
    has_background: bool = True
    memo: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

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
            **{name: moved(getattr(part, array)) for array, name in _FEATURE_FIELDS.items()},
        )

    @property
    def has_logits(self) -> bool:
        """False for the pairs of a split that was imported from annotations."""
        return vars(self)["logits"] is not None if "logits" in vars(self) else self._original.has_logits

    @cached_property
    def probabilities(self) -> Tensor:
        """(pairs, P), column 0 for predicate 1. The background takes part in the softmax, and is left out."""
        if "_original" in vars(self) and "logits" not in vars(self):
            return self._original.probabilities.clone()
        return self.activate(self.logits).contiguous()

    def activate(self, logits: Tensor) -> Tensor:
        """The (pairs, P) probabilities that the model would make of `logits`."""
        probabilities = logits.softmax(dim=1) if self.score_kind == "softmax" else logits.sigmoid()
        return probabilities[:, 1:] if self.has_background else probabilities

    def select(self, indices: slice | Tensor) -> Self:
        """Some of the pairs, with all the objects."""
        return replace(
            self,
            logits=self.logits[indices] if self.has_logits else None,
            features=None if self.features is None else self.features[indices],
            layout=self.layout and replace(self.layout, pair_indices=self.layout.pair_indices[indices]),
        )

    def copy(self, feature_arrays: frozenset[str], memo: dict[object, Any]) -> Self:
        """With only the features that are named. A tensor is cloned when it is first read, as few are."""
        copy = object.__new__(type(self))
        vars(copy).update(
            {name: None for array, name in _FEATURE_FIELDS.items() if array not in feature_arrays},
            score_kind=self.score_kind,
            has_background=self.has_background,
            memo=memo,
            _original=self,
        )
        return copy

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"'Pairs' object has no attribute {name!r}", name=name, obj=self)
        original = getattr(self._original, name)
        return vars(self).setdefault(name, None if original is None else original.clone())


class Correction(Protocol):
    """The least that can be scored. `sbg.Correction` describes these members, and adds fitting and saving."""

    @property
    def method(self) -> str: ...

    @property
    def seed(self) -> int | None: ...

    @property
    def feature_arrays(self) -> frozenset[str]: ...

    def score(self, pairs: Pairs) -> Tensor: ...
