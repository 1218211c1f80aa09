"""Compositional feature augmentation (Li et al., 2023), as its authors' code computes it.

Images with a rare predicate are repeated, and some of their common relations are dropped. A dropped relation
or an unrelated pair is then blended with a rare relation of the same classes (extrinsic CFA). A rare relation
may get a subject or an object of a similar class (intrinsic CFA). The relation that supplies the features is
called the donor. A bank holds one donor for each triplet.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sbg.core.loops import long_loop
from sbg.datasets import Scene
from sbg.models.batch import ObjectBatch, UnionBlend
from sbg.models.boxes import union_boxes
from sbg.models.sampling import Boxes, Indices
from sbg.train_sgg.examples import Example
from sbg.train_sgg.method import Batch, Method, Outputs, Setup, cross_entropy

# Of VG150's 50 predicates, the authors' head has 7 and their tail 22.
_HEAD_FRACTION, _TAIL_FRACTION = 0.14, 0.44
_REPEAT_THRESHOLD, _DROP_RATE = 0.07, 0.7
_DONOR_FRACTION, _LEAST_ALIGNMENT = 0.5, 0.7
_CONTRASTIVE_WEIGHT = 0.1
_CLUSTERS, _CLASSES_PER_CLUSTER, _MOST_CLUSTERED = 15, 10, 300
_IMAGES_AT_ONCE = 16


def body_and_tail(counts: Indices) -> tuple[Indices, Indices]:
    """Return the predicates of the body and those of the tail, from their (P + 1,) `counts`.

    A predicate whose count is 0 is in neither.
    """
    ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    head = max(1, round(_HEAD_FRACTION * len(ranked)))
    tail = max(head, len(ranked) - round(_TAIL_FRACTION * len(ranked)))
    return ranked[head:tail], ranked[tail:]


@dataclass
class _Cluster:
    """A cluster of classes. `partners` and `neighbours` are sets, stored as the bits of an integer.

    Attributes:
        partners: for the roles of subject and of object, the set of (other class, predicate) that occur.
        relations: for the same two roles, the number of relations.
        images: which images have a relation with one of the classes.
        neighbours: the set of classes in the relations of those images.
        objects: the number of boxes in those images.
        penalty: a number that grows with each merge, which keeps the clusters similar in size.
    """

    classes: list[int]
    partners: list[int]
    relations: list[int]
    images: NDArray[np.bool_]
    neighbours: int = 0
    objects: int = 0
    penalty: int = 1

    def affinity(self, other: "_Cluster") -> float:
        sets = zip((*self.partners, self.neighbours), (*self.relations, self.objects), strict=True)
        other_sets = zip((*other.partners, other.neighbours), (*other.relations, other.objects), strict=True)
        similarity = 0.0
        for (bits, size), (other_bits, other_size) in zip(sets, other_sets, strict=True):
            shared = (bits & other_bits).bit_count()
            similarity += shared / max(size + other_size - shared, 1)
        return similarity / (self.penalty + other.penalty)

    def absorb(self, other: "_Cluster", boxes: Indices) -> None:
        self.classes += other.classes
        for role in (0, 1):
            self.partners[role] |= other.partners[role]
            self.relations[role] += other.relations[role]
        self.images |= other.images
        self.neighbours |= other.neighbours
        self.objects = int(boxes[self.images].sum())
        self.penalty += other.penalty + 1


def cluster_classes(scenes: Sequence[Scene], num_classes: int) -> Indices:
    """Cluster the classes by the relations and images that they share.

    Only the 300 classes with the most relations are merged, since the work is quadratic.

    Returns:
        (C + 1,) for each class, the lowest class in its cluster.
    """
    triplets = [(scene.labels[scene.relations[:, :2]], scene.relations[:, 2]) for scene in scenes]
    counts = np.bincount(np.concatenate([ends.ravel() for ends, _ in triplets]), minlength=num_classes)
    chosen = np.sort(np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MOST_CLUSTERED)])
    by_class = {
        label: _Cluster([label], [0, 0], [0, 0], np.zeros(len(scenes), dtype=bool))
        for label in chosen.tolist()
    }
    bits: dict[tuple[int, int], int] = {}
    for image, (ends, predicates) in enumerate(triplets):
        present = sum(1 << label for label in set(ends.ravel().tolist()))
        for pair, predicate in zip(ends.tolist(), predicates.tolist(), strict=True):
            for role in (0, 1):
                if cluster := by_class.get(pair[role]):
                    cluster.partners[role] |= 1 << bits.setdefault((pair[1 - role], predicate), len(bits))
                    cluster.relations[role] += 1
                    cluster.images[image] = True
                    cluster.neighbours |= present
    clusters, boxes = list(by_class.values()), np.array([len(scene.boxes) for scene in scenes])
    for cluster in clusters:
        cluster.objects = int(boxes[cluster.images].sum())

    affinities = np.zeros((len(clusters),) * 2)
    for row, column in combinations(range(len(clusters)), 2):
        affinities[row, column] = clusters[row].affinity(clusters[column])
    num_clusters = min(_CLUSTERS, -(-len(clusters) // _CLASSES_PER_CLUSTER))
    while len(clusters) > num_clusters and affinities.any():
        row, column = divmod(int(affinities.argmax()), len(clusters))
        clusters[row].absorb(clusters.pop(column), boxes)
        affinities = np.delete(np.delete(affinities, column, axis=0), column, axis=1)
        for index, other in enumerate(clusters):
            if index != row:
                affinities[min(index, row), max(index, row)] = clusters[row].affinity(other)
    lowest = np.arange(num_classes)
    for cluster in clusters:
        lowest[cluster.classes] = min(cluster.classes)
    return lowest


class Lookup:
    """An index of `donors` by their `keys`. The (donors, 2) `directions` point from object to subject."""

    def __init__(self, donors: Indices, keys: Indices, directions: Boxes) -> None:
        order = np.argsort(keys, kind="stable")
        self.donors, self.keys, self.directions = donors[order], keys[order], directions[order]

    def draw(self, keys: Indices, directions: Boxes, generator: np.random.Generator) -> Indices:
        """Draw a random donor for each pair, among the donors with the same key and a similar direction.

        Returns:
            (n,) the donor of each pair, or -1 if no donor fits.
        """
        starts = self.keys.searchsorted(keys)
        counts = self.keys.searchsorted(keys, side="right") - starts
        rows = np.repeat(np.arange(len(keys)), counts)
        entries = np.arange(len(rows)) + np.repeat(starts - (counts.cumsum() - counts), counts)
        of_pairs, of_donors = directions[rows], self.directions[entries]
        # The authors multiply by the donor's length where a cosine would divide, so any acute angle passes.
        alignment = (of_pairs * of_donors).sum(axis=1) * np.linalg.norm(of_donors, axis=1)
        order = generator.permutation(
            np.flatnonzero(alignment > _LEAST_ALIGNMENT * np.linalg.norm(of_pairs, axis=1))
        )
        drawn = np.full(len(keys), -1)
        drawn[rows[order]] = self.donors[entries[order]]
        return drawn


class Bank:
    """The donors: the last training relation of each triplet with one of `predicates`, kept on the CPU.

    Attributes:
        triplets: (D, 3) subject class, object class and predicate.
        directions: (D, 2) the vector from the object's centre to the subject's centre.
        pooled, logits: (2 D, ...) as in `ObjectBatch`. Each subject comes before its object.
        unions: (D, ...) the result of `pool_union_boxes`.
    """

    @torch.no_grad()
    def __init__(self, setup: Setup, predicates: Indices) -> None:
        last = {}
        for image, scene in enumerate(setup.train):
            relations = scene.relations[np.isin(scene.relations[:, 2], predicates)]
            is_usable = np.isin(relations[:, :2], scene.visible_rows).all(axis=1) & (
                relations[:, 0] != relations[:, 1]
            )
            for subject, target, predicate in relations[is_usable].tolist():
                triplet = scene.labels[subject], scene.labels[target], predicate
                last[triplet] = image, scene.visible_rows.searchsorted([subject, target])
        by_image = defaultdict(list)
        for triplet, (image, pair) in last.items():
            by_image[image].append([*pair, *triplet])

        model, images = setup.examples.model, sorted(by_image)
        triplets, directions = [np.zeros((0, 3), dtype=np.int64)], [np.zeros((0, 2), dtype=np.float32)]
        pooled, unions, logits = [], [], []
        for start in long_loop(range(0, len(images), _IMAGES_AT_ONCE), "Collecting features for CFA"):
            chunk = images[start : start + _IMAGES_AT_ONCE]
            for image, view in zip(chunk, setup.examples.views([setup.train[i] for i in chunk]), strict=True):
                relations, maps = np.array(by_image[image]), view.maps
                triplets.append(relations[:, 2:])
                directions.append(_directions(view.boxes, relations[:, :2]))
                boxes = torch.tensor(view.boxes[relations[:, :2].ravel()], device=model.device)
                if model.config.pixels:
                    pooled.append(model.relation.pool_boxes(maps, boxes).half().cpu())
                    regions = union_boxes(boxes[::2], boxes[1::2])
                    unions.append(model.relation.features.pool_union_boxes(maps, regions).half().cpu())
                if model.task != "predcls":
                    logits.append(model.classify_boxes(maps, boxes, view.image.size).cpu())
        self.triplets, self.directions = np.concatenate(triplets), np.concatenate(directions)
        self.pooled, self.unions, self.logits = (
            torch.cat(parts) if parts else None for parts in (pooled, unions, logits)
        )

    def lookup(self, predicates: Indices, keys: Indices) -> Lookup:
        """Return an index of the donors that have one of `predicates`. `keys` has shape (D,)."""
        donors = np.flatnonzero(np.isin(self.triplets[:, 2], predicates))
        return Lookup(donors, keys[donors], self.directions[donors])


@dataclass(frozen=True, kw_only=True)
class BlendedBatch(Batch):
    """A batch after augmentation.

    Attributes:
        donor_labels: (n,) the predicate of each pair's donor, which is half of the pair's target. A pair
            without a donor has its own label here.
        original: the objects before augmentation.
        blended: the indices of the objects that were blended.
    """

    donor_labels: Tensor
    original: ObjectBatch
    blended: Tensor


class Cfa(Method, name="cfa"):
    """Training on batches that CFA has augmented.

    Validation is augmented too, and weights each image by its number of repeats. So the validation loss
    measures the same thing as the training loss.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        counts = setup.predicate_counts().numpy()
        self.repeat_factors = np.sqrt(_REPEAT_THRESHOLD * counts.sum() / counts.clip(min=1)) * (counts > 0)
        self.train_scenes = [scene for scene in setup.train for _ in range(self._repeats(scene))]
        self.num_classes = setup.examples.model.config.num_classes
        self.clusters = cluster_classes(setup.train, self.num_classes)
        body, tail = body_and_tail(counts)
        self.bank = bank = Bank(setup, np.concatenate([body, tail]))
        classes, predicates = bank.triplets[:, :2], bank.triplets[:, 2]
        self.tail, self.body = (bank.lookup(group, self._pair_keys(classes)) for group in (tail, body))
        self.similar = [bank.lookup(tail, self._role_keys(classes, predicates, role)) for role in (0, 1)]

    def batch(self, examples: Sequence[Example], generator: np.random.Generator) -> BlendedBatch | None:
        if (batch := super().batch(examples, generator)) is None:
            return None
        objects = batch.objects
        assert objects.labels is not None
        pairs, labels, weights = (
            tensor.cpu().numpy() for tensor in (batch.pairs, batch.labels, batch.weights)
        )
        images = objects.images.cpu().numpy()[pairs[:, 0]]
        image_repeats = np.array([self._repeats(example.view.scene) for example in examples])
        is_dropped = thin(images, labels, self.repeat_factors[labels] / image_repeats[images], generator)
        # A dropped relation is also an unrelated pair.
        rows = np.concatenate([np.arange(len(pairs)), np.flatnonzero(is_dropped)])
        is_copy = np.arange(len(rows)) >= len(pairs)
        pairs, weights, repeats = pairs[rows], weights[rows], image_repeats[images[rows]]
        labels, is_dropped = labels[rows] * ~is_copy, is_dropped[rows] & ~is_copy

        classes, directions = (
            objects.labels.cpu().numpy()[pairs],
            _directions(objects.boxes.cpu().numpy(), pairs),
        )
        keys, donors = self._pair_keys(classes), np.full(len(pairs), -1)
        for lookup, is_eligible in ((self.tail, is_dropped | (labels == 0)), (self.body, is_dropped)):
            rows = np.flatnonzero(is_eligible & (donors < 0))
            donors[rows] = lookup.draw(keys[rows], directions[rows], generator)
        weights[is_dropped & (donors < 0)] = 0
        if not self.training:
            weights *= repeats / image_repeats.mean()
        mixed = np.flatnonzero(donors >= 0)
        donor_labels = labels.copy()
        donor_labels[mixed] = self.bank.triplets[donors[mixed], 2]

        stand_ins = np.full(len(objects.boxes), -1)
        for role in (1, 0):
            is_swapped = generator.random(len(pairs)) < (repeats - 1) / repeats / 2
            rows = np.flatnonzero(is_swapped & (labels > 0) & ~is_dropped)
            keys = self._role_keys(classes[rows], labels[rows], role)
            drawn = self.similar[role].draw(keys, directions[rows], generator)
            stand_ins[pairs[rows[drawn >= 0], role]] = 2 * drawn[drawn >= 0] + role

        on_device = partial(torch.as_tensor, device=objects.boxes.device)
        return BlendedBatch(
            objects=self._swap(self._blend(objects, pairs, mixed, donors[mixed]), stand_ins),
            pairs=on_device(pairs),
            labels=on_device(labels),
            weights=on_device(weights),
            donor_labels=on_device(donor_labels),
            original=objects,
            blended=on_device(np.unique(pairs[mixed])),
        )

    def loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        assert isinstance(batch, BlendedBatch)
        label_loss, donor_loss = (
            cross_entropy(outputs.logits, labels, batch.weights)
            for labels in (batch.labels, batch.donor_labels)
        )
        loss = label_loss.lerp(donor_loss, _DONOR_FRACTION)
        if (logits := outputs.context.logits) is not None:
            original = outputs.relation.encode(batch.original).logits
            assert original is not None
            assert batch.original.labels is not None
            loss = loss + functional.cross_entropy(original, batch.original.labels)
            if len(batch.blended):
                contrast = contrastive_loss(logits[batch.blended], original[batch.blended])
                loss = loss + _CONTRASTIVE_WEIGHT * contrast
        return loss

    def _repeats(self, scene: Scene) -> int:
        return int(self.repeat_factors[scene.relations[:, 2]].max(initial=1))

    def _pair_keys(self, classes: Indices) -> Indices:
        return classes[:, 0] * self.num_classes + classes[:, 1]

    def _role_keys(self, classes: Indices, predicates: Indices, role: int) -> Indices:
        """Return keys that are equal if relations differ only in the class in `role`, within one cluster."""
        kept = predicates * self.num_classes + classes[:, 1 - role]
        return kept * self.num_classes + self.clusters[classes[:, role]]

    def _blend(self, objects: ObjectBatch, pairs: Indices, mixed: Indices, donors: Indices) -> ObjectBatch:
        """Return `objects` with the visual features of the `mixed` pairs blended with those of `donors`.

        Both the features of each pair's two objects and those of its union box are blended.
        """
        if self.bank.pooled is None or self.bank.unions is None or not len(mixed):
            return objects
        chosen = torch.from_numpy(donors)
        donated = self.bank.pooled.unflatten(0, (-1, 2))[chosen].flatten(0, 1).to(objects.pooled)
        rows, unions = torch.as_tensor(mixed, device=donated.device), self.bank.unions[chosen].to(donated)
        pooled = blend_in_turn(objects.pooled, pairs[mixed].ravel(), donated)
        return replace(objects, pooled=pooled, union_blend=UnionBlend(rows, unions, _DONOR_FRACTION))

    def _swap(self, objects: ObjectBatch, stand_ins: Indices) -> ObjectBatch:
        """Replace each object by its entry of the (N,) `stand_ins`, unless that is -1. The box stays."""
        rows = np.flatnonzero(stand_ins >= 0)
        labels = torch.from_numpy(self.bank.triplets[:, :2].ravel())
        changed: dict[str, Any] = {}
        for name, donated in (("labels", labels), ("pooled", self.bank.pooled), ("logits", self.bank.logits)):
            if donated is not None and len(rows):
                changed[name] = values = getattr(objects, name).clone()
                values[rows] = donated[stand_ins[rows]].to(values)
        return replace(objects, **changed)


