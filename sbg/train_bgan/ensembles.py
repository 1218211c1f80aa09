"""The networks of recipe `balanced`."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from sbg.train_bgan.geometry import GEOMETRY_WIDTH
from sbg.train_bgan.recipes import BalancedRecipe

_EMBEDDING_WIDTH = 64
_WORD_SCALE = 2.0
_LARGEST_LOG_WEIGHT = 4


class Ensembles(nn.Module):
    """Two ensembles of small networks. Both read a pair's labels and geometry, and one its feature too.

    A network can memorise union features but not labels, so the two ensembles are kept apart and weighted
    separately. If `classes` or `feature_width` is 0, there is only one ensemble.
    """

    def __init__(
        self, recipe: BalancedRecipe, classes: int, feature_width: int, predicates: Sequence[str]
    ) -> None:
        super().__init__()
        self.count = bool(classes) + bool(feature_width)
        self.members, self.dropout, width = recipe.members, recipe.dropout, recipe.width
        networks = self.count * self.members
        self.is_shared = recipe.shared_weights
        if classes:
            tables = (nn.Embedding(classes, networks * _EMBEDDING_WIDTH) for _ in range(2 + self.is_shared))
            self.embeddings = nn.ModuleList(tables)
            for weight in self.embeddings.parameters():
                nn.init.normal_(weight, std=0.03)
            self.geometry = ParallelLinear(networks, GEOMETRY_WIDTH, _EMBEDDING_WIDTH)
        if feature_width:
            self.features = ParallelLinear(self.members, feature_width, _EMBEDDING_WIDTH)
        widths = [(3 * bool(classes) + bool(feature_width)) * _EMBEDDING_WIDTH, *[width] * recipe.layers]
        self.hidden = nn.ModuleList(ParallelLinear(networks, *sizes) for sizes in pairwise(widths))
        self.output = ParallelLinear(networks, width, len(predicates) + 1)
        nn.init.zeros_(self.output.weight)
        if self.is_shared:
            self.words = nn.Buffer(functional.pad(shared_words(predicates) * _WORD_SCALE, (0, 1)))
            self.word_weight = nn.Parameter(torch.zeros(networks, width, len(self.words)))

    def forward(
        self, labels: Tensor | None, geometry: Tensor | None, features: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Run every network on the (rows, 2) labels, the result of `pair_geometry`, and the features.

        Returns:
            The (ensembles, members, rows, P) logits, and the (ensembles, members, rows) log image weights.
        """
        first, *further = cast("Sequence[ParallelLinear]", self.hidden)
        # The first layer is a sum with one term for each input.
        weights, input_rate = first.weight.split(_EMBEDDING_WIDTH, dim=1), self.dropout * 2 / 3
        if labels is None:
            assert features is not None
            hidden = first.bias.repeat(1, features.shape[0], 1)
        else:
            # A label's term is computed for each class, since there are far fewer classes than pairs.
            subjects, objects = (self._dropout(vectors, input_rate) for vectors in self._label_vectors())
            hidden = _rows_of(first.bias.baddbmm(subjects, weights[0]), labels[:, 0])
            hidden += _rows_of(objects @ weights[1], labels[:, 1])
            hidden.baddbmm_(self._dropout(functional.gelu(self.geometry(geometry)), input_rate), weights[2])
        if features is not None:
            embedded = functional.gelu(
                self.features(functional.dropout(features, self.dropout, self.training))
            )
            last = slice(-self.members, None)  # Only the last ensemble reads the feature.
            hidden[last].baddbmm_(self._dropout(embedded, input_rate), weights[-1][last])
        hidden = self._dropout(functional.gelu(hidden), self.dropout)
        for layer in further:
            hidden = self._dropout(functional.gelu(layer(hidden)), self.dropout)
        outputs = torch.baddbmm(self.output.bias, hidden, self._output_weight())
        outputs = outputs.unflatten(0, (self.count, self.members))
        return outputs[..., :-1], outputs[..., -1].clamp(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT)

    def _dropout(self, hidden: Tensor, rate: float) -> Tensor:
        """Apply dropout to (networks, rows, width) `hidden`, with one mask for all networks.

        One mask is enough, because the units of different networks are unrelated.
        """
        return hidden * functional.dropout(torch.ones_like(hidden[0]), rate) if self.training else hidden

    def _label_vectors(self) -> list[Tensor]:
        """Return the (networks, classes, width) embeddings of the subjects, and those of the objects."""
        tables = list(self.embeddings.parameters())
        vectors = (table + tables[2] if self.is_shared else table for table in tables[:2])
        return [embeddings.unflatten(1, (-1, _EMBEDDING_WIDTH)).transpose(0, 1) for embeddings in vectors]

    def _output_weight(self) -> Tensor:
        return self.output.weight + self.word_weight @ self.words if self.is_shared else self.output.weight


class ParallelLinear(nn.Module):
    """One linear layer for each member, from `([members,] rows, inputs)` to (members, rows, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, rows.expand(len(self.weight), -1, -1), self.weight)


def _rows_of(tables: Tensor, rows: Tensor) -> Tensor:
    """Look up (rows,) classes in (networks, classes, width) `tables`, to give (networks, rows, width)."""
    starts = torch.arange(len(tables), device=rows.device)[:, None] * tables.shape[1]
    return functional.embedding(starts + rows, tables.flatten(0, 1))


def shared_words(predicates: Sequence[str]) -> Tensor:
    """Return a (words, P) matrix that says which predicates contain each shared word.

    A word is shared if it occurs in the names of several predicates, as "parked" does in "parked on" and
    "parked along".
    """
    words = [set(re.findall(r"[^\W_]+", name.casefold())) for name in predicates]
    uses = Counter(word for name_words in words for word in name_words)
    shared = sorted(word for word, count in uses.items() if count > 1)
    return torch.tensor([[float(word in name_words) for name_words in words] for word in shared]).view(
        -1, len(predicates)
    )
