"""The same trainer for any long-tailed classifier."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Header, Part
from sbg.cache_schema.header import BACKGROUND, ScoreKind
from sbg.cache_schema.part import Array
from sbg.cache_schema.record import as_numpy
from sbg.conventions import ScoreCheck
from sbg.corrections import Split
from sbg.errors import UserError
from sbg.train_bgan import Generator, Recipe
from sbg.train_bgan.recipes import resolve_recipe
from sbg.train_bgan.stage import new_generator


@dataclass(frozen=True, eq=False)
class _Examples(Split):
    """A split of one part, in memory."""

    _cache: Any = None
    part: Part = field(kw_only=True)
    coverage, num_parts, _drops_pairs = "annotated", 1, False

    @property
    def num_images(self) -> int:
        return len(self.part)

    @property
    def counts(self) -> Tensor:
        return torch.from_numpy(np.bincount(self.part.pair_labels, minlength=len(self.header.predicates))[1:])

    def tables(self, *names: str) -> dict[str, Tensor]:
        return {}

    def lineage(self) -> None:
        return None

    def _read(self, order: Iterable[int] | None, features: frozenset[str] | None) -> Iterator[Part]:
        return iter([self.part])


def train_classifier_correction(
    logits: Any,
    features: Any,
    labels: Any,
    *,
    validation: tuple[Any, Any, Any] | None = None,
    has_background: bool = False,
    score_kind: ScoreKind = "softmax",
    recipe: Recipe | str = "balanced",
    seed: int = 0,
    iterations: int | None = None,
) -> Generator:
    """Train a generator that corrects a classifier, from arrays or tensors in memory.

    Args:
        logits, features, labels: (n, classes), (n, width) and (n,). Labels index the logits' columns.
        validation: the same three for examples that the classifier was not trained on.
        has_background: whether column 0 means "nothing", as in a detector's box head.

    Returns:
        A module for which `generator(logits, features)` gives scores to use in place of the probabilities,
        without the background's column if there is one.
    """
    rng = np.random.default_rng(seed)
    train = _as_part(logits, features, labels, has_background, rng)
    val = None if validation is None else _as_part(*validation, has_background, rng)
    assert train.logits is not None
    assert train.union_features is not None
    classes = train.logits.shape[1] - has_background
    header = Header(
        model="classifier",
        task="predcls",
        classes=(BACKGROUND, "example"),
        predicates=(BACKGROUND, *(str(column + has_background) for column in range(classes))),
        score_kind=score_kind,
        has_background=has_background,
        feature_width=train.union_features.shape[1],
    )
    recipe = resolve_recipe(recipe, {"iterations": iterations})
    # Examples have no objects, and no images.
    recipe = recipe.model_copy(update=dict.fromkeys({"layout", "image_weights"} & dict(recipe).keys(), False))
    # Its columns are the labels themselves, so only their being logits can be in doubt.
    check = ScoreCheck(header.score_kind, header.has_background, background="first")
    check.add(train.logits, train.pair_labels)
    if check.problem():
        raise UserError("the logits look like probabilities; give logits or log-probabilities")
    if not train.pair_labels.any():
        raise UserError("every label is the background; give examples of the classes too")
    held_out = None if val is None else _Examples("val", header, part=val)
    return new_generator(recipe, seed).fit_on(_Examples("train", header, part=train), held_out)


def _as_part(logits: Any, features: Any, labels: Any, has_background: bool, rng: np.random.Generator) -> Part:
    """Each example as an image of one box that is paired with itself, in a random order."""
    logits, features, labels = as_numpy(logits), as_numpy(features), as_numpy(labels)
    if logits.ndim != 2 or features.ndim != 2 or not labels.shape == logits.shape[:1] == features.shape[:1]:
        shapes = ", ".join(str(array.shape) for array in (logits, features, labels))
        raise UserError(f"the arrays have shapes {shapes}; give (n, classes), (n, width) and (n,)")
    if labels.dtype.kind not in "iu" or not ((labels >= 0) & (labels < logits.shape[1])).all():
        raise UserError(f"labels must be integers from 0 to {logits.shape[1] - 1}, the columns of the logits")
    if not (np.isfinite(logits).all() and np.isfinite(features).all()):
        raise UserError("the logits or features hold a NaN or an infinity; check the classifier")
    count, order = len(labels), rng.permutation(len(labels))
    predicates = labels[order].astype(np.int32) + (not has_background)

    def filled(value: int, *shape: int, dtype: type = np.int32) -> Array:
        return np.full((count, *shape), value, dtype)

    return Part(
        image_ids=tuple(map(str, order)),
        file_names=("",) * count,
        image_sizes=filled(1, 2),
        gt_relations=np.column_stack([filled(0, 2), predicates])[predicates > 0],
        gt_relation_offsets=np.append(0, np.cumsum(predicates > 0)),
        object_scores=filled(1, dtype=np.float32),
        object_sources=filled(0),
        pairs=filled(0, 2),
        pair_labels=predicates,
        logits=logits[order].astype(np.float32),
        union_features=features[order].astype(np.float32),
        **dict.fromkeys(["gt_boxes", "object_boxes"], filled(0, 4, dtype=np.float32)),
        **dict.fromkeys(["gt_labels", "object_labels"], filled(1)),
        **dict.fromkeys(["gt_box_offsets", "object_offsets", "pair_offsets"], np.arange(count + 1)),
    )