def thin(
    images: Indices, labels: Indices, rarities: NDArray[np.float64], generator: np.random.Generator
) -> NDArray[np.bool_]:
    """Return (n,) whether each pair is a relation that is dropped.

    For each predicate of each image, the relations that stay are drawn with replacement, and at least one
    stays. `rarities` holds the repeat factor of each pair's predicate, divided by that of its image.
    """
    related = np.flatnonzero(labels)
    groups = images[related] * (labels.max() + 1) + labels[related]
    order = related[np.argsort(groups, kind="stable")]
    _, starts, counts = np.unique(np.sort(groups), return_index=True, return_counts=True)
    drop_rates = (_DROP_RATE * (1 - rarities[order[starts]])).clip(min=0)
    draws = (counts * (1 - drop_rates)).astype(np.int64).clip(min=1)
    is_dropped = labels > 0
    is_dropped[order[starts.repeat(draws) + generator.integers(counts.repeat(draws))]] = False
    return is_dropped


def blend_in_turn(features: Tensor, rows: Indices, donated: Tensor) -> Tensor:
    """Blend `donated` into the (N, ...) `features`, and return the result.

    Each of `rows` in turn moves halfway to its row of `donated`. A row may occur several times.
    """
    order, counts = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=len(features))
    later = np.empty_like(rows)
    later[order] = counts.cumsum()[rows[order]] - 1 - np.arange(len(rows))
    kept, given = (1 - _DONOR_FRACTION) ** counts, _DONOR_FRACTION * (1 - _DONOR_FRACTION) ** later
    blended = (features.flatten(1) * features.new_tensor(kept)[:, None]).index_add(
        0,
        torch.as_tensor(rows, device=features.device),
        donated.flatten(1) * features.new_tensor(given)[:, None],
    )
    return blended.view_as(features)


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    """Return the contrastive loss of two versions of the same objects, summed over both directions.

    It is the cross-entropy of finding the other version of each row among all other rows, by cosine
    similarity.
    """
    rows = functional.normalize(torch.cat([first, second]))
    indices = torch.arange(len(rows), device=rows.device)
    cosines = (rows @ rows.T).masked_fill(indices == indices[:, None], -torch.inf)
    return 2 * functional.cross_entropy(cosines, indices.roll(len(first)))


def _directions(boxes: Boxes, pairs: Indices) -> Boxes:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return centres[pairs[:, 0]] - centres[pairs[:, 1]]
