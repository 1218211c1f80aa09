import pandas as pd
import pytest

from sbg import Cache
from sbg.ablate import stage
from sbg.ablate.variants import TABLES
from sbg.commands.ablate import TABLE_NAMES
from sbg.datasets.synthetic import write_scenes
from tests.toy_outputs import write_toy_cache

SETTINGS = """
[data]
path = "scenes"
[detector]
backbone = "tiny"
[model]
frequency_term = true
[train]
iterations = 3
batch_size = 4
[extract]
image_features = true
"""


def test_every_table_runs_in_a_project_that_allows_it(tmp_path, monkeypatch, sbg):
    monkeypatch.chdir(tmp_path)
    write_scenes("scenes", train=12, val=6, test=2)
    (tmp_path / "sbg.toml").write_text(SETTINGS)
    sbg("train-sgg")
    sbg("extract")
    weights = (tmp_path / "model.safetensors").read_bytes()
    assert "left out" not in sbg("ablate", "--seeds", 1, "--iterations", 2)
    table = pd.read_csv("results/ablations/ablations.csv", dtype={"table": str})
    assert tuple(TABLES) == TABLE_NAMES
    assert list(zip(table.table, table.variant, strict=True)) == [
        (key, row) for key in TABLES for row in TABLES[key]
    ]
    assert table["A@50"].between(0, 100).all()
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    assert Cache("cache.zarr").generator_names() == []


def test_a_stopped_study_resumes_to_the_same_tables(tmp_path, monkeypatch, sbg):
    monkeypatch.chdir(tmp_path)
    write_toy_cache("cache.zarr", [("train", 30), ("val", 10)])
    command = ("ablate", "--table", 8, "--table", 7, "--table", 12, "--seeds", 2, "--iterations", 5)
    printed = sbg(*command, "--out", "straight")
    assert "extract with --image-features" in printed
    assert "needs the sbg.toml" in printed

    train_generator, calls = stage.train_generator, []

    def stopped_once(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise RuntimeError("stopped")
        return train_generator(*arguments)

    monkeypatch.setattr(stage, "train_generator", stopped_once)
    with pytest.raises(RuntimeError, match="stopped"):
        sbg(*command, "--out", "resumed")
    sbg(*command, "--out", "resumed")
    assert len(calls) == 3 * 2 + 1
    for name in ("ablations.csv", "ablation_runs.csv"):
        assert (tmp_path / "resumed" / name).read_text() == (tmp_path / "straight" / name).read_text()
