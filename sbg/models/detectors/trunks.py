"""The image networks of the detectors: timm's models, which are checked before use, and `tiny`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from sbg.core.errors import UserError
from sbg.models.detectors.base import Transform
from sbg.models.detectors.frozen import OutputStore
from sbg.settings import PRETRAINED_TRANSFORMER

TINY = "tiny"
_TINY_CHANNELS = {2: 16, 4: 32, 8: 48, 16: 64, 32: 64}
STRIDES = (8, 16, 32)
DEFAULT_NAMES = {"small": "resnet18.a1_in1k", "paper": "resnext101_32x8d.tv_in1k"}
_PROBED_CELLS = (5, 7)
_ONE_SIZE = "takes images of one size only"
_WHERE = "(`sbg init --backbone`, or `backbone` under [detector] in the settings file)"
_CONVOLUTIONAL_FIX = f"choose a convolutional timm model, such as {DEFAULT_NAMES['small']} {_WHERE}"
_FIX = f"choose another backbone, such as {DEFAULT_NAMES['small']} or {PRETRAINED_TRANSFORMER} {_WHERE}"


class Trunk(nn.Module):
    """A convolutional network that turns (B, 3, H, W) pixels into one feature map for each of `strides`.

    It starts with random weights.

    Attributes:
        channels: The number of channels of each map.
        mean: The means with which RGB values from 0 to 255 must be normalised.
        std: The standard deviations for that normalisation.
    """

    def __init__(self, name: str, strides: Sequence[int]) -> None:
        super().__init__()
        self.name, self.strides = name, tuple(strides)
        self.mean: tuple[float, ...] = (128, 128, 128)
        self.std: tuple[float, ...] = (64, 64, 64)
        if name == TINY:
            self.network: nn.Module = _TrainableNetwork()
            levels = list(_TINY_CHANNELS.items())
        elif is_transformer(name):
            raise UserError(
                f"backbone {name} is not convolutional, so it cannot give a feature pyramid; "
                f"{_CONVOLUTIONAL_FIX}"
            )
        else:
            self.network = network = _timm_model(name, features_only=True)
            self.mean, self.std = _normalisation(network)
            levels = [(level["reduction"], level["num_chs"]) for level in network.feature_info.get_dicts()]
        available = [stride for stride, _ in levels]
        if not set(strides) <= set(available):
            raise UserError(
                f"backbone {name} does not have a feature map at each of the strides {self.strides}; "
                f"{_CONVOLUTIONAL_FIX}"
            )
        self._levels = [available.index(stride) for stride in strides]
        self.channels = tuple(levels[level][1] for level in self._levels)

    @property
    def has_pretrained_weights(self) -> bool:
        return self.name != TINY

    def load_pretrained_weights(self) -> None:
        """Load the pretrained weights from Hugging Face, or from its local cache."""
        check_maps(self)
        self.network.load_state_dict(_timm_model(self.name, pretrained=True, features_only=True).state_dict())

    def train(self, mode: bool = True) -> Self:
        # A detector's batches are so small that they would spoil the batch-norm statistics from ImageNet.
        return super().train(mode and not self.has_pretrained_weights)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self.network(pixels)
        return [maps[level] for level in self._levels]


class TransformerTrunk(nn.Module):
    """A frozen vision transformer, used like a `Trunk`. Its maps are the patch tokens of two late blocks.

    The image's sides must be multiples of the patch size, which is the stride of both maps.
    """

    has_pretrained_weights = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.network = network = self._create(pretrained=False).eval().requires_grad_(False)
        self.mean, self.std = _normalisation(network)
        levels = getattr(network, "feature_info", [])
        is_plain = isinstance(levels, list) and len({level["reduction"] for level in levels}) == 1
        if not is_plain or not hasattr(network, "forward_intermediates"):
            raise UserError(f"backbone {name} {_ONE_SIZE}; {_FIX}")
        self._blocks = [max(3 * len(levels) // 4 - 1, 0), len(levels) - 1]
        self.strides = tuple(levels[block]["reduction"] for block in self._blocks)
        self.channels = tuple(levels[block]["num_chs"] for block in self._blocks)
        self._store: OutputStore | None = None

    def load_pretrained_weights(self) -> None:
        check_maps(self)
        self.network.load_state_dict(self._create(pretrained=True).state_dict())

    def store_outputs(self, folder: Path) -> None:
        self._store = OutputStore(folder, self.network, [self.name, self._blocks])

    def transform(self, short_side: int, long_side: int) -> Transform:
        """Return the preprocessing for this trunk.

        The short side is rounded up to whole patches, because that costs no more than padding would.
        """
        patch = self.strides[0]
        return Transform(
            math.ceil(short_side / patch) * patch, long_side, self.mean, self.std, multiple=patch
        )

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self._store.fetch(pixels, self._compute) if self._store else self._compute(pixels)
        return [level.float().permute(0, 3, 1, 2) for level in maps]

    def _compute(self, pixels: Tensor) -> list[Tensor]:
        """Compute the maps in the stored form, channels last and float16, so that storing changes nothing."""
        with torch.no_grad():
            maps = self.network.forward_intermediates(
                pixels, indices=self._blocks, norm=True, intermediates_only=True
            )
        return [level.permute(0, 2, 3, 1).half().contiguous() for level in maps]

    def _create(self, pretrained: bool) -> Any:
        try:
            return _timm_model(self.name, pretrained, num_classes=0, dynamic_img_size=True)
        except TypeError:
            raise UserError(f"backbone {self.name} {_ONE_SIZE}; {_FIX}") from None


def is_transformer(name: str) -> bool:
    """Return whether timm made the model for one input size, as it does models with position embeddings."""
    return name != TINY and bool(_timm_config(name).fixed_input_size)


def check_backbone(name: str, needs_pyramid: bool) -> None:
    """Refuse a backbone that will not work, by running it with random weights. Nothing is downloaded."""
    if name == TINY:
        return
    if not _timm_config(name).has_weights:
        raise UserError(f"timm has no pretrained weights for backbone {name}; {_FIX}")
    with torch.random.fork_rng(devices=[]):
        check_maps(
            TransformerTrunk(name) if is_transformer(name) and not needs_pyramid else Trunk(name, STRIDES)
        )


def check_maps(trunk: Trunk | TransformerTrunk) -> None:
    """Refuse a trunk unless its maps are (B, channels, H / stride, W / stride), which pooling needs."""
    height, width = (cells * max(trunk.strides) for cells in _PROBED_CELLS)
    pixels = torch.zeros(1, 3, height, width, device=next(trunk.parameters()).device)
    try:
        with torch.no_grad():
            maps = trunk.eval()(pixels)
    except (AssertionError, RuntimeError, ValueError):
        raise UserError(f"backbone {trunk.name} {_ONE_SIZE}; {_FIX}") from None
    for level, stride, channels in zip(maps, trunk.strides, trunk.channels, strict=True):
        rows, columns = height // stride, width // stride
        if level.shape[1:] == (channels, rows, columns):
            continue
        if level.shape[1] != channels == level.shape[-1]:
            raise UserError(
                f"backbone {trunk.name} gives its feature maps with the channels last, "
                f"but sbg needs the channels first; {_FIX}"
            )
        raise UserError(
            f"backbone {trunk.name} gives a feature map of {level.shape[-1]} × {level.shape[-2]} cells "
            f"where stride {stride} should give {columns} × {rows}, "
            f"so boxes would be read in the wrong place; {_FIX}"
        )


def _timm_config(name: str) -> Any:
    import timm

    name = name.removeprefix("timm/")
    # Only timm's built-in names pass. With a prefix such as "hf-hub:", a weights file could start a download.
    with suppress(RuntimeError):  # timm raises this for a known model with an unknown tag.
        if timm.is_model(name) and (config := timm.get_pretrained_cfg(name)):
            return config
    raise UserError(f'timm has no backbone {name!r}; name a model that is built into timm, or "{TINY}"')


def _timm_model(name: str, pretrained: bool = False, **options: Any) -> Any:
    import timm

    try:
        return timm.create_model(name.removeprefix("timm/"), pretrained=pretrained, **options)
    except (AssertionError, AttributeError, RuntimeError, OSError) as error:
        if not pretrained:
            raise UserError(f"backbone {name} gives no feature maps ({error}); {_FIX}") from None
        raise UserError(
            f"backbone {name} could not be loaded ({error}); check the name and the connection "
            f'to Hugging Face, or set backbone = "{TINY}" under [detector] in the settings file, '
            "which needs no download"
        ) from None


def _normalisation(network: Any) -> list[tuple[float, ...]]:
    """Return the mean and the standard deviation, for RGB values from 0 to 255."""
    return [tuple(255 * value for value in network.pretrained_cfg[entry]) for entry in ("mean", "std")]


class _TrainableNetwork(nn.Module):
    """The backbone `tiny` when it is trained as part of a detector: nine convolutions with batch norm."""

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
