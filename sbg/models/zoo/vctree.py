"""VCTree (Tang et al., 2019): tree LSTMs over a maximum spanning tree that the model itself scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from sbg.core.boxes import intersection_area
from sbg.core.errors import UserError
from sbg.models.batch import Context, ObjectBatch, best_classes
from sbg.models.boxes import box_iou
from sbg.models.config import RelationConfig
from sbg.models.geometry import BOX_GEOMETRY_WIDTH, box_geometry
from sbg.models.layers import GatedHead, RowNorm
from sbg.models.registry import register_model
from sbg.models.relation import ContextStage, RelationModel, position_layers

MAX_VCTREE_CLASSES = 5_000
_CUE_WIDTH = 128
_AREA_UNIT = 1024**2


def spanning_tree(scores: NDArray[np.float32]) -> list[tuple[int, int]]:
    """Build a maximum spanning tree from (N, N) link scores.

    The root is the node with the best mean score. Ties go to the parent that joined first, and then to the
    child with the lowest index.

    Returns:
        The (parent, child) links, in the order in which the nodes joined. The root's parent is -1.
    """
    node = int(scores.mean(axis=1).argmax())
    links = [(-1, node)]
    # Row k holds the scores of the links from the k-th node that joined to the nodes outside the tree.
    link_scores = np.full(scores.shape, -np.inf, dtype=np.float32)
    outside = np.ones(len(scores), dtype=bool)
    for joined in range(1, len(scores)):
        outside[node] = False
        link_scores[:joined, node] = -np.inf
        link_scores[joined - 1, outside] = scores[node, outside]
        row, node = divmod(int(link_scores[:joined].argmax()), len(scores))
        links.append((links[row][1], node))
    return links


@dataclass(frozen=True)
class Forest:
    """Binary trees over the N objects of a batch, one for each image.

    A node's left child is its first child in the spanning tree, and its right child is its next sibling
    there.

    Attributes:
        parents: (N,) the index of each node's parent in the binary tree, or N for a root.
        left: (N,) the index of each node's left child, or N if it has none.
        right: (N,) the index of each node's right child, or N if it has none.
        levels: The nodes at each depth, for all trees together, with the roots first.
    """

    parents: Tensor
    left: Tensor
    right: Tensor
    levels: tuple[Tensor, ...]

    @classmethod
    def grow(cls, scores: Tensor, counts: Sequence[int]) -> Self:
        """Build the trees from (images, max objects, max objects) scores, for images of `counts` objects."""
        total = sum(counts)
        parents, left, right = neighbours = np.full((3, total), total)
        depths = np.zeros(total, dtype=np.int64)
        first = 0
        for image_scores, count in zip(scores.detach().float().cpu().numpy(), counts, strict=True):
            last_child: dict[int, int] = {}
            for parent, child in np.add(spanning_tree(image_scores[:count, :count]), first)[1:].tolist():
                above = last_child.get(parent, parent)
                (left if above == parent else right)[above] = last_child[parent] = child
                parents[child], depths[child] = above, depths[above] + 1
            first += count
        by_depth = torch.from_numpy(depths.argsort(kind="stable")).to(scores.device)
        moved = torch.from_numpy(neighbours).to(scores.device)
        return cls(moved[0], moved[1], moved[2], by_depth.split(np.bincount(depths).tolist()))

    def by_level(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each level's nodes together with their part of the (N, ...) `rows`, roots first."""
        parts = rows.index_select(0, torch.cat(self.levels)).split([len(nodes) for nodes in self.levels])
        return list(zip(self.levels, parts, strict=True))


def overlap_statistics(boxes: Tensor) -> Tensor:
    """Return (N, 6) statistics of one image's boxes: each box's overlap with all boxes, and its area.

    A box's overlap with itself is included.
    """
    shared = intersection_area(boxes[:, None], boxes[None])
    count = (shared > 0).sum(dim=1).clamp(min=1)
    area, iou = shared.sum(dim=1) / _AREA_UNIT, box_iou(boxes, boxes).sum(dim=1)
    box_area = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1) / _AREA_UNIT
    return torch.stack([count, area, iou, area / count, iou / count, box_area], dim=1)


