"""A frozen backbone without a detection head, which is enough when the boxes are given."""

from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from sbg.errors import UserError
from sbg.models.detectors.framing import FramedDetector, Framing
from sbg.settings import Settings

TINY = "tiny"
_DEFAULT_NAMES = {"small": "resnet18.a1_in1k", "paper": "resnext101_32x8d.tv_in1k"}
_SIDES = {"small": (256, 448), "paper": (600, 1000), TINY: (128, 224)}


class TinyBackbone(nn.Module):
    """Three fixed random convolutions, which tell colours and textures apart and need no download."""

    strides = (4, 8)
    channels = (32, 48)

    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
            for inputs, outputs in pairwise((3, 24, *self.channels))
        )
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.kaiming_normal_(parameter, generator=generator)
            else:
                # A threshold silences the plain ground, so that a thin mark survives average pooling.
                nn.init.uniform_(parameter, -1.0, 0.0, generator=generator)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = [pixels]
        for layer in self.layers:
            maps.append(layer(maps[-1]).relu())
        return maps[-len(self.strides) :]


class BackboneDetector(FramedDetector):
    """The last three stages of a timm model, or `TinyBackbone`.

    A picture is resized so that its short side is `sides[0]`, unless its long side would pass `sides[1]`.
    """

    aligned = False
    num_classes = None

    def __init__(self, name: str, sides: tuple[int, int], pretrained: bool) -> None:
        super().__init__()
        self.name, self.sides = name, sides
        self.body: Any = TinyBackbone() if name == TINY else _timm_backbone(name, pretrained)
        if name == TINY:
            self.strides, self.channels = self.body.strides, self.body.channels
            mean, spread = (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)
        else:
            self.strides = tuple(self.body.feature_info.reduction())
            self.channels = tuple(self.body.feature_info.channels())
            mean, spread = self.body.pretrained_cfg["mean"], self.body.pretrained_cfg["std"]
        self.framing = Framing(*sides, tuple(255 * x for x in mean), tuple(255 * x for x in spread))

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        name = settings.detector.backbone or _DEFAULT_NAMES[settings.model.preset]
        sides = _SIDES[TINY if name == TINY else settings.model.preset]
        return cls(name.removeprefix("timm/"), sides, pretrained=True)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        short_side, long_side = description["sides"]
        return cls(description["name"], (short_side, long_side), pretrained=False)

    def describe(self) -> dict[str, Any]:
        return {"kind": "backbone", "name": self.name, "sides": list(self.sides)}

    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        maps = self.body(pixels.contiguous(memory_format=torch.channels_last))
        # Swin and its kin put the channels last.
        if getattr(self.body, "output_fmt", "NCHW") == "NHWC":
            return [level.permute(0, 3, 1, 2) for level in maps]
        return maps


def _timm_backbone(name: str, pretrained: bool) -> nn.Module:
    import timm  # Takes over a second, which runs without it need not spend.

    # With a source such as "hf-hub:", the name in a weights file could start a download.
    if not timm.is_model(name):
        raise UserError(f"detector.backbone: timm has no model {name!r}; name one of its own, or `tiny`")
    try:
        body = timm.create_model(name, pretrained=pretrained, features_only=True, out_indices=(-3, -2, -1))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"detector.backbone: cannot load {name!r} ({error}); check the name and the connection to the "
            "Hugging Face Hub, or use `tiny`, which needs no download"
        ) from None
    if hasattr(getattr(body, "model", None), "patch_embed"):
        raise UserError(f"detector.backbone: {name!r} takes pictures of one size; name a convolutional model")
    return body.to(memory_format=torch.channels_last)
