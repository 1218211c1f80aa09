"""Recipe `paper`: the generator of section 3.2, with the gaps closed as docs/results.md lists."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from sbg.cache_schema.part import Array
from sbg.corrections.generator import Batch, Generator, Recipe
from sbg.corrections.splits import Split
from sbg.corrections.trainer import KERNEL, SLOPE, pointwise_stack, train_gan, true_bias
from sbg.errors import NO_LOGITS, CannotFitError, UserError
from sbg.pairs import Pairs

_GLOBAL_BIAS_FLOOR = 0.001
_IMAGES_PER_BATCH, _ROWS_PER_MIXED_BATCH = 16, 256
_SLIDING_CHANNELS = 8
_TOKENS, _HEADS = 8, 4


class PaperRecipe(Recipe):
    """The method as printed. G's start, the foreground share and the critic's clip are left open there."""

    name: Literal["paper"] = "paper"
    critic_clip: PositiveFloat = 0.015
    generator_layers: PositiveInt = 5
    global_bias: bool = True
    start: Literal["global", "zero"] = "global"
    foreground_share: Annotated[float, Field(ge=0, le=1)] | Literal["images"] | None = 0.25
    sliding: bool = False
    encoder_layers: NonNegativeInt = 1
    train_encoder: bool = False
    separate_inputs: bool = False
    before_frequency: bool = False


class PaperGenerator(Generator):
    """`G(z + φ(f) + b_glo)`. While φ is fixed, G's input and the correction set are computed once."""

    method = "sbg-paper"
    recipe: PaperRecipe = PaperRecipe()
    earlier_settings: ClassVar = {"start": "zero"}
    global_bias: Tensor
    frequency_keys: Tensor
    frequency_rows: Tensor
    frequency_default: Tensor

    def fit(self, train: Split, val: Split | None) -> None:
        train_gan(self.initialise(train.header, self.read_tables(train)), train)

    def read_tables(self, train: Split) -> dict[str, Tensor]:
        if not train.has_logits:
            raise CannotFitError(f"recipe paper learns from logits, but {NO_LOGITS}; use recipe balanced")
        frequencies = train.tables("frequency_table") if self.recipe.before_frequency else {}
        if self.recipe.before_frequency and not frequencies:
            raise CannotFitError("the model has no frequency term to correct before")
        return super().read_tables(train) | frequencies

    @property
    def moves_background(self) -> bool:  # type: ignore[override]
        return self.header.has_background and self.header.score_kind == "softmax"

    def build(self) -> None:
        recipe, width = self.recipe, len(self.columns)
        by_column = global_bias(self.counts)[self.columns + (not self.header.has_background)]
        self.register_buffer("global_bias", by_column * recipe.global_bias)
        self.feature_map = None
        if recipe.region != "none":
            self.feature_map = FeatureMap(self.header.feature_width, width, recipe.encoder_layers)
            self.feature_map.requires_grad_(recipe.train_encoder)
        inputs = 3 if recipe.separate_inputs else 1
        self.stack: nn.Module = (
            SlidingStack(inputs, recipe.generator_layers)
            if recipe.sliding
            else pointwise_stack(inputs * width, width, recipe.generator_layers)
        )

    def encode(self, pairs: Pairs) -> Batch:
        inputs = {"logits": self._logits(pairs)}
        if self.recipe.before_frequency:
            inputs["frequency"] = self._frequency_term(pairs)
            inputs["logits"] = inputs["logits"] - inputs["frequency"]
        if self.feature_map is not None:
            inputs["features"] = self._features(pairs)
        return inputs

    def predict(self, inputs: Batch) -> Batch:
        logits = inputs["logits"] + inputs.get("frequency", 0)
        return {"logits": logits, "bias": self._bias(self._input_and_prior(inputs)[0])}

    def correct(self, prediction: Batch) -> Tensor:
        return (prediction["logits"] + self.strength * prediction["bias"]).softmax(dim=1)

    def examples(self, pairs: Pairs, labels: Tensor, relation_counts: Tensor) -> Batch:
        examples = self.encode(pairs) | {"labels": labels}
        return examples if self.recipe.train_encoder else self._with_targets(examples)

    def batch_indices(
        self, examples: Batch, image_sizes: Array, share: float, rng: np.random.Generator
    ) -> Iterable[Array]:
        """256 pairs with a fixed foreground fraction, drawn with replacement; or all pairs of 16 images."""
        if not isinstance(self.recipe.foreground_share, float):
            batches = max(1, len(image_sizes) // _IMAGES_PER_BATCH)
            images = rng.permutation(len(image_sizes))[: batches * _IMAGES_PER_BATCH]
            sizes = image_sizes[images]
            order = np.arange(sizes.sum()) + np.repeat(image_sizes.cumsum()[images] - sizes.cumsum(), sizes)
            return np.split(order, sizes.cumsum()[_IMAGES_PER_BATCH - 1 : -1 : _IMAGES_PER_BATCH])
        # A pool serves its share of all iterations, so no part of the cache is read twice.
        batches = math.ceil(self.recipe.iterations * share)
        is_foreground = examples["labels"].cpu().numpy() > 0
        wanted = round(_ROWS_PER_MIXED_BATCH * self.recipe.foreground_share)
        drawn = [
            rng.choice(np.flatnonzero(kind) if kind.any() else len(kind), (batches, count))
            for kind, count in ((is_foreground, wanted), (~is_foreground, _ROWS_PER_MIXED_BATCH - wanted))
        ]
        return np.hstack(drawn)

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        if self.recipe.train_encoder:
            batch = self._with_targets(batch)
        bias = self._bias(batch["inputs"])
        errors = functional.cross_entropy(batch["logits"] + bias, batch["labels"])
        loss = self.recipe.alpha * errors
        if not self.recipe.critic:
            loss = loss + functional.mse_loss(bias, batch["targets"])
        return bias, batch["targets"], loss

    def _bias(self, inputs: Tensor) -> Tensor:
        """Adding `b_glo` is the same as starting the last layer's bias there."""
        return self.stack(inputs) + (self.global_bias if self.recipe.start == "global" else 0)

    def _input_and_prior(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """G's input, and the prior `φ(f) + b_glo` that a constructed bias starts from."""
        logits, mapped = inputs["logits"], torch.zeros_like(inputs["logits"])
        if self.feature_map is not None:
            mapped = self.feature_map(inputs["features"].to(logits.dtype))
        prior = mapped + self.global_bias
        if self.recipe.separate_inputs:
            return torch.cat([logits, mapped, self.global_bias.expand_as(logits)], dim=1), prior
        return logits + prior, prior

    def _with_targets(self, batch: Batch) -> Batch:
        inputs, prior = self._input_and_prior(batch)
        targets = true_bias(batch["logits"], prior.detach(), batch["labels"], self.recipe.margin)
        return {"logits": batch["logits"], "labels": batch["labels"], "inputs": inputs, "targets": targets}

    def _frequency_term(self, pairs: Pairs) -> Tensor:
        layout = self._layout(pairs)
        if layout.context_labels is None:
            raise UserError("this generator needs the labels that index the model's frequency table")
        strides = layout.pair_indices.new_tensor([len(self.header.classes), 1])
        keys, order = (self.frequency_keys * strides).sum(dim=1).sort()
        wanted = (layout.context_labels[layout.pair_indices] * strides).sum(dim=1)
        found = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        is_listed = (keys[found] == wanted)[:, None]
        terms = torch.where(is_listed, self.frequency_rows[order[found]], self.frequency_default)
        return terms[:, self.columns]


def global_bias(counts: Tensor) -> Tensor:
    """The paper's `b_glo` from (P,) training counts: (P + 1,), the background first.

    A predicate without training rows gets the background's value, which leaves it unadjusted against it.
    """
    neutral = torch.tensor([float(len(counts))]).log()
    by_frequency = -(counts / counts.sum() + _GLOBAL_BIAS_FLOOR).log()
    return torch.cat([neutral, torch.where(counts > 0, by_frequency, neutral)]).float()


class FeatureMap(nn.Module):
    """φ: (rows, feature width) to (rows, columns), through encoder layers over equal slices of a feature.

    With no layers it is the linear map alone.
    """

    def __init__(self, feature_width: int, columns: int, layers: int) -> None:
        super().__init__()
        width = _HEADS * math.ceil(feature_width / (_TOKENS * _HEADS))
        self.padding = _TOKENS * width - feature_width
        self.encoder = nn.Sequential()
        for _ in range(layers):
            self.encoder.append(nn.TransformerEncoderLayer(width, _HEADS, 2 * width, 0.0, batch_first=True))
        self.output = nn.Linear(_TOKENS * width, columns)

    def forward(self, features: Tensor) -> Tensor:
        tokens = functional.pad(features, (0, self.padding)).unflatten(1, (_TOKENS, -1))
        return self.output(self.encoder(tokens).flatten(1))


class SlidingStack(nn.Module):
    """(rows, channels · classes) to (rows, classes) by convolutions that slide along the class axis."""

    def __init__(self, channels: int, layers: int) -> None:
        super().__init__()
        self.channels = channels
        stack = nn.Sequential()
        for fan_in, fan_out in pairwise([channels, *[_SLIDING_CHANNELS] * (layers - 1), 1]):
            stack.extend([nn.Conv1d(fan_in, fan_out, KERNEL, padding=1), nn.LeakyReLU(SLOPE, inplace=True)])
        self.stack = stack[:-1]

    def forward(self, rows: Tensor) -> Tensor:
        return self.stack(rows.unflatten(1, (self.channels, -1))).squeeze(1)
