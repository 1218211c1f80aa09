"""Each method's loss or relabelling, against a slow loop or a worked example."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sbg.datasets import Scene
from sbg.train_sgg.counts import Counts
from sbg.train_sgg.debias import cfa
from sbg.train_sgg.debias.cogtree import TreeLoss, build_tree, class_balanced_weights
from sbg.train_sgg.debias.fgpl import Lattice
from sbg.train_sgg.debias.gcl import classifier_widths, collaborative_loss, sampling_rates
from sbg.train_sgg.debias.ietrans import Transfer
from sbg.train_sgg.examples import Examples
from sbg.train_sgg.method import Setup
from sbg.train_sgg.recipe import choose_training
from tests.train_sgg.runs import untrained


def weighted_batch(predicates):
    """Logits, labels and whole weights, and the rows of logits and labels that those weights stand for."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.cat([torch.randint(predicates, (14,), generator=generator), torch.zeros(4).long()])
    weights = torch.where(labels > 0, 1, 5)
    logits = 2 * torch.randn(len(labels), predicates + 1, generator=generator)
    rows = torch.arange(len(labels)).repeat_interleave(weights)
    return (logits, labels, weights.float()), list(
        zip(logits[rows].tolist(), labels[rows].tolist(), strict=True)
    )


def slow_cross_entropy(logits, label):
    return math.log(sum(map(math.exp, logits))) - logits[label]


def image(name, labels, relations, boxes=None):
    boxes = boxes or [[20 * index, 0, 20 * index + 9, 9] for index in range(len(labels))]
    return SimpleNamespace(
        scene=SimpleNamespace(image_id=name),
        boxes=np.array(boxes, dtype=np.float32),
        labels=np.array(labels),
        relations=np.array(relations, dtype=np.int64).reshape(-1, 3),
    )


def test_ietrans_moves_the_likeliest_general_relations_and_labels_overlapping_pairs():
    man, horse, cup, on, riding = 1, 2, 3, 1, 2
    # `on` also serves another class pair, so `riding` attracts man and horse more.
    triplets = [[man * 4 + horse, on]] * 4 + [[man * 4 + horse, riding]] + [[cup * 4 + man, on]] * 4
    transfer = Transfer(np.array(triplets), num_classes=4)

    def relabel(images, fit):
        predictions = [
            (view, pairs := transfer.choose_pairs(view), torch.tensor([[5, 1 - p, p]] * len(pairs)).log())
            for view, p in images
        ]
        return [relations.tolist() for relations in transfer.relabel(predictions, fit).values()]

    def rider(predicate, probability):
        return image(f"{predicate} {probability}", [man, horse], [0, 1, predicate]), probability

    train = [rider(on, 0.1), rider(on, 0.4), rider(on, 0.2), rider(on, 0.3), rider(riding, 0.45)]
    assert [rows[0][2] for rows in relabel(train, fit=True)] == [on, riding, on, riding, riding]
    assert [rows[0][2] for rows in relabel([rider(on, 0.25), rider(on, 0.35)], fit=False)] == [on, riding]

    boxes = [[0, 0, 9, 9], [5, 5, 14, 14], [50, 50, 59, 59]]
    unrelated = [(image(str(p), [man, horse, horse], [], boxes), p) for p in (0.6, 0.4)]
    assert relabel(unrelated, fit=False) == [[[0, 1, riding]], []]


@pytest.mark.parametrize("predicates", [3, 8])
def test_fgpl_equals_a_loop_over_unweighted_pairs(predicates):
    confusions = torch.randint(9, (predicates + 1,) * 2, generator=torch.Generator().manual_seed(1))
    confusions[[0, -1]] = confusions[:, 0] = 0
    batch, rows = weighted_batch(predicates)
    counts = Counter(label for _, label in rows)

    category = entity = balance = 0
    for logits, label in rows:
        taken_for = [1] + [0] * predicates if label == 0 else confusions[label].tolist()
        total = 0
        for other, logit in enumerate(logits):
            ratio = counts[other] / counts[label]
            is_correlated = taken_for[other] > 0.9 * (taken_for[label] + 1e-4 * sum(taken_for))
            weight = (
                (ratio**2 if is_correlated else 1) if ratio >= 1 else (1 if is_correlated else ratio**1.5)
            )
            total += math.log2(1 + weight) * math.exp(logit)
        category += (math.log(total) - logits[label]) / len(rows)
        hard = sorted(range(predicates + 1), key=lambda other: -taken_for[other])[:5]
        for other in hard:
            entity += max(0, logits[other] - logits[label] + 0.6) * counts[other] / counts[label] / len(hard)
            balance += counts[other] / counts[label]

    assert Lattice(confusions)(*batch).item() == pytest.approx(category + 0.1 * entity / balance, rel=1e-5)


