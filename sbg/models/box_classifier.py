"""The linear classifier that gives class scores to boxes on a frozen backbone's maps."""

import torch
from torch import Tensor, nn

from sbg.models.boxes import box_centres, box_sizes
from sbg.models.detectors.base import Detector, Size
from sbg.models.pooling import AVERAGED_LEVELS, average_cells

MOST_IMAGES = 10_000
"""More add little to a linear classifier, and their features are all held at once."""
_STEPS, _ROWS, _RATE = 400, 512, 0.01
# Strong, so that the relation model meets training boxes about as unsure as new ones will be.
_PENALTY = 200
_MOST_DECAY = 0.02
_SURROUNDINGS = 1.6
_SHAPE_MEASURES, _SHAPE_BINS = 5, 9
_SHAPE_WIDTH = _SHAPE_MEASURES * _SHAPE_BINS
# The few shape features are standardised to this deviation, or the penalty would drown them.
_SHAPE_SCALE = 3


class BoxClassifier(nn.Linear):
    """A softmax regression on the mean of the maps over a box.

    Patch tokens look alike on a man and on his shirt. So on a vision transformer it also reads how the box
    differs from its surroundings, and its shape.
    """

    def __init__(self, detector: Detector, num_classes: int) -> None:
        channels = sum(detector.channels[-AVERAGED_LEVELS:])
        super().__init__(2 * channels + _SHAPE_WIDTH if detector.has_patch_maps else channels, num_classes)
        self._strides, self._aligned = detector.strides, detector.aligned
        self._reads_shape = detector.has_patch_maps

    def features(self, maps: list[Tensor], boxes: Tensor, size: Size) -> Tensor:
        """(N, `in_features`) of (N, 4) boxes in a resized image of `size`."""
        inside = average_cells(maps, boxes, self._strides, self._aligned, grid=1)
        if not self._reads_shape:
            return inside
        margins = (_SURROUNDINGS - 1) / 2 * box_sizes(boxes)
        enlarged = boxes + torch.cat([-margins, margins], dim=1)
        around = average_cells(maps, enlarged, self._strides, self._aligned, grid=1)
        return torch.cat([inside, inside - around, _shape(boxes, size)], dim=1)

    def fit(self, features: Tensor, labels: Tensor, views: int = 1) -> None:
        """Fit it with a ridge penalty to the `features` of true boxes, each in so many `views`. Freeze it."""
        spread, mean = torch.std_mean(features, dim=0, correction=0)
        # The floor keeps a channel that hardly fired from blowing up on a new image.
        if self._reads_shape:
            for part in spread[:-_SHAPE_WIDTH].chunk(2):
                part.clamp_(min=0.1 * part.mean().item() + 1e-6)
            spread[-_SHAPE_WIDTH:].clamp_(min=0.05).div_(_SHAPE_SCALE)
        else:
            spread.clamp_(min=0.1 * spread.mean().item() + 1e-6)
        features = (features - mean).div_(spread)
        self.requires_grad_(False)
        self.weight.zero_()
        self.bias.copy_((labels.bincount(minlength=len(self.bias)) + 0.01).log())
        self.requires_grad_(True)
        decay = min(_PENALTY * views / len(labels), _MOST_DECAY)
        optimiser = torch.optim.Adam([self.weight], _RATE, weight_decay=decay)
        optimiser.add_param_group({"params": self.bias, "weight_decay": 0})
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _STEPS)
        for rows in torch.randint(len(labels), (_STEPS, _ROWS)):
            nn.functional.cross_entropy(self(features[rows]), labels[rows]).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        self.requires_grad_(False)
        self.weight.div_(spread)
        self.bias.sub_(self.weight @ mean)


def _shape(boxes: Tensor, size: Size) -> Tensor:
    """(N, 45) soft histograms of a box's width, height, area, aspect ratio and height in the image."""
    sides = box_sizes(boxes)
    widths, heights = (sides / boxes.new_tensor(size)).log().unbind(1)
    aspects = 1.5 * (sides[:, 0] / sides[:, 1]).log()
    levels = 4 * (box_centres(boxes)[:, 1] / size[1] - 1)
    measures = torch.stack([widths, heights, (widths + heights) / 2, aspects, levels], dim=1)
    centres = torch.linspace(-4, 2, _SHAPE_BINS, device=boxes.device)
    return (-(measures[..., None] - centres).square() / (centres[1] - centres[0])).exp().flatten(1)
