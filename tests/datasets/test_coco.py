import re
import shutil

import pytest

from sbg.core import limits
from sbg.core.errors import UserError
from sbg.datasets import fingerprint, read_dictionary
from tests.datasets.writers import (
    CLASSES,
    PREDICATES,
    all_scenes,
    coco_contents,
    edit_json,
    load,
    some_graphs,
    write_coco,
    write_images,
    write_json,
)

ID_KEYS = {
    "images": ["id"],
    "annotations": ["id", "image_id", "category_id"],
    "rel_annotations": ["image_id", "subject_id", "object_id", "predicate_id"],
    "categories": ["id"],
    "rel_categories": ["id"],
}


@pytest.fixture
def file(tmp_path):
    return write_json(tmp_path / "mine.json", coco_contents(some_graphs()))


def graphs_of(dataset):
    return {
        split: [(s.file_name, s.boxes.tolist(), s.labels.tolist(), s.relations.tolist()) for s in scenes]
        for split, scenes in dataset.splits.items()
    }


@pytest.mark.parametrize(
    "rewrite",
    [str, float, lambda key: 7 * key + 2, lambda key: key - 1, lambda key: f"id{key + 8}"],
    ids=["strings", "floats", "gaps", "a real class with id 0", "words"],
)
def test_any_ids_give_the_same_data(file, rewrite):
    def renumber(contents):
        for table, keys in ID_KEYS.items():
            for record in contents[table]:
                record.update({key: rewrite(record[key]) for key in keys})
        contents["categories"].reverse()

    clean = load(file)
    dataset = load(edit_json(file, renumber))
    assert (dataset.classes, dataset.predicates) == (clean.classes, clean.predicates)
    assert graphs_of(dataset) == graphs_of(clean)


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c["categories"].append({"id": 0, "name": "Background"}),
        lambda c: c["rel_categories"].append({"id": 0, "name": "no relation"}),
        lambda c: c["categories"].append({"id": 0, "name": "window"}),
        lambda c: c.update(rel_categories=PREDICATES),
        lambda c: c.update(rel_categories=["__background__", *PREDICATES]),
        lambda c: c["annotations"][0].update(image_id="0", bbox=["0", "2.0", 20, 28]),
        lambda c: c["annotations"][0].update(bbox=[20, 30, -20, -28]),
        lambda c: c["categories"][0].update(name=" window\r\n\0"),
    ],
)
def test_other_spellings_give_the_same_data(file, change):
    clean = load(file)
    dataset = load(edit_json(file, change))
    assert (dataset.classes, dataset.predicates) == (clean.classes, clean.predicates)
    assert fingerprint(all_scenes(dataset)) == fingerprint(all_scenes(clean))


def test_names_in_other_scripts_stay_as_they_are(file):
    names = ["窗", "رجل", "рубашка", "=1+1"]
    edit_json(file, lambda c: c.update(categories=[{"id": k, "name": n} for k, n in enumerate(names, 1)]))
    assert load(file).classes[1:] == read_dictionary(file)[0][1:] == tuple(names)


@pytest.mark.parametrize(
    ("table", "key", "value", "message"),
    [
        ("annotations", "image_id", 99, "annotations[2] has the unknown image_id '99'"),
        ("annotations", "category_id", 9, "annotations[2] has the unknown category_id '9'"),
        ("annotations", "id", 1, "annotations[2] repeats the id '1'"),
        ("annotations", "bbox", [1, 2, 3], "annotations[2].bbox[3] is missing"),
        ("annotations", "bbox", [1, 2, 3, float("nan")], "annotations[2].bbox[3] is nan"),
        ("rel_annotations", "subject_id", 1, "rel_annotations[2] has the unknown subject_id '1'"),
        ("rel_annotations", "predicate_id", 0, "rel_annotations[2] has the unknown predicate_id '0'"),
        ("images", "id", 0, "images[2] repeats the id '0'"),
        ("images", "width", 0, "images[2].width is 0"),
        ("images", "height", 300_000, "image '102.jpg' is over the limit of 250,000,000 pixels"),
        ("images", "file_name", "100.jpg", "image '100.jpg' is listed twice"),
        ("categories", "id", 1, "the classes 'window' and 'shirt' share the id '1'"),
    ],
)
def test_a_wrong_record_is_named(file, table, key, value, message):
    edit_json(file, lambda contents: contents[table][2].update({key: value}))
    with pytest.raises(UserError, match=re.escape(f"{file}: {message}")):
        load(file)