def test_cogtree_groups_predicates_under_what_they_are_taken_for():
    confusions = torch.zeros(9, 9, dtype=torch.long)
    taken_for = {1: {1: 9}, 2: {1: 5, 2: 1}, 3: {3: 5, 1: 2, 4: 1}, 4: {4: 9}, 5: {4: 3, 1: 1}, 6: {6: 2}}
    for predicate, row in (taken_for | {7: {2: 3, 1: 1}}).items():
        confusions[predicate, list(row)] = torch.tensor(list(row.values()))
    assert build_tree(confusions) == [[1, [2, 3, 7]], [4, 5], 6]
    assert build_tree(confusions[:3, :3]) == [1, 2]
    assert build_tree(torch.diag(torch.tensor([0, 4, 2, 1]))) == [1, 2, 3]


def test_cogtree_equals_a_loop_over_its_nodes():
    counts = [900, 500, 40, 30, 200, 7, 3, 2, 0]
    balanced = [count and 0.001 / (1 - 0.999**count) for count in counts]
    # Each node's height and the leaves of its children.
    nodes = [(4, [[1, 2, 3, 7], [4, 5], [6]]), (3, [[1], [2, 3, 7]]), (2, [[4], [5]]), (2, [[2], [3], [7]])]
    batch, rows = weighted_batch(8)

    by_width = {2: [], 3: []}
    for height, children in nodes:
        losses, weights = [], []
        for logits, label in rows:
            for index, leaves in enumerate(children):
                if label in leaves:
                    means = [np.mean([logits[leaf] for leaf in child]) for child in children]
                    losses.append(slow_cross_entropy(means, index))
                    weights.append(np.mean([balanced[leaf] for leaf in leaves]))
        if losses:
            by_width[len(children)].append(
                (np.average(losses, weights=weights) * (1 + height / 10), len(losses))
            )
    related = sum(label > 0 for _, label in rows)
    expected = sum(
        np.mean([loss for loss, _ in own]) * sum(visits for _, visits in own) / (related * len(nodes) / 2)
        for own in by_width.values()
    )

    loss = TreeLoss([[1, [2, 3, 7]], [4, 5], 6], class_balanced_weights(torch.tensor(counts)))
    assert loss(*batch).item() == pytest.approx(expected, rel=1e-5)


def test_gcl_groups_and_thins_by_count():
    counts = [8000, 2000, 1000, 300, 240, 2, 0]
    assert classifier_widths(counts) == [3, 5, 8]
    assert classifier_widths([700, 20, 1]) == [4]
    expected = [
        [5000 / 8000, 1, 1, 1, 1, 1, 1],
        [1500 / 8000, 1500 / 2000, 1, 1, 1, 1, 1],
        [650 / 8000, 650 / 2000, 650 / 1000, 1, 1, 1, 0],
    ]
    torch.testing.assert_close(sampling_rates(torch.tensor(counts), [3, 5, 8])[:, 1:], torch.tensor(expected))


def test_gcl_equals_a_loop_over_its_classifiers():
    widths, generator = [3, 5, 8], torch.Generator().manual_seed(0)
    ranks, members = torch.arange(16) % 8, torch.randint(3, (3, 16), generator=generator)
    logits = [torch.randn(16, width, generator=generator) for width in widths]

    expected = 0
    for index, width in enumerate(widths):
        losses = []
        for row, rank in enumerate(ranks.tolist()):
            own = logits[index][row]
            loss = slow_cross_entropy(own.tolist(), rank if rank < width else 0)
            for earlier in range(index):
                teacher, student = logits[earlier][row, 1:].softmax(0), own[1 : widths[earlier]].softmax(0)
                divergence = (teacher * (teacher / student).log()).sum().item()
                loss += divergence * (1 if 0 < rank < widths[earlier] else 0.1)
            losses += [loss] * members[index, row].item()
        expected += np.mean(losses)

    assert collaborative_loss(logits, ranks, members.float()).item() == pytest.approx(expected, rel=1e-5)


