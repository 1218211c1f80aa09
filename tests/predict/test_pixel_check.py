"""The pixel check, with a small SigLIP of random weights. Nothing is downloaded."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from sbg.predict import loading
from sbg.predict.pixel_check import PixelCheck
from tests.datasets.writers import write_json

PERSON, COUCH = [250, 120, 400, 400], [100, 200, 560, 430]


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip")
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.SiglipConfig(
        text_config=layers | {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0},
        vision_config=layers | {"image_size": 32, "patch_size": 8},
    )
    torch.manual_seed(0)
    hf.SiglipModel(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "sitting": 2, "standing": 3}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (640, 480), "grey").save("photo.jpg")


@pytest.fixture
def drawn(sbg):
    """Returns the output and the confident predicates for somebody in front of a couch."""

    def run(*options, subject="person"):
        entry = {"boxes": [PERSON, COUCH], "labels": [subject, "couch"]}
        output = sbg(
            "predict", "photo.jpg", "--boxes", write_json(Path("b.json"), {"photo.jpg": entry}), *options
        )
        graph = json.loads(Path("graphs/photo.json").read_bytes())
        return output, [graph["relations"][row]["predicate"] for row in graph["confident"]]

    return run


@pytest.mark.parametrize(("posture", "expected"), [("sitting", ["sitting on"]), ("standing", [])])
def test_only_a_posture_that_the_image_shows_is_drawn(drawn, siglip, monkeypatch, posture, expected):
    monkeypatch.setattr(loading, "PixelCheck", lambda: PixelCheck(siglip))
    monkeypatch.setattr(PixelCheck, "postures", lambda self, image, boxes: [posture] * len(boxes))
    assert drawn()[1] == drawn(subject="Persons")[1] == expected
    assert drawn("--no-pixel-check")[1] == ["sitting on"]


def test_the_model_is_not_loaded_unless_a_person_sits_or_stands(drawn, monkeypatch):
    monkeypatch.setattr(PixelCheck, "_read", None)
    output, predicates = drawn(subject="pillow")
    assert predicates == ["on"]
    assert "pixel check" not in output


def test_a_least_score_leaves_the_check_out(drawn, refused, monkeypatch):
    monkeypatch.setattr(loading, "PixelCheck", None)
    assert drawn("--min-score", 0.1)[1] == ["sitting on"]
    assert "would do nothing" in refused("predict", "photo.jpg", "--min-score", 0.1, "--pixel-check")


def test_without_its_model_the_graph_is_made_and_is_not_taken_for_checked(drawn, siglip, monkeypatch):
    monkeypatch.setattr(loading, "PixelCheck", lambda: PixelCheck("nobody/absent"))
    output, predicates = drawn()
    assert predicates == ["sitting on"]
    assert "The pixel check is left out: the model nobody/absent" in output
    monkeypatch.setattr(loading, "PixelCheck", lambda: PixelCheck(siglip))
    assert "already done" not in drawn()[0]
    assert "already done" in drawn()[0]


def test_each_box_is_judged_alone_wherever_it_lies(siglip):
    check = PixelCheck(siglip)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 900, 3), np.uint8))
    boxes = np.array(
        [[0, 0, 900, 60], [899.5, 59.5, 900, 60], [-30, -9, 20, 50], [3, 3, 3.1, 40]], np.float32
    )
    assert check._load()
    postures = check.postures(image, boxes)
    assert set(postures) <= {"sitting", "standing"}
    assert postures == [check.postures(image, box[None])[0] for box in boxes]
