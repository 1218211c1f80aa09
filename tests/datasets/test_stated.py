"""What a file states is read, and a name that leaves its split open is refused."""

import h5py
import pytest

from sbg.core.errors import UserError
from sbg.datasets import read_dictionary
from tests.datasets import writers
from tests.datasets.writers import (
    HEIGHT,
    WIDTH,
    WRITERS,
    coco_contents,
    edit_json,
    graphs_of,
    load,
    some_graphs,
    write_json,
)

FILES = {"train": slice(0, 12), "val": slice(12, 15), "test": slice(15, 20)}


def write_splits(folder, **names):
    for split, name in names.items():
        write_json(folder / name, coco_contents(some_graphs(20)[FILES[split]]))
    return folder


def sizes(dataset):
    return [len(scenes) for scenes in dataset.splits.values()]


@pytest.mark.parametrize("name", ["train_no_val.json", "train_val.json", "trainWithoutTest.json"])
def test_a_name_with_two_splits_is_refused_until_a_split_file_settles_it(tmp_path, name):
    data = write_splits(tmp_path / "data", train=name, test="test.json")
    with pytest.raises(UserError, match=f"{name}: the name mentions both train and"):
        load(data)
    assert sum(sizes(load(data / name))) == 12
    if "val" in name:
        chosen = {"train": ["100.jpg"], "val": ["101.jpg"], "test": ["115.jpg"]}
        assert sizes(load(data, splits=write_json(tmp_path / "chosen.json", chosen))) == [1, 1, 1]


@pytest.mark.parametrize(
    "pattern", ["dev_{}.json", "test-{}.json", "{0}_{0}.json", "interval_{}_latest.json"]
)
def test_other_words_in_every_name_do_not_count(tmp_path, pattern):
    write_splits(tmp_path, **{split: pattern.format(split) for split in FILES})
    assert sizes(load(tmp_path)) == [12, 3, 5]


def test_a_given_test_split_is_never_pooled_with_another(tmp_path):
    with pytest.raises(UserError, match="no train split"):
        load(write_splits(tmp_path, val="val.json", test="test.json"))


@pytest.mark.parametrize("name", ["coco", "psg", "vrd", "open-images", "reltr", "vg-h5", "gqa200"])
@pytest.mark.parametrize("predicates", [["on", "of", "unrelated"], ["none", "on", "of"], ["on", "of", "N/A"]])
def test_an_annotated_predicate_is_real_whatever_it_is_called(tmp_path, monkeypatch, name, predicates):
    monkeypatch.setattr(writers, "PREDICATES", predicates)
    WRITERS[name](tmp_path, some_graphs())
    dataset = load(tmp_path)
    assert list(dataset.predicates[1:]) == predicates
    assert sum(len(scene.relations) for scenes in dataset.splits.values() for scene in scenes) == 20


def test_none_is_the_background_if_it_is_unused_or_has_id_0(tmp_path):
    file = write_json(tmp_path / "mine.json", coco_contents(some_graphs()))
    clean = load(file).predicates
    edit_json(file, lambda contents: contents["rel_categories"].append({"id": 4, "name": "none"}))
    assert load(file).predicates == read_dictionary(file)[1] == clean
    edit_json(file, lambda contents: contents["rel_categories"][3].update(id=0))
    edit_json(file, lambda contents: contents["rel_annotations"][0].update(predicate_id=0))
    assert (
        load(file).repairs["relations were dropped, because their predicate 'none' means the background"] == 1
    )
    assert load(file, first_predicate=0).predicates[1] == "none"


def test_bare_predicates_may_begin_with_a_real_none(tmp_path):
    contents = coco_contents(some_graphs()) | {"rel_categories": ["none", "on", "of"]}
    assert load(write_json(tmp_path / "mine.json", contents)).predicates[1:] == ("none", "on", "of")


def test_each_coco_box_is_read_in_the_mode_that_it_states(tmp_path):
    def restate(contents):
        for number, entry in enumerate(contents["annotations"]):
            x, y, w, h = entry["bbox"]
            fractions = [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT]
            ways = [
                (0, [x, y, x + w, y + h]),
                ("BoxMode.XYWH_ABS", [x, y, w, h]),
                (3, fractions),
                (None, [x, y, w, h]),
            ]
            entry["bbox_mode"], entry["bbox"] = ways[number % 4]

    file = write_json(tmp_path / "mine.json", coco_contents(some_graphs()))
    clean = graphs_of(load(file))
    assert graphs_of(load(edit_json(file, restate))) == clean
    with pytest.raises(UserError, match=r"annotations\[0\]\.bbox_mode is 4"):
        load(edit_json(file, lambda contents: contents["annotations"][0].update(bbox_mode=4)))


def test_psg_boxes_are_read_in_the_mode_that_they_state(tmp_path):
    def restate(contents):
        for entry in (entry for image in contents["data"] for entry in image["annotations"]):
            x1, y1, x2, y2 = entry["bbox"]
            entry.update(bbox=[x1, y1, x2 - x1, y2 - y1], bbox_mode=1)

    WRITERS["psg"](tmp_path, some_graphs())
    clean = graphs_of(load(tmp_path))
    edit_json(tmp_path / "psg.json", restate)
    assert graphs_of(load(tmp_path)) == clean


def test_any_array_of_boxes_gives_its_scale(tmp_path):
    WRITERS["vg-h5"](tmp_path, some_graphs())
    clean = graphs_of(load(tmp_path))
    with h5py.File(tmp_path / "VG-SGG.h5", "a") as file:
        file["boxes_3072"], file["boxes_100"] = file["boxes_1024"][:] * 3, file["boxes_1024"][:] // 10
        del file["boxes_1024"]
    assert graphs_of(load(tmp_path)) == clean


def test_object_ids_with_several_boxes_are_counted(tmp_path):
    def repeat_two_objects(records):
        objects = records[0]["objects"]
        objects += [objects[0] | {"w": 7}, objects[0] | {"w": 8}, objects[1]]

    WRITERS["vg"](tmp_path, some_graphs())
    clean = graphs_of(load(tmp_path))
    edit_json(tmp_path / "scene_graphs.json", repeat_two_objects)
    assert graphs_of(dataset := load(tmp_path)) == clean
    assert dataset.repairs["object ids have several boxes, so sbg uses the first box"] == 1


def test_a_nan_in_a_list_of_images_matters_only_in_a_field_that_is_read(tmp_path):
    WRITERS["vg"](tmp_path, some_graphs())
    clean, file = graphs_of(load(tmp_path)), tmp_path / "scene_graphs.json"
    for position in (4, 0):
        edit_json(file, lambda records, at=position: records[at]["objects"][0].update(area=float("nan")))
        assert graphs_of(load(tmp_path)) == clean
    edit_json(file, lambda records: records[0]["objects"][0].update(x=float("nan")))
    with pytest.raises(UserError, match=r"\[0\]\.objects\[0\]\.x is nan"):
        load(tmp_path)
