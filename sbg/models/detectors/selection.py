"""From a box head's outputs to detections: at most one for each proposal."""

from dataclasses import dataclass

import torch
import torchvision
from torch import Tensor

from sbg.models.boxes import exclusive_corners
from sbg.models.detectors.base import Detections


@dataclass(frozen=True)
class Selection:
    """Class-wise NMS, then each proposal's best surviving class, then the best proposals.

    The defaults are Scene-Graph-Benchmark's. Equal scores at the cut can leave more than `max_detections`.
    """

    min_score: float = 0.01
    nms_iou: float = 0.3
    max_per_class: int = 300
    max_detections: int = 80

    def choose(self, logits: Tensor, boxes_per_class: Tensor) -> tuple[Tensor, Tensor]:
        """The kept rows of (P, C + 1) `logits` and (P, C + 1, 4) boxes, ascending, and their labels."""
        scores = logits.softmax(dim=1)
        rows, labels = torch.where(scores[:, 1:] > self.min_score)
        labels = labels + 1
        # The library may separate classes by shifting their boxes, which float32 cannot do exactly.
        boxes = exclusive_corners(boxes_per_class[rows, labels]).double()
        kept = torchvision.ops.batched_nms(boxes, scores[rows, labels].double(), labels, self.nms_iou)
        survived = torch.zeros_like(scores, dtype=torch.bool)
        survived[rows[kept], labels[kept]] = True
        survived &= survived.cumsum(dim=0) <= self.max_per_class

        best_scores, best_labels = (scores * survived).max(dim=1)
        chosen = best_scores > 0
        if len(chosen) > self.max_detections:
            chosen &= best_scores >= best_scores.topk(self.max_detections).values[-1]
        rows = torch.where(chosen)[0]
        return rows, best_labels[rows]

    def detections(self, logits: Tensor, boxes_per_class: Tensor) -> Detections:
        rows, labels = self.choose(logits, boxes_per_class)
        return Detections(boxes_per_class[rows, labels], logits[rows], boxes_per_class[rows])
