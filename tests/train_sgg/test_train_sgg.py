import json
import math
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from sbg.core.errors import UserError
from sbg.datasets import load_dataset
from sbg.models import load_weights
from sbg.models.weights import read_header
from sbg.train_sgg import train_sgg
from sbg.train_sgg.examples import Examples
from tests.train_sgg.runs import elsewhere, untrained, written

NAMES = ["transformer", "motif", "vctree"]


def test_a_killed_run_resumes_to_the_same_weights(settings, sbg):
    settings = settings.override("train", iterations=60).override("model", name="motif")
    config = written(settings)
    with subprocess.Popen([sys.executable, "-m", "sbg", "train-sgg", "--config", config]) as process:
        while not list(config.parent.glob("model.*.resume")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not settings.model.weights.exists()

    assert "Resuming at step" in sbg("train-sgg", "--config", config)

    resumed, whole = load_weights(settings.model.weights), train_sgg(elsewhere(settings))
    assert (resumed.fingerprint, resumed.label_frequencies) == (whole.fingerprint, whole.label_frequencies)
    assert not list(config.parent.glob("model.*.resume"))


def test_two_processes_give_the_weights_of_one(settings):
    settings = settings.override("model", name="motif", task="sgcls").override("train", batch_size=5)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launch, "--nproc-per-node=2", "-m", "sbg", "train-sgg", "--config", written(settings)], check=True
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As torchrun does: the order of a sum depends on the threads.
    try:
        alone = train_sgg(elsewhere(settings))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(load_weights(settings.model.weights).state_dict(), alone.state_dict())
    assert load_weights(settings.model.weights).label_frequencies == pytest.approx(alone.label_frequencies)


def test_finished_weights_are_neither_trained_again_nor_replaced_unasked(settings, sbg, refused):
    config, weights = written(settings), settings.model.weights
    sbg("train-sgg", "--config", config)
    first = weights.read_bytes()

    assert "already trained" in sbg("train-sgg", "--config", config)
    assert "--force" in refused("train-sgg", "--config", config, "--seed", 1)
    assert weights.read_bytes() == first

    sbg("train-sgg", "--config", config, "--seed", 1, "--force")
    resolved = json.loads(weights.with_suffix(".training.json").read_text())
    assert weights.read_bytes() != first
    assert (resolved["recipe"]["seed"], resolved["recipe"]["iterations"], resolved["kept"]["step"]) == (
        1,
        4,
        4,
    )


def test_training_stops_at_the_first_loss_that_is_not_finite(settings):
    steps = []
    with pytest.raises(UserError, match="not finite at step 2"):
        train_sgg(settings.override("train", learning_rate=1e30), lambda *rows: steps.append(rows))
    assert len(steps) == 1
    assert not settings.model.weights.exists()


def test_the_hook_sees_each_step_and_changes_nothing(settings):
    steps = []

    def hook(*rows):
        steps.append(rows)
        torch.rand(3)

    model = train_sgg(settings, hook)

    logits, union, labels = steps[0]
    assert len(steps) == 4
    assert (logits.shape, union.shape) == ((len(labels), 12), (len(labels), model.feature_width()))
    assert not logits.requires_grad
    assert model.fingerprint == train_sgg(elsewhere(settings)).fingerprint


def test_rtpb_lifts_the_rare_predicates(settings):
    def rare_lead(rtpb):
        rows = []
        changed = settings.override("train", iterations=20, debias="rtpb" if rtpb else "none").override(
            "detector", kind="none"
        )
        model = train_sgg(changed, lambda logits, *_: rows.append(logits.mean(dim=0)), force=True)
        assert model.name == "transformer" + "+rtpb" * rtpb
        return rows[-1][model.predicates.index("standing on")] - rows[-1][model.predicates.index("on")]

    assert rare_lead(True) > rare_lead(False) + 1


