"""Every model and task through train-sgg, extract, train-bgan and eval."""

import pandas as pd
import pytest

from sbg.init.settings_file import save_settings
from sbg.settings import Settings
from sbg.train_detector import train_detector


@pytest.fixture(scope="module")
def trained_detector(drawn_scenes, tmp_path_factory):
    settings = Settings(
        data={"path": drawn_scenes},
        detector={"backbone": "tiny"},
        model={"weights": tmp_path_factory.mktemp("detector") / "model.safetensors"},
    )
    return train_detector(settings, iterations=200).path


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
@pytest.mark.parametrize("name", ["transformer", "motif", "vctree"])
def test_each_model_learns_each_task(settings, sbg, request, tmp_path, name, task):
    settings = settings.override("model", name=name, task=task)
    settings = settings.override("train", iterations=40, batch_size=8, learning_rate=0.01)
    if task == "sgdet":
        settings = settings.override("detector", weights=request.getfixturevalue("trained_detector"))
    config = tmp_path / "sbg.toml"
    save_settings(settings, config)

    sbg("train-sgg", "--config", config)
    sbg("extract", "--config", config, "--split", "all")
    sbg("train-bgan", "--config", config, "--iterations", 100)
    sbg("eval", "--config", config, "--no-report")

    metrics = pd.read_csv(settings.results / "metrics.csv")
    values = metrics.query("k == 50").set_index(["method", "metric"])["value"]
    assert set(zip(metrics["model"], metrics["task"], strict=True)) == {(name, task)}
    # Guessing among the 11 predicates, or always saying one of them, reaches a mean recall of 9 at most.
    assert values["none", "mR"] > 18
    assert values["none", "R"] > 45
    assert values["sbg-balanced", "mR"] > 18
