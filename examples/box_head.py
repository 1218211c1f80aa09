"""Correct a detector's box head with the trainer that corrects relation models (the paper's Table 9).

python examples/box_head.py [sbg.toml]

The settings need a torchvision detector from `sbg train-detector`. Without them, this trains one on drawn
scenes in which three of the six classes are rare. The tail is the rarer half of the classes.
"""

import json
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import sbg
from sbg.cache_schema.matching import match_detections
from sbg.datasets import load_dataset, read_image
from sbg.datasets.synthetic import write_scenes
from sbg.models.detectors.build import build_detector
from sbg.models.model import rescale
from sbg.settings import DataSettings, DetectorSettings, Settings
from sbg.train_detector import Found, average_precision, train_detector

# The fraction of the training scenes with this class that is kept.
RARE = {"tree": 0.1, "house": 0.05, "bird": 0.025}
PROPOSALS_AN_IMAGE = 64


def long_tailed_project(folder):
    data = DataSettings(path=write_scenes(folder / "scenes", train=1000))
    dataset, chance = load_dataset(data), random.Random(0)

    def is_kept(scene):
        return chance.random() < min(RARE.get(dataset.classes[label], 1) for label in scene.labels)

    splits = dataset.splits | {"train": filter(is_kept, dataset.splits["train"])}
    names = {split: [scene.file_name for scene in scenes] for split, scenes in splits.items()}
    (folder / "splits.json").write_text(json.dumps(names))
    settings = Settings(data=data, detector=DetectorSettings(backbone="tiny"))
    settings = settings.override("data", splits=folder / "splits.json")
    return settings.override("detector", weights=train_detector(settings, out=folder / "d.safetensors").path)


def look(detector, scene):
    """A scene's preprocessed image, and its best proposals with the box head's features, logits and boxes."""
    image = detector.prepare(read_image(scene), (scene.width, scene.height))
    maps = detector.feature_maps(image.pixels[None])
    proposals = detector.propose(maps, image.size)[:PROPOSALS_AN_IMAGE]
    features = detector.box_features(maps, proposals)
    return image, proposals, features, *detector.predict(features, proposals, image.size)


def examples(detector, scenes):
    """Logits, features and labels of proposals. One that covers no true box by half is background."""
    rows = []
    for scene in filter(lambda scene: len(scene.boxes), scenes):
        image, proposals, features, logits, _ = look(detector, scene)
        gt_boxes = rescale(torch.tensor(scene.boxes), image.original_size, image.size)
        labels, _ = match_detections(proposals.numpy(), gt_boxes.numpy(), scene.labels)
        rows.append((logits, features, torch.from_numpy(labels)))
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def main(settings):
    dataset = load_dataset(settings.data, keep_unrelated=True)
    detector = build_detector(settings, dataset.classes)
    train, val, test = (dataset.splits[split] for split in ("train", "val", "test"))
    generator = sbg.train_classifier_correction(
        *examples(detector, train), validation=examples(detector, val), has_background=True
    ).cpu()

    counts = np.bincount(np.concatenate([scene.labels for scene in train]), minlength=len(dataset.classes))
    found = defaultdict(list)
    for scene in test:
        image, _, features, logits, boxes_per_class = look(detector, scene)
        background, foreground = logits.softmax(dim=1).tensor_split([1], dim=1)
        # The control: one correction for all proposals, which favours a class as much as it is rare.
        balanced = (logits[:, 1:] - torch.tensor(counts[1:]).clamp(min=1).log()).softmax(dim=1)
        methods = {
            "box head": foreground,
            "reweighted": balanced * (1 - background),
            "generator": generator(logits, features).detach(),
        }
        for name, scores in methods.items():
            corrected = torch.cat([background, scores], dim=1).log()
            detections = detector.config.selection.detections(corrected, boxes_per_class)
            found[name].append(Found.from_detections(detections, image))

    print(f"Training boxes of each class: {sorted(counts[1:].tolist(), reverse=True)}")
    for name, detections in found.items():
        scores = average_precision(test, detections)
        tail = sorted(scores.by_class, key=counts.__getitem__)[: max(len(scores.by_class) // 2, 1)]
        print(
            f"{name:>10}: mAP {scores.mean:.1f}, tail mAP {np.mean([scores.by_class[c] for c in tail]):.1f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sbg.load_settings(sys.argv[1]) if sys.argv[1:] else long_tailed_project(Path(scratch)))