class LinkScorer(nn.Module):
    """A scorer of whether two objects are related: a prior on their classes, scaled by their appearance."""

    def __init__(self, config: RelationConfig) -> None:
        super().__init__()
        self.class_prior = nn.Parameter(torch.full((config.num_classes, config.num_classes), -4.0))
        self.features = nn.Linear(config.feature_width, _CUE_WIDTH)
        self.embedding = nn.Linear(config.embedding_width, _CUE_WIDTH)
        self.geometry = nn.Sequential(
            nn.Linear(BOX_GEOMETRY_WIDTH, _CUE_WIDTH), RowNorm(_CUE_WIDTH), nn.ReLU()
        )
        self.overlap = nn.Sequential(nn.Linear(6, _CUE_WIDTH), RowNorm(_CUE_WIDTH), nn.ReLU())
        self.merge = nn.Linear(4 * _CUE_WIDTH, config.hidden_width)
        self.as_column = nn.Linear(config.hidden_width, config.hidden_width)
        self.as_row = nn.Linear(config.hidden_width, config.hidden_width)
        self.vision = nn.Linear(3 * config.hidden_width + 1, 1)

    def forward(
        self, objects: ObjectBatch, features: Tensor, embedded: Tensor, probabilities: Tensor
    ) -> Tensor:
        """Return (images, max objects, max objects) logits, given the (N, C + 1) class `probabilities`."""
        statistics = torch.cat([overlap_statistics(boxes) for boxes in objects.boxes.split(objects.counts)])
        cues = [
            self.features(features),
            self.embedding(embedded),
            self.geometry(box_geometry(objects.boxes, objects.sizes)),
            self.overlap(statistics),
        ]
        merged = self.merge(torch.cat(cues, dim=1)).relu()
        columns, rows = objects.pad(self.as_column(merged).relu()), objects.pad(self.as_row(merged).relu())
        prior = objects.pad(probabilities @ self.class_prior) @ objects.pad(probabilities).mT
        # `vision` is linear in [column * row, column, row, prior], so that vector is not built for each pair.
        w_product, w_column, w_row, w_prior = self.vision.weight[0].split(rows.shape[2])
        vision = (rows * w_product + w_column) @ columns.mT + (rows @ w_row)[:, :, None]
        return (vision + w_prior * prior + self.vision.bias).sigmoid() * prior


class TreeCell(nn.Module):
    """A highway LSTM cell that merges the states of a node's neighbours: both children, or the parent."""

    def __init__(self, inputs: int, width: int, neighbours: int) -> None:
        super().__init__()
        self.width = width
        self.carry = nn.Linear(inputs, width)
        self.input_gates = nn.Linear(inputs, (4 + neighbours) * width)
        self.state_gates = nn.ModuleList(
            nn.Linear(width, (4 + neighbours) * width) for _ in range(neighbours)
        )

    def read(self, inputs: Tensor) -> Tensor:
        """Project the nodes' inputs for `step`. This part does not depend on any neighbour."""
        return torch.cat([self.carry(inputs), self.input_gates(inputs)], dim=1)

    def step(self, projected: Tensor, states: list[Tensor]) -> Tensor:
        """Return the nodes' `[hidden, cell]` states, given `read`'s result and the neighbours' states."""
        carried, gates = projected.tensor_split([self.width], dim=1)
        for layer, state in zip(self.state_gates, states, strict=True):
            gates = gates + layer(state[:, : self.width])
        write, read, *forgets, update, highway = gates.split(self.width, dim=1)
        cell = write.sigmoid() * update.tanh()
        for forget, state in zip(forgets, states, strict=True):
            cell = cell + forget.sigmoid() * state[:, self.width :]
        highway = highway.sigmoid()
        return torch.cat([highway * read.sigmoid() * cell.tanh() + (1 - highway) * carried, cell], dim=1)

    def forward(self, forest: Forest, inputs: Tensor) -> Tensor:
        """Return (N, width) hidden states. A cell with two neighbours runs bottom-up, others top-down."""
        projected = self.read(inputs)
        levels, neighbours = forest.by_level(projected), [forest.parents]
        if len(self.state_gates) == 2:
            levels, neighbours = levels[::-1], [forest.left, forest.right]
        # The extra row stays zero and stands for a missing neighbour.
        states = projected.new_zeros(len(projected) + 1, 2 * self.width)
        for nodes, rows in levels:
            neighbour_states = [states.index_select(0, links[nodes]) for links in neighbours]
            states = states.index_copy(0, nodes, self.step(rows, neighbour_states))
        return states[:-1, : self.width]


