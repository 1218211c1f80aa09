"""The bias GAN, BGAN: section 3.2 of "Fine-Grained Scene Graph Generation via Sample-Level Bias Prediction".

Read this file from top to bottom beside the paper. The paper's symbols have these names here:

    z       logits            (rows, M)  the frozen model's output for each pair, over M relation classes
    f_uni   features          (rows, F)  the union feature of each pair, centred and scaled
    r_tru   labels            (rows,)    the true class of each pair
    b_glo   global_bias       (M,)       the prior bias of each class
    b_tru   true_bias         (rows, M)  a bias that is constructed to correct the pair
    b_pre   predicted_bias    (rows, M)  the bias that G predicts; Equation 2 calls it b_s
    T_S     true_scores       (rows, 1)  D's score of b_tru
    T_G     predicted_scores  (rows, 1)  D's score of b_pre

Each of the `rows` is one pair. G is the generator, and D is the critic.

Equation 7, L_total = L_SGG + β · L_BGAN, gives the order of the stages. The relation model is trained first,
with β = 0. It is then frozen, z and f_uni are cached, and this file minimises L_BGAN alone, with β = 1.

docs/concepts/method.md lists the choices that we made where the paper is silent.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer, RMSprop
from torch.optim.lr_scheduler import CosineAnnealingLR

from sbg.train_bgan.recipes import Recipe

Batch = dict[str, Tensor]
"""Named tensors with one row for each pair."""

# The paper does not say how G's inputs are scaled. These values were chosen on validation images.
_FEATURE_LENGTH, _LOGIT_SCALE = 2, 0.2
_LEAKY_SLOPE = 0.2


def corrected_logits(logits: Tensor, bias: Tensor) -> Tensor:
    """Apply Equation 2: ẑ = z + b_s."""
    return logits + bias


def global_bias(counts: Tensor, epsilon: float = 0.001) -> Tensor:
    """Compute b_glo = −log(w^a / Σ w^a + ε), with a = 1 and the predicates' (P,) training `counts` as w.

    The result has (P + 1,) values, with the background first. The background gets the value of a predicate of
    average frequency, and so does a predicate without training relations.
    """
    average = torch.tensor([float(len(counts))]).log()
    by_frequency = -(counts / counts.sum() + epsilon).log()
    return torch.cat([average, torch.where(counts > 0, by_frequency, average)]).float()


class FeatureMap(nn.Module):
    """φ: a transformer encoder that maps (rows, F) union features to (rows, M).

    The tokens are equal slices of a feature. No loss of the paper trains φ, so it keeps its initial weights,
    and φ(f_uni) is computed only once for each pair.
    """

    def __init__(
        self, feature_width: int, classes: int, layers: int, tokens: int = 8, heads: int = 4
    ) -> None:
        super().__init__()
        width = heads * math.ceil(feature_width / (tokens * heads))
        self.tokens, self.padding = tokens, tokens * width - feature_width
        self.encoder = nn.Sequential()
        for _ in range(layers):
            self.encoder.append(nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0))
        self.output = nn.Linear(tokens * width, classes)

    def forward(self, features: Tensor) -> Tensor:
        tokens = functional.pad(features, (0, self.padding)).unflatten(1, (self.tokens, -1))
        encoded = self.encoder(tokens.transpose(0, 1))  # (tokens, rows, width)
        return self.output(encoded.transpose(0, 1).flatten(1))


@torch.no_grad()
def true_bias(logits: Tensor, prior: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Construct the correction set S of Figure 4: for each pair, a b_tru with argmax(z + b_tru) = r_tru.

    b_tru starts as `prior`, which is φ(f_uni) + b_glo. If the true class then has the highest logit, b_tru
    stays as it is. Otherwise the true class is raised by the gap d plus the `margin` ε, as Figure 3 shows.
    The paper's text lowers the predicted class r_pre instead, but that would leave r_pre on top by ε.
    """
    true_class = labels[:, None]
    corrected = corrected_logits(logits, prior)
    best_rival = corrected.scatter(1, true_class, -torch.inf).amax(dim=1, keepdim=True)
    is_right = corrected.gather(1, true_class) > best_rival
    true_logit = logits.gather(1, true_class)
    # Beside large logits, a fixed margin would be lost to rounding.
    rounding = 4 * torch.finfo(logits.dtype).eps * torch.maximum(best_rival.abs(), true_logit.abs())
    raised = best_rival - true_logit + rounding.clamp(min=margin)
    return prior.scatter(1, true_class, torch.where(is_right, prior.gather(1, true_class), raised))


