"""Vision transformers as frozen backbones. timm's smallest stands in, with seeded weights and no download."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw

from sbg.datasets import load_dataset
from sbg.datasets.synthetic import write_scenes
from sbg.models.detectors.backbone import BackboneDetector
from sbg.models.detectors.dense import assign_anchors, patch_centres
from sbg.models.detectors.trunks import TransformerTrunk
from sbg.models.pooling import average_cells
from sbg.settings import PRETRAINED_TRANSFORMER, load_settings
from sbg.train_sgg.box_classifier import fit_box_classifier
from sbg.train_sgg.build import build_model
from sbg.train_sgg.counts import Counts
from sbg.train_sgg.examples import Examples

SMALLEST = "test_vit.r160_in1k"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def create(name, pretrained, create=timm.create_model, **options):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return create(name, pretrained=False, **options)

    monkeypatch.setattr(timm, "create_model", create)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "backbone"),
    [
        (("--task", "sgcls"), PRETRAINED_TRANSFORMER),
        (("--task", "sgdet"), PRETRAINED_TRANSFORMER),
        (("--task", "predcls"), None),
        (("--task", "sgdet", "--preset", "paper"), None),
        (("--task", "sgdet", "--detector", "detectron2"), None),
    ],
)
def test_a_new_project_names_its_default(sbg, options, backbone):
    sbg("init", write_scenes(Path("data"), 4, 2, 2), *options)
    assert load_settings().detector.backbone == backbone


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("resnet1800", (), "timm has no backbone"),
        ("resnet18.no_such_tag", (), "timm has no backbone"),
        ("inception_v3", (), "boxes would be read in the wrong place"),
        pytest.param(
            "mambaout_femto",
            (),
            "channels last",
            marks=pytest.mark.skipif(not timm.is_model("mambaout_femto"), reason="this timm has no MambaOut"),
        ),
        ("swin_tiny_patch4_window7_224", (), "one size only"),
        (SMALLEST, ("--detector", "detectron2"), "not convolutional"),
    ],
)
def test_init_refuses_a_backbone_that_will_not_work(refused, name, options, cause):
    assert cause in refused("init", write_scenes(Path("data"), 4, 2, 2), "--backbone", name, *options)
    assert not Path("sbg.toml").exists()


def test_an_existing_project_keeps_its_backbone(sbg):
    start = "init", write_scenes(Path("data"), 4, 2, 2), "--task", "sgdet"
    Path("sbg.toml").write_text('[data]\npath = "data"\n[model]\ntask = "sgdet"\n')
    sbg(*start, "--force")
    assert load_settings().detector.backbone is None
    sbg(*start, "--force", "--backbone", "tiny")
    sbg(*start, "--force")
    assert load_settings().detector.backbone == "tiny"
    Path("sbg.toml").write_text('[data]\npath = "data"\n')
    sbg(*start, "--force")
    assert load_settings().detector.backbone == PRETRAINED_TRANSFORMER


def test_the_relation_model_meets_no_box_that_its_classifier_knows_by_heart(sbg):
    sbg("init", write_scenes(Path("data"), 12, 2, 2), "--task", "sgcls", "--backbone", SMALLEST)
    settings, rng = load_settings(), np.random.default_rng(0)
    dataset = load_dataset(settings.data)
    scenes = [replace(each, labels=rng.integers(1, 7, len(each.labels))) for each in dataset.splits["train"]]
    model = build_model(settings, dataset, Counts.of(scenes, 7, len(dataset.predicates), False))
    fit_box_classifier(model.box_classifier, examples := Examples(model), scenes, flip=True)
    own, met = [], []
    for each in examples.of(examples.views(scenes)):
        logits = model.classify_boxes(each.view.maps, each.objects.boxes, each.view.image.size)
        own += (logits.argmax(dim=1) == each.objects.labels).tolist()
        met += (each.objects.logits.argmax(dim=1) == each.objects.labels).tolist()
    assert np.mean(own) > 0.8
    assert np.mean(met) < 0.4


def test_a_box_reads_the_patches_under_it():
    detector = BackboneDetector(SMALLEST, (96, 160))
    image = Image.new("RGB", (160, 96))
    plain = detector.feature_maps(detector.prepare(image, image.size).pixels[None])
    ImageDraw.Draw(image).rectangle((96, 32, 111, 47), "white")
    marked = detector.feature_maps(detector.prepare(image, image.size).pixels[None])
    boxes = torch.tensor([[x, y, x + 16.0, y + 16] for y in range(0, 96, 16) for x in range(0, 160, 16)])
    before, after = (
        average_cells(maps, boxes, detector.strides, detector.aligned, 1) for maps in (plain, marked)
    )
    assert boxes[(after - before).norm(dim=1).argmax()].tolist() == [96, 32, 112, 48]


def test_stored_maps_are_the_computed_ones_and_damage_costs_only_time(monkeypatch):
    trunk, pixels = TransformerTrunk(SMALLEST), torch.randn(1, 3, 48, 64)
    computed = trunk(pixels)
    trunk.store_outputs(Path("store"))
    trunk(pixels)
    with monkeypatch.context() as patch:
        patch.setattr(trunk.network, "forward_intermediates", None)
        torch.testing.assert_close(trunk(pixels), computed, rtol=0, atol=0)
    (file,) = Path("store").iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-40], whole[:500] + b"\x55" * 8 + whole[508:]):
        file.write_bytes(damaged)
        torch.testing.assert_close(trunk(pixels), computed, rtol=0, atol=0)
    trunk.network.pos_embed.mul_(-1)
    trunk.store_outputs(Path("store"))
    assert not torch.equal(trunk(pixels)[0], computed[0])


def test_a_box_and_the_box_inside_it_get_anchors_of_their_own():
    centres = patch_centres(torch.zeros(1, 1, 16, 16)).view(-1, 2)
    boxes = torch.tensor([[2, 2, 14, 14], [6, 6, 10, 10], [0.9, 0.9, 1.1, 1.1]])
    rows, owners = assign_anchors(centres, boxes)
    assert {(owner, row % 3) for owner, row in zip(owners.tolist(), rows.tolist(), strict=True)} == {
        (0, 2),
        (1, 1),
        (2, 0),
    }
    assert not len(assign_anchors(centres, boxes[:0])[0])


@pytest.mark.parametrize("task", ["sgcls", "sgdet"])
def test_from_init_to_a_table_and_a_graph(sbg, task):
    sbg("init", write_scenes(Path("data"), 16, 4, 4), "--task", task, "--backbone", SMALLEST)
    if task == "sgdet":
        # What an untrained head finds depends on timm's random weights, which differ between its versions.
        output = sbg("train-detector", "--iterations", 1)
        assert ("too weak to build on" in output) == (
            float(re.search(r"both objects of (\S+)%", output)[1]) < 10
        )
        output = sbg("train-detector", "--iterations", 100, "--force")
        assert float(re.search(r"both objects of (\S+)%", output)[1]) > 30
        assert "too weak" not in output
    sbg("train-sgg", "--iterations", 10)
    sbg("extract")
    assert "reweight" in sbg("eval", "--no-report")
    assert any(Path("frozen-outputs").iterdir())
    if task == "sgdet":
        assert "graphs/" in sbg("predict", min(Path("data").rglob("*.png")))
