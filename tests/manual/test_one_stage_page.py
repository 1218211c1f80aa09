"""The code of docs/guides/one-stage.md, run as it stands on made-up outputs of RelTR's and EGTR's shapes."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import one_hot
from torchvision.ops import box_convert, box_iou

from tests.manual.pages import code_blocks

QUERIES, CLASSES, PREDICATES, OBJECTS, RELATIONS = 200, 150, 50, 8, 12
SIZE = torch.tensor([333, 500])  # Height first, as in both.


class Loader(list):
    def __init__(self, batches, predicates):
        super().__init__(batches)
        categories = {number: {"name": f"class {number}"} for number in range(1, CLASSES + 1)}
        self.dataset = SimpleNamespace(coco=SimpleNamespace(cats=categories), rel_categories=predicates)


class Replay(torch.nn.Linear):
    """A model whose pixels are the numbers of the outputs that it returns."""

    def __init__(self, outputs):
        super().__init__(1, 1)
        self.outputs = outputs

    def forward(self, pixel_values, **options):
        chosen = [self.outputs[number] for number in pixel_values]
        return {name: torch.stack([each[name] for each in chosen]) for name in chosen[0]}


def ground_truth(number):
    """The fields that both targets share, then classes and relations whose predicates count from 0."""
    boxes = torch.cat([0.25 + 0.5 * torch.rand(OBJECTS, 2), 0.1 + 0.3 * torch.rand(OBJECTS, 2)], dim=1)
    pairs = (1 - torch.eye(OBJECTS)).nonzero()[torch.randperm(OBJECTS * (OBJECTS - 1))[:RELATIONS]]
    predicates = (PREDICATES * torch.rand(RELATIONS, 1) ** 2).long()
    shared = {"image_id": torch.tensor([number]), "orig_size": SIZE, "boxes": boxes}
    return shared, torch.randint(CLASSES, (OBJECTS,)), torch.cat([pairs, predicates], dim=1)


def noisy_logits(columns, width):
    return torch.randn(*columns.shape, width) + 7 * torch.rand(*columns.shape, 1) * one_hot(columns, width)


def noisy_boxes(boxes):
    return boxes * (1 + 0.06 * torch.randn_like(boxes))


def reltr_image(number):
    target, labels, relations = ground_truth(number)
    target |= {"labels": labels + 1, "rel_annotations": relations + torch.tensor([0, 0, 1])}
    aimed = target["rel_annotations"][torch.randint(RELATIONS, (QUERIES,))]
    outputs = {"rel_logits": noisy_logits(aimed[:, 2], PREDICATES + 2)}
    for role, rows in (("sub", aimed[:, 0]), ("obj", aimed[:, 1])):
        outputs[f"{role}_logits"] = noisy_logits(target["labels"][rows], CLASSES + 2)
        outputs[f"{role}_boxes"] = noisy_boxes(target["boxes"][rows])
    for name in ("rel_logits", "sub_logits", "obj_logits"):
        outputs[name][:, -1] += 12 * torch.rand(QUERIES)
    return outputs, target


def egtr_image(number):
    target, labels, relations = ground_truth(number)
    table = torch.zeros(QUERIES, QUERIES, PREDICATES)
    table[*relations.T] = 1
    rows = torch.randint(OBJECTS, (QUERIES,))
    outputs = {
        "logits": noisy_logits(labels[rows], CLASSES),
        "pred_boxes": noisy_boxes(target["boxes"][rows]),
        "pred_rel": (torch.randn_like(table) + 2.5 * table[rows][:, rows] - 3).sigmoid(),
        "pred_connectivity": torch.rand(QUERIES, QUERIES, 1),
    }
    return outputs, target | {"class_labels": labels, "rel": table}


def write(model, images, split, cache):
    """Run the page's recipe for `model` on `images`, two to a batch."""
    names = {}
    for block in code_blocks("docs/guides/one-stage.md", "python"):
        exec(block, names)
    outputs, targets = zip(*images, strict=True)
    batches = [(rows, [targets[row] for row in rows]) for rows in torch.arange(len(images)).split(2)]
    predicates = [f"predicate {number}" for number in range(PREDICATES)]
    if model == "reltr":
        predicates = ["__background__", *predicates]
    else:
        batches = [{"pixel_values": rows, "pixel_mask": rows, "labels": labels} for rows, labels in batches]
    names[f"write_{model}"](Replay(outputs), Loader(batches, predicates), split, cache)


