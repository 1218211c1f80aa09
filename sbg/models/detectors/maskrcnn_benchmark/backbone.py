"""ResNeXt with a feature pyramid. Each frozen batch norm is folded into the convolution before it."""

import torch.nn.functional as F
from torch import Tensor, nn

from sbg.models.detectors.maskrcnn_benchmark.architecture import Architecture


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, stage: int, is_first: bool, architecture: Architecture) -> None:
        super().__init__()
        inner, outputs = architecture.inner_channels << stage, architecture.stage_channels << stage
        stride = 2 if is_first and stage > 0 else 1
        first_stride, second_stride = (stride, 1) if architecture.stride_in_1x1 else (1, stride)
        self.conv1 = nn.Conv2d(inputs, inner, 1, first_stride)
        self.conv2 = nn.Conv2d(inner, inner, 3, second_stride, padding=1, groups=architecture.groups)
        self.conv3 = nn.Conv2d(inner, outputs, 1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if inputs != outputs else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        branch = self.conv2(self.conv1(features).relu_()).relu_()
        return self.conv3(branch).add_(self.shortcut(features)).relu_()


class Backbone(nn.Module):
    """(B, 3, H, W) pixels to the maps P2 to P5."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        inputs, width = architecture.stem_channels, architecture.fpn_channels
        self.stem = nn.Conv2d(3, inputs, 7, stride=2, padding=3)
        self.stages, self.laterals, self.outputs = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for stage, count in enumerate(architecture.blocks):
            blocks = nn.Sequential()
            for index in range(count):
                blocks.append(Bottleneck(inputs, stage, index == 0, architecture))
                inputs = architecture.stage_channels << stage
            self.stages.append(blocks)
            self.laterals.append(nn.Conv2d(inputs, width, 1))
            self.outputs.append(nn.Conv2d(width, width, 3, padding=1))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        features = F.max_pool2d(self.stem(pixels), 3, stride=2, padding=1).relu_()
        pyramid = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            features = stage(features)
            pyramid.append(lateral(features))
        for level in reversed(range(len(pyramid) - 1)):
            pyramid[level] += F.interpolate(pyramid[level + 1], scale_factor=2)
        return [output(level) for output, level in zip(self.outputs, pyramid, strict=True)]
