"""DLFE's running estimate of each predicate's label frequency `c` (Chiou et al., 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sbg.core.devices import World
from sbg.train_sgg.objective import ScoredBatch

_START, _MOMENTUM = 0.03, 0.1


class LabelFrequencies(nn.Module):
    """A moving average, over steps, of each predicate's mean probability on the pairs labelled with it.

    Attributes:
        running: (P,) the estimate. A predicate's value changes only in steps in which the predicate occurs.
    """

    running: Tensor

    def __init__(self, num_predicates: int) -> None:
        super().__init__()
        self.register_buffer("running", torch.full((num_predicates,), _START, dtype=torch.float64))

    def update(self, batches: Sequence[ScoredBatch], world: World) -> None:
        """Update the estimate with one step. `batches` are the shards that this process has scored."""
        totals = self.running.new_zeros(2, len(self.running) + 1)
        for logits, _, labels in batches:
            logits, labels = logits[labels > 0], labels[labels > 0]
            probabilities = logits.softmax(dim=1).gather(1, labels[:, None])[:, 0].double()
            totals.index_add_(1, labels, torch.stack([probabilities, torch.ones_like(probabilities)]))
        if world.size > 1:
            torch.distributed.all_reduce(totals)
        sums, counts = totals[:, 1:]
        self.running.lerp_(sums / counts.clamp(min=1), _MOMENTUM * counts.clamp(max=1))
