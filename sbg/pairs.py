"""`Pairs`, the input that a correction scores."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Header, Part
from sbg.cache_schema.header import ScoreKind
from sbg.core.errors import NO_LOGITS, CannotFitError


@dataclass(frozen=True)
class Layout:
    """The objects of a batch of pairs, and which two objects each pair joins.

    Attributes:
        pair_indices: (pairs, 2) the subject and object of each pair, as indices into the other tensors.
        labels: (objects,) the class of each object, as the model reports it.
        boxes: (objects, 4) x1, y1, x2, y2 as fractions of the image's width and height.
        images: (objects,) the image of each object, counted from 0 within the batch.
        context_labels: (objects,) the labels that index the model's frequency table, or None if the model has
            no such table.
    """

    pair_indices: Tensor
    labels: Tensor
    boxes: Tensor
    images: Tensor
    context_labels: Tensor | None = None

    def clone(self) -> Self:
        """Copy the layout with all its tensors.

        Returns:
            A layout that can be edited without changing this one.
        """
        return replace(
            self, **{name: tensor.clone() for name, tensor in vars(self).items() if tensor is not None}
        )


class Pairs:
    """The model's outputs for the pairs of some whole images, without any ground truth.

    A pair is an ordered pair of objects that the model scores. P is the number of predicates without the
    background. Features are float16, as in the cache. They are None unless the correction's `feature_arrays`
    names them.

    Args:
        logits: (pairs, P + 1) or (pairs, P) logits, or None for a split that was imported from annotations.
        features: The union features.
        layout: The objects that the pairs join.
        image_features: The features of the whole images.
        object_features: The features of the objects.
        score_kind: The function that turns logits into probabilities, `softmax` or `sigmoid`.
        has_background: Whether column 0 of `logits` is the background.

    Attributes:
        has_logits: False for the pairs of a split that was imported from annotations.
        layout: The labels, boxes and images of the objects, and the two objects of each pair.
        features: (pairs, `Header.feature_width`) union features.
        image_features: (images, width) features of the whole images.
        object_features: (objects, width) features of the objects, in the order of `layout`.
        score_kind: `softmax` or `sigmoid`.
        has_background: Whether column 0 of `logits` is the background.
        memo: A dictionary in which a correction may store intermediate results. Its copies at other strengths
            can reuse them for these same pairs.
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
        self._probabilities: Tensor | None = None
        self.memo: dict[object, Any] = {}

    @classmethod
    def from_part(cls, part: Part, header: Header, device: torch.device) -> Self:
        """Create the pairs of a part of a cache.

        Args:
            part: The images, with the arrays that were read for them.
            header: The header of the cache.
            device: The device on which to put the tensors.

        Returns:
            All the pairs of `part`, in stored order.
        """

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
        """(pairs, `Header.logit_width`) the model's logits, as the cache holds them.

        Reading them raises `CannotFitError` if `has_logits` is False.
        """
        if self._logits is None:
            raise CannotFitError(
                f"the correction reads the logits or probabilities of train, but {NO_LOGITS}"
            )
        return self._logits

    @property
    def probabilities(self) -> Tensor:
        """(pairs, P) the model's probabilities. Column 0 belongs to predicate 1.

        The background takes part in the softmax, and its column is then left out.
        """
        if self._probabilities is None:  # `torch.compile` cannot trace a `cached_property`.
            self._probabilities = self.activate(self.logits).contiguous()
        return self._probabilities

    def activate(self, logits: Tensor) -> Tensor:
        """Turn logits into probabilities as the model does, by a softmax or a sigmoid.

        Args:
            logits: Logits with the same columns as the model's, such as `pairs.logits` plus a bias.

        Returns:
            (pairs, P) probabilities, without the background's column.
        """
        probabilities = logits.softmax(dim=1) if self.score_kind == "softmax" else logits.sigmoid()
        return probabilities[:, 1:] if self.has_background else probabilities

    def select(self, indices: slice | Tensor) -> "Pairs":
        """Select some of the pairs.

        Args:
            indices: A slice, a tensor of indices or a boolean mask over the pairs.

        Returns:
            The selected pairs. Their layout still holds all the objects.
        """
        return Pairs(
            self.logits[indices] if self.has_logits else None,
            None if self.features is None else self.features[indices],
            self.layout and replace(self.layout, pair_indices=self.layout.pair_indices[indices]),
            self.image_features,
            self.object_features,
            self.score_kind,
            self.has_background,
        )

    def _copy(self, feature_arrays: Collection[str], memo: dict[object, Any]) -> "Pairs":
        """Return a copy for one correction, which may edit it. The copy has only the named features."""
        features = {
            "union_features": self.features,
            "image_features": self.image_features,
            "object_features": self.object_features,
        }
        union, image, objects = (
            values.clone() if values is not None and name in feature_arrays else None
            for name, values in features.items()
        )
        layout = self.layout and self.layout.clone()
        pairs = Pairs(
            self.logits.clone(), union, layout, image, objects, self.score_kind, self.has_background
        )
        pairs.memo = memo
        return pairs
