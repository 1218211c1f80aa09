"""Formats are told by what their files hold, and two files that fit are never chosen between."""

import json
import shutil

import pytest

from sbg.core.errors import UserError
from sbg.datasets import contents, fingerprint, read_dictionary
from sbg.datasets.formats import recognise
from tests.datasets.writers import (
    CLASSES,
    PREDICATES,
    WRITERS,
    all_scenes,
    coco_contents,
    edit_h5,
    edit_json,
    load,
    some_graphs,
    write_json,
)

MAIN_FILES = {
    "coco": "test/_annotations.coco.json",
    "gqa200": "GQA_200_Test.json",
    "open-images": "annotations/vrd-test-anno.json",
    "psg": "psg.json",
    "reltr": "rel.json",
    "vg": "scene_graphs.json",
    "vg-h5": "VG-SGG.h5",
    "vrd": "annotations_test.json",
}
# Bare lists of names and of sizes, which nothing but their file names tells apart.
VRD_LISTS = ("objects.json", "predicates.json", "train_image_metadata.json", "test_image_metadata.json")


def loaded(path, **options):
    return fingerprint(all_scenes(load(path, **options)))


@pytest.mark.parametrize("name", [*MAIN_FILES, "gqa"])
def test_files_may_have_any_name_that_keeps_their_split(name, tmp_path):
    WRITERS[name](tmp_path, some_graphs())
    clean = loaded(tmp_path)
    for number, path in enumerate(sorted(tmp_path.rglob("*.*"))):
        if name != "vrd" or path.name not in VRD_LISTS:
            split = next((each for each in ("train", "val", "test") if each in path.name.lower()), "")
            path.rename(path.with_name(f"{number} {split}{path.suffix}"))
    assert (recognise(tmp_path), loaded(tmp_path)) == (name, clean)


@pytest.mark.parametrize("name", ["gqa200", "open-images", "psg", "reltr", "vg", "vg-h5"])
def test_any_file_stands_for_its_data_set(name, tmp_path):
    WRITERS[name](tmp_path, some_graphs())
    assert {loaded(path) for path in tmp_path.rglob("*.*")} == {loaded(tmp_path)}


@pytest.mark.parametrize("name", WRITERS)
def test_the_start_of_a_large_file_and_its_top_level_keys_are_enough(name, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_SAMPLED_BYTES", 2048)
    WRITERS[name](tmp_path, some_graphs(40))
    name = name.replace("vg1800", "vg-h5")  # Only its 1,807 predicates show VG-1800.
    assert recognise(tmp_path) == name
    for path in tmp_path.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True), encoding="utf-16")
    monkeypatch.setattr(json.JSONDecoder, "raw_decode", None)
    assert recognise(tmp_path) == name


@pytest.mark.parametrize("padding", [0, 5_000_000])
@pytest.mark.parametrize(
    "info",
    [
        {"thing_classes": CLASSES, "data": [], "predicate_classes": PREDICATES},
        {"filenames_all": [], "label_to_idx": {}},
        {"mean_area": float("nan")},
        'a text with "thing_classes": in it',
    ],
)
def test_keys_below_the_top_level_do_not_count_at_any_size(tmp_path, info, padding):
    file = coco_contents(some_graphs())
    file = {"info": info, "before": "x" * padding} | file | {"after": "x" * padding}
    assert recognise(write_json(tmp_path / "mine.json", file)) == "coco"


def test_a_name_does_not_outrank_the_contents(tmp_path):
    assert recognise(write_json(tmp_path / "psg.json", coco_contents(some_graphs()))) == "coco"


@pytest.mark.parametrize(("name", "file"), MAIN_FILES.items())
def test_two_files_that_fit_are_both_named(name, file, tmp_path):
    WRITERS[name](tmp_path, some_graphs())
    path = tmp_path / file
    copy = shutil.copy(path, path.with_stem(f"{path.stem}-2"))
    with pytest.raises(UserError) as error:
        load(tmp_path)
    assert path.name in str(error.value)
    assert copy.name in str(error.value)
    assert copy in load(copy).files


def test_two_formats_in_one_folder_need_a_choice(tmp_path, sbg, refused):
    for name in ("vg", "vg-h5"):
        WRITERS[name](tmp_path, some_graphs())
    command = "init", tmp_path, "--detector", "none", "--config", tmp_path / "sbg.toml"
    assert "VG-SGG.h5 (vg-h5) and scene_graphs.json (vg)" in refused(*command)
    assert f"Not read: {tmp_path / 'scene_graphs.json'}" in sbg(*command, "--format", "vg-h5")


def test_dictionaries_that_disagree_are_both_named(tmp_path):
    WRITERS["vg-h5"](tmp_path, some_graphs())
    (tmp_path / "VG-SGG.h5").rename(tmp_path / "mine.h5")
    other = shutil.copy(tmp_path / "VG-SGG-dicts.json", tmp_path / "other.json")
    assert load(tmp_path).classes[1:] == tuple(CLASSES)
    edit_json(other, lambda names: names["label_to_idx"].update(cup=9))
    with pytest.raises(
        UserError, match=r"VG-SGG-dicts\.json, other\.json; rename the right one to mine-dicts"
    ):
        load(tmp_path)


def test_vg1800_is_told_by_its_predicates_and_found_beside_vg150(tmp_path):
    WRITERS["vg-h5"](tmp_path, some_graphs())
    WRITERS["vg1800"](tmp_path / "1000", some_graphs())
    assert tmp_path / "1000/VG.h5" in load(tmp_path, format="vg1800").files
    edit_h5(tmp_path / "VG-SGG.h5", predicates=lambda rows: rows + 1804)
    assert recognise(tmp_path) == "vg1800"


@pytest.mark.parametrize("records", [[{"image": "a.jpg", "boxes": [[1, 2, 3, 4]] * 9}] * 99, {"a": {}}, []])
def test_an_unknown_file_is_not_quoted(records, tmp_path):
    path = write_json(tmp_path / "train.json", records)
    for named in (path, tmp_path):
        with pytest.raises(UserError, match="no annotations in a known format"):
            load(named)
    with pytest.raises(UserError) as error:
        load(path, format="coco")
    assert len(str(error.value)) < len(str(path)) + 150


def test_a_file_that_was_cut_since_init_is_named(tmp_path):
    path = write_json(tmp_path / "mine.json", coco_contents(some_graphs()))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match=r"mine\.json: the file is cut short"):
        load(tmp_path, format="coco")


def test_open_images_names_are_a_dictionary(tmp_path):
    WRITERS["open-images"](tmp_path, some_graphs())
    names = read_dictionary(tmp_path / "annotations/categories_dict.json")
    assert [list(each[1:]) for each in names] == [CLASSES, PREDICATES]
