"""Visual Genome's own JSON, and its wrong sizes in every layout."""

import shutil
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sbg import load_settings
from sbg.core.errors import UserError
from sbg.datasets import check_images, fingerprint, load_dataset
from sbg.datasets.formats import vg_images
from sbg.project.check import changed_data
from sbg.project.lineages import record
from sbg.project.project import Project
from sbg.project.stages import MODEL
from tests.datasets.strategies import graph_lists, triplets
from tests.datasets.writers import (
    CLASSES,
    HEIGHT,
    PREDICATES,
    WIDTH,
    WRITERS,
    all_scenes,
    edit_json,
    load,
    some_graphs,
    write_images,
    write_vg,
)


def named(dataset, image_id):
    (scene,) = (scene for scene in all_scenes(dataset) if scene.image_id == image_id)
    return [(s[-1], p, o[-1]) for s, p, o in triplets(scene, dataset.classes[1:], dataset.predicates[1:])]


@settings(max_examples=20)
@given(graph_lists(), st.integers(2, 4), st.integers(1, 3), st.booleans())
def test_the_most_frequent_names_are_kept(graphs, classes, predicates, in_two_files):
    def most_frequent(names, count):
        return sorted(name for name, _ in Counter(sorted(names)).most_common(count))

    kept_classes = most_frequent([CLASSES[label - 1] for each in graphs for label in each.labels], classes)
    kept = most_frequent([PREDICATES[p - 1] for each in graphs for *_, p in each.relations], predicates)
    wanted = {
        graph.name: rows
        for graph in graphs
        if (
            rows := [
                (s, p, o)
                for s, p, o in triplets(graph, CLASSES, PREDICATES)
                if p in kept and {s[-1], o[-1]} <= set(kept_classes)
            ]
        )
    }
    with TemporaryDirectory() as folder:
        write_vg(Path(folder), graphs, in_two_files)
        if len(wanted) < 3:
            with pytest.raises(UserError, match=r"too few|is empty"):
                load(Path(folder), top_classes=classes, top_predicates=predicates)
            return
        dataset = load(Path(folder), top_classes=classes, top_predicates=predicates)
    assert (list(dataset.classes[1:]), list(dataset.predicates[1:])) == (kept_classes, kept)
    assert {scene.image_id: triplets(scene, kept_classes, kept) for scene in all_scenes(dataset)} == wanted


def test_names_are_tidied_and_a_box_takes_its_most_frequent(tmp_path):
    def retype(records):
        records[0]["objects"][0]["names"] = ["pane", " Window. "]
        records[0]["objects"].append(records[0]["objects"][0] | {"object_id": 1, "names": []})
        records[0]["relationships"][0]["predicate"] = "O\N{FULLWIDTH LATIN CAPITAL LETTER N}\n"
        records[0]["relationships"].append({"predicate": "on", "subject_id": 10, "object_id": 77})

    write_vg(tmp_path, some_graphs())
    clean = named(load(tmp_path), "100")
    edit_json(tmp_path / "scene_graphs.json", retype)
    dataset = load(tmp_path)
    assert named(dataset, "100") == clean
    assert dataset.repairs["relations were dropped, because their image lacks their subject or object"] == 1


def test_relationships_add_objects_and_follow_merged_ids(tmp_path):
    def merge(records):
        records[0]["objects"][0] |= {"object_id": 5, "merged_object_ids": [10]}
        del records[1]["objects"][2]

    def one_name(records):
        for end in (link[key] for link in records[1]["relationships"] for key in ("subject", "object")):
            (end["name"],) = end.pop("names")

    write_vg(tmp_path, some_graphs(), in_two_files=True)
    clean = fingerprint(all_scenes(load(tmp_path)))
    edit_json(tmp_path / "objects.json", merge)
    edit_json(tmp_path / "relationships.json", one_name)
    assert fingerprint(all_scenes(load(tmp_path))) == clean
    (tmp_path / "objects.json").unlink()
    assert fingerprint(all_scenes(load(tmp_path))) == clean


