"""Small networks that each guess a pair's predicate, evaluated together as batched matrix products."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sbg.pairs import Layout

GEOMETRY_WIDTH = 28
_EMBEDDING_WIDTH = 64
_INPUT_DROPOUT = 0.1
_SHORTEST_SIDE = 1e-3


def pair_geometry(layout: Layout) -> Tensor:
    """(pairs, `GEOMETRY_WIDTH`) where the two boxes lie, how they overlap and how crowded their image is."""
    first, second = layout.boxes[layout.ends].unbind(dim=1)

    def sides(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).clamp(min=_SHORTEST_SIDE)

    first_sides, second_sides = sides(first[:, :2], first[:, 2:]), sides(second[:, :2], second[:, 2:])
    union = sides(torch.minimum(first, second)[:, :2], torch.maximum(first, second)[:, 2:])
    overlap = torch.minimum(first, second)[:, 2:] - torch.maximum(first, second)[:, :2]
    shared, first_area, second_area = (
        lengths.prod(dim=1, keepdim=True) for lengths in (overlap.clamp(min=0), first_sides, second_sides)
    )
    shift = (first - second).unflatten(1, (2, 2)).mean(dim=1)
    crowd = torch.bincount(layout.images)[layout.images[layout.ends[:, :1]]]
    return torch.cat(
        [
            first,
            second,
            first_sides.log(),
            second_sides.log(),
            (shift / first_sides).asinh(),
            (shift / second_sides).asinh(),
            (first - second) / union.repeat(1, 2),
            overlap / union,
            shared / first_area,
            shared / second_area,
            shared / (first_area + second_area - shared),
            _same_class_counts(layout)[layout.ends].log(),
            crowd.log(),
        ],
        dim=1,
    )


def _same_class_counts(layout: Layout) -> Tensor:
    """(objects,) how many objects of its image have each object's class."""
    _, places, counts = (layout.images << 32 | layout.labels).unique(return_inverse=True, return_counts=True)
    return counts[places]


class ParallelLinear(nn.Module):
    """A linear layer for each member: ([members,] rows, inputs) to (members, rows, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, rows.expand(len(self.weight), -1, -1), self.weight)


class Committees(nn.Module):
    """Members that read a pair's labels and geometry, and as many that read its union feature too.

    Features can be memorised where labels cannot, so the two kinds are kept apart and trusted separately.
    Without a layout or without features there is one committee.

    Args:
        classes: rows of the label embeddings; 0 without a layout.
        feature_width: 0 without features.
    """

    def __init__(
        self, members: int, classes: int, feature_width: int, outputs: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        self.count = max(1, bool(classes) + bool(feature_width))
        self.members, self.dropout = members, dropout
        everyone = self.count * members
        self.embeddings = self.geometry = self.features = None
        inputs = 0
        if classes:
            self.embeddings = nn.ModuleList(
                nn.Embedding(classes, everyone * _EMBEDDING_WIDTH) for _ in range(2)
            )
            for weight in self.embeddings.parameters():
                nn.init.normal_(weight, std=0.1)
            self.geometry = ParallelLinear(everyone, GEOMETRY_WIDTH, _EMBEDDING_WIDTH)
            inputs += 3 * _EMBEDDING_WIDTH
        if feature_width:
            self.features = ParallelLinear(members, feature_width, _EMBEDDING_WIDTH)
            inputs += _EMBEDDING_WIDTH
        self.hidden = nn.ModuleList(ParallelLinear(everyone, fan_in, width) for fan_in in (inputs, width))
        self.output = ParallelLinear(everyone, width, outputs)
        nn.init.zeros_(self.output.weight)

    def forward(self, labels: Tensor | None, geometry: Tensor | None, features: Tensor | None) -> Tensor:
        """(committees, members, rows, outputs) from (rows, 2) labels, `pair_geometry` and features."""
        inputs = []
        if self.embeddings is not None and self.geometry is not None and labels is not None:
            for embedding, end in zip(self.embeddings, labels.unbind(dim=1), strict=True):
                inputs.append(embedding(end).unflatten(1, (-1, _EMBEDDING_WIDTH)).transpose(0, 1))
            inputs.append(functional.gelu(self.geometry(geometry)))
        if self.features is not None and features is not None:
            seen = functional.gelu(self.features(self._drop(features, self.dropout)))
            inputs.append(functional.pad(seen, (0, 0, 0, 0, (self.count - 1) * self.members, 0)))
        hidden = self._drop(torch.cat(inputs, dim=2), _INPUT_DROPOUT)
        for layer in self.hidden:
            hidden = self._drop(functional.gelu(layer(hidden)), self.dropout)
        return self.output(hidden).unflatten(0, (self.count, self.members))

    def _drop(self, values: Tensor, share: float) -> Tensor:
        # On a CPU this is faster than `dropout`, whose Bernoulli draws would be a third of a step.
        return values * torch.rand_like(values).gt_(share).div_(1 - share) if self.training else values
