"""The default correction against the dataset-level ones on real annotations, as in docs/results.md."""

import pandas as pd
import pytest

pytestmark = pytest.mark.acceptance


@pytest.fixture
def project(tmp_path, monkeypatch, sbg):
    def run(*init_options, seeds=(0,)):
        monkeypatch.chdir(tmp_path)
        sbg("init", *init_options, "--preset", "small")
        sbg("train-sgg")
        for split in ("train", "val", "test"):
            sbg("extract", "--split", split)
        trained = sbg("train-bgan", "--cache", "cache.zarr", *(f"--seed={seed}" for seed in seeds))
        print(trained, sbg("eval"))
        return trained

    return run


def test_photographs_go_through_all_stages(project, shared):
    project(shared / "data/gqa200", "--splits", shared / "data/gqa200/split-photos.json")
    table = pd.read_csv("results/summary.csv", index_col="method")
    assert table.loc["none", "R@100"] >= 50
    assert table.loc["sbg-balanced", "mR@100"] > table.loc["none", "mR@100"]


@pytest.mark.parametrize(("data", "splits"), [("vrd", None), ("gqa200", "split-all.json")])
def test_the_default_beats_the_baselines_over_three_seeds(project, shared, data, splits):
    folder = shared / "data" / data
    trained = project(
        folder, "--detector", "none", *(["--splits", folder / splits] if splits else []), seeds=(0, 1, 2)
    )
    assert "put back" not in trained
    differences = pd.read_csv("results/differences.csv")
    gains = differences.query("method == 'sbg-balanced' and metric == 'headline'").set_index("baseline")
    assert gains.loc["none", "ci_low"] > 0
    assert (gains.loc[["logit-adjust", "dlfe"], "value"] >= 0.5).all()
    assert gains.loc["reweight", "value"] >= -0.3