def test_counts_and_aliases_are_saved_and_shape_the_lineage(tmp_path, monkeypatch, sbg, refused):
    monkeypatch.chdir(tmp_path)
    write_vg(Path("data"), some_graphs())
    Path("data/object_alias.txt").write_text('person,Man\n\n"plant";tree\n', "utf-8-sig", newline="\r\n")
    aliases = Path("data/relationship_alias.txt")
    aliases.write_text("on,of\n")
    start = "init", "data", "--detector", "none"
    printed = sbg(*start, "--class-aliases", "data/object_alias.txt", "--top-predicates", 2)
    assert "relationship_alias.txt; pass it to --class-aliases or --predicate-aliases" in printed
    saved = load_settings()
    assert load_dataset(saved.data).classes[1:] == ("person", "plant", "shirt", "window")

    lineage = record(Project(saved), MODEL)
    assert changed_data(Project(saved), lineage) is None
    changes = {"top_classes": 3, "top_predicates": 3, "class_aliases": aliases, "predicate_aliases": aliases}
    for entry, value in (changes | {"image_sizes": {f"{100 + n}.jpg": (999, 64) for n in range(10)}}).items():
        assert "changed" in changed_data(Project(saved.override("data", **{entry: value})), lineage)

    aliases.write_text("on\nof\n")
    assert "no line has two names" in refused(*start, "--force", "--predicate-aliases", aliases)
    WRITERS["psg"](Path("other"), some_graphs())
    assert "but this data set has the format psg" in refused("init", "other", "--force", "--top-classes", 3)


def test_the_whole_data_set_is_split_as_vg150(tmp_path, monkeypatch):
    graphs = some_graphs(11)
    graphs[1].name = "1592"
    write_vg(tmp_path, graphs)
    monkeypatch.setattr(vg_images, "INTACT_IMAGES", 10)
    monkeypatch.setattr(vg_images, "VALIDATION_IMAGES", 2)
    ids = [[int(scene.image_id) for scene in own] for own in load(tmp_path).splits.values()]
    assert ids == [[103, 104, 105, 106, 107], [100, 102], [108, 109, 110]]


@pytest.mark.parametrize("name", ["vg-h5", "vg1800", "vg", "reltr"])
def test_a_wrong_size_is_corrected_once_and_for_all(name, tmp_path, monkeypatch, sbg):
    monkeypatch.chdir(tmp_path)
    WRITERS[name](Path("data"), some_graphs())
    write_images(images := Path("data/images" if name == "reltr" else "data/VG_100K"), some_graphs())
    clean = fingerprint(all_scenes(load(Path("data"))))
    if name == "reltr":
        edit_json(Path("data/test.json"), lambda file: file["images"][1].update(width=800, height=600))
    else:
        edit_json(Path("data/image_data.json"), lambda records: records[1].update(width=800, height=600))
    assert fingerprint(all_scenes(load(Path("data")))) == clean
    assert " 1  images are listed with a wrong size" in sbg("init", "data", "--backbone", "tiny")
    assert load_settings().data.image_sizes == {"101.jpg": (WIDTH, HEIGHT)}
    shutil.rmtree(images)
    assert fingerprint(all_scenes(load_dataset(load_settings().data))) == clean


@pytest.mark.parametrize(("folder", "wrong"), [("images", 1), ("VG_100K", 10)])
def test_another_data_set_or_resized_images_are_still_refused(folder, wrong, tmp_path):
    WRITERS["vg-h5"](tmp_path, some_graphs())
    write_images(tmp_path / folder, some_graphs())
    edit_json(
        tmp_path / "image_data.json", lambda records: [each.update(height=80) for each in records[:wrong]]
    )
    with pytest.raises(UserError, match="is annotated as 1024×80"):
        check_images(all_scenes(load(tmp_path)))
