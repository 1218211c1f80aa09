import json
import re
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sbg.core.errors import UserError
from sbg.datasets import load_dataset, read_image
from sbg.models.boxes import box_iou
from sbg.models.detectors.build import build_detector
from sbg.settings import load_settings
from sbg.train_detector import loop, train_detector
from sbg.train_detector.batches import Batches
from sbg.train_detector.recipe import images_at_once
from support.memory import saved_bytes
from tests.train_detector.kinds import KINDS, sgdet


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tmp_path_factory, sbg, make_project):
    """The settings file of a project whose detector was trained on 20 images, and what that printed."""
    config = (
        make_project(tmp_path_factory.mktemp("project"), sgdet(request.param), scenes=(20, 8, 4)) / "sbg.toml"
    )
    config.write_text(config.read_text().replace('"tiny"', '"tiny"  # no download'))
    return config, sbg("train-detector", "--config", config, "--iterations", 200)


def look(config, photo=None):
    """The project's detector, a test scene, and the input and maps of that scene or of `photo`."""
    settings = load_settings(config)
    dataset = load_dataset(settings.data)
    detector, scene = build_detector(settings, dataset.classes), dataset.splits["test"][0]
    photo = photo or read_image(scene)
    image = detector.prepare(photo, photo.size)
    assert detector.padded_size(photo.size) == image.pixels.shape[:0:-1]
    return detector, scene, image, detector.feature_maps(image.pixels[None])


def test_it_learns_and_reports_coco_map(trained):
    mean, at_50 = map(float, re.search(r"COCO mAP on val: (\S+) \(AP50 (\S+)\)", trained[1]).groups())
    assert mean > 30
    assert at_50 > 70


def test_the_settings_name_the_detector_and_keep_their_comments(trained):
    assert re.search(
        r'"tiny"  # no download\nkind = .*\n+weights = "detector.safetensors"\n', trained[0].read_text()
    )


