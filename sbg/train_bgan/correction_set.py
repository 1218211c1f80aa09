"""The paper's correction bias set: for each training pair, a bias that makes the model right."""

import torch
from torch import Tensor

_GLOBAL_BIAS_FLOOR = 0.001


def global_bias(counts: Tensor) -> Tensor:
    """The paper's `b_glo` from (P,) training counts: (P + 1,), the background first.

    A predicate without training rows gets the background's value, which leaves it unadjusted against it.
    """
    neutral = torch.tensor([float(len(counts))]).log()
    by_share = -(counts / counts.sum() + _GLOBAL_BIAS_FLOOR).log()
    return torch.cat([neutral, torch.where(counts > 0, by_share, neutral)]).float()


def true_bias(logits: Tensor, prior: Tensor, labels: Tensor, margin: float) -> Tensor:
    """`prior`, with each row's true class raised until it leads `logits + prior` by `margin`.

    `logits` and `prior` are (rows, columns) and `labels` (rows,) indexes the columns. A row that is
    already right is left as it is. `argmax(logits + result) == labels` holds in the tensors' own type.
    """
    column = labels[:, None]
    corrected = logits + prior
    rival = corrected.scatter(1, column, -torch.inf).amax(dim=1, keepdim=True)
    own = logits.gather(1, column)
    # Beside large logits a fixed margin would be rounded away.
    rounding = 4 * torch.finfo(logits.dtype).eps * torch.maximum(rival.abs(), own.abs())
    raised = rival - own + rounding.clamp(min=margin)
    is_right = corrected.gather(1, column) > rival
    return prior.scatter(1, column, torch.where(is_right, prior.gather(1, column), raised))
