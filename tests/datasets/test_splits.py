import re
from collections import Counter

import pytest

from sbg.core.errors import UserError
from tests.datasets.writers import coco_contents, distinct_graphs, load, some_graphs, write_coco, write_json


def names(dataset):
    return {
        split: sorted(scene.file_name for scene in scenes if len(scene.relations))
        for split, scenes in dataset.splits.items()
    }


def unsplit(folder, graphs):
    return write_json(folder / "all.json", coco_contents(graphs))


def test_a_seeded_split_is_stratified_and_leaves_each_predicate_in_train(tmp_path):
    graphs = distinct_graphs(200)
    for number, graph in enumerate(graphs):
        graph.relations = [(0, 1, 3 if number == 0 else 2 if number <= 20 else 1)]
    splits = load(unsplit(tmp_path, graphs)).splits
    counts = {split: Counter(scene.relations[0, 2] for scene in scenes) for split, scenes in splits.items()}
    assert counts == {"train": {1: 105, 2: 12, 3: 1}, "val": {1: 20, 2: 2}, "test": {1: 54, 2: 6}}


def test_a_seeded_split_depends_on_neither_file_order_nor_unrelated_images(tmp_path):
    graphs = distinct_graphs(30)
    for graph in graphs[:5]:
        graph.relations = []
    expected = names(load(unsplit(tmp_path, graphs[5:])))
    assert names(load(unsplit(tmp_path, graphs[::-1]))) == expected
    whole = load(unsplit(tmp_path, graphs), keep_unrelated=True)
    assert names(whole) == expected
    assert len(whole.splits["train"]) == len(expected["train"]) + 5


def test_three_images_are_the_fewest(tmp_path):
    assert list(map(len, load(unsplit(tmp_path, some_graphs(3))).splits.values())) == [1, 1, 1]
    with pytest.raises(UserError, match="too few"):
        load(unsplit(tmp_path, some_graphs(2)))


def test_a_split_file_replaces_the_data_sets_own(tmp_path):
    write_coco(tmp_path, some_graphs())
    chosen = {"train": ["100.jpg", "test\\101.jpg", "100.jpg"], "val": ["train/104.jpg"], "test": [6]}
    assert names(load(tmp_path, splits=write_json(tmp_path / "split.json", chosen))) == {
        "train": ["test/100.jpg", "test/101.jpg"],
        "val": ["train/104.jpg"],
        "test": ["train/109.jpg"],
    }


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"train": ["100.jpg"], "test": ["100.jpg"]}, "test[0] names '100.jpg', which is also in train"),
        ({"train": ["100.jpg", "nope.jpg"]}, "train[1] names 'nope.jpg', which is not in the annotations"),
        ({"train": [0]}, "train[0] names '0', which matches 2 images"),
        ({"train": ["100.jpg"], "val": [], "test": ["101.jpg"]}, "the val split is empty"),
        ({"test": ["100.jpg"]}, "`train` is missing"),
        ({"train": ["100.jpg"], "tset": []}, "tset is 'tset'"),
        (["100.jpg"], "the top level is ['100.jpg']"),
    ],
)
def test_a_wrong_split_file_is_named(tmp_path, chosen, message):
    write_coco(tmp_path, some_graphs())
    path = write_json(tmp_path / "split.json", chosen)
    with pytest.raises(UserError, match=re.escape(f"{path}: {message}")):
        load(tmp_path, splits=path)
