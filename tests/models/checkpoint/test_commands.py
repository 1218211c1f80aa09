import pandas as pd
import pytest
import torch

from sbg.models.detectors.foreign import read_foreign_weights
from tests.models.checkpoint.drawn import write_data, write_run


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_data(tmp_path / "data", train=4, val=2, test=2)


def scored():
    """The model and task of the results."""
    metrics = pd.read_csv("results/metrics.csv")
    return set(zip(metrics.model, metrics.task, strict=True))


def test_a_checkpoint_and_a_data_folder_give_a_table(checkpoints, data, tmp_path, sbg, refused):
    checkpoint = write_run(tmp_path / "run", checkpoints, "causal", "sgdet")
    assert "trained for sgdet, not sgcls" in refused(
        "init", data, "--checkpoint", checkpoint, "--task", "sgcls"
    )
    sbg("init", data, "--checkpoint", checkpoint)
    sbg("extract")
    sbg("eval", "--no-report")
    assert scored() == {("causal", "sgdet")}


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_a_relation_model_trains_on_a_detector_only_checkpoint(checkpoints, data, tmp_path, sbg, preset):
    checkpoint = write_run(tmp_path / "run", checkpoints, "motif", "predcls")
    weights = read_foreign_weights(checkpoint)
    weights.discard("roi_heads.relation")
    torch.save({"model": weights.tensors}, checkpoint)

    sbg("init", data, "--checkpoint", checkpoint, "--task", "sgcls", "--preset", preset)
    sbg("train-sgg", "--iterations", 1)
    checkpoint.unlink()
    sbg("extract", "--split", "test")
    sbg("eval", "--no-report")
    assert scored() == {("transformer", "sgcls")}
