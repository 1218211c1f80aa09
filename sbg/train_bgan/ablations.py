"""The variants of G and of Algorithm 1 that a recipe's switches turn on. `bgan.py` has the defaults."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from sbg.train_bgan.bgan import (
    Batch,
    Bgan,
    BiasGenerator,
    Critic,
    Prediction,
    convolutions,
    initialise_generator,
)
from sbg.train_bgan.recipes import PaperRecipe, Recipe

_SLIDING_CHANNELS = 8


def new_bias_generator(feature_width: int, global_bias: Tensor, recipe: PaperRecipe) -> BiasGenerator:
    """Create G as `recipe` describes it. `global_bias` holds the (M,) values of b_glo."""
    global_bias = global_bias * recipe.global_bias
    if not recipe.reads_feature:
        return _MappedFeatureGenerator(global_bias, recipe)
    if recipe.sliding or recipe.start == "zero":
        return _AblatedGenerator(feature_width, global_bias, recipe)
    return BiasGenerator(feature_width, global_bias, recipe.generator_layers)


def new_bgan(
    forward_pass: Callable[[Batch], Prediction], optimizer: Optimizer, classes: int, recipe: Recipe
) -> Bgan:
    """Set up Algorithm 1 as `recipe` describes it, with a new critic on the device of G's `optimizer`."""
    if recipe.conditional_critic and recipe.critic:
        forward_pass, classes = partial(_with_conditions, forward_pass), 3 * classes
    critic = Critic(classes, recipe.critic_layers).to(optimizer.param_groups[0]["params"][0].device)
    kind = _WithoutCritic if not recipe.critic else _WithMoreSteps if recipe.generator_steps > 1 else Bgan
    return kind(forward_pass, optimizer, critic, recipe)


class _AblatedGenerator(BiasGenerator):
    """G with the switch `sliding` or `start`."""

    def __init__(self, feature_width: int, global_bias: Tensor, recipe: PaperRecipe) -> None:
        super().__init__(feature_width, global_bias, recipe.generator_layers)
        self.starts_at_zero = recipe.start == "zero"
        if recipe.sliding:
            sliding = _SlidingConvolutions(3, recipe.generator_layers)
            initialise_generator(sliding.stack)
            self.stack = nn.Sequential(_FeatureChannel(feature_width, len(global_bias)), sliding)

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(batch) - self.starts_at_zero * self.global_bias


class _FeatureChannel(nn.Module):
    """A trained linear map that gives f_uni one value for each class, so that a kernel can slide over it.

    It maps (rows, F + 2 · M) to (rows, 3 · M), and leaves b_glo and z as they are.
    """

    def __init__(self, feature_width: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(feature_width, classes) / math.sqrt(max(feature_width, 1)))

    def forward(self, inputs: Tensor) -> Tensor:
        width = len(self.weight)
        return torch.cat([inputs[:, :width] @ self.weight, inputs[:, width:]], dim=1)


class _MappedFeatureGenerator(BiasGenerator):
    """G that reads φ(f_uni) in place of f_uni: in the sum z + φ(f_uni) + b_glo, or as a separate input."""

    def __init__(self, global_bias: Tensor, recipe: PaperRecipe) -> None:
        nn.Module.__init__(self)
        self.recipe, self.global_bias = recipe, nn.Buffer(global_bias)
        inputs, classes = 3 if recipe.separate_inputs else 1, len(global_bias)
        self.stack = (
            _SlidingConvolutions(inputs, recipe.generator_layers)
            if recipe.sliding
            else convolutions(inputs * classes, classes, recipe.generator_layers)
        )

    def forward(self, batch: Batch) -> Tensor:
        logits, mapped_features = batch["logits"], batch["mapped_features"]
        if self.recipe.separate_inputs:
            inputs = torch.cat([logits, mapped_features, self.global_bias.expand_as(logits)], dim=1)
        else:
            inputs = logits + (mapped_features + self.global_bias)
        return self.stack(inputs) + (self.global_bias if self.recipe.start == "global" else 0)


class _SlidingConvolutions(nn.Module):
    """Convolutions that slide along the class axis, from (rows, channels · M) to (rows, M)."""

    def __init__(self, channels: int, layers: int) -> None:
        super().__init__()
        self.channels = channels
        stack = nn.Sequential()
        for fan_in, fan_out in pairwise([channels, *[_SLIDING_CHANNELS] * (layers - 1), 1]):
            stack.extend([nn.Conv1d(fan_in, fan_out, 3, padding=1), nn.LeakyReLU(0.2, inplace=True)])
        self.stack = stack[:-1]

    def forward(self, rows: Tensor) -> Tensor:
        return self.stack(rows.unflatten(1, (self.channels, -1))).squeeze(1)


def _with_conditions(forward_pass: Callable[[Batch], Prediction], batch: Batch) -> Prediction:
    """Run `forward_pass` for a conditional critic, which also sees a pair's logits and one-hot label."""
    predicted_bias, true_bias, cross_entropy = forward_pass(batch)
    conditions = batch["logits"], torch.zeros_like(true_bias).scatter(1, batch["labels"][:, None], 1)
    return Prediction(
        torch.cat([predicted_bias, *conditions], dim=1),
        torch.cat([true_bias, *conditions], dim=1),
        cross_entropy,
    )


class _WithMoreSteps(Bgan):
    """Algorithm 1, in which G takes `generator_steps` steps on each batch."""

    def train_one_iteration(self, batch: Batch) -> Tensor:
        losses = super().train_one_iteration(batch)
        for _ in range(self.recipe.generator_steps - 1):
            self.train_generator(self.forward_pass(batch))
        return losses


class _WithoutCritic(Bgan):
    """Algorithm 1 without D.

    G learns from its cross-entropy. In recipe `paper`, G also regresses on b_tru.
    """

    def train_one_iteration(self, batch: Batch) -> Tensor:
        for _ in range(self.recipe.generator_steps):
            prediction = self.forward_pass(batch)
            loss = self.recipe.alpha * prediction.cross_entropy
            if self.recipe.regresses_without_critic:
                loss = loss + functional.mse_loss(prediction.predicted_bias, prediction.true_bias)
            self.generator_optimizer.zero_grad()
            loss.backward()
            self.generator_optimizer.step()
        return torch.stack([torch.zeros_like(loss), loss]).detach()

    def update_learning_rates(self) -> None:
        del self.schedules[1:]  # D takes no step, so its learning rate needs no schedule.
        super().update_learning_rates()
