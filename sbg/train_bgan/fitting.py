"""From an untrained generator and its sources to a trained and checked one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sbg.console import progress
from sbg.errors import UserError
from sbg.evaluate import Reweight, paired_difference, score_parts
from sbg.pairs import Correction
from sbg.train_bgan.balanced import BalancedGenerator
from sbg.train_bgan.generator import Generator
from sbg.train_bgan.pools import POOL_BYTES, Pool, training_batches
from sbg.train_bgan.replay import EagerSteps, ReplayedSteps
from sbg.train_bgan.sources import Source
from sbg.train_bgan.trainer import LOSS_NAMES, Trainer

_HISTORY_POINTS = 80
_HELD_OUT_BYTES = 128 << 20


def fit(generator: Generator, train: Source, val: Source | None, device: torch.device) -> None:
    """Train `generator`. Recipe `balanced` then sets its trust on `val`, or on a tenth of `train`."""
    if not isinstance(generator, BalancedGenerator):
        run_iterations(generator, train, device)
        return
    if val is None:
        train, val = train.hold_out()
        generator.remarks.append(
            "It had no validation split, so a tenth of the training images stood in; a model that was "
            "trained on those is trusted more than it deserves."
        )
    run_iterations(generator, train, device)
    _validate(generator, val)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for the length of a block, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(seed)
        yield


def run_iterations(generator: Generator, source: Source, device: torch.device) -> None:
    iterations = generator.recipe.iterations
    interval = math.ceil(iterations / _HISTORY_POINTS)
    # The next seed, because the generator's weights were drawn with its own and the critic's must differ.
    with seeded(generator.seed + 1, device):
        trainer = Trainer(generator, device)
        run_step = ReplayedSteps(trainer.step) if device.type == "cuda" else EagerSteps(trainer.step)
        batches = training_batches(generator, source, POOL_BYTES[device.type])
        totals, steps = torch.zeros(len(LOSS_NAMES), device=device), 0
        generator.train()
        for iteration in progress(range(1, iterations + 1), f"Training {generator.method}"):
            trainer.set_rates(iteration - 1)
            totals += run_step(*next(batches))
            steps += 1
            if steps == interval or iteration == iterations:
                if not totals.isfinite().all():
                    raise UserError(
                        f"the loss is not finite by iteration {iteration}; check the scale of the logits"
                    )
                losses = dict(zip(LOSS_NAMES, (totals / steps).tolist(), strict=True))
                generator.history.append({"iteration": iteration, **losses})
                totals, steps = torch.zeros_like(totals), 0
    generator.eval().requires_grad_(False).zero_grad()


def _validate(generator: BalancedGenerator, val: Source) -> None:
    held_out = Pool.fill(generator, val, _HELD_OUT_BYTES)
    if held_out is None:
        generator.remarks.append(
            "No held-out pair has a predicate to check it on, so it stays at its starting point, `reweight`."
        )
        return
    is_ranked = val.coverage in ("all", "best")
    with torch.enable_grad():
        generator.fit_trust(held_out.rows, ranks_within_images=val.coverage != "annotated")
    if generator.header.task == "sgdet" and not is_ranked:
        return  # Sampled detections have no metric; the fitted trust is the only guard.
    corrections: list[Correction] = [generator, Reweight(generator.header, generator.counts.cpu().numpy())]
    trained, start = score_parts(generator.header, val, corrections, coverage=val.coverage, quick=True)
    gain = paired_difference([trained], [start])
    metric = "the mean of A@50 and A@100" if is_ranked else "F-Acc@1"
    change = (
        f"On validation, training moved {metric} by {gain.value:+.2f} ({gain.low:+.2f} to {gain.high:+.2f})"
    )
    # A loss within one standard error, a quarter of the interval, shows nothing.
    if gain.value < -(gain.high - gain.low) / 4:
        generator.reset()
        generator.remarks.append(
            f"{change}. That is harm, so it was put back to its starting point, `reweight`."
        )
    else:
        generator.remarks.append(f"{change} from its starting point, `reweight`.")
