"""Training steps on buffers of a fixed size, which a GPU replays as one CUDA graph.

A step is some hundreds of tiny kernels, so on a GPU its time would go into launching them.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from sbg.train_bgan.generator import Rows

_WARM_UP_STEPS = 3


class EagerSteps:
    """Runs `step` on the chosen rows as they are."""

    def __init__(self, step: Callable[[Rows], Tensor]) -> None:
        self._step = step

    def __call__(self, rows: Rows, chosen: Tensor) -> Tensor:
        batch = {name: values.index_select(0, chosen) for name, values in rows.items()}
        return self._step(batch | {"shares": rows["logits"].new_full((len(chosen),), 1 / len(chosen))})


class ReplayedSteps:
    """Runs `step` on the chosen rows, padded with rows of no weight to the largest batch so far."""

    def __init__(self, step: Callable[[Rows], Tensor]) -> None:
        self._step = step
        self._batch: Rows = {}
        self._capacity = self._steps_at_capacity = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._losses = torch.empty(0)

    def __call__(self, rows: Rows, chosen: Tensor) -> Tensor:
        count = len(chosen)
        if count > self._capacity:
            # Batches of one size get no padding; growing by a quarter keeps new captures rare for the others.
            self._allocate(rows, count + count // 4 if self._capacity else count)
        padded = functional.pad(chosen, (0, self._capacity - count))
        for name, values in rows.items():
            torch.index_select(values, 0, padded, out=self._batch[name])
        self._batch["shares"].zero_()[:count].fill_(1 / count)
        self._steps_at_capacity += 1
        return self._on_gpu() if chosen.is_cuda else self._step(self._batch)

    def _allocate(self, rows: Rows, capacity: int) -> None:
        self._batch = {name: values.new_empty(capacity, *values.shape[1:]) for name, values in rows.items()}
        self._batch["shares"] = rows["logits"].new_empty(capacity)
        self._capacity, self._steps_at_capacity, self._graph = capacity, 0, None

    def _on_gpu(self) -> Tensor:
        if self._steps_at_capacity <= _WARM_UP_STEPS:
            # Optimiser state and library handles must exist before a capture, and be made on a side stream.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                losses = self._step(self._batch)
            torch.cuda.current_stream().wait_stream(stream)
            return losses
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._losses = self._step(self._batch)
        self._graph.replay()
        return self._losses
