"""Running a training step as one CUDA graph.

A step consists of some hundreds of tiny kernels, which take longer to launch than to run.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.optim import Optimizer

from sbg.core.console import note
from sbg.train_bgan.bgan import Batch

_WARM_UP_STEPS = 3
# Two steps are checked, because only the second has a different batch and learning rate from the capture.
_CHECKED_STEPS = 2
# Atomic sums round differently from run to run.
_TOLERANCE = 0.02


class ReplayedSteps:
    """A training step that is captured as a CUDA graph, checked, and then replayed.

    Only batches of the same size as the first batch are replayed. The step runs eagerly, as ordinary PyTorch
    code, on other batches, and on all batches if the capture or the check fails.

    Args:
        step: A function that trains on one batch and returns its losses.
        optimizers: The optimisers of the step, before their first use. They must hold every tensor that the
            step changes.
    """

    def __init__(self, step: Callable[[Batch], Tensor], optimizers: Sequence[Optimizer]) -> None:
        self._step, self._optimizers = step, optimizers
        self._batch: Batch = {}
        self._steps, self._losses = 0, torch.empty(0)
        self._stream = _side_stream(torch.cuda.current_device())
        self._is_eager = False
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            # A graph holds the address of a learning rate, so a schedule must change the rate in place.
            group.update(capturable=True, lr=torch.tensor(group["lr"], device=group["params"][0].device))

    def __call__(self, batch: Batch) -> Tensor:
        self._batch = self._batch or {name: torch.empty_like(values) for name, values in batch.items()}
        if len(batch["labels"]) != len(self._batch["labels"]):
            return self._step(batch)
        for name, values in batch.items():
            self._batch[name].copy_(values)
        self._steps += 1

        if self._steps == _WARM_UP_STEPS + 1 and not self._is_eager:
            self._capture()
        if self._is_eager or self._steps <= _WARM_UP_STEPS:
            return self._eager_step()
        if self._steps <= _WARM_UP_STEPS + _CHECKED_STEPS:
            return self._checked_step()
        self._graph.replay()
        return self._losses

    def _eager_step(self) -> Tensor:
        """Run the step without the graph, but on the stream of the capture.

        The optimiser state and the library handles must exist on that stream before the capture.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            losses = self._step(self._batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return losses

    def _capture(self) -> None:
        random = torch.cuda.default_generators[torch.cuda.current_device()]
        random_state, self._graph = random.clone_state(), torch.cuda.CUDAGraph()
        try:
            # A capture that fails leaves its stream current, and the random generator unusable.
            with torch.cuda.stream(self._stream), torch.cuda.graph(self._graph, stream=self._stream):
                self._losses = self._step(self._batch)
        except RuntimeError as error:
            random.graphsafe_set_state(random_state)
            cause = str(error).strip().partition("\n")[0]
            self._fall_back_to_eager(f"could not be captured ({cause})")

    def _checked_step(self) -> Tensor:
        """Run the step eagerly, and give up the graph if a replay from the same state does not match."""
        states = [item for optimizer in self._optimizers for item in optimizer.state.items()]
        weights = [weight for weight, _ in states]
        changing = [*weights, *(moment for _, moments in states for moment in moments.values())]
        saved, random = [tensor.detach().clone() for tensor in changing], torch.cuda.get_rng_state()
        start = _joined(weights)
        self._graph.replay()
        replayed, replayed_losses = _joined(weights), self._losses.clone()
        for tensor, values in zip(changing, saved, strict=True):
            tensor.detach().copy_(values)
        torch.cuda.set_rng_state(random)
        losses = self._eager_step()
        if not (_is_close(replayed_losses, losses) and _is_close(replayed - start, _joined(weights) - start)):
            self._fall_back_to_eager("gave another result than an ordinary training step")
        return losses

    def _fall_back_to_eager(self, fault: str) -> None:
        self._is_eager = True
        note(
            f"The CUDA graph {fault}, so training continues without it. "
            "A CUDA graph only makes training faster, so the results are just as exact."
        )


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Return one stream for all trainings, because cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


@torch.no_grad()
def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _is_close(values: Tensor, wanted: Tensor) -> bool:
    return bool((values - wanted).norm() <= _TOLERANCE * wanted.norm())
