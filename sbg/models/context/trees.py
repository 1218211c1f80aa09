"""VCTree's trees: a maximum spanning tree over each image's objects, made binary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def spanning_tree(scores: NDArray[np.float32]) -> list[tuple[int, int]]:
    """(parent, child) in the order in which nodes join, from (N, N) scores; the root's parent is -1.

    The root has the best mean score. Ties go to the parent that joined first, then to the lowest child.
    """
    node = int(scores.mean(axis=1).argmax())
    links = [(-1, node)]
    # Row k holds what the k-th node to join offers to those still outside.
    offers = np.full(scores.shape, -np.inf, dtype=np.float32)
    outside = np.ones(len(scores), dtype=bool)
    for joined in range(1, len(scores)):
        outside[node] = False
        offers[:joined, node] = -np.inf
        offers[joined - 1, outside] = scores[node, outside]
        row, node = divmod(int(offers[:joined].argmax()), len(scores))
        links.append((links[row][1], node))
    return links


@dataclass(frozen=True)
class Forest:
    """Binary trees over the N objects of a batch: left is the first child, right the next sibling.

    Attributes:
        parents, left, right: (N,) rows of the neighbours in the binary tree; N where there is none.
        levels: the nodes at each depth of all trees together, roots first.
    """

    parents: Tensor
    left: Tensor
    right: Tensor
    levels: tuple[Tensor, ...]

    @classmethod
    def grow(cls, scores: Tensor, counts: Sequence[int]) -> Self:
        """The trees of (images, most objects, most objects) scores, for images of `counts` objects."""
        total = sum(counts)
        parents, left, right = neighbours = np.full((3, total), total)
        depths = np.zeros(total, dtype=np.int64)
        first = 0
        for image_scores, count in zip(scores.detach().float().cpu().numpy(), counts, strict=True):
            youngest: dict[int, int] = {}
            for parent, child in np.add(spanning_tree(image_scores[:count, :count]), first)[1:].tolist():
                above = youngest.get(parent, parent)
                (left if above == parent else right)[above] = youngest[parent] = child
                parents[child], depths[child] = above, depths[above] + 1
            first += count
        by_depth = torch.from_numpy(depths.argsort(kind="stable")).to(scores.device)
        moved = torch.from_numpy(neighbours).to(scores.device)
        return cls(moved[0], moved[1], moved[2], by_depth.split(np.bincount(depths).tolist()))

    def by_level(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each level's nodes with their share of (N, ...) `rows`, roots first."""
        shares = rows.index_select(0, torch.cat(self.levels)).split([len(nodes) for nodes in self.levels])
        return list(zip(self.levels, shares, strict=True))
