from collections import Counter, defaultdict

import numpy as np
import pytest

from sbg.datasets import fingerprint, read_image
from sbg.datasets.synthetic import write_scenes
from tests.datasets.writers import load


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return load(write_scenes(tmp_path_factory.mktemp("scenes"), train=200, val=5, test=5))


def test_scenes_are_clean_and_their_objects_large(dataset):
    assert not dataset.repairs
    for scene in dataset.splits["train"]:
        assert 3 <= len(scene.boxes) <= 7
        assert (scene.boxes[:, 2:] - scene.boxes[:, :2]).min() >= 20


def test_classes_give_the_coarse_predicate_and_union_pixels_usually_the_fine_one(dataset):
    by_classes, by_pixels = defaultdict(Counter), defaultdict(Counter)
    for scene in dataset.splits["train"]:
        image = read_image(scene)
        for subject, target, predicate in scene.relations:
            boxes = scene.boxes[[subject, target]]
            union = np.asarray(image.crop((*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0))))
            patches = [(union == colour).all(axis=2).sum() > 100 for colour in [(255, 225, 0), (0, 235, 255)]]
            classes = tuple(scene.labels[[subject, target]])
            by_classes[classes][dataset.predicates[predicate]] += 1
            by_pixels[*classes, *patches][dataset.predicates[predicate]] += 1
    totals = sum(by_classes.values(), Counter())
    without, with_pixels = (
        sum(max(counts.values()) for counts in groups.values()) / totals.total()
        for groups in (by_classes, by_pixels)
    )
    assert without + 0.08 < with_pixels < 0.9
    assert [name for name, _ in totals.most_common(2)] == ["on", "near"]
    assert len(totals) == 11
    assert max(totals.values()) > 15 * min(totals.values())


def test_the_seed_decides(dataset, tmp_path):
    for seed, is_same in ((0, True), (1, False)):
        scenes = load(write_scenes(tmp_path / str(seed), train=5, val=1, test=1, seed=seed)).splits["train"]
        assert (fingerprint(scenes) == fingerprint(dataset.splits["train"][:5])) == is_same