def reltr_ranking(outputs, target):
    """The ground truth's classes and relations, and (subject, object, predicate) best first."""
    triplets = []
    for query in range(QUERIES):
        score, column = outputs["rel_logits"][query, 1:-1].softmax(dim=0).max(dim=0)
        objects = []
        for role in ("sub", "obj"):
            own_score, label = outputs[f"{role}_logits"][query].softmax(dim=0)[:-1].max(dim=0)
            score = score * own_score
            objects.append((label, outputs[f"{role}_boxes"][query]))
        triplets.append((score, *objects, column + 1))
    triplets.sort(key=lambda triplet: -float(triplet[0]))
    return target["labels"], target["rel_annotations"], [triplet[1:] for triplet in triplets]


def egtr_ranking(outputs, target):
    scores, labels = outputs["logits"].softmax(dim=1).max(dim=1)
    best, predicates = (outputs["pred_rel"] * outputs["pred_connectivity"]).max(dim=2)
    order = (best * scores.outer(scores)).fill_diagonal_(0).flatten().topk(100).indices
    objects = list(zip(labels, outputs["pred_boxes"], strict=True))
    pairs = [divmod(index, QUERIES) for index in order.tolist()]
    triplets = [(objects[one], objects[other], predicates[one, other]) for one, other in pairs]
    return target["class_labels"], target["rel"].nonzero(), triplets


def plain_recalls(ranking, images, k):
    """R@k and mR@k in percent."""

    def corners(box):
        return box_convert(box[None], "cxcywh", "xyxy") * SIZE.flip(0).repeat(2) + torch.tensor([0, 0, 1, 1])

    def matches(found, label, box):
        return found[0] == label and box_iou(corners(found[1]), corners(box)) >= 0.5

    recalls, by_predicate = [], defaultdict(list)
    for outputs, target in images:
        labels, relations, triplets = ranking(outputs, target)
        hits = defaultdict(list)
        for *pair, predicate in relations.tolist():
            is_hit = any(
                all(matches(triplet[end], labels[row], target["boxes"][row]) for end, row in enumerate(pair))
                for triplet in triplets[:k]
                if triplet[2] == predicate
            )
            hits[predicate].append(is_hit)
        recalls.append(sum(map(sum, hits.values())) / len(relations))
        for predicate, flags in hits.items():
            by_predicate[predicate].append(np.mean(flags))
    return 100 * np.mean(recalls), 100 * sum(map(np.mean, by_predicate.values())) / PREDICATES


@pytest.mark.parametrize(
    ("model", "make_image", "ranking"),
    [("reltr", reltr_image, reltr_ranking), ("egtr", egtr_image, egtr_ranking)],
)
def test_a_recipes_cache_scores_as_its_model_does(tmp_path, monkeypatch, sbg, model, make_image, ranking):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    for split in ("train", "val", "test"):
        images = [make_image(number) for number in range(3)]
        write(model, images, split, "cache.zarr")
    sbg("train-bgan", "--cache", "cache.zarr", "--iterations", 2)
    sbg("eval", "--cache", "cache.zarr", "--no-report")

    table = pd.read_csv("results/summary.csv", index_col="method")
    assert "sbg-balanced" in table.index
    for k in (50, 100):
        expected = plain_recalls(ranking, images, k)
        assert 10 < expected[0] < 100
        assert table.loc["none", [f"R@{k}", f"mR@{k}"]].tolist() == pytest.approx(expected, abs=0.01)
