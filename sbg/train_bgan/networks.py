"""The paper's three networks: the generator's and critic's stacks, and the feature map φ."""

import math
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

HIDDEN_WIDTH = 64
_SLIDING_CHANNELS = 8
_KERNEL = 3
_SLOPE = 0.2
_TOKENS = 8
_HEADS = 4


def pointwise_stack(inputs: int, outputs: int, layers: int) -> nn.Sequential:
    """(rows, inputs) to (rows, outputs) by 1-D convolutions whose channels are the classes.

    The sequence has length 1, so only a kernel's centre ever meets data and each layer is a matrix product.
    """
    stack = nn.Sequential()
    for fan_in, fan_out in pairwise([inputs, *[HIDDEN_WIDTH] * (layers - 1), outputs]):
        layer = nn.Linear(fan_in, fan_out)
        bound = 1 / math.sqrt(_KERNEL * fan_in)
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -bound, bound)
        stack.extend([layer, nn.LeakyReLU(_SLOPE, inplace=True)])
    return stack[:-1]


class SlidingStack(nn.Module):
    """(rows, channels · classes) to (rows, classes) by convolutions that slide along the class axis."""

    def __init__(self, channels: int, layers: int) -> None:
        super().__init__()
        self.channels = channels
        stack = nn.Sequential()
        for fan_in, fan_out in pairwise([channels, *[_SLIDING_CHANNELS] * (layers - 1), 1]):
            stack.extend([nn.Conv1d(fan_in, fan_out, _KERNEL, padding=1), nn.LeakyReLU(_SLOPE, inplace=True)])
        self.stack = stack[:-1]

    def forward(self, rows: Tensor) -> Tensor:
        return self.stack(rows.unflatten(1, (self.channels, -1))).squeeze(1)


class FeatureMap(nn.Module):
    """φ: (rows, feature width) to (rows, columns), through encoder layers over equal slices of a feature.

    With no layers it is the linear map alone.
    """

    def __init__(self, feature_width: int, columns: int, layers: int) -> None:
        super().__init__()
        token_width = _HEADS * math.ceil(feature_width / (_TOKENS * _HEADS))
        self.padding = _TOKENS * token_width - feature_width
        self.encoder = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    token_width, _HEADS, 2 * token_width, dropout=0.0, batch_first=True
                )
                for _ in range(layers)
            )
        )
        self.output = nn.Linear(_TOKENS * token_width, columns)

    def forward(self, features: Tensor) -> Tensor:
        tokens = functional.pad(features, (0, self.padding)).unflatten(1, (_TOKENS, -1))
        return self.output(self.encoder(tokens).flatten(1))


def rmsprop(parameters: Iterable[nn.Parameter], rate: float | Tensor) -> torch.optim.Optimizer:
    """The paper's optimiser. With a tensor for a rate, one that a CUDA graph can hold."""
    return torch.optim.RMSprop(parameters, rate, foreach=True, capturable=isinstance(rate, Tensor))
