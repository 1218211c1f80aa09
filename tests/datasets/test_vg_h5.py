import re

import numpy as np
import pytest

from sbg.core.errors import UserError
from sbg.datasets import check_images, fingerprint
from sbg.datasets.formats import vg_images
from tests.datasets.writers import (
    Graph,
    all_scenes,
    edit_h5,
    edit_json,
    load,
    some_graphs,
    write_images,
    write_vg_h5,
)


@pytest.fixture
def folder(tmp_path):
    write_vg_h5(tmp_path, some_graphs())
    return tmp_path


def ids(scenes):
    return [int(scene.image_id) for scene in scenes]


def test_integer_boxes_are_truncated_then_scaled_by_the_longer_side(folder):
    edit_h5(
        folder / "VG-SGG.h5", boxes_1024=lambda boxes: np.vstack([[100, 50, 21, 10], [2, 3, 5, 7], boxes[2:]])
    )
    edit_json(folder / "image_data.json", lambda records: records[0].update(width=300, height=512))
    assert (load(folder).splits["test"][0].boxes[:2] * 2).tolist() == [[89, 45, 110, 55], [0, 0, 5, 7]]


def test_other_writers_files_load_alike(folder):
    clean = fingerprint(all_scenes(load(folder)))
    edit_h5(
        folder / "VG-SGG.h5",
        boxes_1024=lambda boxes: boxes.astype(np.float32),
        predicates=np.ravel,
        labels=lambda labels: labels.astype(np.uint8),
        split=lambda flags: flags.astype(np.int8),
    )
    edit_json(
        folder / "image_data.json", lambda records: [r.update(image_id=str(r["image_id"])) for r in records]
    )
    assert fingerprint(all_scenes(load(folder / "VG-SGG.h5"))) == clean


def test_visual_genomes_rules(tmp_path, monkeypatch):
    graphs = some_graphs()
    graphs[3] = Graph("103", "train", [], [], [])
    write_vg_h5(tmp_path, graphs)
    edit_json(
        tmp_path / "image_data.json", lambda records: records.insert(1, records[0] | {"image_id": 1592})
    )
    monkeypatch.setattr(vg_images, "INTACT_IMAGES", len(graphs))
    monkeypatch.setattr(vg_images, "VALIDATION_IMAGES", 2)
    splits = load(tmp_path).splits
    assert [ids(splits[split]) for split in splits] == [[106, 107, 108, 109], [104, 105], [100, 101, 102]]


def test_another_data_set_keeps_its_image_1592(tmp_path):
    graphs = some_graphs()
    graphs[0].name = "1592"
    write_vg_h5(tmp_path, graphs)
    dataset = load(tmp_path)
    assert ids(dataset.splits["test"]) == [1592, 101, 102]
    assert dataset.seeded_splits == ("val",)


def test_vg1800_has_its_own_val_and_merges_exact_duplicates(tmp_path):
    graphs = some_graphs()
    graphs[0].relations = [(1, 2, 3), (0, 1, 1), (1, 2, 3), (1, 2, 2)]
    graphs[9].split = "val"
    write_vg_h5(tmp_path / "1000", graphs, "VG")
    (tmp_path / "1000/image_data.json").rename(tmp_path / "image_data.json")
    for path in (tmp_path, tmp_path / "1000"):
        splits = load(path, format="vg1800").splits
        assert ids(splits["val"]) == [109]
        assert splits["test"][0].relations.tolist() == [[1, 2, 3], [0, 1, 1], [1, 2, 2]]


@pytest.mark.parametrize("homes", [("VG_100K", "VG_100K"), ("VG_100K", "VG_100K_2"), ("images", "images")])
def test_images_in_one_folder_or_two(folder, homes):
    write_images(folder / homes[0], some_graphs()[:4])
    write_images(folder / homes[1], some_graphs()[4:])
    scenes = all_scenes(load(folder))
    check_images(scenes)
    assert {scene.image_path.parent.name for scene in scenes} == set(homes)


def test_image_name_gives_the_file(folder):
    edit_json(folder / "image_data.json", lambda records: records[0].update(image_name="2317"))
    assert load(folder).splits["test"][0].file_name == "2317.jpg"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": None}, "the array `labels` is missing"),
        ({"labels": lambda labels: labels + 1}, "`labels`[5] is the unknown id 5"),
        ({"predicates": lambda rows: rows[1:]}, "`predicates` is int64 of shape (19, 1)"),
        (
            {"relationships": lambda pair_indices: pair_indices + 1},
            "image '100.jpg' refers to the unknown box 3",
        ),
        (
            {"img_to_last_box": lambda last: last + 1},
            "give image 9 the rows 27 to 30, which is not a valid range in an array of 30 rows",
        ),
        ({"boxes_1024": lambda boxes: boxes * np.nan}, "`boxes_1024`[0] is not a finite number"),
    ],
)
def test_a_wrong_array_is_named(folder, changes, message):
    edit_h5(folder / "VG-SGG.h5", **changes)
    with pytest.raises(UserError, match=re.escape(message)):
        load(folder)


def test_a_shorter_image_list_is_refused_and_never_shifted(folder):
    edit_json(folder / "image_data.json", lambda records: records.pop(2))
    with pytest.raises(UserError, match=r"lists 9 images, but VG-SGG\.h5 has 10 images;"):
        load(folder)
