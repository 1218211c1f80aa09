"""Internal and external data transfer (Zhang et al., 2022): plain training on relabelled images.

A plain model relabels the images. The key of a class pair is subject class × (C + 1) + object class.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sbg.core.console import note
from sbg.datasets import Scene
from sbg.models.boxes import box_iou
from sbg.models.sampling import Indices, SampledPairs, relations_among
from sbg.train_sgg.examples import Example, View
from sbg.train_sgg.method import Method, Setup
from sbg.train_sgg.plain import pair_relations, predict

_INTERNAL_FRACTION = 0.7
# No unrelated pair is labelled with a head predicate. The authors' head has 15 predicates, both among
# VG150's 50 and in VG-1800.
_HEAD_PREDICATES, _HEAD_FRACTION = 15, 0.3


@dataclass
class _ClassPairRelations:
    """The relations of one class pair: for each, its index among all pairs, predicate and probabilities."""

    indices: list[int] = field(default_factory=list)
    predicates: list[int] = field(default_factory=list)
    probabilities: list[NDArray[np.float32]] = field(default_factory=list)


class Transfer:
    """The relabelling that follows from the training relations. `triplets` holds (R, 2) key and predicate.

    Attributes:
        seen: by key, the predicates of that class pair. They are in the order in which they first occur in
            training, and that order breaks ties.
        attraction: by key, for each predicate in `seen`, the fraction of its relations that have this key.
        moves: by key, the internal transfers. Each names the column of `seen` that receives relations, the
            general predicates that lose them, and the least probability at which a relation moves.
    """

    def __init__(self, triplets: Indices, num_classes: int) -> None:
        self.num_classes = num_classes
        predicates, firsts, totals = np.unique(triplets[:, 1], return_index=True, return_counts=True)
        heads = min(_HEAD_PREDICATES, round(_HEAD_FRACTION * len(predicates)))
        self.head = predicates[np.argsort(-totals, kind="stable")[:heads]]
        distinct, counts = np.unique(triplets, axis=0, return_counts=True)
        columns = predicates.searchsorted(distinct[:, 1])
        order = np.lexsort([firsts[columns], distinct[:, 0]])
        keys, starts = np.unique(distinct[order, 0], return_index=True)
        by_key = dict(zip(keys.tolist(), np.split(order, starts)[1:], strict=True))
        self.seen = {key: distinct[rows, 1] for key, rows in by_key.items()}
        self.attraction = {key: counts[rows] / totals[columns[rows]] for key, rows in by_key.items()}
        self.moves: dict[int, list[tuple[int, Indices, float]]] = defaultdict(list)

    def choose_pairs(self, view: View) -> Indices:
        """Return the (n, 2) pairs that the plain model must score.

        The pair of each relation comes first. Then come the unrelated pairs whose boxes overlap and whose
        class pair was seen in training.
        """
        related, boxes = pair_relations(view)[:, :2], torch.tensor(view.boxes)
        is_candidate = (box_iou(boxes, boxes) > 0).fill_diagonal_(False).numpy()
        is_candidate[related[:, 0], related[:, 1]] = False
        candidates = np.argwhere(is_candidate)
        is_seen = np.array([key in self.seen for key in self._keys(view, candidates)], dtype=bool)
        return np.concatenate([related, candidates[is_seen]])

    def relabel(self, predictions: Iterable[tuple[View, Indices, Tensor]], fit: bool) -> dict[str, Indices]:
        """Return the (R, 3) relations of each image after both transfers, by image id.

        Args:
            predictions: each view with the pairs of `choose_pairs` and their logits.
            fit: whether these are the training images. The training images set `moves`, and other images
                follow those moves.
        """
        groups: dict[int, _ClassPairRelations] = defaultdict(_ClassPairRelations)
        images, labels = {}, list[int]()
        for view, pairs, logits in predictions:
            true_labels, start = pair_relations(view)[:, 2].tolist(), len(labels)
            probabilities = logits[:, 1:].softmax(dim=1).numpy()
            for row, key in enumerate(self._keys(view, pairs)):
                seen = self.seen.get(key)
                if row >= len(true_labels):
                    assert seen is not None
                    labels.append(seen[logits.numpy()[row, seen].argmax()])
                    continue
                labels.append(true_labels[row])
                if seen is not None and len(seen) > 1:
                    groups[key].indices.append(start + row)
                    groups[key].predicates.append(true_labels[row])
                    groups[key].probabilities.append(probabilities[row, seen - 1])
            images[view.scene.image_id] = pairs, start, len(true_labels)

        moved = np.array(labels, dtype=np.int64)
        for key, group in groups.items():
            self._transfer_internally(key, group, moved, fit)
        relabelled = {}
        for image_id, (pairs, start, annotated) in images.items():
            relations = np.column_stack([pairs, moved[start : start + len(pairs)]])
            is_annotated = np.arange(len(pairs)) < annotated
            relabelled[image_id] = relations[is_annotated | ~np.isin(relations[:, 2], self.head)]
        return relabelled

    def _transfer_internally(self, key: int, group: _ClassPairRelations, labels: Indices, fit: bool) -> None:
        """Move relations of one class pair from general predicates to more informative predicates."""
        seen, attraction = self.seen[key], self.attraction[key]
        indices, predicates = np.array(group.indices), np.array(group.predicates)
        probabilities = np.stack(group.probabilities)
        chosen = {}
        if fit:
            for column, predicate in enumerate(seen):
                scores = probabilities[predicates == predicate].sum(axis=0)
                general = seen[(scores > scores[column]) & (attraction < attraction[column])]
                candidates = np.flatnonzero(np.isin(predicates, general))
                ranked = candidates[np.argsort(-probabilities[candidates, column], kind="stable")]
                if count := int(len(ranked) * _INTERNAL_FRACTION):
                    chosen[column] = ranked[:count]
                    self.moves[key].append((column, general, probabilities[ranked[count - 1], column]))
        else:
            for column, general, least in self.moves[key]:
                is_moved = np.isin(predicates, general) & (probabilities[:, column] >= least)
                chosen[column] = np.flatnonzero(is_moved)
        # If several predicates chose a relation, the one with the highest attraction comes last and wins.
        for column in sorted(chosen, key=lambda column: (attraction[column], -column)):
            labels[indices[chosen[column]]] = seen[column]

    def _keys(self, view: View, pairs: Indices) -> list[int]:
        return (view.labels[pairs[:, 0]] * self.num_classes + view.labels[pairs[:, 1]]).tolist()


class IeTrans(Method, name="ietrans"):
    """Plain training on the relations that IETrans has relabelled.

    The validation images are relabelled too. The loss on their old labels would rise while the model learns
    the new labels.
    """

    needs_plain = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.plain is not None
        num_classes = len(setup.plain.classes)
        triplets = _triplets(setup.train, num_classes)
        transfer = Transfer(triplets, num_classes)
        self.relations = transfer.relabel(predict(setup.plain, setup.train, transfer.choose_pairs), fit=True)
        note(
            f"IETrans has relabelled the training split. It had {len(triplets):,} relations, "
            f"and now has {sum(map(len, self.relations.values())):,}."
        )
        self.relations |= transfer.relabel(predict(setup.plain, setup.val, transfer.choose_pairs), fit=False)

    def sample(self, example: Example, generator: np.random.Generator) -> SampledPairs:
        view = example.view
        view = replace(view, relations=self.relations.get(view.scene.image_id, view.relations))
        return super().sample(replace(example, view=view), generator)


def _triplets(scenes: Sequence[Scene], num_classes: int) -> Indices:
    """Return the (R, 2) key and predicate of the relations that can be trained on."""
    triplets = []
    for scene in scenes:
        labels = scene.labels[scene.visible_rows]
        relations = relations_among(scene.relations, scene.visible_rows, len(scene.boxes))
        subjects, objects, predicates = relations[relations[:, 0] != relations[:, 1]].T
        triplets.append(np.column_stack([labels[subjects] * num_classes + labels[objects], predicates]))
    return np.concatenate(triplets)
