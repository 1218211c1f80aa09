import json
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sbg.train_bgan import load_generators


def logged(run, name):
    return {event.step: event.value for event in EventAccumulator(f"logs/{run}").Reload().Scalars(name)}


def test_every_kind_of_training_is_logged(tmp_path, monkeypatch, sbg, make_project):
    entries = {"bgan.iterations": 3, "train.iterations": 2, "train.batch_size": 2}
    monkeypatch.chdir(make_project(tmp_path, entries, scenes=(8, 4, 2)))
    sbg("run", "--tensorboard", "logs")
    (generator,) = load_generators("cache.zarr")
    losses = {point["iteration"]: point["supervised_loss"] for point in generator.history}
    assert logged("sbg-balanced-seed0", "supervised_loss") == pytest.approx(losses)
    assert list(logged("train-sgg", "loss")) == [1, 2]
    last = json.loads(Path("model.training.json").read_text())["validation"][-1]
    assert logged("train-sgg", "val/loss")[2] == pytest.approx(last["loss"])
    sbg("train-detector", "--iterations", 2, "--tensorboard", "logs")
    assert list(logged("train-detector", "loss")) == [1, 2]


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch, refused):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert f"{sys.executable} -m pip install tensorboard" in refused("train-bgan", "--tensorboard", tmp_path)
