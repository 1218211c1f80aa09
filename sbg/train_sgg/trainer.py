"""The training loop.

Every random number is drawn from the seed, the step and the shard. A run that resumes, or that has
another number of processes, therefore takes the same steps.
"""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from sbg.core.console import note
from sbg.core.devices import World
from sbg.core.errors import UserError
from sbg.core.loops import long_loop
from sbg.core.training_log import log_scalars
from sbg.core.weight_files import ResumeFile
from sbg.datasets import Scene
from sbg.train_sgg.examples import Examples
from sbg.train_sgg.label_frequencies import LabelFrequencies
from sbg.train_sgg.method import Method
from sbg.train_sgg.objective import ScoredBatch, batch_loss
from sbg.train_sgg.validation import validate

StepHook = Callable[[Tensor, Tensor, Tensor], object]

_MAX_GRADIENT_NORM = 5
_AVERAGED_FRACTION = 0.1
_SAVE_SECONDS = 600


class Trainer:
    """Trains the relation model of `examples.model`. After `run`, that model holds the weights to keep.

    Attributes:
        trainee: the relation model that the optimiser updates. It is the model itself, or else a copy whose
            moving average the model holds.
        history: the `step`, `loss` and `R@100` of each validation.
        label_frequencies: DLFE's estimate. After `run`, it is that of the step whose weights are kept.
    """

    def __init__(
        self,
        examples: Examples,
        method: Method,
        val: Sequence[Scene],
        world: World,
    ) -> None:
        self.examples, self.method, self.training = examples, method, method.training_settings
        self.train, self.val, self.world = method.train_scenes, val, world
        self.relation = examples.model.relation
        self.trainee = self.relation
        if self.training.keep_best_average:
            # `to` puts a copied LSTM's weights back into the one block that cuDNN wants.
            self.trainee = copy.deepcopy(self.relation).to(world.device)
        self.optimiser = self._make_optimiser()
        self.step = 0
        self.history: list[dict[str, float]] = []
        self.label_frequencies = LabelFrequencies(self.relation.config.num_predicates - 1).to(world.device)
        self.outputs = nn.ModuleDict({"relation": self.relation, "label_frequencies": self.label_frequencies})
        self.best: dict[str, Tensor] = {}

        # The gradients, the changes of the batch-norm statistics and the loss share one tensor, so that one
        # call sums them over all processes.
        parameters = [*self.trainee.parameters(), *method.parameters()]
        self.statistics = [buffer for buffer in self.trainee.buffers() if buffer.is_floating_point()]
        sizes = [tensor.numel() for tensor in (*parameters, *self.statistics)]
        self.sums = torch.zeros(sum(sizes) + 1, device=world.device)
        *slices, self.loss = self.sums.split([*sizes, 1])
        for parameter, gradient in zip(parameters, slices, strict=False):
            parameter.grad = gradient.view_as(parameter)
        self.statistic_changes = slices[len(parameters) :]
        self.gradients = self.sums[: sum(sizes[: len(parameters)])]

    def run(self, resume_path: Path, on_step: StepHook | None) -> None:
        parts = {
            "outputs": self.outputs,
            "trainee": self.trainee,
            "method": self.method,
            "optimiser": self.optimiser,
        }
        resume_file = ResumeFile(resume_path, parts, _SAVE_SECONDS)
        # A hook must see every step, so its run starts from the beginning.
        if on_step is None and (saved := resume_file.restore()):
            self.step, self.history, self.best = saved["step"], saved["history"], saved["best"]
            note(f"Resuming at step {self.step:,}.")
        steps = count() if self.training.is_open_ended else range(self.step, self.training.iterations)
        for _ in long_loop(steps, "Training"):
            if not (rate := self.training.rate(self.step, self.history)):
                break
            batches = self._take_step(rate)
            self.label_frequencies.update(batches, self.world)
            log_scalars("train-sgg", self.step, {"loss": self.loss, "learning_rate": rate})
            if on_step is not None and batches:
                on_step(*(torch.cat(column) for column in zip(*batches, strict=True)))
            is_due = (
                self.step % self.training.validation_interval == 0 or self.step == self.training.iterations
            )
            if is_due:
                self._validate()
            if self.world.rank == 0 and (is_due or resume_file.is_due):
                resume_file.save(step=self.step, history=self.history, best=self.best)
        if self.best:
            self.outputs.load_state_dict(self.best)

    @property
    def kept(self) -> dict[str, float]:
        """The entry of `history` for the weights that are kept."""
        if self.training.keep_best_average:
            return min(self.history, key=lambda entry: entry["loss"])
        return self.history[-1]

    def _take_step(self, rate: float) -> list[ScoredBatch]:
        training, world = self.training, self.world
        draws = range(self.step * training.batch_size, (self.step + 1) * training.batch_size)
        size = len(self.train)
        scenes = [self.train[_epoch_order(training.seed, draw // size, size)[draw % size]] for draw in draws]
        shards = min(max(training.shards, world.size), training.batch_size)
        self.trainee.train()
        self.method.train()
        self.sums.zero_()
        batches = [
            self._add_shard(scenes[shard::shards], shard) for shard in range(world.rank, shards, world.size)
        ]
        if world.size > 1:
            dist.all_reduce(self.sums)
        self.sums /= shards

        norm = self.gradients.norm()
        if not (self.loss + norm).isfinite():
            raise UserError(
                f"the loss or its gradient is not finite at step {self.step + 1}, and no model was written; "
                f"set train.learning_rate below {training.learning_rate:g}, or check the detector's weights"
            )
        self.gradients *= (_MAX_GRADIENT_NORM / norm).clamp(max=1)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["rate_share"]
        self.optimiser.step()
        for statistic, change in zip(self.statistics, self.statistic_changes, strict=True):
            statistic += change
        self.step += 1
        if training.keep_best_average:
            self._update_average()
        return [batch for batch in batches if batch is not None]

    def _add_shard(self, scenes: list[Scene], shard: int) -> ScoredBatch | None:
        generator = np.random.default_rng([self.training.seed, self.step, shard])
        flips = [self.training.flip and generator.random() < 0.5 for _ in scenes]
        examples = self.examples.of(self.examples.views(scenes, flips))
        torch.manual_seed(generator.integers(2**63))
        before = [statistic.clone() for statistic in self.statistics]
        if (scored := batch_loss(self.method, self.trainee, examples, generator)) is None:
            return None
        loss, batch = scored
        loss.backward()
        self.loss += loss.detach()
        for statistic, change, start in zip(self.statistics, self.statistic_changes, before, strict=True):
            change += statistic - start
            statistic.copy_(start)
        return batch

    @torch.no_grad()
    def _update_average(self) -> None:
        length = self.step if self.training.is_open_ended else self.training.iterations
        memory = max(1, min(self.step / 4, _AVERAGED_FRACTION * length))
        for average, latest in zip(_float_tensors(self.relation), _float_tensors(self.trainee), strict=True):
            average.lerp_(latest, 1 / memory)

    def _validate(self) -> None:
        result = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        if self.world.rank == 0:
            result += result.new_tensor(validate(self.examples, self.val, self.method))
        if self.world.size > 1:
            dist.broadcast(result, src=0)
        loss, recall = result.tolist()
        note(f"Step {self.step:,}: validation loss {loss:.4f}, R@100 {recall:.1f}")
        self.history.append({"step": self.step, "loss": loss, "R@100": recall})
        log_scalars("train-sgg", self.step, {"val/loss": loss, "val/R@100": recall})
        if self.training.keep_best_average and self.kept is self.history[-1]:
            self.best = copy.deepcopy(self.outputs.state_dict())

    def _make_optimiser(self) -> torch.optim.Optimizer:
        training = self.training
        plain, visual, undecayed = groups = [
            dict[str, Any](params=[], rate_share=factor, weight_decay=decay)
            for factor, decay in (
                (1, training.weight_decay),
                (training.visual_rate_share, training.visual_weight_decay),
                (1, 0),
            )
        ]
        for name, parameter in (*self.trainee.named_parameters(), *self.method.named_parameters()):
            is_offset = "bias" in name or name.startswith("frequency.")
            (undecayed if is_offset else visual if "_visual." in name else plain)["params"].append(parameter)
        if training.optimiser == "sgd":
            return torch.optim.SGD(groups, momentum=0.9)
        return torch.optim.AdamW(groups, fused=True)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> NDArray[np.int64]:
    return np.random.default_rng([size, seed, epoch]).permutation(size)


def _float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
