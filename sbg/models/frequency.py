"""The frequency term: one row of logits for each pair of classes."""

import torch
from torch import Tensor, nn


class FrequencyTerm(nn.Module):
    """A trainable table that stores rows for some class pairs and one shared row for all the others.

    Attributes:
        keys: (K,) ascending, subject class × (C + 1) + object class.
        rows: (K + 1, P + 1), the shared row last.
    """

    keys: Tensor

    def __init__(self, num_keys: int, num_classes: int, num_predicates: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.register_buffer("keys", torch.arange(num_keys))
        self.rows = nn.Parameter(torch.zeros(num_keys + 1, num_predicates))

    def forward(self, class_pairs: Tensor) -> Tensor:
        """(n, P + 1) logits for (n, 2) subject and object classes."""
        wanted = class_pairs[:, 0] * self.num_classes + class_pairs[:, 1]
        places = torch.searchsorted(self.keys, wanted).clamp(max=len(self.keys) - 1)
        return self.rows.index_select(0, torch.where(self.keys[places] == wanted, places, len(self.keys)))

    def table(self) -> tuple[Tensor, Tensor, Tensor]:
        """(K, 2) class pairs, their (K, P + 1) rows and the (P + 1,) shared row, on the CPU."""
        keys, rows = self.keys.cpu(), self.rows.detach().cpu()
        return torch.stack([keys // self.num_classes, keys % self.num_classes], dim=1), rows[:-1], rows[-1]