def convolutions(inputs: int, outputs: int, layers: int, width: int = 64, kernel: int = 3) -> nn.Sequential:
    """Create the 1-D convolutions of G and D, which map (rows, inputs) to (rows, outputs).

    The classes are the channels, and the sequence has length 1. Only the centre of a kernel is ever
    multiplied with data, so each convolution equals a linear layer. The layer's weights are initialised as
    the convolution's weights would be.
    """
    stack = nn.Sequential()
    for fan_in, fan_out in pairwise([inputs, *[width] * (layers - 1), outputs]):
        layer = nn.Linear(fan_in, fan_out)
        bound = 1 / math.sqrt(kernel * fan_in)
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -bound, bound)
        stack.extend([layer, nn.LeakyReLU(_LEAKY_SLOPE, inplace=True)])
    return stack[:-1]


def initialise_generator(stack: nn.Sequential) -> nn.Sequential:
    """Give G's layers He's initial weights, and let its last layer start at zero.

    With torch's smaller default weights, the inputs fade from layer to layer. G then learns too slowly to
    make use of f_uni within the paper's 4,000 iterations.
    """
    layers = [layer for layer in stack if isinstance(layer, nn.Linear | nn.Conv1d)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight, _LEAKY_SLOPE)
        nn.init.zeros_(layer.get_parameter("bias"))
    nn.init.zeros_(layers[-1].weight)
    return stack


class BiasGenerator(nn.Module):
    """The generator G, which has five layers. Equation 3: b_pre = G(f_uni, b_glo, z)."""

    def __init__(self, feature_width: int, global_bias: Tensor, layers: int) -> None:
        super().__init__()
        self.global_bias, classes = nn.Buffer(global_bias), len(global_bias)
        stack = convolutions(feature_width + 2 * classes, classes, layers)
        self.stack: nn.Module = initialise_generator(stack)
        # Whatever its width, a feature gets the same typical length.
        self.feature_scale = _FEATURE_LENGTH / math.sqrt(max(feature_width, 1))

    def forward(self, batch: Batch) -> Tensor:
        """Predict b_pre. Adding b_glo makes the output start at b_glo."""
        features, logits = batch["features"], batch["logits"]
        global_bias = self.global_bias.expand_as(logits)
        inputs = [self.feature_scale * features, _LOGIT_SCALE * global_bias, _LOGIT_SCALE * logits]
        return self.stack(torch.cat(inputs, dim=1)) + global_bias


class Critic(nn.Module):
    """The critic D, which has three layers. Equation 4: T_G = D(b_pre) and T_S = D(b_tru)."""

    def __init__(self, classes: int, layers: int) -> None:
        super().__init__()
        self.stack = convolutions(classes, 1, layers)

    def forward(self, biases: Tensor) -> Tensor:
        return self.stack(biases)

    @torch.no_grad()
    def clip_weights(self, limit: float) -> None:
        """Clip D's weights. Equation 6 is a Wasserstein loss, which needs a critic with a bounded slope."""
        for parameter in self.parameters():
            parameter.clamp_(-limit, limit)


def generator_loss(predicted_scores: Tensor, cross_entropy: Tensor, alpha: float) -> Tensor:
    """Compute Equation 5: L_G = −mean(T_G) + α · cross-entropy(ẑ, r_tru)."""
    return -predicted_scores.mean() + alpha * cross_entropy


