"""The optimiser and training loop for torchvision's and detectron2's detectors. A killed run can resume."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from sbg.core.console import note
from sbg.core.errors import UserError
from sbg.core.loops import long_loop
from sbg.core.training_log import log_scalars
from sbg.core.weight_files import ResumeFile
from sbg.models.detectors.base import Detector
from sbg.models.detectors.trunks import TransformerTrunk, Trunk
from sbg.train_detector.batches import Batches, DetectorSample
from sbg.train_detector.recipe import DetectorTraining

_WARM_UP_FRACTION = 0.05
_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 5.0
SAVE_INTERVAL_SECONDS = 120
_LOSS_REPORTS = 5


@dataclass(frozen=True)
class Learner:
    """A detector with everything that the training loop needs.

    Attributes:
        loss: returns the mean loss of some images. It may raise `FloatingPointError` if that is not finite.
        zooms: whether the training images are zoomed at random.
        finish: runs after the last iteration, and fits the parts that the loss does not train.
    """

    detector: Detector
    optimizer: Optimizer
    scheduler: LRScheduler
    iterations: int
    batch_size: int
    loss: Callable[[list[DetectorSample]], Tensor]
    zooms: bool = True
    finish: Callable[[], None] | None = None


def prepare_training(
    detector: nn.Module, training: DetectorTraining, iterations: int
) -> tuple[Optimizer, LRScheduler]:
    """Load the trunk's pretrained weights, and return AdamW with warm-up, cosine decay and clipping."""
    trunk = next(module for module in detector.modules() if isinstance(module, Trunk | TransformerTrunk))
    trunk_rate = 1.0
    if trunk.has_pretrained_weights:
        trunk.load_pretrained_weights()
        trunk_rate = training.trunk_rate
        trunk.requires_grad_(trunk_rate > 0)
    in_trunk = set(trunk.parameters())
    groups: list[dict[str, Any]] = [
        {"params": list(trunk.parameters()), "lr": trunk_rate * training.learning_rate},
        {"params": [parameter for parameter in detector.parameters() if parameter not in in_trunk]},
    ]
    optimizer = AdamW(groups, training.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(detector.parameters(), _MAX_GRADIENT_NORM, foreach=True)

    def rate(iteration: int) -> float:
        warm_up = min(1, (iteration + 1) / (_WARM_UP_FRACTION * iterations))
        return warm_up * (1 + math.cos(math.pi * iteration / iterations)) / 2

    optimizer.register_step_pre_hook(clip)
    return optimizer, LambdaLR(optimizer, rate)


def take_step(learner: Learner, batch: list[DetectorSample], images_at_once: int) -> float:
    """Take one optimiser step, and return its loss.

    Gradients are accumulated, so the activations of only `images_at_once` images are in memory at a time.
    """
    learner.optimizer.zero_grad()
    total = 0.0
    for start in range(0, len(batch), images_at_once):
        images = batch[start : start + images_at_once]
        loss = learner.loss(images) * (len(images) / len(batch))
        loss.backward()
        total += loss.item()
    if not math.isfinite(total):
        raise FloatingPointError
    learner.optimizer.step()
    return total


def fit(
    learner: Learner,
    batches: Batches,
    images_at_once: int,
    state_path: Path,
    run: dict[str, Any],
    force: bool,
) -> None:
    """Train to the last iteration, and resume from `state_path` if possible.

    `run` describes what is being trained. A saved state is resumed only if its `run` is equal.
    """
    parts = {"detector": learner.detector, "optimizer": learner.optimizer, "scheduler": learner.scheduler}
    resume_file = ResumeFile(state_path, parts, SAVE_INTERVAL_SECONDS, run)
    start, losses = 0, []
    if saved := resume_file.restore():
        start = saved["iteration"]
        note(f"Continuing from iteration {start}.")
    elif state_path.is_file() and not force:
        raise UserError(
            f"{state_path}: this file holds an unfinished training with other settings or data; "
            "restore those settings and data to finish the training, or add --force to start again"
        )
    learner.detector.train()
    remaining = long_loop(
        batches.between(start, learner.iterations), "Training the detector", learner.iterations - start
    )
    for iteration, batch in enumerate(remaining, start + 1):
        # The libraries sample anchors and proposals from the global generator.
        torch.manual_seed(run["seed"] * learner.iterations + iteration)
        try:
            losses.append(take_step(learner, batch, images_at_once))
        except FloatingPointError:
            raise UserError(
                f"the detector's loss is not finite at iteration {iteration}; "
                "try another --seed, or a lower SOLVER.BASE_LR in a detectron2 config"
            ) from None
        learner.scheduler.step()
        log_scalars("train-detector", iteration, {"loss": losses[-1]})
        if len(losses) * _LOSS_REPORTS >= learner.iterations:
            note(f"Iteration {iteration}: loss {sum(losses) / len(losses):.3f}")
            losses.clear()
        if resume_file.is_due:
            resume_file.save(iteration=iteration)
    if learner.finish:
        torch.manual_seed(run["seed"])
        learner.finish()
