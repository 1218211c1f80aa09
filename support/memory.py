"""Measuring the memory of a command, and of one training step of a detector."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from sbg.core.devices import pick_device
from sbg.datasets import Scene
from sbg.models.detectors.base import PreprocessedImage
from sbg.models.detectors.trunks import Trunk
from sbg.settings import Settings
from sbg.train_detector.batches import DetectorSample
from sbg.train_detector.loop import take_step
from sbg.train_detector.recipe import choose_training
from sbg.train_detector.with_torchvision import preset_learner

# The peak that is reported for a child process includes its parent's memory, so the child reads its own.
REPORTING_PEAK = """
import re, sys
from sbg.cli import main
main(sys.argv[1:], standalone_mode=False)
kibibytes = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
print(f"peak: {kibibytes * 1024e-9:.2f} GB")
"""


def saved_bytes(images_at_once, is_small=False):
    """Return the most bytes that autograd held at once in a step on two images, and the weights' bytes."""
    settings = Settings().override("model", preset="paper")
    training = choose_training(settings.override("detector", backbone="tiny" if is_small else None))
    long, short = (96, 64) if is_small else (1216, 736)
    boxes, labels = np.array([[4, 4, 40, 50], [20, 10, 60, 40]], np.float32), np.array([1, 2])
    scene = Scene("", "", long, short, boxes, labels, np.zeros((0, 3), int))
    with patch.object(Trunk, "load_pretrained_weights"):
        learner = preset_learner(training.detector_config([scene], 151), training, 10, pick_device())
    batch = [
        DetectorSample(
            PreprocessedImage(torch.randn(3, *size[::-1]), size, size),
            torch.tensor(boxes),
            torch.tensor(labels),
        )
        for size in ((long, short), (short, long))
    ]
    weights = {
        parameter.untyped_storage().data_ptr(): parameter.nbytes
        for parameter in learner.detector.parameters()
    }
    peaks = []

    def measured_loss(images):
        held = {}

        def keep(tensor):
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = learner.loss(images)
        peaks.append(sum(size for address, size in held.items() if address not in weights))
        return loss

    learner.detector.train()
    take_step(replace(learner, loss=measured_loss), batch, images_at_once)
    return max(peaks), sum(weights.values())