def critic_loss(true_scores: Tensor, predicted_scores: Tensor) -> Tensor:
    """Compute Equation 6: L_D = −mean(T_S) + mean(T_G)."""
    return -true_scores.mean() + predicted_scores.mean()


class Prediction(NamedTuple):
    """What the two losses need from one batch: b_pre, b_tru, and the mean cross-entropy of Equation 5."""

    predicted_bias: Tensor
    true_bias: Tensor
    cross_entropy: Tensor


def forward_pass(generator: BiasGenerator, batch: Batch, margin: float) -> Prediction:
    """Predict b_pre and construct b_tru for a batch of z, f_uni, φ(f_uni) and r_tru."""
    logits, mapped_features, labels = batch["logits"], batch["mapped_features"], batch["labels"]
    predicted_bias = generator(batch)
    return Prediction(
        predicted_bias,
        true_bias(logits, mapped_features + generator.global_bias, labels, margin),
        functional.cross_entropy(corrected_logits(logits, predicted_bias), labels),
    )


class Bgan:
    """Algorithm 1, with its line numbers in the comments.

    Args:
        forward_pass: G's pass over a batch. Recipe `paper` uses the function `forward_pass` above.
        generator_optimizer: The optimiser of G's parameters. The paper uses RMSprop for G and for D.
    """

    def __init__(
        self,
        forward_pass: Callable[[Batch], Prediction],
        generator_optimizer: Optimizer,
        critic: Critic,
        recipe: Recipe,
    ) -> None:
        self.forward_pass, self.critic, self.recipe = forward_pass, critic, recipe
        self.generator_optimizer = generator_optimizer
        self.critic_optimizer = RMSprop(critic.parameters(), recipe.critic_rate, foreach=True)
        self.schedules = [
            CosineAnnealingLR(optimizer, recipe.iterations, eta_min=0.1 * optimizer.defaults["lr"])
            for optimizer in (self.generator_optimizer, self.critic_optimizer)
        ]

    def train_one_iteration(self, batch: Batch) -> Tensor:
        """Run lines 1 to 15. Return the last L_D and the second term of L_G, for the training curve."""
        # Lines 4 and 9 compute b_pre. G does not change between them, so one pass serves both.
        prediction = self.forward_pass(batch)
        for _ in range(self.recipe.critic_steps):  # Line 2: for k = 1 to 5.
            loss = self.train_critic(prediction)
        self.train_generator(prediction)  # Line 7: if k = 5.
        return torch.stack([loss, self.recipe.alpha * prediction.cross_entropy]).detach()

    def train_critic(self, prediction: Prediction) -> Tensor:
        self.critic_optimizer.zero_grad()  # Line 3: clear the gradient of D.
        biases = torch.cat([prediction.predicted_bias.detach(), prediction.true_bias])
        predicted_scores, true_scores = self.critic(biases).chunk(2)
        loss = critic_loss(true_scores, predicted_scores)  # Line 5: calculate L_D.
        loss.backward()
        self.critic_optimizer.step()  # Line 6: update the parameters of D.
        self.critic.clip_weights(self.recipe.critic_clip)
        return loss

    def train_generator(self, prediction: Prediction) -> None:
        self.generator_optimizer.zero_grad()  # Line 8: clear the gradient of G.
        predicted_scores = self.critic(prediction.predicted_bias)
        # Line 10: calculate L_G.
        loss = generator_loss(predicted_scores, prediction.cross_entropy, self.recipe.alpha)
        loss.backward()
        self.generator_optimizer.step()  # Line 11: update the parameters of G.

    def update_learning_rates(self) -> None:
        """Run the last line. Each learning rate falls to a tenth along a cosine, and stays there."""
        for schedule in self.schedules:
            if schedule.last_epoch < self.recipe.iterations:
                schedule.step()
