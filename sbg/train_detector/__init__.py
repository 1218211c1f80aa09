"""Training a detector on a user's own classes: a Faster R-CNN, or a dense head on a vision transformer."""

from sbg.train_detector.train import describe_detector, train_detector

__all__ = ["describe_detector", "train_detector"]
