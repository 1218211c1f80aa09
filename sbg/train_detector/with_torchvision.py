"""The learner of torchvision's Faster R-CNN."""

import torch

from sbg.models.detectors.config import DetectorConfig
from sbg.models.detectors.faster_rcnn import FasterRcnnDetector
from sbg.train_detector.batches import Example
from sbg.train_detector.loop import Learner, prepare_training
from sbg.train_detector.recipe import Recipe


def preset_learner(config: DetectorConfig, recipe: Recipe, iterations: int, device: torch.device) -> Learner:
    detector = FasterRcnnDetector(config).to(device)
    optimizer, scheduler = prepare_training(detector, recipe, iterations)

    def loss(batch: list[Example]) -> torch.Tensor:
        sizes = [example.image.size for example in batch]
        targets = [{"boxes": item.boxes.to(device), "labels": item.labels.to(device)} for item in batch]
        return detector.loss(_stack(batch).to(device), sizes, targets)

    return Learner(detector, optimizer, scheduler, iterations, recipe.batch_size, loss)


def _stack(batch: list[Example]) -> torch.Tensor:
    """(B, 3, H, W), each image padded to the largest."""
    images = [example.image.pixels for example in batch if example.image.pixels is not None]
    height, width = (max(pixels.shape[axis] for pixels in images) for axis in (1, 2))
    stacked = torch.zeros(len(images), height, width, 3).permute(0, 3, 1, 2)
    for slot, pixels in zip(stacked, images, strict=True):
        slot[:, : pixels.shape[1], : pixels.shape[2]] = pixels
    return stacked
