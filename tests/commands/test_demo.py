import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sbg import Cache
from sbg.cache_schema import SplitWriter


@pytest.fixture(scope="module")
def demo(tmp_path_factory, sbg):
    folder = tmp_path_factory.mktemp("demo") / "my demo"
    return folder, sbg("demo", "--out", folder)


def summary(results):
    return pd.read_csv(results / "summary.csv", index_col="method")


def test_the_demo_says_what_it_is_and_its_table_looks_like_a_real_one(demo):
    folder, printed = demo
    assert "synthetic" in printed
    table = summary(folder / "results")
    gains = (table.filter(like="@50") - table.loc["none"].filter(like="@50")).astype(float)
    generators, baselines = (
        gains.filter(like="sbg-", axis=0),
        gains.loc[["logit-adjust@1", "dlfe", "reweight"]],
    )
    assert (baselines["R@50"] < 0).all()
    assert (baselines["mR@50"] > 5).all()
    assert generators["A@50"].min() > gains.drop(generators.index)["A@50"].max() + 5
    assert gains.loc["sbg-paper", "A@50"] >= gains.loc["sbg-balanced", "A@50"] / 2
    assert table["A@100"].max() < 97
    assert (folder / "results" / "example.png").stat().st_size > 10_000


def test_its_settings_work_in_a_moved_folder(demo, tmp_path, monkeypatch, sbg):
    monkeypatch.chdir(shutil.copytree(demo[0], tmp_path / "moved"))
    sbg("extract", "--split", "val")
    sbg("eval", "--out", "again", "--no-report")
    assert (tmp_path / "moved/again/metrics.csv").read_bytes() == (
        demo[0] / "results/metrics.csv"
    ).read_bytes()


def test_the_lead_is_lost_when_union_features_are_shuffled(demo, tmp_path, monkeypatch, sbg):
    monkeypatch.chdir(tmp_path)
    original = Cache(demo[0] / "cache.zarr")
    statistics = {"predicate_counts": original.predicate_counts(), "seen_triplets": original.seen_triplets()}
    shuffled = Cache.open_or_create("cache.zarr", original.header, statistics)
    rng = np.random.default_rng(0)
    for split in original.splits():
        writer = SplitWriter(shuffled, split, "shuffled")
        names = [
            writer.write(position, replace(part, union_features=rng.permutation(part.union_features)))
            for position, part in enumerate(original.parts(split, {"union_features"}))
        ]
        writer.finish(names, original.manifest(split).coverage)
    sbg("train-bgan")
    sbg("eval", "--no-report")
    table = summary(tmp_path / "results")
    assert table.loc["sbg-balanced", "A@50"] < table.loc["reweight", "A@50"] + 2.5


def test_the_demo_overwrites_nobody_s_project(tmp_path, refused):
    (tmp_path / "sbg.toml").write_text('[data]\npath = "mine"\n')
    assert "was not made by the demo" in refused("demo", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["sbg.toml"]
