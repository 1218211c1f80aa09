"""From the edge context of two objects and their union feature to relation logits."""

import math

import torch
from torch import Tensor, nn

from sbg.models.batch import Context, ObjectBatch
from sbg.models.boxes import box_centres, box_sizes, intersection_boxes, union_boxes
from sbg.models.config import RelationConfig
from sbg.models.layers import end_products

_CAUSAL_GEOMETRY_WIDTH = 32


class GatedHead(nn.Module):
    """The head of Motif, VCTree and Transformer, in which the union feature gates the pair's context."""

    def __init__(self, config: RelationConfig) -> None:
        super().__init__()
        hidden, pooling = config.hidden_width, config.pooling_width
        self.roles = nn.Linear(hidden, 2 * hidden)
        self.activation = nn.ReLU() if config.name == "vctree" else nn.Identity()
        self.pair = nn.Linear(2 * hidden, pooling)
        self.widen = nn.Linear(config.feature_width, pooling) if config.feature_width != pooling else None
        self.gated_logits = nn.Linear(pooling, config.num_predicates)
        self.context_logits = (
            nn.Linear(2 * hidden, config.num_predicates) if config.name == "transformer" else None
        )
        if config.features == "compact":
            # An open gate lets the union feature learn before the context has anything to say.
            nn.init.ones_(self.pair.bias)
        else:
            nn.init.normal_(self.roles.weight, std=10 / math.sqrt(hidden))

    def forward(self, objects: ObjectBatch, context: Context, pairs: Tensor, union: Tensor) -> Tensor:
        roles = self.activation(self.roles(context.edges))
        gate = union if self.widen is None else self.widen(union)
        logits = self.gated_logits(end_products(self.pair, roles, pairs) * gate)
        if self.context_logits is not None:
            logits = logits + end_products(self.context_logits, roles, pairs)
        return logits


class CausalHead(nn.Module):
    """The causal predictor's sum of a visual and a context term (Tang et al., 2020), from checkpoints.

    Under TDE the visual term cancels, and the context term less its counterfactual remains.
    """

    average_geometry: Tensor

    def __init__(self, config: RelationConfig) -> None:
        super().__init__()
        hidden, pooling = config.hidden_width, config.pooling_width
        self.roles = nn.Linear(hidden, 2 * hidden)
        self.pair = nn.Linear(2 * hidden, pooling)
        self.geometry = nn.Sequential(
            nn.Linear(_CAUSAL_GEOMETRY_WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, pooling), nn.ReLU()
        )
        self.visual_logits = nn.Linear(pooling, config.num_predicates)
        self.context_logits = nn.Linear(pooling, config.num_predicates)
        self.register_buffer("average_geometry", torch.zeros(_CAUSAL_GEOMETRY_WIDTH))

    def forward(self, objects: ObjectBatch, context: Context, pairs: Tensor, union: Tensor) -> Tensor:
        factual = self._pair_context(context.edges, pairs, _causal_geometry(objects, pairs))
        if context.counterfactual_edges is None:
            return self.visual_logits(union) + self.context_logits(factual)
        counterfactual = self._pair_context(context.counterfactual_edges, pairs, self.average_geometry)
        return (factual - counterfactual) @ self.context_logits.weight.T

    def _pair_context(self, edges: Tensor, pairs: Tensor, geometry: Tensor) -> Tensor:
        return end_products(self.pair, self.roles(edges), pairs).relu() * self.geometry(geometry)


def _causal_geometry(objects: ObjectBatch, pairs: Tensor) -> Tensor:
    """(pairs, 32) subject, object, union and intersection, each as corners, centre and size."""

    def describe(boxes: Tensor) -> Tensor:
        return torch.cat([boxes, box_centres(boxes), box_sizes(boxes)], dim=1)

    ends = (describe(objects.boxes) / objects.sizes.amax(dim=1, keepdim=True).clamp(min=100))[pairs]
    # The checkpoints add the inclusive pixel to these corners too, though they are fractions by now.
    corners = ends[:, :, :4].unbind(1)
    shared = intersection_boxes(*corners)
    overlaps = (shared[:, 2:] >= shared[:, :2]).all(dim=1, keepdim=True)
    return torch.cat([ends.flatten(1), describe(union_boxes(*corners)), describe(shared) * overlaps], dim=1)
