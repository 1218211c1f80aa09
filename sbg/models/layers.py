"""Small layers that several models share."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class RowNorm(nn.BatchNorm1d):
    """Batch norm over (N, width) rows that also trains on a single row, by its running statistics."""

    def forward(self, rows: Tensor) -> Tensor:
        if len(rows) > 1:
            return super().forward(rows)
        return functional.batch_norm(rows, self.running_mean, self.running_var, self.weight, self.bias)


def end_products(layer: nn.Linear, halves: Tensor, pairs: Tensor) -> Tensor:
    """`layer([first half of the subject's row, second half of the object's row])` for each pair.

    The layer is linear, so it runs once for each of the (N, 2 · width) rows rather than for each pair.
    """
    as_subject, as_object = halves.chunk(2, dim=1)
    subject_weight, object_weight = layer.weight.chunk(2, dim=1)
    return torch.add(
        functional.linear(as_subject, subject_weight, layer.bias).index_select(0, pairs[:, 0]),
        functional.linear(as_object, object_weight).index_select(0, pairs[:, 1]),
    )
