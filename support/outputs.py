"""Seeded model outputs with long-tailed predicates, look-alike boxes and repeated rows."""

from dataclasses import replace

import numpy as np
import torch

from sbg.cache_schema import Cache, Header, make_record
from sbg.cache_schema.header import BACKGROUND
from sbg.corrections import Correction
from sbg.importing.writer import CacheWriter
from sbg.pairs import Pairs

BASELINE_ROWS = ["none", "logit-adjust", "logit-adjust@1", "dlfe", "dlfe@val", "reweight", "reweight@val"]


def make_header(task="predcls", classes=4, predicates=12, model="toy", **options):
    names = (
        [f"predicate {index}" for index in range(1, predicates + 1)]
        if type(predicates) is int
        else predicates
    )
    kinds = [f"class {index}" for index in range(1, classes + 1)] if type(classes) is int else classes
    return Header(
        model=model, task=task, classes=(BACKGROUND, *kinds), predicates=(BACKGROUND, *names), **options
    )


def draw_image(header, image_id, boxes, detections=None, skill=3.0):
    """The arguments of `make_record`. The ground truth depends on `image_id` and `boxes` alone."""
    rng = np.random.default_rng(image_id)
    classes, predicates = len(header.classes) - 1, header.num_predicates
    corners = rng.integers(0, 40, (boxes, 2)) * 10
    gt_boxes = np.hstack([corners, corners + rng.integers(4, 30, (boxes, 2)) * 10])
    gt_labels = rng.integers(1, classes + 1, boxes)
    if boxes > 3:
        gt_boxes[1], gt_labels[1] = gt_boxes[0] + 5, gt_labels[0]
    frequencies = np.arange(1, predicates + 1) ** -1.5
    frequencies /= frequencies.sum()
    count = rng.integers(0, boxes + 3) if boxes > 1 else 0
    subjects = rng.integers(0, boxes or 1, count)
    partners = (subjects + rng.integers(1, max(boxes, 2), count)) % (boxes or 1)
    rows = np.column_stack([subjects, partners, rng.choice(predicates, count, p=frequencies) + 1])
    rows = np.vstack([rows, rows[: rng.integers(0, 2)]])
    image = {"image_id": image_id, "size": (700, 700), "gt_boxes": gt_boxes, "gt_labels": gt_labels}

    sources = np.arange(boxes)
    if header.task == "sgdet":
        sources = rng.integers(0, boxes or 1, (detections or rng.integers(0, 2 * boxes + 1)) if boxes else 0)
        image["boxes"] = gt_boxes[sources] + rng.integers(-19, 20, (len(sources), 4))
    if header.task != "predcls":
        guesses = rng.integers(1, classes + 1, len(sources))
        image["labels"] = np.where(rng.random(len(sources)) < 0.8, gt_labels[sources], guesses)
        image["scores"] = rng.integers(2, 9, len(sources)) / 8
    pairs = np.argwhere(~np.eye(len(sources), dtype=bool))
    logits = rng.standard_normal((len(pairs), predicates + 1), dtype=np.float32) + np.log(
        np.append(4, frequencies)
    )
    for subject, partner, predicate in rows:
        logits[(sources[pairs] == (subject, partner)).all(axis=1), predicate] += skill
    return image | {"gt_relations": rows, "pairs": pairs, "logits": logits[:, not header.has_background :]}


def draw_images(header, count, first_id=0, **options):
    """Images of 0 to 14 boxes."""
    return [
        draw_image(header, index, index * 7 % 15, **options) for index in range(first_id, first_id + count)
    ]


def as_records(header, images):
    return [make_record(header, **image) for image in images]


def probabilities(header, record):
    pairs = Pairs(
        torch.from_numpy(record.logits), score_kind=header.score_kind, has_background=header.has_background
    )
    return pairs.probabilities.numpy()


def keep_best(header, image, count):
    """The image with its best pairs only, and the bound on the others."""
    (record,) = as_records(header, [image])
    triplets = probabilities(header, record) * record.object_scores[record.pairs].prod(axis=1, keepdims=True)
    order = np.argsort(-triplets.max(axis=1), kind="stable")
    kept = np.sort(order[:count])
    bounds = triplets[order[count:]].max(axis=0, initial=0)
    return image | {"pairs": record.pairs[kept], "logits": record.logits[kept], "dropped_bounds": bounds}


def write_split(path, header, split, images):
    facts = header.model_dump(
        include={"task", "classes", "predicates", "model", "score_kind", "has_background"}
    )
    with CacheWriter(path, split=split, **facts) as writer:
        for image in images:
            writer.add(**image)
    return Cache(path)


def write_cache(path, header, splits=("train", "val", "test"), count=30, **options):
    for split in splits:
        first_id = {"test": 0, "val": 1000, "train": 2000}[split]
        write_split(path, header, split, draw_images(header, count, first_id, **options))
    return Cache(path)


def with_rows(results, change):
    """The results with `change(scores)` for each row. It may rename the row, or return None to drop it."""
    records = []
    for record, scores in zip(results.records, results.scores, strict=True):
        if (changed := change(scores)) is not None:
            name = {} if changed.method == scores.method else {"name": changed.method}
            records.append(
                record.model_copy(update={"scores": changed, "key": record.key.model_copy(update=name)})
            )
    return replace(results, records=records)


class Sharpened(Correction):
    """A correction from outside sbg that needs no fit."""

    is_fitted = True
    curve_strengths = (0, 0.5, 1, 2, 4)
    remarks = ("kept its starting point",)
    history = ({"iteration": 0, "loss": 2.0, "val A": 30.0}, {"iteration": 9, "loss": 1.0})

    def __init__(self, header, method="own", seed=0, strength=1.0):
        self.header, self.method, self.seed, self.strength = header, method, seed, strength

    def score(self, pairs: Pairs):
        lift = torch.arange(1, self.header.num_predicates + 1) ** (self.strength * (1 + self.seed / 4))
        return pairs.probabilities * lift


def as_dictionaries(task, records):
    """The predictions and the targets of `SceneGraphRecall.update`, with the types that a model gives."""

    def tensors(record, **names):
        given = {key: torch.from_numpy(getattr(record, name)) for key, name in names.items()}
        return {key: each if each.is_floating_point() else each.long() for key, each in given.items()}

    objects = {"predcls": (), "sgcls": ("labels", "scores"), "sgdet": ("labels", "scores", "boxes")}[task]
    predicted = {"pairs": "pairs", "logits": "logits"} | {key: f"object_{key}" for key in objects}
    annotated = {key: f"gt_{key}" for key in ("boxes", "labels", "relations")}
    return [tensors(each, **predicted) for each in records], [tensors(each, **annotated) for each in records]