class TreeLayer(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.upward = TreeCell(inputs, width // 2, neighbours=2)
        self.downward = TreeCell(inputs, width // 2, neighbours=1)

    def forward(self, forest: Forest, inputs: Tensor) -> Tensor:
        return torch.cat([self.upward(forest, inputs), self.downward(forest, inputs)], dim=1)


class Encoder(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TreeLayer(width if layer else inputs, width) for layer in range(depth))

    def forward(self, forest: Forest, rows: Tensor) -> Tensor:
        for layer in self.layers:
            rows = layer(forest, rows)
        return rows


class Decoder(nn.Module):
    """A tree LSTM that labels the objects from the root down. Each node reads its parent's label."""

    def __init__(self, config: RelationConfig, inputs: int, classifier: nn.Linear) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.num_classes + 1, config.embedding_width)
        self.cell = TreeCell(inputs + config.embedding_width, config.hidden_width, neighbours=1)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = classifier

    def forward(self, objects: ObjectBatch, forest: Forest, inputs: Tensor) -> Tensor:
        assert objects.logits is not None
        width = self.config.hidden_width
        masks = self.dropout(inputs.new_ones(len(objects.counts), width))[objects.images]
        masks = functional.pad(masks, (0, width), value=1)
        states = inputs.new_zeros(len(inputs) + 1, 2 * width)
        fed_back = forest.parents.new_zeros(len(inputs) + 1)
        logits = []
        for nodes, rows in forest.by_level(inputs):
            parents = forest.parents[nodes]
            projected = self.cell.read(torch.cat([rows, self.embedding(fed_back[parents])], dim=1))
            state = self.cell.step(projected, [states.index_select(0, parents)]) * masks[nodes]
            states = states.index_copy(0, nodes, state)
            prior = objects.logits[nodes] if self.config.refines_labels else 0
            logits.append(self.classifier(state[:, :width]) + prior)
            # Taking the best class after adding Gumbel noise samples a class from the softmax.
            noise = -torch.empty_like(logits[-1]).exponential_().log() if self.training else 0
            fed_back[nodes] = best_classes(logits[-1] + noise) + 1
        return torch.cat(logits)[torch.cat(forest.levels).argsort()]


class VCTreeContext(ContextStage):
    def __init__(self, config: RelationConfig) -> None:
        if config.num_classes - 1 > MAX_VCTREE_CLASSES:
            raise UserError(
                "VCTree stores a table with classes × classes entries, "
                f"so it takes at most {MAX_VCTREE_CLASSES:,} classes, not {config.num_classes - 1:,}; "
                'set model.name to "transformer" or "motif"'
            )
        super().__init__(config)
        self.position = position_layers()
        self.links = LinkScorer(config)
        self.object_encoder = Encoder(self.input_width, config.hidden_width, config.object_layers)
        self.edge_encoder = Encoder(self.edge_input_width, config.hidden_width, config.edge_layers)
        if config.classifies:
            self.decoder = Decoder(config, self.input_width + config.hidden_width, self.make_classifier())

    def forward(self, objects: ObjectBatch, features: Tensor) -> Context:
        if objects.logits is None:
            probabilities = functional.one_hot(objects.input_labels, self.config.num_classes).float()
        else:
            probabilities = objects.logits.softmax(dim=1)
        embedded = probabilities @ self.input_embedding.weight
        link_logits = self.links(objects, features, embedded, probabilities)
        forest = Forest.grow(link_logits.sigmoid(), objects.counts)

        inputs = torch.cat([features, embedded, self.position(box_geometry(objects.boxes, objects.sizes))], 1)
        encoded = self.object_encoder(forest, inputs)
        if objects.logits is None:
            logits, labels = None, objects.input_labels
        else:
            logits = self.decoder(objects, forest, torch.cat([inputs, encoded], dim=1))
            labels = self.choose_labels(objects, logits, variant=None)
        label_vectors = self.edge_embedding(labels)
        edges = self.edge_encoder(forest, torch.cat([label_vectors, features, encoded], dim=1))
        return Context(
            logits=logits, labels=labels, label_vectors=label_vectors, edges=edges, link_logits=link_logits
        )


@register_model("vctree")
class VCTree(RelationModel):
    def build_context(self, config: RelationConfig) -> nn.Module:
        return VCTreeContext(config)

    def build_head(self, config: RelationConfig) -> nn.Module:
        return GatedHead(config, rectified=True)

    def start_from_counts(self, keys: Tensor, frequency_rows: Callable[[], Tensor]) -> None:
        prior, sums = self.context.get_parameter("links.class_prior"), frequency_rows().sum(dim=1)
        directed = sums[-1].repeat(prior.numel()).index_copy(0, keys, sums[:-1]).view_as(prior)
        prior.copy_(directed + directed.T)
