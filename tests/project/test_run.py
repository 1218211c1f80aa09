import shutil
from pathlib import Path

import pandas as pd
import pytest

from sbg import Cache, load_settings
from sbg.datasets.synthetic import write_scenes
from sbg.train_bgan import BalancedRecipe, load_generators
from sbg.train_bgan.recipes import DEFAULT_RECIPES
from support.settings import edit_settings
from support.toy_outputs import write_toy_cache
from tests.project.album import QUICK, saved_split, write_times


@pytest.fixture(autouse=True)
def quick_default(monkeypatch):
    monkeypatch.setitem(DEFAULT_RECIPES, "balanced", BalancedRecipe(iterations=2))


def rewritten(before):
    """The top-level outputs and the cache's folders in which a file was written."""
    changed = {Path(path) for path, _ in write_times().items() - before.items()}
    return {path.parts[path.parts[0] == "cache.zarr"] for path in changed}


def test_from_settings_to_the_table_and_then_nothing(tmp_path, monkeypatch, sbg):
    monkeypatch.chdir(tmp_path)
    write_scenes("data", 12, 3, 3)
    assert "Next: sbg run" in sbg("init", "data", "--backbone", "tiny", "--task", "sgdet")
    edit_settings(QUICK)
    monkeypatch.setattr("sbg.train_detector.recipe.DetectorTraining.iterations", lambda *_: 40)
    printed = sbg("run")
    assert "COCO mAP" in printed
    assert load_settings().detector.weights == tmp_path / "detector.safetensors"
    assert pd.read_csv("results/summary.csv")["method"].tolist()[-1] == "sbg-balanced"

    before = write_times()
    for arguments in [(), ("--force",)]:
        again = sbg("run", *arguments)
        assert "up to date" in again
        assert again.endswith(printed[printed.index("transformer, sgdet, test") :])
    assert write_times() == before

    sbg("init", "data", "--backbone", "tiny", "--task", "sgdet", "--force")
    edit_settings({"detector.weights": None})
    before = write_times()
    assert "up to date" in sbg("run")
    assert rewritten(before) == {"sbg.toml"}


@pytest.mark.parametrize(
    ("missing", "made"),
    [
        ("results/summary.csv", {"results"}),
        ("cache.zarr/generators", {"generators"}),
        ("cache.zarr/test", {"test"}),
        ("model.safetensors", {"model.safetensors", "model.training.json"}),
    ],
)
def test_only_what_is_missing_is_made(album, sbg, missing, made):
    shutil.rmtree(missing) if Path(missing).is_dir() else Path(missing).unlink()
    before = write_times()
    sbg("run")
    assert made <= rewritten(before) <= made | {"results", ".sbg"}


def test_force_says_what_changed_and_replaces_only_that(album, sbg, refused):
    album.put(saved_split()["test"][0], paint=999)
    before = write_times()
    assert "`sbg run --force`" in refused("run")
    assert write_times() == before
    printed = sbg("run", "--force")
    assert printed.index("image files of split test have changed") < printed.index("test holds")
    assert rewritten(before) == {"test", "results"}


def test_what_is_renewed_equals_a_fresh_project_and_keeps_its_options(album, sbg):
    sbg("train-sgg", "--force", "--seed", 1)
    sbg("extract", "--force", "--feature-width", 4)
    sbg("train-bgan", "--iterations", 3)
    sbg("train-bgan", "--recipe", "paper", "--seed", 7, "--iterations", 1)
    album.add(6)
    sbg("init", "data", "--backbone", "tiny", "--force")
    edit_settings(QUICK)
    sbg("run", "--force")
    assert [(each.seed, each.recipe.iterations) for each in load_generators("cache.zarr")] == [(0, 3), (7, 1)]
    renewed = Path("results/metrics.csv").read_bytes()

    for output in ("cache.zarr", "results"):
        shutil.rmtree(output)
    sbg("train-sgg", "--force", "--seed", 1)
    sbg("extract", "--feature-width", 4)
    sbg("train-bgan", "--iterations", 3)
    sbg("train-bgan", "--recipe", "paper", "--seed", 7, "--iterations", 1)
    sbg("eval", "--no-report")
    assert Path("results/metrics.csv").read_bytes() == renewed


def test_an_imported_cache_is_never_replaced(album, sbg, refused):
    shutil.rmtree("cache.zarr")
    write_toy_cache("cache.zarr", [("train", 9), ("test", 4)])
    for command in ("run", "extract"):
        assert "was imported" in refused(command, "--force")
    Path("sbg.toml").write_text('results = "imported"')
    assert "sbg-balanced" in sbg("run")
    assert Cache("cache.zarr").manifest("train").images == 9


def test_run_scores_a_method_even_if_all_else_is_up_to_date(in_toy_folder, sbg):
    Path("sbg.toml").write_text("")
    Path("mine.py").write_text(
        "import sbg\nclass Mine(sbg.Correction):\n    power = 1\n"
        "    def score(self, pairs): return pairs.probabilities ** self.power"
    )
    sbg("run")
    assert "squared" in sbg("run", "--method", "mine.py:Mine", "--set", "power=2", "--name", "squared")
    assert "squared" in sbg("run").partition("up to date")[2]
