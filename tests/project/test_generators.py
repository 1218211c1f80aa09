"""`--name`, `--set` and [bgan]."""

from pathlib import Path

import pandas as pd
import pytest

from sbg.train_bgan import load_generators
from tests.manual.pages import code_blocks

pytestmark = pytest.mark.usefixtures("in_toy_folder")
EVAL = ("eval", "--no-report")


def configure(*entries):
    Path("sbg.toml").write_text("\n".join(["[bgan]", "iterations = 2", *entries]))


def trained(setting="alpha"):
    return {(each.method, each.seed): getattr(each.recipe, setting) for each in load_generators("cache.zarr")}


def test_a_sweep_ends_in_one_table(sbg):
    for alpha in (0.5, 8):
        sbg("train-bgan", "--name", f"alpha={alpha}", "--set", f"alpha={alpha}", "--iterations", 30)
    assert trained() == {("alpha=0.5", 0): 0.5, ("alpha=8", 0): 8}
    sbg(*EVAL)
    assert pd.read_csv("results/summary.csv")["method"].tolist()[-2:] == ["alpha=0.5", "alpha=8"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "alpha"], "give KEY=VALUE"),
        (["--set", "alfa=1"], "no setting 'alfa'; it has iterations, alpha"),
        (["--set", "sliding=true"], "recipe balanced has no setting 'sliding'"),
        (["--set", "alpha=much"], "alpha=much: input should be a valid number"),
        (["--set", "alpha=nan"], "finite"),
        (["--set", "dropout=1"], "less than 1"),
        (["--recipe", "papers"], "choose balanced or paper"),
        (["--name", "../up"], "cannot be part of a file name"),
        (["--name", "sbg-paper"], "like a built-in"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_trained(refused, options, cause):
    assert cause in refused("train-bgan", *options)
    assert trained() == {}


def test_the_settings_file_chooses_and_an_option_outranks_it(sbg):
    configure('recipe = "paper"', 'name = "mine"', "seed = [1, 2]", "alpha = 0.5")
    sbg("train-bgan")
    sbg("train-bgan", "--set", "alpha=3", "--seed", 2)
    assert trained() == {("mine", 1): 0.5, ("mine", 2): 3}
    sbg("train-bgan", "--recipe", "balanced", "--name", "mine", "--seed", 3, "--iterations", 2)
    assert "alpha=3.0" in sbg(*EVAL)


@pytest.mark.parametrize(
    ("edited", "change"),
    [
        (["alpha = 3"], "bgan.alpha in sbg.toml changed from 1.0 to 3.0"),
        ([], "bgan.alpha in sbg.toml changed from 1.0 to 2.0"),
        (["alpha = 1", "width = 8"], "bgan.width in sbg.toml changed from 256 to 8"),
        (['recipe = "paper"'], "bgan.recipe in sbg.toml changed from balanced to paper"),
    ],
)
def test_an_edit_outdates_the_projects_generator_and_run_renews_it(sbg, refused, edited, change):
    configure('name = "mine"', "alpha = 1")
    sbg("train-bgan", "--name", "other")
    sbg("run")
    other = Path("cache.zarr/generators/other-seed0.safetensors").read_bytes()
    configure('name = "mine"', *edited)
    assert change in refused(*EVAL)
    assert change in refused("table", "results")
    assert change in sbg("run")
    assert "up to date" in sbg("run")
    assert Path("cache.zarr/generators/other-seed0.safetensors").read_bytes() == other


def test_a_section_without_a_recipe_is_about_both(sbg, refused):
    configure("width = 8")
    sbg("train-bgan", "--recipe", "paper")
    assert trained("iterations") == {("sbg-paper", 0): 2}
    configure("alpha = 1")
    assert "sbg-paper with seed 0 is out of date: bgan.alpha" in refused(*EVAL)


def test_run_trains_the_seeds_that_are_missing(sbg):
    configure("seed = 1")
    sbg("run")
    configure("seed = [1, 2]")
    assert sbg("run").count("Trained") == 1
    assert list(trained()) == [("sbg-balanced", 1), ("sbg-balanced", 2)]


@pytest.mark.parametrize("command", ["run", "train-bgan"])
def test_a_wrong_entry_is_named(refused, command):
    configure("alfa = 1")
    assert "[bgan]: recipe balanced has no setting 'alfa'" in refused(command)


def test_the_section_of_the_manual_is_valid(sbg):
    Path("sbg.toml").write_text(*code_blocks("docs/guides/generators.md", "toml"))
    sbg("train-bgan", "--iterations", 1)
    assert trained("width") == {("wide", seed): 1024 for seed in range(3)}
