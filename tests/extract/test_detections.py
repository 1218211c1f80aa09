"""SGDet through stages 1 and 3, with a detector that finds the drawn scenes' objects by their colours."""

import pandas as pd
import pytest
import torch

from sbg import Cache
from tests.train_sgg.colour_detector import ColourDetector


@pytest.fixture
def trained(tmp_path, monkeypatch, make_project):
    monkeypatch.setattr("sbg.models.detectors.build._class_of", lambda _: ColourDetector)
    entries = {"model.task": "sgdet", "train.iterations": 10, "train.batch_size": 4}
    monkeypatch.chdir(make_project(tmp_path, entries, ["train-sgg"], scenes=(12, 3, 12)))


@pytest.mark.usefixtures("trained")
def test_what_is_proven_on_the_best_pairs_equals_the_result_on_all(sbg):
    tables = {}
    for name, options in {"all": (), "many": ("--keep-best", 24), "few": ("--keep-best", 2)}.items():
        sbg("extract", "--cache", f"{name}.zarr", "--split", "test", *options)
        sbg("eval", "--cache", f"{name}.zarr", "--out", name, "--no-report")
        tables[name] = (
            pd.read_csv(f"{name}/metrics.csv").set_index(["method", "metric", "k"]).dropna(subset="value")
        )
    pairs = [Cache(f"{name}.zarr").manifest("test").pairs for name in tables]
    assert pairs[0] > pairs[1] > pairs[2]
    assert tables["few"].loc[("none", "R", 20), "approximate"]
    assert not tables["many"].loc[("none", "R", 20), "approximate"]
    proven = tables["many"].query("not approximate")["value"]
    assert proven.equals(tables["all"]["value"][proven.index])


@pytest.mark.usefixtures("trained")
def test_feature_maps_that_are_not_finite_do_not_pass_for_an_empty_image(refused, monkeypatch):
    feature_maps = ColourDetector.feature_maps
    monkeypatch.setattr(
        ColourDetector,
        "feature_maps",
        lambda *arguments: [level * torch.nan for level in feature_maps(*arguments)],
    )
    assert "image 15: the feature maps hold a NaN or an infinity" in refused("extract", "--split", "test")
