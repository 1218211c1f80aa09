import json

import pytest

from sbg.datasets import fingerprint, load_dataset, read_dictionary
from sbg.init import init_project
from sbg.settings import load_settings
from tests.datasets.writers import (
    PREDICATES,
    WRITERS,
    all_scenes,
    coco_contents,
    some_graphs,
    write_images,
    write_json,
)
from tests.models.checkpoint.random_checkpoints import RELATION, write_run


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with an unsplit data set in `my data`."""
    folder = tmp_path / "project"
    write_json(folder / "my data/annotations.json", coco_contents(some_graphs(20)))
    write_images(folder / "my data", some_graphs(20))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def checkpoint(project):
    """For SGCls and the data set's 4 classes and 3 predicates, beside its config."""
    return write_run(project, "vctree", "sgcls", classes=5, predicates=4)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_summary_the_settings_and_the_saved_split(project, sbg):
    data = files(project / "my data")
    printed = " ".join(sbg("init", "my data").split())
    assert "(coco): 4 classes, 3 predicates train 12 images 24 relations" in printed
    assert "by predicate on 16 66.7% ###" in printed
    settings = load_settings()
    assert (settings.model.preset, settings.data.flip) == ("small", False)
    assert settings.cache == str(project / "cache.zarr")
    assert [len(names) for names in json.loads(settings.data.splits.read_bytes()).values()] == [12, 2, 6]
    assert files(project / "my data") == data


def test_from_python_with_paths_as_strings(project):
    names = [f"{graph.name}.jpg" for graph in some_graphs(20)]
    write_json(project / "own.json", {"train": names[:15], "val": names[15:17], "test": names[17:]})
    data = "my data/annotations.json"
    settings, dataset = init_project(
        data, "b.toml", splits="own.json", images="my data", dictionary=data, cache=project / "c.zarr"
    )
    assert (settings.data.splits, settings.data.images) == (project / "own.json", project / "my data")
    assert (settings.model.dictionary, settings.cache) == (project / data, str(project / "c.zarr"))
    assert repr(dataset) == "<Dataset: 4 classes, 3 predicates; 15 train, 2 val, 3 test images>"


def test_a_project_can_be_moved(project, sbg):
    sbg("init", "my data")
    before = fingerprint(all_scenes(load_dataset(load_settings().data)))
    moved = project.rename(project.with_name("moved here"))
    scenes = all_scenes(load_dataset(load_settings(moved / "sbg.toml").data))
    assert fingerprint(scenes) == before
    assert all(scene.image_path.is_file() for scene in scenes)


def test_configs_live_side_by_side(project, sbg):
    sbg("init", "my data")
    assert "sbg train-detector --config b.toml" in sbg(
        "init", "my data", "--config", "b.toml", "--task", "sgdet"
    )
    both = load_settings(), load_settings("b.toml")
    assert len({path for s in both for path in (s.cache, s.results, s.model.weights, s.data.splits)}) == 8


def test_nothing_of_the_user_is_replaced(project, sbg, refused):
    (project / "sbg.toml").write_text("# mine\n")
    (project / "sbg-splits.json").write_text("mine")
    before = files(project)
    assert "--force" in refused("init", "my data")
    assert files(project) == before
    sbg("init", "my data", "--force")
    assert (project / "sbg.toml").read_text().startswith("# mine\n")
    assert (project / "sbg-splits.json").read_text() == "mine"
    assert load_settings().data.splits == project / "sbg-splits-2.json"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no such data set"),
        (["my data/100.jpg"], "no annotations in a known format"),
        (["my data", "--images", "nowhere"], "no such folder of images"),
        (["my data", "--images", "."], "is missing (20 of 20 image files are missing)"),
        (["my data", "--splits", "nowhere.json"], "nowhere.json: no such file"),
        (["my data", "--detector", "none", "--task", "sgdet"], "sees no pixels"),
        (["my data", "--detector", "maskrcnn-benchmark"], "--checkpoint"),
        (["my data", "--checkpoint", "nowhere.pth"], "nowhere.pth: no such file"),
    ],
)
def test_a_mistake_leaves_nothing_behind(project, refused, arguments, message):
    before = files(project)
    assert message in refused("init", *arguments)
    assert files(project) == before


def test_data_without_image_files_is_told_to_do_without_a_detector(project, sbg, refused):
    graphs = some_graphs()
    graphs[4].relations *= 2
    WRITERS["vg-h5"](project / "h5", graphs)
    assert "--detector none" in refused("init", "h5")
    assert " 2  relations repeat another relation" in sbg("init", "h5", "--detector", "none")


def test_a_public_vocabulary_is_flipped(project, sbg):
    WRITERS["gqa"](project / "gqa", some_graphs())
    sbg("init", "gqa", "--detector", "none")
    assert load_settings().data.flip


def test_a_dictionary_alone_is_told_what_it_lacks(project, refused):
    write_json(project / "names/VG-SGG-dicts.json", {"label_to_idx": {}, "predicate_to_idx": {}})
    assert "put VG-SGG.h5, image_data.json" in refused("init", "names")


def test_a_checkpoint_gives_the_model_and_the_task(checkpoint, sbg):
    assert "train-sgg" not in sbg("init", "my data", "--checkpoint", checkpoint)
    settings = load_settings()
    assert (settings.detector.kind, settings.model.name, settings.model.task) == (
        "maskrcnn-benchmark",
        "vctree",
        "sgcls",
    )
    assert read_dictionary(settings.model.dictionary)[1][1:] == tuple(PREDICATES)


def test_what_conflicts_with_a_checkpoint_is_refused(checkpoint, project, refused):
    start = "init", "my data", "--checkpoint", checkpoint
    assert "trained for sgcls, not sgdet" in refused(*start, "--task", "sgdet")
    assert "holds a vctree model, not motif" in refused(*start, "--model", "motif")
    names = write_json(project / "names.json", {"label_to_idx": {"cup": 1}, "predicate_to_idx": {"on": 1}})
    assert "class 1 is 'cup' where the data set has 'window'" in refused(*start, "--dictionary", names)
    other = write_run(project / "other")
    assert "6 classes and the data set has 4" in refused("init", "my data", "--checkpoint", other)


def test_a_detector_only_checkpoint_becomes_the_detectors_weights(project, sbg):
    path = write_run(project, drop=RELATION, classes=5)
    sbg("init", "my data", "--checkpoint", path, "--model", "motif", "--task", "sgdet")
    settings = load_settings()
    assert (settings.detector.weights, settings.model.checkpoint, settings.model.name) == (
        path,
        None,
        "motif",
    )
