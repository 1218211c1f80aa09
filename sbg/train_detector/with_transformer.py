"""The learner of the dense detector on a frozen vision transformer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sbg.core.loops import long_loop
from sbg.datasets import Scene
from sbg.models.box_classifier import MOST_IMAGES
from sbg.models.detectors.dense import DenseConfig, DenseDetector
from sbg.train_detector.batches import Batches, DetectorSample
from sbg.train_detector.loop import Learner, prepare_training
from sbg.train_detector.recipe import DetectorTraining


def dense_learner(
    config: DenseConfig,
    training: DetectorTraining,
    iterations: int,
    device: torch.device,
    scenes: Sequence[Scene],
) -> Learner:
    """Return a learner whose loss trains the dense head.

    After the last iteration, the box classifier is fitted to the boxes of the training `scenes`.
    """
    detector = DenseDetector(config).to(device)
    optimizer, scheduler = prepare_training(detector, training, iterations)

    def inputs(sample: DetectorSample) -> tuple[list[Tensor], Tensor]:
        assert sample.image.pixels is not None
        return detector.feature_maps(sample.image.pixels[None].to(device)), sample.boxes.to(device)

    def loss(batch: list[DetectorSample]) -> Tensor:
        return torch.stack([detector.loss(*inputs(sample), sample.image.size) for sample in batch]).mean()

    def fit_classifier() -> None:
        count = min(len(scenes), MOST_IMAGES)
        batches = Batches(scenes, detector.transform, size=1, flip=False, seed=0, zooms=False)
        features, labels = [], []
        for (sample,) in long_loop(batches.between(0, count), "Fitting the box classifier", count):
            features.append(detector.classifier.features(*inputs(sample), sample.image.size))
            labels.append(sample.labels.to(device))
        detector.classifier.fit(torch.cat(features), torch.cat(labels))

    # Images are not zoomed, because the frozen maps would have to be computed again for every zoom.
    return Learner(
        detector,
        optimizer,
        scheduler,
        iterations,
        training.batch_size,
        loss,
        zooms=False,
        finish=fit_classifier,
    )
