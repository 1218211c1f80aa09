"""The paper's Algorithm 1, for any generator: the correction set, the critic, the batches and the loop."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise, repeat

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from sbg.cache_schema import Part
from sbg.cache_schema.part import Array
from sbg.console import progress
from sbg.corrections.base import seeded
from sbg.corrections.generator import PAIRS_PER_CHUNK, Batch, Generator, rmsprop
from sbg.corrections.replay import ReplayedSteps
from sbg.corrections.splits import Split, foreground_rows
from sbg.errors import CannotFitError, UserError
from sbg.pairs import Pairs

KERNEL, SLOPE = 3, 0.2
_POOL_BYTES, _GPU_POOL_BYTES = 2 << 30, 8 << 30
_HIDDEN_WIDTH = 64
_FINAL_RATE = 0.1
_HISTORY_POINTS = 80


def train_gan(generator: Generator, train: Split) -> None:
    """Train an initialised generator for its recipe's iterations, and freeze it."""
    iterations, device = generator.recipe.iterations, train.device
    interval = math.ceil(iterations / _HISTORY_POINTS)
    # The next seed, because the generator's weights were drawn with its own and the critic's must differ.
    with seeded(generator.seed + 1, device):
        trainer = Trainer(generator, device)
        step = ReplayedSteps(trainer.step, trainer.optimizers) if device.type == "cuda" else trainer.step
        batches = training_batches(generator, train, pool_bytes(device))
        totals, steps = torch.zeros(2, device=device), 0
        generator.train()
        for iteration in progress(range(1, iterations + 1), f"Training {generator.method}"):
            totals += step(next(batches))
            trainer.update_rates()
            steps += 1
            if steps == interval or iteration == iterations:
                if not totals.isfinite().all():
                    raise UserError(f"the loss is not finite by iteration {iteration}; lower the rates")
                critic_loss, supervised_loss = (totals / steps).tolist()
                generator.log(iteration, critic_loss=critic_loss, supervised_loss=supervised_loss)
                totals, steps = torch.zeros_like(totals), 0
    generator.eval().requires_grad_(False).zero_grad()


def true_bias(logits: Tensor, prior: Tensor, labels: Tensor, margin: float) -> Tensor:
    """The correction set: `prior`, with each row's true class raised to lead `logits + prior` by `margin`.

    `logits` and `prior` are (rows, columns) and `labels` (rows,) indexes the columns. A row that is
    already right is left as it is. `argmax(logits + result) == labels` holds in the tensors' own type.
    """
    column = labels[:, None]
    corrected = logits + prior
    rival = corrected.scatter(1, column, -torch.inf).amax(dim=1, keepdim=True)
    own = logits.gather(1, column)
    # Beside large logits a fixed margin would be rounded away.
    rounding = 4 * torch.finfo(logits.dtype).eps * torch.maximum(rival.abs(), own.abs())
    raised = rival - own + rounding.clamp(min=margin)
    is_right = corrected.gather(1, column) > rival
    return prior.scatter(1, column, torch.where(is_right, prior.gather(1, column), raised))


def pointwise_stack(inputs: int, outputs: int, layers: int) -> nn.Sequential:
    """(rows, inputs) to (rows, outputs) by 1-D convolutions whose channels are the classes.

    The sequence has length 1, so only a kernel's centre ever meets data and each layer is a matrix product.
    """
    stack = nn.Sequential()
    for fan_in, fan_out in pairwise([inputs, *[_HIDDEN_WIDTH] * (layers - 1), outputs]):
        layer = nn.Linear(fan_in, fan_out)
        bound = 1 / math.sqrt(KERNEL * fan_in)
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -bound, bound)
        stack.extend([layer, nn.LeakyReLU(SLOPE, inplace=True)])
    return stack[:-1]


class Trainer:
    """A generator, its critic and their optimisers."""

    def __init__(self, generator: Generator, device: torch.device) -> None:
        self.generator, self.recipe = generator.to(device), generator.recipe
        width = len(generator.columns) * (3 if self.recipe.conditional_critic else 1)
        self.critic = pointwise_stack(width, 1, self.recipe.critic_layers).to(device)
        self.optimizers = (
            generator.make_optimizer(self.recipe.generator_rate),
            rmsprop(self.critic.parameters(), self.recipe.critic_rate),
        )
        self._schedules = [
            CosineAnnealingLR(optimizer, self.recipe.iterations, optimizer.defaults["lr"] * _FINAL_RATE)
            for optimizer in self.optimizers[: 1 + self.recipe.critic]
        ]

    def update_rates(self) -> None:
        """Cosine decay to a tenth over the recipe's iterations."""
        for schedule in self._schedules:
            if schedule.last_epoch < self.recipe.iterations:
                schedule.step()

    def step(self, batch: Batch) -> Tensor:
        """Train on one batch, and return the critic's loss and the supervised one.

        Nothing here waits for the device or branches on data, so a CUDA graph can replay it.
        """
        optimizer, has_critic = self.optimizers[0], self.recipe.critic
        bias, targets, loss = self._losses(batch)
        # The generator stands still while the critic learns, so one forward pass serves all of these steps.
        critic_loss = self._train_critic(bias.detach(), targets) if has_critic else bias.new_zeros(())
        for step in range(self.recipe.generator_steps):
            if step:
                bias, _, loss = self._losses(batch)
            critic_score = self.critic(bias).mean() if has_critic else 0
            optimizer.zero_grad()
            (loss - critic_score).backward(inputs=optimizer.param_groups[0]["params"])
            optimizer.step()
        return torch.stack([critic_loss, loss.detach()])

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """A conditional critic sees each bias beside the pair's logits and its one-hot label."""
        bias, targets, loss = self.generator.losses(batch)
        if self.recipe.conditional_critic:
            given = batch["logits"], torch.zeros_like(targets).scatter(1, batch["labels"][:, None], 1)
            bias, targets = (torch.cat([each, *given], dim=1) for each in (bias, targets))
        return bias, targets, loss

    def _train_critic(self, predicted: Tensor, constructed: Tensor) -> Tensor:
        biases = torch.cat([predicted, constructed])
        for _ in range(self.recipe.critic_steps):
            predicted_scores, true_scores = self.critic(biases).chunk(2)
            loss = predicted_scores.mean() - true_scores.mean()
            self.optimizers[1].zero_grad()
            loss.backward()
            self.optimizers[1].step()
            with torch.no_grad():
                for parameter in self.critic.parameters():
                    parameter.clamp_(-self.recipe.critic_clip, self.recipe.critic_clip)
        return loss.detach()