def test_plain_coco_is_told_what_it_lacks(file):
    with pytest.raises(UserError, match="rel_annotations is missing"):
        load(edit_json(file, lambda contents: contents.pop("rel_annotations")))


def test_boxes_in_fractions_are_refused(file):
    edit_json(file, lambda c: [entry.update(bbox=[0.1, 0.2, 0.5, 0.5]) for entry in c["annotations"]])
    with pytest.raises(UserError, match="write boxes in pixels"):
        load(file)


@pytest.mark.parametrize(
    ("table", "limit", "record"),
    [
        ("annotations", limits.MAX_BOXES_PER_IMAGE, {"image_id": 0, "category_id": 1, "bbox": [0, 0, 5, 5]}),
        ("categories", limits.MAX_CLASSES, {}),
        ("rel_categories", limits.MAX_PREDICATES, {}),
    ],
)
def test_limits(file, table, limit, record):
    edit_json(
        file, lambda c: c[table].extend({"id": 100 + k, "name": f"n{k}"} | record for k in range(limit))
    )
    with pytest.raises(UserError, match=f"over the limit of {limit:,}"):
        load(file)


def test_split_files_may_number_their_categories_differently(tmp_path):
    def reverse(contents):
        for entry in contents["categories"]:
            entry["id"] = 5 - entry["id"]
        for entry in contents["annotations"]:
            entry["category_id"] = 5 - entry["category_id"]

    write_coco(tmp_path, some_graphs())
    clean = load(tmp_path)
    edit_json(tmp_path / "test/_annotations.coco.json", reverse)
    assert graphs_of(load(tmp_path)) == graphs_of(clean)
    assert clean.classes[1:] == tuple(CLASSES)


def test_a_folder_copied_to_another_split_does_not_leak(tmp_path):
    write_coco(tmp_path, some_graphs())
    shutil.copytree(tmp_path / "test", tmp_path / "valid")
    dataset = load(tmp_path)
    assert dataset.seeded_splits == ("val",)
    assert all(scene.file_name.startswith("train/") for scene in dataset.splits["val"])


def test_folders_may_reuse_names_for_different_images(tmp_path):
    graphs = some_graphs()
    graphs[0].name = graphs[5].name
    write_coco(tmp_path, graphs)
    for split in ("train", "test"):
        write_images(tmp_path / split, graphs)
    files = {scene.image_path for scene in all_scenes(load(tmp_path))}
    assert {tmp_path / "train/105.jpg", tmp_path / "test/105.jpg"} <= files


def test_a_file_for_each_split_with_val_serving_as_test(tmp_path):
    graphs = some_graphs()
    write_json(tmp_path / "annotations_train.json", coco_contents(graphs[3:]))
    write_json(tmp_path / "annotations_val.json", coco_contents(graphs[:3]))
    write_images(tmp_path / "images/val", graphs[:3])
    assert [scene.image_path for scene in load(tmp_path).splits["test"]] == [
        tmp_path / f"images/val/{number}.jpg" for number in (100, 101, 102)
    ]


def test_a_folder_of_several_files_asks_which(file):
    assert len(all_scenes(load(file.parent))) == 10
    shutil.copy(file, file.with_name("old.json"))
    with pytest.raises(UserError, match=r"mine\.json, old\.json; give the right file"):
        load(file.parent)
