"""What a release wrote opens in every later one.

Each archive is a tiny project as one format version left it: drawn scenes, sbg.toml, a model, a cache with a
generator of each recipe, results, and a detector whose weights are zeroed to keep it small. Never write one
again; add one for each new version.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from sbg import Cache, load_settings
from sbg.evaluate import Results
from sbg.models.detectors.build import build_detector
from sbg.models.weights import load_weights, read_header, save_weights
from sbg.pairs import Pairs
from sbg.train_bgan import load_generators
from support.settings import edit_settings
from tests.project.album import write_times

RELEASED = Path(__file__).parent / "released"
every_archive = pytest.mark.parametrize("archive", sorted(RELEASED.glob("*.zip")), ids=lambda path: path.stem)


@every_archive
def test_a_released_project_still_gives_its_results(archive, tmp_path, monkeypatch, sbg):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert "is whole" in sbg("cache", "verify")

    sbg("eval", "--out", "again", "--no-report")
    again, released = (pd.read_csv(f"{folder}/metrics.csv").iloc[:, :8] for folder in ("again", "results"))
    assert {"sbg-paper", "sbg-balanced"} < set(released["method"])
    # Later releases add rows and metrics.
    same = released
    # `logit-adjust` is fitted again, and before version 5 its search had no negative τ.
    rows = json.loads(Path("again/run.json").read_bytes())["rows"]
    tau = next(row["settings"]["strength"] for row in rows if row["method"] == "logit-adjust")
    if tau < 0 and "logit-adjust@1" not in set(released["method"]):
        same = released.query("method != 'logit-adjust'").reset_index(drop=True)
    pd.testing.assert_frame_equal(same.iloc[:, :7].merge(again, how="left"), same)
    stored = Results.load("results").metrics().set_index(["method", "metric", "k"])["value"]
    expected = released.set_index(["method", "metric", "k"])["value"]
    pd.testing.assert_series_equal(stored[expected.index], expected, atol=1e-4)
    assert "sbg-balanced" in sbg("table", "results", "--out", "table")

    cache = Cache("cache.zarr")
    pairs = Pairs.from_part(next(cache.parts("test", {"union_features"})), cache.header, torch.device("cpu"))
    for generator in load_generators("cache.zarr"):
        np.testing.assert_allclose(
            generator.score(pairs), np.load(f"results/{generator.method}.npy"), rtol=1e-3
        )

    # The weights and the data must still have the fingerprints that the cache recorded, and its outputs.
    (stored,) = Cache("cache.zarr").parts("test")
    shutil.rmtree("cache.zarr/test")
    sbg("extract", "--split", "test")
    np.testing.assert_allclose(next(Cache("cache.zarr").parts("test")).logits, stored.logits, atol=1e-3)

    with_detector = load_settings().override("detector", weights=tmp_path / "detector.safetensors")
    assert build_detector(with_detector, Cache("cache.zarr").header.classes).num_classes == 7


def edit_annotations(folder):
    file = Path("scenes", folder, "_annotations.coco.json")
    contents = json.loads(file.read_text())
    contents["annotations"][0]["bbox"][2] += 1
    file.write_text(json.dumps(contents))


def rename_a_predicate():
    for file in Path("scenes").glob("*/*.json"):
        file.write_text(file.read_text().replace('"near"', '"beside"'))


def replace_the_model():
    model = load_weights("model.safetensors")
    next(model.relation.parameters()).add_(1)
    save_weights(model, Path("model.safetensors"), read_header(Path("model.safetensors"))["training"])


@every_archive
@pytest.mark.parametrize(
    ("change", "output"),
    [
        (lambda: edit_annotations("train"), "model.safetensors"),
        (lambda: edit_annotations("val"), "model.safetensors"),
        (lambda: edit_annotations("test"), "cache.zarr"),
        (lambda: edit_settings({"train.learning_rate": 0.1}), "model.safetensors"),
        (lambda: edit_settings({"detector.weights": "detector.safetensors"}), "model.safetensors"),
        (rename_a_predicate, "model.safetensors"),
        (replace_the_model, "cache.zarr"),
    ],
    ids=["train", "val", "test", "a setting", "a detector", "a name", "the model"],
)
def test_a_released_project_is_checked_against_what_it_recorded(
    archive, tmp_path, monkeypatch, refused, change, output
):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    change()
    assert re.search(f"{output}(/test)? is out of date", refused("eval"))


@every_archive
def test_run_trains_nothing_in_a_released_project_and_can_renew_it(archive, tmp_path, monkeypatch, sbg):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    edit_settings({"model.label": "mine"})
    before = write_times("cache.zarr"), Path("model.safetensors").read_bytes()
    assert "mine, predcls" in sbg("run")
    assert (write_times("cache.zarr"), Path("model.safetensors").read_bytes()) == before
    edit_settings({"model.name": "frequency"})
    assert "sbg-paper" in sbg("run", "--force")
    assert "up to date" in sbg("run")


@pytest.fixture
def version_5(tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASED / "version-5.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def rows_of(folder, name):
    metrics = pd.read_csv(f"{folder}/metrics.csv").iloc[:, :8]
    return metrics[metrics["method"].str.startswith(name)].reset_index(drop=True)


@pytest.mark.usefixtures("version_5")
def test_the_released_rows_and_fits_of_a_user_still_open(sbg):
    shutil.unpack_archive(RELEASED / "methods/version-5.zip")  # It adds two seeds of `mine (power=2.0)`.
    released = rows_of("results", "mine")
    assert set(released["seed"]) == {1, 2}
    sbg("eval", "--no-report")
    pd.testing.assert_frame_equal(rows_of("results", "mine"), released)

    Path("mine.py").write_text(Path("mine.py").read_text().replace("torch.rand", "1 / 0 * torch.rand"))
    assert "mine.py has changed" in sbg("eval", "--no-report")
    assert rows_of("results", "mine").empty
    for fit in Path("cache.zarr/generators/methods").glob("*.safetensors"):
        sbg("eval", "--no-report", "--out", "loaded", "--method", "mine.py:Mine", "--load-fit", fit)
    loaded = rows_of("loaded", "mine").sort_values("seed", kind="stable")
    assert loaded["value"].tolist() == released["value"].tolist()


@pytest.mark.usefixtures("version_5")
def test_a_generator_that_read_the_sum_is_not_averaged_with_a_new_seed(sbg):
    sbg("train-bgan", "--recipe", "paper", "--seed", 1)
    sbg("eval", "--no-report")
    seeds = rows_of("results", "sbg-paper").groupby("method")["seed"].unique().map(list).to_dict()
    assert seeds == {"sbg-paper (summed_inputs=True)": [0], "sbg-paper (summed_inputs=False)": [1]}