@pytest.mark.usefixtures("colour_detector")
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
@pytest.mark.parametrize("name", NAMES)
def test_images_with_no_box_one_box_or_no_relation_train(settings, monkeypatch, name, task, batch_size):
    dataset = load_dataset(settings.data)
    scenes = dataset.splits["train"]
    odd = [
        replace(scene, boxes=scene.boxes[:count], labels=scene.labels[:count], relations=scene.relations[:0])
        for scene, count in zip(scenes, (0, 1, 3), strict=False)
    ]
    flat = replace(scenes[3], boxes=scenes[3].boxes[:, [0, 1, 0, 3]])
    dataset = replace(dataset, splits={"train": [*odd, flat, scenes[4]], "val": [flat, scenes[5]]})
    monkeypatch.setattr("sbg.datasets.Dataset.related", lambda _: dataset)

    model = train_sgg(
        settings.override("model", name=name, task=task).override(
            "train", iterations=5, batch_size=batch_size
        )
    )

    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.usefixtures("colour_detector")
@pytest.mark.parametrize("name", NAMES)
def test_the_paper_preset_learns(settings, monkeypatch, name):
    narrow = {"feature_width": 32, "pooling_width": 32, "hidden_width": 16, "inner_width": 16, "key_width": 4}
    monkeypatch.setattr("sbg.train_sgg.build.preset_entries", lambda *_: narrow)
    settings = settings.override("model", name=name, task="sgdet", preset="paper").override("data", flip=True)

    def validation_loss(iterations):
        changed = settings.override("train", iterations=iterations, learning_rate=0.3)
        config = train_sgg(changed, force=True).config
        assert (config.features, config.frequency_keys) == ("pyramid", 49)
        return read_header(settings.model.weights)["training"]["kept"]["loss"]

    assert validation_loss(8) < validation_loss(1)


@pytest.mark.usefixtures("colour_detector")
def test_a_mirrored_image_keeps_its_boxes_on_their_objects(settings):
    model, scenes = untrained(settings.override("model", task="sgcls"))
    examples = Examples(model)
    plain, mirrored = examples.of(examples.views([scenes[0]] * 2, [False, True]))
    assert np.array_equal(mirrored.view.boxes[:, 0], 127 - scenes[0].boxes[:, 2])
    assert np.array_equal(plain.view.boxes, scenes[0].boxes)
    torch.testing.assert_close(mirrored.objects.logits, plain.objects.logits)


def test_the_weights_do_not_depend_on_how_many_maps_are_kept(settings, monkeypatch):
    kept = train_sgg(settings)
    monkeypatch.setattr("sbg.train_sgg.examples._KEPT_BYTES", 300_000)
    assert train_sgg(elsewhere(settings)).fingerprint == kept.fingerprint


def test_label_embeddings_start_from_word_vectors(settings, tmp_path):
    glove = tmp_path / "glove.txt"
    glove.write_bytes("\ufeffcar 1 2 3\r\nthe 0 0 0\r\nroad 4 5 6\r\n".encode())
    model, _ = untrained(settings.override("model", name="motif", task="sgcls", word_vectors=glove))
    context, road = model.relation.context, model.classes.index("road")
    assert context.input_embedding.weight[model.classes.index("car")].tolist() == [1, 2, 3]
    assert context.edge_embedding.weight[road].tolist() == [4, 5, 6]
    assert context.decoder.embedding.weight[road + 1].tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("car 1 2\nroad 1", "line 2"),
        ("car one", "line 1"),
        (f"car {math.nan}", "line 1"),
        ("the 1", "no class"),
    ],
)
def test_wrong_word_vectors_are_refused(settings, tmp_path, text, message):
    (tmp_path / "glove.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        train_sgg(settings.override("model", word_vectors=tmp_path / "glove.txt"))


@pytest.mark.parametrize(
    ("model", "detector", "message"),
    [
        ({"task": "sgdet"}, {}, "sbg train-detector"),
        ({"task": "sgcls"}, {"kind": "none"}, "needs pixels"),
        ({"checkpoint": "model_final.pth"}, {}, "needs no training"),
        ({"effect": "TDE"}, {}, "causal predictor"),
        ({}, {"backbone": "no-such-net"}, "timm has no backbone"),
    ],
)
def test_settings_that_cannot_train_are_refused(settings, refused, model, detector, message):
    config = written(settings.override("model", **model).override("detector", **detector))
    assert message in refused("train-sgg", "--config", config)
    assert not settings.model.weights.exists()
