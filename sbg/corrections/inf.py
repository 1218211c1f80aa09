"""Inf, of Biswas and Ji, "Probabilistic Debiasing of Scene Graphs", CVPR 2023.

This is their inference with the object labels held fixed and the prior of the original annotations, "Inf
(org)" in their code. docs/reference/models.md says what is left out.
"""

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Part
from sbg.cache_schema.part import Array
from sbg.core.errors import CannotFitError
from sbg.corrections.base import Correction
from sbg.corrections.splits import Split
from sbg.metrics.matching import relation_indices
from sbg.pairs import Pairs


class Inf(Correction):
    """The correction that picks the predicate with the best `p · P(predicate | s, o) / P(predicate)`.

    `s` and `o` are the classes of the subject and the object. A pair keeps its best score, and so its place
    in the model's ranking. The ratio of the two priors is raised to the power `strength`, which is 1 in the
    paper.

    Attributes:
        class_pairs: (triplets,) a key of the two classes of each distinct training triplet, in sorted order.
        columns: (triplets,) the column of each triplet's predicate in the scores.
        ratios: (triplets,) the ratio of the two priors for each triplet.
        marginal: (P,) `P(predicate)`.
    """

    method = "inf"
    upper_bounds = torch.ones(())
    strength: float = 1.0
    curve_strengths = (0, 0.25, 0.5, 0.75, 1, 1.5)
    tuning_strengths = (*(tenths / 10 for tenths in range(11)), 1.25, 1.5)

    def fit(self, train: Split, val: Split | None) -> None:
        rows = np.concatenate([np.empty((0, 3), np.int64), *map(_counted_triplets, train.parts())])
        if not len(rows):
            raise CannotFitError("the train split has no relations, and Inf needs them to count its prior")
        width = self.header.num_predicates
        subjects, objects, predicates = torch.from_numpy(rows).T
        triplets, counts = (self._keys(subjects, objects) * width + predicates - 1).unique(return_counts=True)
        self.class_pairs, self.columns = triplets // width, triplets % width
        _, inverse = self.class_pairs.unique_consecutive(return_inverse=True)
        conditional = counts / inverse.bincount(counts.double())[inverse]
        marginal = self.columns.bincount(counts.double(), width) / len(rows)
        self.ratios, self.marginal = (conditional / marginal[self.columns]).float(), marginal.float()
        self.remarks.append(
            "sbg counts how often each triplet occurs in the train split, "
            "without the paper's augmentation of those counts."
        )
        if self.header.task != "predcls":
            self.remarks.append(
                "sbg keeps the model's object labels, whereas the paper of Inf corrects those labels too."
            )

    def score(self, pairs: Pairs) -> Tensor:
        probabilities, layout = pairs.probabilities, self._layout(pairs)
        subjects, objects = layout.labels[layout.pair_indices].T
        class_pairs, inverse = self._keys(subjects, objects).unique(return_inverse=True)
        ratios = self._ratios_of(class_pairs)
        if self.strength != 1:
            # Scaling a row changes no score, and with a largest ratio of 1 no strength overflows.
            ratios = (ratios / ratios.amax(dim=1, keepdim=True)) ** self.strength
        posterior = ratios.to(probabilities.device)[inverse].mul_(probabilities)
        peak = posterior.amax(dim=1, keepdim=True)
        # Dividing first makes the best entry exactly 1, so that rounding moves no pair in the list.
        scores = posterior.div_(peak).mul_(probabilities.amax(dim=1, keepdim=True))
        return scores.where(peak > 0, probabilities)

    def _keys(self, subjects: Tensor, objects: Tensor) -> Tensor:
        return subjects * len(self.header.classes) + objects

    def _ratios_of(self, class_pairs: Tensor) -> Tensor:
        """Return the (class pairs, P) ratios of the two priors.

        Two classes that have no relation in training get a uniform conditional prior.
        """
        class_pairs = class_pairs.to(self.class_pairs.device)
        first = torch.searchsorted(self.class_pairs, class_pairs)
        lengths = torch.searchsorted(self.class_pairs, class_pairs, right=True) - first
        ratios = (lengths == 0)[:, None] / (len(self.marginal) * self.marginal)
        ratios.masked_fill_(self.marginal == 0, 1)
        rows = torch.repeat_interleave(lengths)
        entries = torch.arange(len(rows), device=rows.device) + (first + lengths - lengths.cumsum(0))[rows]
        ratios[rows, self.columns[entries]] = self.ratios[entries]
        return ratios


def _counted_triplets(part: Part) -> Array:
    """Return the (n, 3) subject class, object class and predicate of the relations that Inf counts.

    Of several relations between the same two boxes of an image, only the last one counts.
    """
    indices = relation_indices(part)
    boxes = np.column_stack([part.images_of("gt_relation"), part.gt_boxes[indices].reshape(-1, 8)])
    last = len(boxes) - 1 - np.unique(boxes[::-1], axis=0, return_index=True)[1]
    return np.column_stack([part.gt_labels[indices], part.gt_relations[:, 2]])[last]