def pool_bytes(device: torch.device) -> int:
    """How much of a train split is shuffled in memory at a time.

    On a GPU it is a quarter of what is free at most, since a pool is copied as it grows. It is a power of
    two, so that small changes in the free memory change no result.
    """
    if device.type != "cuda":
        return _POOL_BYTES
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    quarter = (torch.cuda.mem_get_info(device)[0] + unused) // 4
    return min(1 << max(quarter.bit_length() - 1, 0), _GPU_POOL_BYTES)


def training_batches(generator: Generator, train: Split, budget: int) -> Iterator[Batch]:
    """Batches of examples, without end.

    A cache's random rows are slow, so pools of `budget` bytes are shuffled in memory. A split that fits one
    is read once.
    """
    rng = np.random.default_rng(generator.seed)
    is_first = True
    while True:
        parts = train.parts(rng.permutation(train.num_parts).tolist())
        parts = progress(parts, "Reading training rows", train.num_parts) if is_first else parts
        while pool := read_pool(generator, parts, budget):
            examples, is_whole = pool[0], False
            if is_first:
                generator.adapt(examples)
                is_whole, is_first = sum(values.nbytes for values in examples.values()) < budget, False
            for _ in repeat(None) if is_whole else range(1):
                batches = list(generator.batch_indices(*pool[:2], pool[2] / train.num_images, rng))
                order = torch.from_numpy(np.concatenate(batches)).to(train.device)
                for indices in order.split(list(map(len, batches))):
                    yield {name: values.index_select(0, indices) for name, values in examples.items()}
            del pool, examples
        if is_first:
            cause = "its detections miss the annotated boxes, so train the detector for longer"
            fix = cause if generator.header.task == "sgdet" else "check its pairs against its relations"
            raise CannotFitError(f"no pair of the train split has a predicate; {fix}")


@torch.no_grad()
def read_pool(generator: Generator, parts: Iterable[Part], budget: int) -> tuple[Batch, Array, int] | None:
    """The examples of `parts` until they fill `budget` bytes, and how many each image has. None if none."""
    device, column_indices = generator.counts.device, generator.column_indices().cpu().numpy()
    storage: Batch = {}
    used, num_images, image_sizes = 0, 0, []
    for part in parts:
        num_images += len(part)
        is_all = generator.moves_background
        rows, predicates = (np.arange(len(part.pairs)), part.pair_labels) if is_all else foreground_rows(part)
        labels = column_indices[predicates]
        rows, labels = rows[labels >= 0], labels[labels >= 0]
        images = part.images_of("pair")[rows]
        image_sizes.append(np.bincount(images))
        columns = rows, labels, np.diff(part.gt_relation_offsets).clip(min=1)[images]
        pairs = Pairs.from_part(part, generator.header, device)
        for start in range(0, len(rows), PAIRS_PER_CHUNK):
            chosen, *known = (torch.from_numpy(each[start:][:PAIRS_PER_CHUNK]).to(device) for each in columns)
            _append(storage, used, generator.examples(pairs.select(chosen), *known))
            used += len(chosen)
        if sum(values[:used].nbytes for values in storage.values()) >= budget:
            break
    if not used:
        return None
    sizes = np.concatenate(image_sizes)
    return {name: values[:used] for name, values in storage.items()}, sizes[sizes > 0], num_images


def _append(storage: Batch, used: int, chunk: Batch) -> None:
    """Write `chunk` after the `used` rows of `storage`, which grows by half when it is full.

    Joining a list of chunks instead would hold every row twice, and the allocator keeps what it gets back.
    """
    for name, values in chunk.items():
        end = used + len(values)
        kept = storage.get(name, values[:0])
        if end > len(kept):
            storage[name] = values.new_empty(end + end // 2, *values.shape[1:])
            storage[name][:used] = kept[:used]
        storage[name][used:end] = values
