"""The region proposal network and the box head. Both read one image's maps and return float32."""

import torch
from torch import Tensor, nn

from sbg.models.boxes import clip_boxes, decode_boxes, nms
from sbg.models.detectors.base import Size
from sbg.models.detectors.maskrcnn_benchmark.architecture import RPN_STRIDES, STRIDES, Architecture
from sbg.models.pooling import POOLED_SIZE, pool_single_level


class ProposalNetwork(nn.Module):
    cell_anchors: Tensor
    """(levels, anchors, 4): the anchors of each level's first cell, which a checkpoint stores."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        width, anchors = architecture.rpn_channels, architecture.anchors_per_cell
        self.conv = nn.Conv2d(architecture.fpn_channels, width, 3, padding=1)
        self.objectness = nn.Conv2d(width, anchors, 1)
        self.deltas = nn.Conv2d(width, 4 * anchors, 1)
        self.register_buffer("cell_anchors", torch.zeros(len(RPN_STRIDES), anchors, 4))

    def forward(self, maps: list[Tensor], size: Size) -> tuple[Tensor, Tensor]:
        """(P, 4) proposals and their (P,) objectness, best first."""
        levels = [*maps, maps[-1][..., ::2, ::2]]
        found = [self._propose(features, level, size) for level, features in enumerate(levels)]
        boxes, scores = (torch.cat(parts) for parts in zip(*found, strict=True))
        best = scores.argsort(descending=True, stable=True)[: self.architecture.proposals]
        return boxes[best], scores[best]

    def _propose(self, features: Tensor, level: int, size: Size) -> tuple[Tensor, Tensor]:
        hidden = self.conv(features).relu_()
        scores = self.objectness(hidden)[0].permute(1, 2, 0).float().sigmoid()
        deltas = self.deltas(hidden)[0].permute(1, 2, 0).reshape(-1, 4)
        _, columns, anchors = scores.shape
        scores, best = scores.flatten().topk(min(scores.numel(), self.architecture.candidates_per_level))

        # Only the candidates' anchors are formed: the finest level has some 150,000.
        cells = best // anchors
        shifts = torch.stack([cells % columns, cells // columns], dim=1).repeat(1, 2) * RPN_STRIDES[level]
        boxes = decode_boxes(deltas[best].float(), self.cell_anchors[level, best % anchors] + shifts)
        boxes = clip_boxes(boxes, size)
        kept = nms(boxes, scores, self.architecture.proposal_nms_iou)[: self.architecture.proposals_per_level]
        return boxes[kept], scores[kept]


class BoxHead(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.mlp_width
        self.box_weights = architecture.box_weights
        self.fc6 = nn.Linear(architecture.fpn_channels * POOLED_SIZE**2, width)
        self.fc7 = nn.Linear(width, width)
        self.logits = nn.Linear(width, architecture.num_classes)
        self.deltas = nn.Linear(width, 4 * architecture.num_classes)

    def forward(self, maps: list[Tensor], boxes: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """The (N, C + 1) logits of (N, 4) boxes, and the (N, C + 1, 4) boxes regressed for each class."""
        pooled = pool_single_level(maps, boxes, STRIDES, aligned=False)
        features = self.fc7(self.fc6(pooled.flatten(1)).relu_()).relu_()
        deltas = self.deltas(features).float().unflatten(1, (-1, 4))
        boxes_per_class = clip_boxes(decode_boxes(deltas, boxes[:, None], self.box_weights), size)
        return self.logits(features).float(), boxes_per_class
