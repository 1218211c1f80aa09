import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from sbg.core.errors import UserError
from sbg.models.detectors.class_matching import match_classes
from sbg.models.detectors.found import Found
from sbg.models.detectors.hub import load_hub_detector
from tests.models.detectors.hub_models import CLOSED, LABELS, OPEN, save_detector

PROMPTS = ("cat", "traffic_light", "st. bernard", "dog", "horse")
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 150, 3), dtype=np.uint8))


@pytest.fixture
def detr(tmp_path):
    return save_detector("detr", tmp_path / "detr")


def edit_config(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize("family", CLOSED | OPEN)
def test_each_family_gives_its_best_boxes_inside_the_image(family, tmp_path):
    detector = load_hub_detector(save_detector(family, tmp_path), PROMPTS)
    assert detector.labels == (PROMPTS if family in OPEN else LABELS)
    assert not detector.network.use_kernels
    found = detector.detect(IMAGE, 0.0)
    assert len(found)
    assert found.scores.tolist() == sorted(found.scores.tolist(), reverse=True)
    assert (found.boxes >= 0).all()
    assert (found.boxes[:, 2:] < torch.tensor(IMAGE.size)).all()
    assert (found.boxes[:, 2:] > found.boxes[:, :2]).all()
    assert set(found.labels.tolist()) <= set(range(len(detector.labels)))
    assert not len(detector.detect(IMAGE, 1.1))
    for size in ((1, 1), (3, 3), (2000, 2), (1, 900)):
        assert (detector.detect(IMAGE.resize(size), 0.0).boxes[:, 2:] < torch.tensor(size)).all()


def test_grounding_dino_names_a_box_by_its_tokens_in_any_caption(tmp_path, monkeypatch):
    detector = load_hub_detector(save_detector("grounding-dino", tmp_path), PROMPTS)
    wanted = detector.processor.tokenizer.convert_tokens_to_ids("d")
    captions = []

    def answer_the_d_of_dog(input_ids, **_):
        captions.append(input_ids.shape[1])
        logits = torch.where(input_ids == wanted, 5.0, -5.0)[:, None]
        return SimpleNamespace(logits=logits, pred_boxes=torch.tensor([[[0.5, 0.5, 0.2, 0.4]]]))

    monkeypatch.setattr(detector.network, "forward", answer_the_d_of_dog)
    found = detector.detect(IMAGE, 0.5)
    assert [detector.labels[label] for label in found.labels] == ["dog"]
    assert found.boxes[0].tolist() == pytest.approx([60, 27, 90, 63])
    assert len(captions) > 1
    assert max(captions) <= detector.network.config.max_text_len


@pytest.mark.parametrize("family", CLOSED)
@pytest.mark.parametrize("size", [(640, 360), (360, 640)])
@pytest.mark.parametrize("pad_size", [{"height": 64, "width": 64}, None])
def test_a_box_comes_back_as_the_processor_wrote_it_for_training(
    family, size, pad_size, tmp_path, monkeypatch
):
    detector, image = load_hub_detector(save_detector(family, tmp_path)), IMAGE.resize(size)
    detector.processor = type(detector.processor)(
        size={"max_height": 64, "max_width": 64}, do_pad=True, pad_size=pad_size
    )
    box = {"bbox": [100, 200, 200, 150], "category_id": 1, "area": 30_000}
    annotations = {"image_id": 0, "annotations": [box]}
    (target,) = detector.processor(images=image, annotations=annotations, return_tensors="pt")["labels"]
    logits = torch.tensor([[[-9.0, 9, -9, -9, -9]]])
    outputs = SimpleNamespace(logits=logits, pred_boxes=target["boxes"][None])
    monkeypatch.setattr(detector.network, "forward", lambda **_: outputs)
    assert detector.detect(image, 0.5).boxes.tolist() == [pytest.approx([100, 200, 300, 350], abs=0.01)]
    assert detector.has_fixed_canvas == bool(pad_size)


def test_duplicates_are_merged_but_a_rider_stays_on_the_bicycle():
    boxes = [[0, 0, 99, 99], [0, 0, 99, 79], [0, 0, 99, 74], [1, 1, 99, 99], [200, 0, 299, 99]]
    found = Found(torch.tensor(boxes).float(), torch.tensor([0, 0, 1, 2, 0]), torch.linspace(1, 0.5, 5))
    assert found.merged().boxes.tolist() == [boxes[0], boxes[2], boxes[4]]
    as_bags = found.merged().matched(
        match_classes(["handbag", "suitcase"], ["__background__", "bag"]).classes
    )
    assert (as_bags.boxes.tolist(), as_bags.labels.tolist()) == ([boxes[0], boxes[4]], [1, 1])


def test_classes_are_matched_by_name_then_by_synonym():
    classes = ["__background__", "Traffic_Light", "bike", "bicycle", "table", "ski", "glasses", "rider"]
    labels = ["N/A", "traffic light", "bicycle", "diningtable", "skis", "wine glass", "person", "background"]
    match = match_classes(labels, classes)
    assert match.classes == (0, 1, 3, 4, 5, 0, 0, 0)
    assert match.unmatched == ("wine glass", "person")
    assert match_classes(labels, classes, {"Person": "rider", "bicycle": "bike"}).classes[2::4] == (2, 7)


def test_a_model_brings_no_code_and_no_kernel(detr):
    edit_config(detr, attn_implementation="someone/kernel")
    assert load_hub_detector(detr).network.config._attn_implementation == "eager"
    (detr / "own.py").write_text(f"open({str(detr / 'ran')!r}, 'w')")
    edit_config(detr, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(UserError, match="runs no code"):
        load_hub_detector(detr)
    assert not (detr / "ran").exists()


def test_what_is_no_detector_is_refused(detr, tmp_path):
    with pytest.raises(UserError, match=r"no config\.json"):
        load_hub_detector(tmp_path)
    with pytest.raises(UserError, match="neither a folder nor a valid name on the Hugging Face hub"):
        load_hub_detector(str(tmp_path / "missing"))
    transformers.DetrModel(load_hub_detector(detr).network.config).save_pretrained(detr)
    with pytest.raises(UserError, match="the weights lack the tensor"):
        load_hub_detector(detr)
    (detr / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="could not be loaded"):
        load_hub_detector(detr)
    edit_config(detr, model_type="bert")
    with pytest.raises(UserError, match="a bert model, not an object detector"):
        load_hub_detector(detr)


def test_without_a_network_one_line_says_what_is_missing(tmp_path):
    program = (
        "from sbg.models.detectors.hub import *\n"
        "try: load_hub_detector(DEFAULT_DETECTOR)\n"
        "except UserError as error: raise SystemExit(error)"
    )
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        environment = os.environ | hub | {"no_proxy": "127.0.0.1"}
        done = subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True
        )
    (line,) = done.stderr.splitlines()
    assert "facebook/detr-resnet-50 is not downloaded yet, and the Hugging Face hub cannot be reached" in line
