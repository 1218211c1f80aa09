"""Training a generator for any long-tailed classifier, with the trainer of stage 2."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Header, Part
from sbg.cache_schema.header import BACKGROUND, CLASSIFIER, ScoreKind
from sbg.cache_schema.part import Array
from sbg.cache_schema.record import as_numpy
from sbg.core.conventions import ScoreCheck
from sbg.core.devices import explain_out_of_memory
from sbg.core.errors import UserError
from sbg.corrections import Split
from sbg.train_bgan import Generator, Recipe
from sbg.train_bgan.recipes import resolve_recipe
from sbg.train_bgan.stage import new_generator


@dataclass(frozen=True, eq=False)
class _Examples(Split):
    """A split that consists of one part and is held in memory."""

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


@explain_out_of_memory()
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
    """Train a generator that corrects a long-tailed classifier, from arrays or tensors in memory.

    Args:
        logits: (n, classes) the classifier's logits for n training examples.
        features: (n, width) the features of those examples.
        labels: (n,) the true classes, as integer indices into the columns of `logits`.
        validation: The logits, features and labels of examples that the classifier was not trained on.
            Without them, recipe `balanced` holds out a tenth of the training examples.
        has_background: Whether column 0 means "nothing", as in a detector's box head.
        score_kind: The function that turns the logits into probabilities, `softmax` or `sigmoid`.
        recipe: `balanced`, `paper` or a `Recipe` object.
        seed: The seed of the initial weights and of the order of the examples.
        iterations: The number of training iterations. None leaves the choice to the recipe.

    Returns:
        A trained module. `generator(logits, features)` returns scores to use in place of the probabilities.
            If there is a background, the scores leave out its column.

    Raises:
        UserError: If the arrays have the wrong shapes or hold a NaN or an infinity, if a label is not a
            column of `logits`, if the logits look like probabilities, if every label is the background, or if
            the recipe is unknown.
    """
    rng = np.random.default_rng(seed)
    train = _as_part(logits, features, labels, has_background, rng)
    val = None if validation is None else _as_part(*validation, has_background, rng)
    assert train.logits is not None
    assert train.union_features is not None
    classes = train.logits.shape[1] - has_background
    header = Header(
        model=CLASSIFIER,
        task="predcls",
        classes=(BACKGROUND, "example"),
        predicates=(BACKGROUND, *(str(column + has_background) for column in range(classes))),
        score_kind=score_kind,
        has_background=has_background,
        feature_width=train.union_features.shape[1],
    )
    recipe = resolve_recipe(recipe, {"iterations": iterations})
    # A classifier's examples have no objects and no images, so the settings that need those are turned off.
    recipe = recipe.model_copy(update=dict.fromkeys({"layout", "image_weights"} & dict(recipe).keys(), False))
    # The labels index the columns directly, so the only doubt is whether the values are really logits.
    check = ScoreCheck(header.score_kind, header.has_background, background="first")
    check.add(train.logits, train.pair_labels)
    if check.problem():
        raise UserError("the logits look like probabilities; give logits or log-probabilities")
    if not train.pair_labels.any():
        raise UserError(
            "all the labels are 0, which is the background, so there is nothing to learn; "
            "add examples of the other classes"
        )
    held_out = None if val is None else _Examples("val", header, part=val)
    return new_generator(recipe, seed).fit_on(_Examples("train", header, part=train), held_out)


def _as_part(logits: Any, features: Any, labels: Any, has_background: bool, rng: np.random.Generator) -> Part:
    """Turn each example into an image with one box that is paired with itself, and shuffle the images."""
    logits, features, labels = as_numpy(logits), as_numpy(features), as_numpy(labels)
    if logits.ndim != 2 or features.ndim != 2 or not labels.shape == logits.shape[:1] == features.shape[:1]:
        shapes = ", ".join(str(array.shape) for array in (logits, features, labels))
        raise UserError(
            f"the logits, features and labels have shapes {shapes}; "
            "give arrays of shapes (n, classes), (n, width) and (n,)"
        )
    if labels.dtype.kind not in "iu" or not ((labels >= 0) & (labels < logits.shape[1])).all():
        raise UserError(
            f"the labels must be integers from 0 to {logits.shape[1] - 1}, "
            "because each label names a column of the logits"
        )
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
