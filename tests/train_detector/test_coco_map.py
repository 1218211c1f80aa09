import numpy as np
import pytest
import torch

from sbg.datasets import Scene
from sbg.models.detectors.found import Found
from sbg.train_detector.coco_map import average_precision

BOXES = np.float32([[0, 0, 100, 100], [200, 0, 300, 100]])
SCENE = Scene("a", "a.png", 400, 200, BOXES, np.int64([1, 3]), np.zeros((0, 3), np.int64))


def test_precision_by_class_and_threshold():
    # The second box has an IoU of 0.62, which passes three of the ten thresholds. Class 2 has no truth.
    boxes = torch.tensor([[0.0, 0, 100, 100], [200, 0, 300, 62], [0, 0, 9, 9]])
    scores = average_precision([SCENE], [Found(boxes, torch.tensor([1, 3, 2]), torch.ones(3))])
    assert scores.by_class == pytest.approx({1: 100, 3: 30})
    assert (scores.mean, scores.at_50) == pytest.approx((65, 100))


def test_finding_nothing_scores_zero():
    assert average_precision([SCENE], [Found(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0))]).mean == 0
