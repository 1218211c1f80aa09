"""`sbg predict` outside a project. A stand-in answers for the default detector, so nothing is downloaded."""

import json
import shutil
from pathlib import Path

import networkx
import numpy as np
import pytest
import torch
from PIL import Image

from sbg import UserError
from sbg.cache_schema import Lineage
from sbg.datasets import image_digests, load_dataset
from sbg.models import starter
from sbg.models.detectors import matched
from sbg.models.detectors.hub import DEFAULT_DETECTOR, HubDetector
from sbg.models.weights import read_header
from sbg.predict import load_predictor
from sbg.settings import DataSettings
from sbg.train_bgan import load_generator
from tests.datasets.writers import write_json
from tests.models.detectors.hub_models import save_detector

RIDER, HORSE = [250, 40, 370, 300], [130, 150, 520, 460]


class Answers(HubDetector):
    """A rider found twice, a horse, a toaster, and a dog that it doubts."""

    confident_score = 0.8

    def limit_size(self, short_side):
        pass

    def _detect(self, images, min_score):
        boxes = [RIDER, [252, 44, 370, 296], HORSE, [0, 0, 50, 50], [560, 400, 630, 470]]
        scores, labels = torch.tensor([0.99, 0.9, 0.95, 0.9, 0.4]), torch.tensor([0, 0, 1, 2, 3])
        return [{"boxes": torch.tensor(boxes), "scores": scores, "labels": labels} for _ in images]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def load(name, prompts, load=matched.load_hub_detector):
        labels = ("person", "horse", "toaster", "dog")
        return Answers(name, None, None, labels) if name == DEFAULT_DETECTOR else load(name, prompts)

    monkeypatch.setattr(matched, "load_hub_detector", load)
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (640, 480), "grey").save("photo.jpg")


def read(path="graphs/photo.json"):
    return json.loads(Path(path).read_bytes())


def labels_of(graph):
    return [entry["label"] for entry in graph["objects"]]


def test_a_photograph_needs_no_project(sbg):
    output = sbg("predict", "photo.jpg")
    assert "person #0 -[riding]-> horse #1" in output
    assert "was trained on images of GQA-200's test set" in output
    assert "no such class: toaster" in output
    graph = read()
    assert [(entry["label"], entry["score"]) for entry in graph["objects"]] == [
        ("person", 0.99),
        ("horse", 0.95),
        ("toaster", 0.9),
    ]
    assert (graph["model"], graph["method"], graph["detector"]) == (
        "starter",
        "sbg-balanced",
        DEFAULT_DETECTOR,
    )
    assert graph["unmatched"] == ["toaster"]
    assert 0 < graph["strength"] < 1
    assert sorted(path.as_posix() for path in Path().rglob("*.*")) == [
        "graphs/.sbg",
        "graphs/photo.graph.png",
        "graphs/photo.json",
        "photo.jpg",
    ]


def test_the_detectors_score_and_synonyms_choose_the_objects(sbg, refused):
    synonyms = write_json(Path("synonyms.json"), {"Toaster": "box", "person": "woman"})
    sbg("predict", "photo.jpg", "--synonyms", synonyms, "--detector-score", 0.3)
    assert labels_of(read()) == ["woman", "horse", "box", "dog"]
    assert "no object found" in sbg("predict", "photo.jpg", "--detector-score", 1)
    for entry, cause in (({"toaster": "oven"}, "no class 'oven'"), ({"box": "dog"}, "has no label 'box'")):
        assert cause in refused("predict", "photo.jpg", "--synonyms", write_json(synonyms, entry))


def test_graphml_holds_what_reaches_the_least_score(sbg):
    sbg("predict", "photo.jpg", "--graphml")
    graph = networkx.read_graphml("graphs/photo.graphml", node_type=int)
    assert list(graph.edges(data="label")) == [(0, 1, "riding")]
    assert graph.edges[0, 1]["score"] == read()["relations"][0]["score"]
    assert [graph.nodes[1][name] for name in ("label", "x1", "y1", "x2", "y2")] == ["horse", *HORSE]

    assert "no relation reaches the score 0.97" in sbg(
        "predict", "photo.jpg", "--graphml", "--min-score", 0.97
    )
    graph = networkx.read_graphml("graphs/photo.graphml")
    assert (list(graph.nodes), list(graph.edges)) == (["0"], [])
    assert len(read()["relations"]) == 2


def test_somebody_elses_graphml_stays(sbg):
    Path("photo.graphml").write_text("mine")
    sbg("predict", "photo.jpg", "--graphml", "--out", ".")
    assert Path("photo.graphml").read_text() == "mine"
    assert Path("photo-2.graphml").is_file()


def test_given_boxes_need_no_detector_and_bring_their_scores(sbg, refused, monkeypatch):
    monkeypatch.setattr(matched, "load_hub_detector", None)
    entry = {"boxes": [RIDER, HORSE], "labels": ["person", "horse"]}

    def boxes(**more):
        return "--boxes", write_json(Path("boxes.json"), {"photo.jpg": entry | more})

    sbg("predict", "photo.jpg", *boxes())
    sure = read()
    sbg("predict", "photo.jpg", *boxes(scores=[0.5, 0.2]))
    assert [each["score"] for each in read()["objects"]] == [0.5, 0.2]
    assert read()["relations"][0]["score"] == pytest.approx(0.1 * sure["relations"][0]["score"], rel=1e-4)
    assert "2 boxes but 1 scores" in refused("predict", "photo.jpg", *boxes(scores=[0.5]))
    assert "from 0 to 1" in refused("predict", "photo.jpg", *boxes(scores=[50, 20]))
    assert "leave out one" in refused("predict", "photo.jpg", *boxes(), "--detector", "a/b")