def test_cfa_splits_the_predicates_that_have_relations():
    assert [own.tolist() for own in cfa.body_and_tail(np.array([0, 5, 0, 90, 20]))] == [[4], [1]]
    assert [len(own) for own in cfa.body_and_tail(np.arange(51))] == [21, 22]


def test_cfa_blends_in_turn():
    features, rows, donated = torch.randn(4, 2, 3), np.array([2, 0, 2, 2, 0]), torch.randn(5, 2, 3)
    expected = features.clone()
    for row, donor in zip(rows, donated, strict=True):
        expected[row] = (expected[row] + donor) / 2
    torch.testing.assert_close(cfa.blend_in_turn(features, rows, donated), expected)


def test_cfa_contrasts_each_object_with_its_twin():
    rows = torch.randn(6, 5)
    expected = 0
    for index, row in enumerate(rows):
        others = [other for other in range(6) if other != index]
        cosines = [torch.cosine_similarity(row, rows[other], dim=0).item() for other in others]
        expected += slow_cross_entropy(cosines, others.index((index + 3) % 6)) / 3
    assert cfa.contrastive_loss(rows[:3], rows[3:]).item() == pytest.approx(expected, rel=1e-5)


def test_cfa_augments_a_worked_example(settings):
    man, horse, pony, cup, on, near, riding = 1, 2, 3, 4, 1, 2, 3

    def scene(name, labels, relations, heights):
        boxes = np.array([[0, top, 9, top + 9] for top in heights], dtype=np.float32)
        return Scene(name, name, 100, 100, boxes, np.array(labels), np.array(relations))

    train = [
        scene("horse", [man, horse], [[0, 1, riding]], [0, 20]),
        scene("pony", [man, pony], [[0, 1, riding]], [0, 20]),
        # The man is above one horse and below the other.
        scene("herd", [man, horse, horse, cup], [[3, 0, on]] * 300 + [[3, 1, near]] * 9, [40, 60, 20, 0]),
    ]
    settings = settings.override("detector", kind="none")
    examples = Examples(untrained(settings)[0])
    counts, training = Counts.of(train, 7, 12, as_reference=False), choose_training(settings, len(train))
    method = cfa.Cfa(Setup(training_settings=training, counts=counts, examples=examples, train=train, val=[]))

    # The square root of 0.07 · 311 / 2 is 3.3.
    assert Counter(each.image_id for each in method.train_scenes) == {"horse": 3, "pony": 3, "herd": 1}
    generator = np.random.default_rng(0)
    herd = method.batch(examples.of(examples.views(train[2:])), generator)
    is_blended = herd.donor_labels != herd.labels
    assert (herd.pairs[is_blended].tolist(), herd.donor_labels[is_blended].tolist()) == ([[0, 1]], [riding])

    rider = examples.of(examples.views(train[:1]))
    mounts = Counter(method.batch(rider, generator).objects.labels[1].item() for _ in range(300))
    # A third of the time it is swapped, for either donor.
    assert mounts.keys() == {horse, pony}
    assert mounts[pony] / 300 == pytest.approx(1 / 6, abs=0.06)


def test_cfa_thins_common_predicates_but_keeps_one_of_each():
    images, labels = np.array([0] * 12 + [1]), np.array([1] * 10 + [2, 0, 1])
    is_dropped = cfa.thin(images, labels, np.where(labels == 1, 0.1, 1), np.random.default_rng(0))
    assert 1 <= (~is_dropped[:10]).sum() <= 3
    assert not is_dropped[10:].any()


def test_cfa_clusters_classes_that_share_their_relations():
    def scene(subject, target, predicate):
        return SimpleNamespace(
            labels=np.array([subject, target]), relations=np.array([[0, 1, predicate]]), boxes=[0, 0]
        )

    scenes = [scene(1, mount, 1) for mount in range(2, 7)] + [scene(7, food, 2) for food in range(8, 13)]
    assert cfa.cluster_classes(scenes, 14).tolist() == [0] + [1] * 6 + [7] * 6 + [13]
