"""How pairs are sampled and what their loss is: plain training, and the base of all debiasing methods."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sbg.core.errors import UserError
from sbg.datasets import Scene
from sbg.models.batch import Context, ObjectBatch
from sbg.models.model import SceneGraphModel
from sbg.models.relation import RelationModel
from sbg.models.sampling import SampledPairs
from sbg.settings import NO_DEBIASING
from sbg.train_sgg import debias
from sbg.train_sgg.counts import Counts
from sbg.train_sgg.examples import Example, Examples
from sbg.train_sgg.recipe import RelationTraining

_methods: dict[str, "type[Method]"] = {}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Everything that a method needs to prepare itself for training.

    Attributes:
        examples: the source of examples for the model that is about to be trained.
        plain: a frozen model that was trained without debiasing. It is given if the method `needs_plain`.
    """

    training_settings: RelationTraining
    counts: Counts
    examples: Examples
    train: Sequence[Scene]
    val: Sequence[Scene]
    plain: SceneGraphModel | None = None

    def predicate_counts(self) -> Tensor:
        """Return the (P + 1,) number of training relations of each predicate. The background has 0."""
        predicates = np.concatenate([scene.relations[:, 2] for scene in self.train])
        return torch.from_numpy(predicates).bincount(minlength=self.counts.num_predicates)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The sampled pairs of some images.

    Attributes:
        pairs: (n, 2) the subject and the object of each pair, as indices into `objects`.
        labels: (n,) the predicate of each pair, or 0 for the background.
        weights: (n,) the number of pairs that each sampled pair stands for.
    """

    objects: ObjectBatch
    pairs: Tensor
    labels: Tensor
    weights: Tensor

    @classmethod
    def join(cls, examples: Sequence[Example], samples: Sequence[SampledPairs]) -> Self:
        objects = ObjectBatch.join([example.objects for example in examples])
        objects = replace(objects, maps=[example.view.maps for example in examples])
        firsts = np.cumsum([0, *objects.counts[:-1]])
        samples = [
            sample._replace(pairs=sample.pairs + first) for sample, first in zip(samples, firsts, strict=True)
        ]
        pairs, labels, weights = (
            torch.from_numpy(np.concatenate(column)).to(objects.boxes.device)
            for column in zip(*samples, strict=True)
        )
        return cls(objects=objects, pairs=pairs, labels=labels, weights=weights)


@dataclass(frozen=True)
class Outputs:
    """The outputs of the model `relation` for a batch: context, (n, P + 1) logits and union features."""

    relation: RelationModel
    context: Context
    logits: Tensor
    union_features: Tensor


class Method(nn.Module):
    """Plain training. A debiasing method is a subclass that registers itself: `class X(Method, name="x")`.

    A method's parameters are trained and resumed together with the model's, but are not saved in the weights
    file. During validation the method is in eval mode. Its loss must then depend on nothing that training
    changes, except for the model.

    Attributes:
        needs_plain: whether the method reads the predictions of a plain model.
        shard_images: the least number of images that are scored together. It matters for a loss that uses
            counts over its batch.
        refusal: why the method cannot be trained, if sbg knows its name but does not implement it.
        train_scenes: the images of one epoch. An image may occur several times.
    """

    needs_plain: ClassVar[bool] = False
    shard_images: ClassVar[int] = 1
    refusal: ClassVar[str | None] = None

    def __init_subclass__(cls, name: str, **options: Any) -> None:
        super().__init_subclass__(**options)
        _methods[name] = cls

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        # The shorter name `training` is taken: `nn.Module` keeps its mode there.
        self.training_settings, self.train_scenes = setup.training_settings, setup.train

    def sample(self, example: Example, generator: np.random.Generator) -> SampledPairs:
        """Sample the pairs of one image."""
        sample = example.sample(generator, self.training_settings.budget)
        return (
            sample
            if self.training_settings.compensate
            else sample._replace(weights=np.ones_like(sample.weights))
        )

    def batch(self, examples: Sequence[Example], generator: np.random.Generator) -> Batch | None:
        """Sample the pairs of some images and join them. Return None if no image has a pair."""
        samples = [self.sample(example, generator) for example in examples]
        return Batch.join(examples, samples) if any(len(sample.pairs) for sample in samples) else None

    def loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        """Return the loss, which is never negative. A pair of weight w counts as w copies of that pair.

        Every method scales its loss by the mean weight, so that all methods keep the same balance with the
        loss of the objects.
        """
        return cross_entropy(outputs.logits, batch.labels, batch.weights)


def cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the mean, over the pairs, of each pair's cross-entropy times its weight."""
    return (functional.cross_entropy(logits, targets, reduction="none") * weights).mean()


def method_names() -> list[str]:
    """Return the sorted names of the debiasing methods that can be trained."""
    for module in pkgutil.iter_modules(debias.__path__, f"{debias.__name__}."):
        import_module(module.name)
    return sorted(name for name, method in _methods.items() if method.refusal is None)


def method_class(name: str) -> type[Method]:
    """Return the class of the method that `train.debias = name` asks for."""
    if name == NO_DEBIASING:
        return Method
    if name not in (known := method_names()):
        problem = _methods[name].refusal if name in _methods else "there is no such method"
        raise UserError(f"train.debias = {name!r}: {problem}; choose {', '.join(known)} or {NO_DEBIASING}")
    return _methods[name]