@pytest.mark.parametrize("family", ["yolos", "owlvit"])
def test_another_detector_by_its_folder(sbg, family):
    output = sbg("predict", "photo.jpg", "--detector", save_detector(family, "mine"), "--detector-score", 0)
    assert read()["detector"] == "mine"
    assert read()["objects"]
    assert ("1 of the labels of mine: toaster." in output) == (family == "yolos")


def test_a_project_never_falls_back_on_the_starter(sbg, refused):
    Path("sbg.toml").write_text("version = 1\n")
    assert "`starter`" in refused("predict", "photo.jpg")
    sbg("predict", "photo.jpg", "--checkpoint", "starter")
    assert read()["model"] == "starter"


def test_from_python():
    graph = load_predictor().graph("photo.jpg").as_networkx()
    assert [
        (graph.nodes[a]["label"], name, graph.nodes[b]["label"]) for a, b, name in graph.edges(data="label")
    ] == [("person", "riding", "horse")]


def drawn(boxes, labels):
    graph = load_predictor().graph("photo.jpg", boxes, labels)
    name = graph.object_name
    return graph, [
        f"{name(each.subject)} {graph.predicates[each.predicate]} {name(each.object)}"
        for each in graph.confident_relations()
    ]


def test_a_bystander_does_not_ride_the_riders_horse():
    graph, relations = drawn([RIDER, HORSE, [380, 60, 480, 330]], ["person", "horse", "person"])
    riders = [
        each.subject for each in graph.relations() if graph.predicates[each.predicate] in ("on", "riding")
    ]
    assert {0, 2} <= set(riders)
    assert [each for each in relations if each.endswith("horse #1")] == ["person #0 riding horse #1"]


def test_an_unknown_label_is_seen_as_a_like_class_and_keeps_its_name():
    graph, relations = drawn([RIDER, [200, 280, 420, 320]], ["person", "snowboard"])
    assert graph.as_json()["stand_ins"] == {"snowboard": "skateboard"}
    assert relations in (["person #0 on snowboard #1"], ["person #0 riding snowboard #1"])


def test_nobody_wears_a_wine_glass():
    graph, relations = drawn([[200, 40, 440, 470], [290, 120, 340, 200]], ["person", "wine glass"])
    assert graph.stand_ins == {"wine glass": "cup"}
    assert relations == ["person #0 holding wine glass #1"]


def test_it_is_small_and_holds_no_path():
    assert starter.MODEL.stat().st_size + starter.GENERATOR.stat().st_size <= 5e6
    header = read_header(starter.MODEL)
    header["training"]["lineage"].pop("images")
    assert '"/' not in json.dumps(header)


def test_it_cannot_be_scored_on_images_that_it_has_met(shared, sbg, refused):
    data = shared / "data/gqa200"
    splits = load_dataset(DataSettings(path=data, splits=data / "split-all.json")).splits
    lineages = (
        Lineage(**read_header(starter.MODEL)["training"]["lineage"]),
        load_generator(starter.GENERATOR).lineage,
    )
    for lineage in lineages:
        met = {
            name: np.isin(image_digests(own)[:, 0], lineage.fitted_on[:, 0]).mean()
            for name, own in splits.items()
        }
        assert met == {"train": 1, "val": 1, "test": 0}

    names = json.loads((data / "split-all.json").read_bytes())
    turned = write_json(Path("turned.json"), names | {"train": names["test"], "test": names["train"]})
    sbg("init", data, "--splits", turned, "--detector", "none")
    shutil.copy(starter.MODEL, "model.safetensors")
    assert "is the starter model, which was trained on 5,000 images of the test split" in refused("extract")
    Path("model.safetensors").unlink()
    Path("model.safetensors").symlink_to(starter.MODEL)
    assert "part of sbg" in refused("train-sgg", "--force", "--iterations", 1)


def test_boxes_and_a_size_need_no_image(sbg, refused, monkeypatch):
    given = {"boxes": [RIDER, HORSE], "labels": ["person", "horse"]}
    expected = load_predictor().graph("photo.jpg", **given).as_json()
    monkeypatch.setattr(matched, "load_hub_detector", None)
    predictor = load_predictor(task="predcls")
    assert predictor.graph(size=(640, 480), **given).as_json() == expected
    for arguments, cause in [
        (given, "either an image or its `size`"),
        (given | {"size": (640.5, 480)}, "two whole numbers"),
        ({"size": (640, 480)}, "give their boxes and labels"),
    ]:
        with pytest.raises(UserError, match=cause):
            predictor.graph(**arguments)

    entries = {"a/absent.jpg": given | {"width": 640, "height": 480}, "other": given}
    assert "'other' has no `width`" in refused("predict", "--boxes", write_json(Path("boxes.json"), entries))
    assert read("graphs/absent.json")["relations"] == expected["relations"]
    assert Path("graphs/absent.graph.png").is_file()
    assert "Missing argument" in refused("predict")
