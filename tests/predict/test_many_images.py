"""Folders of images: batches, images that are already done, and animations."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sbg import UserError
from sbg.predict import load_predictor
from tests.datasets.writers import write_json
from tests.models.detectors.hub_models import save_detector

ENTRY = {"boxes": [[25, 4, 37, 30], [13, 15, 52, 46]], "labels": ["person", "horse"]}


def noise(seed, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for seed, name in enumerate("abc"):
        noise(seed).save(f"photos/{name}.png")
    write_json(Path("boxes.json"), {f"{name}.png": ENTRY for name in "abc"})


@pytest.fixture
def made(sbg):
    """Runs the command on the folder, and returns the stems of the images that got a new graph."""

    def run(*options):
        output = sbg("predict", "photos", "--boxes", "boxes.json", "--no-draw", *options)
        return "".join(name for name in "abc" if f"{name}.png: person" in output)

    return run


def test_only_what_has_changed_is_done_again(made):
    assert made() == "abc"
    assert sorted(path.name for path in Path("graphs").glob("[!.]*")) == ["a.json", "b.json", "c.json"]
    assert made() == made("--batch-size", 2) == ""
    noise(9).save("photos/a.png")
    assert made() == "a"
    Path("graphs/b.json").unlink()
    assert made() == "b"
    write_json(Path("boxes.json"), {"a.png": ENTRY, "b.png": ENTRY, "c.png": ENTRY | {"scores": [1, 0.9]}})
    assert made() == "c"
    assert made("--force") == "abc"


@pytest.mark.parametrize(
    "options", [("--top", 1), ("--min-score", 0.001), ("--no-generator",), ("--strength", 1), ("--graphml",)]
)
def test_another_option_makes_every_graph_again_and_so_does_its_removal(made, options):
    assert made() == made(*options) == "abc"
    assert made(*options) == ""
    assert made() == ("" if options == ("--graphml",) else "abc")


def test_the_drawings_can_follow_later(sbg, made):
    made()
    sbg("predict", "photos", "--boxes", "boxes.json")
    assert len(list(Path("graphs").glob("*.graph.png"))) == 3
    assert "3 images are already done in graphs" in sbg("predict", "photos", "--boxes", "boxes.json")


def test_a_batch_gives_the_graphs_of_single_images():
    images = [
        noise(seed, size) for seed, size in enumerate([(64, 48), (48, 64), (64, 48), (64, 48), (9, 70)])
    ]
    predictor = load_predictor(detector=save_detector("yolos", "mine"), detector_score=0, batch_size=4)
    together = list(predictor.graphs(iter(images)))
    assert any(len(graph.pairs) for graph in together)
    for graph, alone in zip(together, map(predictor.graph, images), strict=True):
        assert graph.labels.tolist() == alone.labels.tolist()
        assert graph.boxes == pytest.approx(alone.boxes, abs=0.01)
        assert graph.corrected == pytest.approx(alone.corrected, abs=1e-4)
    with pytest.raises(UserError, match="takes many images"):
        list(predictor.graphs("photos/a.png"))


def test_an_unreadable_image_does_not_spoil_its_batch(refused):
    Path("photos/b.png").write_bytes(b"no image")
    assert "b.png" in refused("predict", "photos", "--boxes", "boxes.json", "--no-draw", "--batch-size", 3)
    assert [json.loads(path.read_bytes())["picture"] for path in sorted(Path("graphs").glob("*.json"))] == [
        "../photos/a.png",
        "../photos/c.png",
    ]


def test_the_further_frames_of_an_animation_are_named(sbg):
    noise(1).save("photos/b.png", save_all=True, append_images=[noise(2)])
    output = sbg("predict", "photos", "--boxes", "boxes.json", "--no-draw")
    assert output.count("Only the first frame of this file is used") == 1
    assert "b.png: Only the first frame" in output


def test_only_what_reads_no_pixels_works_without_the_image(sgcls_project, tmp_path, make_project):
    given = {"boxes": [[5, 5, 40, 40], [20, 30, 90, 80]], "labels": [1, 2], "size": (128, 128)}
    with pytest.raises(UserError, match="the model transformer reads pixels"):
        load_predictor(sgcls_project / "sbg.toml").graph(**given)

    entries = {"model.pixels": False, "train.iterations": 2, "extract.features": "backbone"}
    commands = ["train-sgg", "extract", "train-bgan --iterations 2"]
    config = make_project(tmp_path, entries, commands, scenes=(12, 4, 2)) / "sbg.toml"
    with pytest.raises(UserError, match="sbg-balanced reads pixels"):
        load_predictor(config, strength=1).graph(**given)
    plain = load_predictor(config, corrected=False)
    with_image = plain.graph(Image.new("RGB", (128, 128)), given["boxes"], given["labels"])
    assert plain.graph(**given).as_json() == with_image.as_json()
