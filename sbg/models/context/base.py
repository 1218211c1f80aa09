"""What the three context stages have in common."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from sbg.models.batch import Context, ObjectBatch
from sbg.models.boxes import LateNmsVariant, late_nms
from sbg.models.config import RelationConfig
from sbg.models.geometry import BOX_GEOMETRY_WIDTH
from sbg.models.layers import RowNorm

POSITION_WIDTH = 128


class ContextStage(nn.Module, ABC):
    """Encodes the objects, labels them unless their labels are given, and encodes them again for edges.

    Attributes:
        input_width: of [box feature, label embedding, position], from which the object context starts.
        edge_input_width: of the label embedding, box feature and object context together.
    """

    def __init__(self, config: RelationConfig) -> None:
        super().__init__()
        self.config = config
        self.input_embedding = nn.Embedding(config.num_classes, config.embedding_width)
        self.edge_embedding = nn.Embedding(config.num_classes, config.embedding_width)
        self.input_width = config.feature_width + config.embedding_width + POSITION_WIDTH
        self.edge_input_width = config.feature_width + config.embedding_width + config.hidden_width

    @abstractmethod
    def forward(self, objects: ObjectBatch, features: Tensor) -> Context:
        """The context of `objects`, whose box features are (N, feature width) `features`."""

    def expected_rows(self, objects: ObjectBatch, table: Tensor) -> Tensor:
        """For each object, the row of a (C + 1, width) table under its given label or its detector's odds."""
        if objects.logits is None:
            return table.index_select(0, self.given_labels(objects))
        return objects.logits.softmax(dim=1) @ table

    @staticmethod
    def given_labels(objects: ObjectBatch) -> Tensor:
        assert objects.labels is not None
        return objects.labels

    def make_classifier(self) -> nn.Linear:
        layer = nn.Linear(self.config.hidden_width, self.config.num_classes)
        if self.config.refines_labels:
            nn.init.zeros_(layer.weight)
        return layer

    def choose_labels(self, objects: ObjectBatch, logits: Tensor, variant: LateNmsVariant | None) -> Tensor:
        """(N,) the labels on which the edge context is conditioned."""
        if objects.boxes_per_class is not None and variant is not None:
            by_image = zip(
                logits.split(objects.counts), objects.boxes_per_class.split(objects.counts), strict=True
            )
            return torch.cat(
                [late_nms(*image, self.config.late_nms_threshold, variant) for image in by_image]
            )
        taught = self.config.refines_labels or self.config.name == "motif"
        return best_classes(logits, objects.labels if taught else None)


def best_classes(logits: Tensor, true_labels: Tensor | None = None) -> Tensor:
    """Each row's best class other than the background, unless it has a true label other than 0."""
    best = logits[..., 1:].argmax(dim=-1) + 1
    return best if true_labels is None else torch.where(true_labels > 0, true_labels, best)


def position_layers() -> nn.Sequential:
    """Motif's and VCTree's embedding of `box_geometry`."""
    return nn.Sequential(
        nn.Linear(BOX_GEOMETRY_WIDTH, 32), RowNorm(32), nn.Linear(32, POSITION_WIDTH), nn.ReLU()
    )
