"""The image networks under the detectors: any convolutional timm model, or a tiny one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from torch import Tensor, nn

from sbg.errors import UserError

TINY = "tiny"
_TINY_CHANNELS = {2: 16, 4: 32, 8: 48, 16: 64, 32: 64}


class Trunk(nn.Module):
    """(B, 3, H, W) pixels to one map for each of `strides`, with random weights.

    Attributes:
        channels: of those maps.
        mean, std: with which RGB values from 0 to 255 are to be normalised.
    """

    def __init__(self, name: str, strides: Sequence[int]) -> None:
        super().__init__()
        self.name, self.strides = name, tuple(strides)
        self.mean: tuple[float, ...] = (128, 128, 128)
        self.std: tuple[float, ...] = (64, 64, 64)
        if name == TINY:
            self.network: nn.Module = _TinyNetwork()
            levels = list(_TINY_CHANNELS.items())
        else:
            self.network, levels = self._from_timm(pretrained=False)
        available = [stride for stride, _ in levels]
        if not set(strides) <= set(available):
            raise UserError(
                f"backbone {name} has no maps at strides {self.strides}; "
                "choose a convolutional timm model, such as resnet18.a1_in1k"
            )
        self._levels = [available.index(stride) for stride in strides]
        self.channels = tuple(levels[level][1] for level in self._levels)

    @property
    def has_pretrained_weights(self) -> bool:
        return self.name != TINY

    def load_pretrained_weights(self) -> None:
        """Fetch them from Hugging Face, or from its local cache."""
        self.network.load_state_dict(self._from_timm(pretrained=True)[0].state_dict())

    def train(self, mode: bool = True) -> Self:
        # A detector's few pictures a batch would spoil the batch-norm statistics of ImageNet.
        return super().train(mode and not self.has_pretrained_weights)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self.network(pixels)
        return [maps[level] for level in self._levels]

    def _from_timm(self, pretrained: bool) -> tuple[nn.Module, list[tuple[int, int]]]:
        """The network, and the stride and channels of each map that it returns."""
        import timm

        name = self.name.removeprefix("timm/")
        # With a source such as "hf-hub:", the name in a weights file could start a download.
        if not timm.is_model(name):
            raise UserError(f'timm has no backbone {name!r}; name one of its own, or "{TINY}"')
        try:
            network = timm.create_model(name, pretrained=pretrained, features_only=True)
        except (RuntimeError, OSError) as error:
            raise UserError(
                f"backbone {self.name} could not be loaded ({error}); check the name and the connection "
                f'to Hugging Face, or set backbone = "{TINY}" under [detector], which needs no download'
            ) from None
        card: dict = network.pretrained_cfg  # type: ignore[assignment]
        self.mean, self.std = (tuple(255 * value for value in card[entry]) for entry in ("mean", "std"))
        # Models that are bound to one input size cannot take pictures of any shape.
        levels = [] if card.get("fixed_input_size") else network.feature_info.get_dicts()  # type: ignore
        return network, [(level["reduction"], level["num_chs"]) for level in levels]


class _TinyNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        for inputs, outputs in pairwise([3, *_TINY_CHANNELS.values()]):
            layers = _convolution(inputs, outputs, stride=2)
            self.stages.append(layers if inputs == 3 else layers + _convolution(outputs, outputs, stride=1))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = [pixels]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def _convolution(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
