"""Training a detector on a user's own classes: a Faster R-CNN, or a dense head on a vision transformer."""

from sbg.models.detectors.found import Found
from sbg.train_detector.coco_map import average_precision
from sbg.train_detector.train import describe_detector, train_detector

__all__ = ["Found", "average_precision", "describe_detector", "train_detector"]
