"""`Found`, the labelled boxes that any detector finds in one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sbg.models.boxes import box_iou
from sbg.models.detectors.base import Detections, PreprocessedImage

# Above these IoUs, two boxes count as one object. Different objects can overlap a lot, as a rider and a
# bicycle do. So boxes with different labels, such as "car" and "truck" on one van, must be nearly equal.
SAME_LABEL_IOU, ANY_LABEL_IOU = 0.6, 0.85
MAX_DETECTIONS = 100


@dataclass(frozen=True)
class Found:
    """The N objects that a detector found in one image, on the CPU.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2 in the original image's pixels.
        labels: (N,) classes from 1. Before `matched`, a hub detector has indices into its own `labels` here.
        scores: (N,) confidences from 0 to 1.
    """

    boxes: Tensor
    labels: Tensor
    scores: Tensor

    @classmethod
    def from_detections(cls, detections: Detections, image: PreprocessedImage) -> Self:
        """Give each detection its best class, and the box that was regressed for that class."""
        scores, labels = detections.logits.cpu().softmax(dim=1)[:, 1:].max(dim=1)
        boxes = detections.boxes_per_class.cpu()[torch.arange(len(labels)), labels + 1]
        scale = torch.tensor(image.original_size * 2) / torch.tensor(image.size * 2)
        return cls(boxes * scale, labels + 1, scores)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Tensor | slice) -> "Found":
        return Found(self.boxes[rows], self.labels[rows], self.scores[rows])

    def merged(self) -> "Found":
        """Drop each detection that duplicates an earlier one, and return the first `MAX_DETECTIONS`."""
        remaining = torch.arange(len(self))
        kept: list[int] = []
        while len(remaining) and len(kept) < MAX_DETECTIONS:
            best, others = int(remaining[0]), remaining[1:]
            limits = torch.where(self.labels[others] == self.labels[best], SAME_LABEL_IOU, ANY_LABEL_IOU)
            remaining = others[box_iou(self.boxes[best, None], self.boxes[others])[0] <= limits]
            kept.append(best)
        return self[torch.tensor(kept, dtype=torch.long)]

    def matched(self, classes_by_label: Sequence[int]) -> "Found":
        """Replace each label by its class, and drop the detections whose class is 0.

        Duplicates are merged again, because several labels may share a class.
        """
        classes = torch.tensor(classes_by_label)[self.labels]
        return Found(self.boxes, classes, self.scores)[classes > 0].merged()
