"""Scene-Graph-Benchmark checkpoints, with no settings file and no data set."""

import json
import shutil
import sys
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from sbg import UserError
from sbg.predict import load_predictor
from support.settings import edit_settings
from tests.datasets.writers import coco_contents, some_graphs, write_images, write_json
from tests.models.checkpoint.plain_network import run_network
from tests.models.checkpoint.random_checkpoints import HEAD, config_entries, random_state, write_run

IMAGE = Image.fromarray(np.random.default_rng(1).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(
    (90, 70)
)
GIVEN = {"boxes": [[5.0, 5, 40, 30], [20, 25, 80, 60], [50, 8, 85, 40]], "labels": [3, 1, 4]}


@pytest.fixture(autouse=True)
def in_a_folder_with_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    IMAGE.save("a.png")
    write_json(tmp_path / "boxes.json", {"a.png": GIVEN})


@pytest.mark.parametrize(
    ("model", "task"), [("motif", "predcls"), ("vctree", "sgcls"), ("transformer", "sgdet")]
)
def test_the_graph_is_the_references(shared, tmp_path, sbg, model, task):
    golden = shared / "reference/checkpoints"
    files = "--checkpoint", golden / f"{model}.pth", "--model-config", golden / f"{model}.yaml"
    boxes = "--boxes", golden / "images/annotations.json"
    sbg("predict", golden / "images/b.png", "--out", "out", "--task", task, *files, *boxes)
    graph = json.loads((tmp_path / "out/b.json").read_bytes())
    with np.load(golden / "outputs/b.npz") as arrays:
        wanted = {
            name.rpartition("/")[2]: arrays[name] for name in arrays if name.startswith(f"{task}/{model}/")
        }
        scale = np.tile(arrays["image/resized_hw"][::-1] / (graph["width"], graph["height"]), 2)
    objects, relations = graph["objects"], graph["relations"]
    assert [int(entry["label"]) for entry in objects] == wanted["final_labels"].tolist()
    np.testing.assert_allclose([entry["box"] for entry in objects] * scale, wanted["final_boxes"], atol=1e-2)
    np.testing.assert_allclose([entry["score"] for entry in objects], wanted["final_scores"], atol=2e-4)
    assert [[entry["subject"], entry["object"]] for entry in relations] == wanted["ranked_pairs"][
        :20
    ].tolist()
    assert [int(entry["predicate"]) for entry in relations] == wanted["ranked_predicates"][:20].tolist()
    np.testing.assert_allclose(
        [entry["score"] for entry in relations], wanted["ranked_scores"][:20], atol=2e-4
    )


@pytest.mark.parametrize(
    ("model", "task"), [("vctree", "predcls"), ("transformer", "sgcls"), ("motif", "sgdet")]
)
def test_the_graph_is_the_plain_networks_and_the_boxes_give_the_task(tmp_path, sbg, model, task):
    given = {"predcls": GIVEN, "sgcls": {"boxes": GIVEN["boxes"]}, "sgdet": {}}[task]
    boxes = ("--boxes", write_json(tmp_path / "given.json", {"a.png": given})) if given else ()
    sbg("predict", "a.png", "--out", ".", "--checkpoint", write_run(tmp_path, model, None), *boxes)
    graph = json.loads((tmp_path / "a.json").read_bytes())
    state, config = random_state(model), config_entries(model, task)
    expected = run_network(state, config, model, IMAGE, *map(torch.tensor, given.values()))

    assert [int(entry["label"]) for entry in graph["objects"]] == expected.labels
    np.testing.assert_allclose([entry["box"] for entry in graph["objects"]], expected.boxes, atol=1e-2)
    ranking = []
    for pair, logits in zip(expected.pairs, expected.logits, strict=True):
        probability, column = logits.softmax(dim=0)[1:].max(dim=0)
        ranking.append((float(probability * expected.scores[[*pair]].prod()), *pair, str(int(column) + 1)))
    assert [itemgetter("score", "subject", "object", "predicate")(entry) for entry in graph["relations"]] == [
        (pytest.approx(score, rel=1e-3), *triplet) for score, *triplet in sorted(ranking, reverse=True)[:20]
    ]


def forks_graph(shared, tmp_path, sbg, model, config):
    """The graph of the golden `a.png` from a golden checkpoint under another config."""
    golden = shared / "reference/checkpoints"
    files = "--checkpoint", golden / f"{model}.pth", "--model-config", config
    boxes = "--boxes", golden / "images/annotations.json"
    sbg("predict", golden / "images/a.png", "--out", "out", "--top", 42, *files, *boxes)
    return json.loads((tmp_path / "out/a.json").read_bytes())


def test_ietrans_leaves_out_the_frequency_table_that_it_stores(shared, tmp_path, sbg):
    case = shared / "cases/files/ietrans-bias-off"
    found = forks_graph(shared, tmp_path, sbg, "transformer", case / "config.yml")["relations"]
    expected = json.loads((case / "expected-a.json").read_bytes())["relations"]
    assert found[0]["score"] == pytest.approx(0.702436, abs=2e-5)
    assert found[: len(expected)] == [pytest.approx(relation, abs=2e-5) for relation in expected]


def test_pysgg_keeps_the_detectors_labels(shared, tmp_path, sbg):
    config = shared / "cases/files/pysgg-detector-labels/config.yml"
    objects = forks_graph(shared, tmp_path, sbg, "motif", config)["objects"]
    assert [int(entry["label"]) for entry in objects] == [2, 1, 12, 17, 19, 11, 9]


def test_sha_gcl_names_its_predictor_in_another_entry(shared, tmp_path, sbg):
    graph = forks_graph(
        shared, tmp_path, sbg, "vctree", shared / "cases/files/shagcl-predictor-key/config.yml"
    )
    with np.load(shared / "reference/checkpoints/outputs/a.npz") as arrays:
        expected = arrays["predcls/vctree/ranked_scores"]
    assert graph["model"] == "vctree"
    np.testing.assert_allclose([entry["score"] for entry in graph["relations"]], expected, atol=2e-4)


def test_a_dictionary_names_the_classes_and_predicates(tmp_path, sbg):
    names = {
        "label_to_idx": {f"c{k}": k for k in range(1, 7)},
        "predicate_to_idx": {f"p{k}": k for k in range(1, 12)},
    }
    start = "predict", "a.png", "--boxes", "boxes.json", "--checkpoint", write_run(tmp_path, task="predcls")
    sbg(*start, "--out", "numbered")
    sbg(*start, "--out", "named", "--dictionary", write_json(tmp_path / "names.json", names))
    numbered, named = (json.loads((tmp_path / out / "a.json").read_bytes()) for out in ("numbered", "named"))
    assert [(entry["label"], entry["score"]) for entry in named["objects"]] == [
        ("c3", 1),
        ("c1", 1),
        ("c4", 1),
    ]
    assert named["relations"] == [
        entry | {"predicate": f"p{entry['predicate']}"} for entry in numbered["relations"]
    ]


def test_a_task_against_the_config_is_refused(tmp_path, refused):
    checkpoint = write_run(tmp_path, task=None, entries={f"{HEAD}.USE_GT_BOX": True})
    start = "predict", "a.png", "--out", "out", "--checkpoint", checkpoint
    assert "trained for predcls, not sgdet" in refused(*start, "--task", "sgdet")
    assert "--boxes FILE" in refused(*start)
    assert not (tmp_path / "out").exists()


def test_a_project_without_a_model(refused):
    Path("sbg.toml").write_text("version = 1\n")
    assert "--checkpoint" in refused("predict", "a.png", "--out", "out")


def test_a_checkpoints_project_predicts_with_names_and_without_its_data(tmp_path, sbg):
    write_json(tmp_path / "data/all.json", coco_contents(some_graphs(6)))
    write_images(tmp_path / "data", some_graphs(6))
    checkpoint = "--checkpoint", write_run(tmp_path / "run", task=None, classes=5, predicates=4)
    sbg("init", "data", "--task", "predcls", *checkpoint)
    sbg("extract", "--split", "all")
    sbg("train-bgan", "--iterations", 2)
    shutil.rmtree("data")
    start = "predict", "a.png", "--boxes", "boxes.json", "--strength", 1, "--out"
    sbg(*start, "project")
    (tmp_path / "sbg.toml").unlink()
    sbg(*start, "alone", *checkpoint, "--generator", next(tmp_path.glob("cache.zarr/*/*.safetensors")))
    graph, alone = (json.loads((tmp_path / out / "a.json").read_bytes()) for out in ("project", "alone"))
    assert (graph["method"], graph["objects"][0]["label"]) == ("sbg-balanced", "shirt")
    assert alone == graph


@pytest.mark.parametrize("folder", ["/home/someone/run/", "C:\\runs\\motif\\"])
def test_the_folder_of_a_run_stands_for_its_last_checkpoint(tmp_path, sbg, refused, folder):
    write_json(tmp_path / "data/all.json", coco_contents(some_graphs(6)))
    write_images(tmp_path / "data", some_graphs(6))
    write_run(tmp_path / "run", task="predcls", classes=5, predicates=4).rename("run/model_0028000.pth")
    assert "has no model_final.pth, and no file last_checkpoint" in refused(
        "init", "data", "--checkpoint", "run"
    )
    Path("run/last_checkpoint").write_text(f"{folder}model_0028000.pth\n")
    Path("run/model_0030000.pth").write_text("cut short")
    assert "the run's folder" in refused("init", "data", "--checkpoint", "run/model_final.pth")
    sbg("predict", "a.png", "--boxes", "boxes.json", "--checkpoint", "run")
    sbg("init", "data", "--checkpoint", "run")
    before = Path("sbg.toml").read_text()
    assert 'checkpoint = "run/model_0028000.pth"' in before
    sbg("init", "data", "--force")
    assert Path("sbg.toml").read_text() == before


def test_the_names_of_a_data_set_are_read_without_its_images(tmp_path, sbg, monkeypatch):
    write_json(tmp_path / "data/all.json", coco_contents(some_graphs(6)))
    write_images(tmp_path / "data", some_graphs(6))
    sbg("init", "data", "--checkpoint", write_run(tmp_path / "run", task="predcls", classes=5, predicates=4))
    edit_settings({"model.dictionary": None})
    monkeypatch.setattr("sbg.datasets.load.ImageFiles", None)
    assert load_predictor("sbg.toml").model.classes[3] == "shirt"


def test_the_task_sgdet_ignores_given_boxes_in_python_too(tmp_path):
    checkpoint = write_run(tmp_path, task="sgdet")
    asked, by_config = (load_predictor(checkpoint=checkpoint, task=task) for task in ("sgdet", None))
    assert asked.graph(IMAGE, **GIVEN).as_json() == by_config.graph(IMAGE).as_json()
    assert [entry["box"] for entry in by_config.graph(IMAGE, **GIVEN).as_json()["objects"]] == GIVEN["boxes"]
    with pytest.raises(UserError, match="box_format is 'corners'"):
        by_config.graph(IMAGE, GIVEN["boxes"], box_format="corners")


def test_the_weights_of_yolo_are_sent_to_boxes_or_the_writer(tmp_path, refused, monkeypatch):
    model = type("DetectionModel", (), {"__module__": "ultralytics.nn.tasks"})
    with monkeypatch.context() as patch:
        for name in ("ultralytics", "ultralytics.nn", "ultralytics.nn.tasks"):
            patch.setitem(sys.modules, name, SimpleNamespace(DetectionModel=model))
        torch.save({"model": model()}, "best.pt")
    write_json(tmp_path / "all.json", coco_contents(some_graphs(6)))
    for command in (("predict", "a.png"), ("init", "all.json")):
        for option in (
            "--checkpoint best.pt",
            "--detector best.pt",
            "--detector ./best.pt",
            "--detector yolo11n.pt",
        ):
            line = refused(*command, *option.split())
            assert all(words in line for words in ("Ultralytics' YOLO", "--boxes", "CacheWriter")), line
