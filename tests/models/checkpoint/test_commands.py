import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from sbg import load_settings
from sbg.cache_schema import Cache
from sbg.cache_schema.cache import sealed
from sbg.core.digests import digest
from sbg.datasets import fingerprint, load_dataset, read_image
from sbg.datasets.synthetic import write_scenes
from sbg.models.checkpoint.config import RELATION_HEAD
from sbg.models.checkpoint.forks import CodeBase, PySGG
from support.settings import edit_settings
from tests.datasets.writers import load
from tests.models.checkpoint.plain_network import run_network
from tests.models.checkpoint.random_checkpoints import RELATION, config_entries, random_state, write_run


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_scenes(tmp_path / "data", train=4, val=2, test=2)


def scored():
    """The model and task of the results."""
    metrics = pd.read_csv("results/metrics.csv")
    return set(zip(metrics.model, metrics.task, strict=True))


def test_a_checkpoint_and_a_data_folder_give_a_table(data, tmp_path, sbg, refused):
    checkpoint = write_run(tmp_path / "run", "causal", "sgdet")
    assert "trained for sgdet, not sgcls" in refused(
        "init", data, "--checkpoint", checkpoint, "--task", "sgcls"
    )
    sbg("init", data, "--checkpoint", checkpoint)
    sbg("extract")
    sbg("eval", "--no-report")
    assert scored() == {("causal", "sgdet")}


@pytest.mark.parametrize(
    ("model", "task"), [("transformer", "predcls"), ("motif", "sgcls"), ("vctree", "sgdet")]
)
def test_the_cache_holds_what_the_checkpoint_computes(data, tmp_path, sbg, model, task):
    sbg("init", data, "--checkpoint", write_run(tmp_path / "run", model, task))
    sbg("extract", "--split", "test")
    (part,) = Cache("cache.zarr").parts("test")
    expected = []
    for scene in load(data).splits["test"]:
        boxes, labels = torch.tensor(scene.boxes), torch.tensor(scene.labels)
        given = {"predcls": (boxes, labels), "sgcls": (boxes,), "sgdet": ()}[task]
        expected.append(
            run_network(random_state(model), config_entries(model, task), model, read_image(scene), *given)
        )
    assert part.object_labels.tolist() == [label for image in expected for label in image.labels]
    assert part.pairs.tolist() == [list(pair) for image in expected for pair in image.pairs]
    np.testing.assert_allclose(part.logits, torch.cat([image.logits for image in expected]), atol=1e-3)


def test_a_cache_that_misread_a_forks_checkpoint_is_refused(data, tmp_path, monkeypatch, sbg, refused):
    entries = {f"{RELATION_HEAD}.OBJECT_CLASSIFICATION_REFINE": False}
    sbg("init", data, "--checkpoint", write_run(tmp_path / "run", "motif", "sgcls", entries=entries))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(PySGG, "departures", CodeBase.departures)
        sbg("extract", "--split", "test")
    # Only format version 1 ran a fork wrongly, and it kept no lineage.
    root = Path("cache.zarr/zarr.json")
    header = json.loads(root.read_text())["attributes"]["sbg"] | {"lineage": None}
    splits = load_dataset(load_settings().data).splits
    header["fingerprints"]["data"] = digest({split: fingerprint(scenes) for split, scenes in splits.items()})
    root.write_bytes(sealed(header))
    assert "an earlier sbg misread it" in refused("eval")
    sbg("extract", "--split", "test", "--force")
    sbg("eval", "--no-report")


def test_a_cache_follows_its_checkpoint_and_that_ones_config(data, tmp_path, sbg, refused):
    checkpoint = write_run(tmp_path / "run", "causal", "predcls")
    sbg("init", data, "--checkpoint", checkpoint)
    edit_settings({"model.checkpoint_config": None, "model.task": None})
    sbg("extract")
    sbg("train-bgan", "--iterations", 1)

    edit_settings({"model.effect": "TDE"})
    assert "model.effect in sbg.toml changed" in refused("eval")
    sbg("run", "--force")
    assert scored() == {("causal+tde", "predcls")}
    config = checkpoint.with_name("config.yml")
    config.write_text(config.read_text().replace("MIN_SIZE_TEST: 128", "MIN_SIZE_TEST: 96"))
    assert "config.yml has changed" in refused("eval")
    write_run(tmp_path / "other", "motif", "predcls").replace(checkpoint)
    assert "model_final.pth has changed" in refused("eval")


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_a_relation_model_trains_on_a_detector_only_checkpoint(data, tmp_path, sbg, preset):
    checkpoint = write_run(tmp_path / "run", "motif", "predcls", drop=RELATION)
    sbg("init", data, "--checkpoint", checkpoint, "--task", "sgcls", "--preset", preset)
    sbg("train-sgg", "--iterations", 1)
    checkpoint.unlink()
    sbg("extract", "--split", "test")
    sbg("eval", "--no-report")
    assert scored() == {("transformer", "sgcls")}
