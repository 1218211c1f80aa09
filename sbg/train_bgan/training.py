"""The loop around Algorithm 1: seeding, the progress bar, the training curve and the CUDA graph."""

import math
from collections.abc import Callable, Iterator

import torch

from sbg.core.devices import seeded
from sbg.core.errors import UserError
from sbg.core.loops import long_loop
from sbg.train_bgan.bgan import Batch, Bgan
from sbg.train_bgan.cuda_graph import ReplayedSteps
from sbg.train_bgan.generator import Generator

_HISTORY_POINTS = 80


def run_iterations(generator: Generator, start_bgan: Callable[[], Bgan], batches: Iterator[Batch]) -> None:
    """Train `generator` for its recipe's number of iterations, one batch in each, and then freeze it."""
    iterations, device = generator.recipe.iterations, generator.counts.device
    interval = math.ceil(iterations / _HISTORY_POINTS)
    # The generator's weights were drawn with its seed. The critic's must differ, so it gets another.
    with seeded(generator.seed + 1, device), torch.enable_grad():
        bgan = start_bgan()
        step: Callable[[Batch], torch.Tensor] = bgan.train_one_iteration
        if device.type == "cuda":
            step = ReplayedSteps(step, [bgan.generator_optimizer, bgan.critic_optimizer])
        totals, steps = torch.zeros(2, device=device), 0
        generator.train()
        for iteration in long_loop(range(1, iterations + 1), f"Training {generator.method}"):
            totals += step(next(batches))
            bgan.update_learning_rates()
            steps += 1
            if steps == interval or iteration == iterations:
                if not totals.isfinite().all():
                    raise UserError(
                        f"the loss became NaN or infinite by iteration {iteration}; "
                        "use --set to lower the learning rates generator_rate and critic_rate"
                    )
                critic_loss, supervised_loss = (totals / steps).tolist()
                generator.log(iteration, critic_loss=critic_loss, supervised_loss=supervised_loss)
                totals, steps = torch.zeros_like(totals), 0
    generator.eval().requires_grad_(False).zero_grad()
