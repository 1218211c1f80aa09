"""Seeded properties that hold for every reader."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sbg.core.errors import UserError
from sbg.datasets import fingerprint
from sbg.datasets.formats import FORMATS, recognise
from tests.datasets.strategies import graph_lists, triplets
from tests.datasets.writers import (
    CLASSES,
    PREDICATES,
    WRITERS,
    all_scenes,
    edit_h5,
    load,
    some_graphs,
    write_json,
)

every_format = pytest.mark.parametrize("name", FORMATS)
WRONG_VALUES = [None, -1, 0, 7, 10**30, 0.5, float("nan"), "", "x", "a\nb", "\0", [], [[]], {}, True]


def assert_sound(dataset):
    scenes = all_scenes(dataset)
    assert all(dataset.splits[split] for split in ("train", "val", "test"))
    assert (
        len({scene.image_id for scene in scenes}) == len({scene.file_name for scene in scenes}) == len(scenes)
    )
    for scene in scenes:
        assert ((scene.boxes >= 0) & (scene.boxes < (scene.width, scene.height) * 2)).all()
        assert set(scene.labels) <= set(range(1, len(dataset.classes)))
        assert set(scene.relations[:, 2]) <= set(range(1, len(dataset.predicates)))
        assert set(scene.relations[:, :2].flat) <= set(range(len(scene.boxes)))


def assert_sound_or_refused(folder):
    try:
        assert_sound(load(folder))
    except UserError as error:
        message = str(error)
    else:
        return
    assert message.startswith(str(folder))
    assert "\n" not in message
    assert "; " in message


def entries(node):
    """Every container in a JSON tree, with each of its keys."""
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from entries(node[key])


@every_format
@settings(max_examples=15)
@given(graphs=graph_lists())
def test_what_is_written_is_read(name, graphs):
    with TemporaryDirectory() as folder:
        WRITERS[name](Path(folder), graphs)
        assert recognise(Path(folder)) == name.replace("vg1800", "vg-h5")  # It lacks the 1,807 predicates.
        dataset = load(Path(folder), format=name)
    assert_sound(dataset)
    if name != "vg":  # It has no list of names.
        assert dataset.classes[1:5] == tuple(CLASSES)
        assert dataset.predicates[1:4] == tuple(PREDICATES)
    assert {
        Path(scene.file_name).stem: triplets(scene, dataset.classes[1:], dataset.predicates[1:])
        for scene in all_scenes(dataset)
    } == {graph.name: triplets(graph, CLASSES, PREDICATES) for graph in graphs if graph.relations}
    if name not in ("gqa", "vg"):
        assert [Path(scene.file_name).stem for scene in dataset.splits["test"]] == ["0"]


@every_format
@given(chance=st.randoms(use_true_random=True))
def test_one_wrong_entry_gives_a_sound_data_set_or_one_line(name, chance):
    with TemporaryDirectory() as folder:
        WRITERS[name](Path(folder), some_graphs(5))
        path = chance.choice(sorted(Path(folder).rglob("*.json")))
        contents = json.loads(path.read_bytes())
        container, key = chance.choice(list(entries(contents)))
        if chance.random() < 0.2:
            del container[key]
        else:
            container[key] = chance.choice(WRONG_VALUES)
        write_json(path, contents)
        assert_sound_or_refused(Path(folder))


@given(
    array=st.sampled_from(
        [
            "split",
            "labels",
            "predicates",
            "relationships",
            "boxes_1024",
            "img_to_first_box",
            "img_to_last_rel",
        ]
    ),
    position=st.integers(0, 4),
    value=st.sampled_from([-5, -1, 0, 3, 99, 2**31 - 1]),
)
def test_one_wrong_h5_value_gives_a_sound_data_set_or_one_line(array, position, value):
    def spoil(values):
        values.flat[position] = value
        return values

    with TemporaryDirectory() as folder:
        WRITERS["vg-h5"](Path(folder), some_graphs(5))
        edit_h5(Path(folder, "VG-SGG.h5"), **{array: spoil})
        assert_sound_or_refused(Path(folder))


@every_format
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_cut_file_is_named(name, kept, tmp_path):
    WRITERS[name](tmp_path, some_graphs())
    for path in sorted(tmp_path.rglob("*.*")):
        whole = path.read_bytes()
        path.write_bytes(whole[: int(kept * len(whole))])
        with pytest.raises(UserError, match=f"{path.name}: the file is cut short"):
            load(tmp_path)
        path.write_bytes(whole)


@every_format
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_in_a_folder_with_spaces_load_as_clean_ones(name, encoding, tmp_path):
    clean, saved = tmp_path / "clean", tmp_path / "my données [1]"
    for folder in (clean, saved):
        WRITERS[name](folder, some_graphs())
    for path in saved.rglob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert fingerprint(all_scenes(load(saved))) == fingerprint(all_scenes(load(clean)))