def test_the_saved_detector_finds_and_classifies_a_new_images_objects(trained):
    detector, scene, image, maps = look(trained[0])
    boxes, labels = torch.tensor(scene.boxes), torch.tensor(scene.labels)
    found = detector.detect(maps, image.size)

    assert [tuple(level.shape) for level in maps] == [
        (1, channels, 128 // stride, 128 // stride)
        for channels, stride in zip(detector.channels, detector.strides, strict=True)
    ]
    assert found.boxes_per_class.shape == (len(found.boxes), detector.num_classes, 4)
    right = (box_iou(boxes, found.boxes) > 0.5) & (labels[:, None] == found.logits[:, 1:].argmax(dim=1) + 1)
    assert right.any(dim=1).all()
    assert detector.classify(maps, boxes, image.size)[:, 1:].argmax(dim=1).add(1).tolist() == labels.tolist()


@pytest.mark.parametrize("size", [(128, 128), (700, 2)])
def test_a_blank_image_and_no_boxes_pass(trained, size):
    detector, _, image, maps = look(trained[0], Image.new("RGB", size, (235, 235, 235)))
    found = detector.detect(maps, image.size)
    assert found.logits.shape == (len(found.boxes), 7)
    assert detector.classify(maps, torch.zeros(0, 4), image.size).shape == (0, 7)


def test_mixed_precision_keeps_boxes_in_float32(trained):
    detector, _, image, maps = look(trained[0])
    exact = detector.detect(maps, image.size)
    with torch.autocast("cpu", torch.bfloat16):
        found = detector.detect(detector.feature_maps(image.pixels[None]), image.size)
    sure = exact.logits.softmax(dim=1)[:, 1:].amax(dim=1) > 0.7
    assert found.boxes.dtype == found.logits.dtype == torch.float32
    assert box_iou(exact.boxes[sure], found.boxes).amax(dim=1).min() > 0.6


def test_a_trained_detector_is_not_overwritten(trained, refused):
    weights = trained[0].with_name("detector.safetensors")
    before = weights.read_bytes()
    assert "--force" in refused("train-detector", "--config", trained[0])
    assert weights.read_bytes() == before


def test_a_detector_for_other_classes_is_refused_unless_only_its_maps_are_used(trained):
    settings, classes = load_settings(trained[0]), ("__background__", "car", "bus")
    with pytest.raises(UserError, match="class 2 is 'person' where the data set has 'bus'"):
        build_detector(settings, classes)
    assert build_detector(settings.override("model", task="predcls"), classes).strides == (8, 16, 32)


def test_a_newer_or_cut_file_is_refused(trained, tmp_path):
    settings = load_settings(trained[0])
    original, newer, cut = settings.detector.weights, tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    with safe_open(original, "pt") as file:
        header = json.loads(file.metadata()["sbg.detector"])
    save_file(load_file(original), newer, {"sbg.detector": json.dumps(header | {"version": 2})})
    cut.write_bytes(original.read_bytes()[:-100])
    for path, cause in ((newer, "newer sbg"), (cut, "cut short")):
        with pytest.raises(UserError, match=cause):
            build_detector(settings.override("detector", weights=path), header["classes"])


@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupted_training_continues_to_the_same_weights(kind, tmp_path, monkeypatch, make_project):
    settings = load_settings(make_project(tmp_path, sgdet(kind), scenes=(5, 1, 4)) / "sbg.toml")
    whole = train_detector(settings, iterations=6, out=tmp_path / "whole.safetensors").path

    def interrupted(self, start, stop, between=Batches.between):
        yield from between(self, start, 3)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(Batches, "between", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train_detector(settings, iterations=6)
    with pytest.raises(UserError, match="unfinished training with other settings"):
        train_detector(settings, iterations=7)
    state = tmp_path / "detector.unfinished"
    saved = state.read_bytes()
    state.write_bytes(saved[:1000])
    with pytest.raises(UserError, match="damaged"):
        train_detector(settings, iterations=6)
    state.write_bytes(saved)
    continued = train_detector(settings, iterations=6).path

    torch.testing.assert_close(load_file(continued), load_file(whole))
    assert not continued.with_suffix(".unfinished").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_images_without_boxes_and_boxes_without_area_train(kind, tmp_path, sbg, make_project):
    config = make_project(tmp_path, sgdet(kind), scenes=(4, 1, 4)) / "sbg.toml"
    (annotations,) = (tmp_path / "my scenes/train").glob("*.json")
    contents = json.loads(annotations.read_text())
    for table in ("annotations", "rel_annotations"):
        contents[table] = [row for row in contents[table] if row["image_id"] == 0]
    contents["annotations"][0]["bbox"][2] = 0
    annotations.write_text(json.dumps(contents))
    assert "Training on 4 images" in sbg("train-detector", "--config", config, "--iterations", 4)


def test_a_missing_image_stops_it_before_anything_is_written(tmp_path, refused, make_project):
    config = make_project(tmp_path, sgdet("torchvision"), scenes=(3, 1, 4)) / "sbg.toml"
    (tmp_path / "my scenes/val/00003.png").unlink()
    assert "00003.png" in refused("train-detector", "--config", config)
    assert not list(tmp_path.glob("detector*"))


@pytest.mark.parametrize(
    ("kind", "backbone", "cause"),
    [
        ("none", "tiny", "cannot be trained"),
        ("maskrcnn-benchmark", "tiny", "cannot be trained"),
        ("torchvision", "resnet81", "no backbone 'resnet81'"),
        ("torchvision", "swin_tiny_patch4_window7_224", "one size only"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, kind, backbone, cause, make_project):
    settings = load_settings(make_project(tmp_path, sgdet(kind), scenes=(2, 1, 4)) / "sbg.toml")
    with pytest.raises(UserError, match=cause):
        train_detector(settings.override("detector", backbone=backbone))


@pytest.mark.skipif(find_spec("detectron2") is not None, reason="detectron2 is installed")
def test_without_detectron2_the_message_gives_the_install_command(tmp_path, refused, make_project):
    config = make_project(tmp_path, sgdet("detectron2"), scenes=(2, 1, 4)) / "sbg.toml"
    assert "conda install -c conda-forge" in refused("train-detector", "--config", config)
    with pytest.raises(UserError, match="conda install -c conda-forge"):
        build_detector(load_settings(config), ())


@pytest.mark.parametrize("at_once", [1, 2, 8])
def test_accumulated_gradients_give_the_step_of_the_whole_batch(at_once):
    torch.manual_seed(0)
    layer, batch = torch.nn.Linear(3, 1), list(torch.randn(5, 3))
    optimizer = torch.optim.SGD(layer.parameters(), 1)
    learner = loop.Learner(
        layer, optimizer, None, 1, 5, lambda rows: layer(torch.stack(rows)).square().mean()
    )
    whole = learner.loss(batch)
    wanted = layer.weight - torch.autograd.grad(whole, layer.weight)[0]
    assert loop.take_step(learner, batch, at_once) == pytest.approx(whole.item())
    torch.testing.assert_close(layer.weight, wanted)
    with pytest.raises(FloatingPointError):
        loop.take_step(replace(learner, loss=lambda _: layer.weight.sum() / 0), batch, at_once)
    torch.testing.assert_close(layer.weight, wanted)


def test_preset_paper_holds_the_activations_of_one_image(tmp_path, make_project):
    settings = load_settings(
        make_project(tmp_path, sgdet("torchvision"), scenes=(1, 1, 1)) / "sbg.toml"
    ).override("model", preset="paper")
    assert images_at_once(settings) == 1
    assert images_at_once(settings.override("detector", images_at_once=4)) == 4
    assert saved_bytes(1, is_small=True)[0] < 0.55 * saved_bytes(2, is_small=True)[0]
