"""`sbg eval --method`, and run.json."""

import json
import re
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

from sbg import Cache
from sbg.evaluate import stage
from sbg.evaluate.methods import load_method
from support.outputs import BASELINE_ROWS, Sharpened
from support.toy_outputs import write_toy_cache

pytestmark = pytest.mark.usefixtures("in_toy_folder")

MINE = """
import torch, sbg

class Mine(sbg.Correction):
    method = "mine"
    power = 1.5

    def fit(self, train, val):
        self.weights = (train.counts + 1.0) ** -self.power * (1 + 3 * torch.rand(5))

    def score(self, pairs):
        return pairs.probabilities * self.weights
"""
EVAL = ("eval", "--no-report")
METHOD = ("--method", "my idea.py:Mine")


@pytest.fixture(autouse=True)
def file(in_toy_folder):
    Path("my idea.py").write_text(MINE, encoding="utf-8-sig", newline="\r\n")
    return Path("my idea.py")


def rows(name="metrics.csv"):
    return pd.read_csv(f"results/{name}").query("method == 'mine'").reset_index(drop=True)


def test_a_method_is_a_row_like_any_other(sbg):
    assert "mine (2 seeds)" in sbg("eval", *METHOD, "--seed", 3, "--seed", 4)
    seeds = rows().query("metric == 'mAcc' and k == 1")
    assert seeds["seed"].tolist() == [3, 4]
    assert (seeds["ci_low"] < seeds["ci_high"]).all()
    assert set(rows("differences.csv")["baseline"]) == set(BASELINE_ROWS)
    report = Path("results/report.html").read_text(encoding="utf-8")
    assert "What mine fixed" in report
    assert "What mine broke" in report
    assert all("mine" in Path(f"results/{name}.svg").read_text() for name in ("tradeoff", "per_predicate"))


def test_its_row_outlives_the_next_eval_without_its_code_being_run(sbg, file):
    file.write_text(MINE + "open('ran', 'a').write('x')\n")
    sbg(*EVAL, *METHOD)
    before = rows()
    sbg("train-bgan", "--iterations", 2)
    for _ in range(2):
        sbg("eval")
    pd.testing.assert_frame_equal(rows(), before)
    assert "sbg-balanced" in set(rows("differences.csv")["baseline"])
    assert Path("ran").read_text() == "x"
    sbg(*EVAL, "--fresh")
    assert rows().empty


def test_seeds_of_separate_runs_join_one_row_until_the_code_changes(sbg, file):
    sbg(*EVAL, *METHOD, "--seed", 1, "--seed", 2)
    sbg(*EVAL, *METHOD, "--seed", 2, "--seed", 3)
    assert rows("summary.csv")["seeds"].tolist() == [3]
    file.write_text(MINE.replace("1 + 3", "1 + 2"))
    assert "mine with seed 1 is left out" in sbg(*EVAL, *METHOD)
    assert set(rows()["seed"]) == {0}


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_row_does_not_outlive_a_split(sbg, split):
    sbg(*EVAL, *METHOD)
    write_toy_cache("other.zarr", [("train", 9), ("val", 9), ("test", 9)])
    shutil.rmtree(f"cache.zarr/{split}")
    shutil.copytree(f"other.zarr/{split}", f"cache.zarr/{split}")
    assert re.search(r"split \w+ (has changed|is new)", sbg(*EVAL))
    assert rows().empty


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        ("pairs.logits.softmax(1)", "shape (960, 6); return shape (960, 5)"),
        ("pairs.logits[:, 1:]", "negative or not finite"),
        ("pairs.probabilities / 0", "negative or not finite"),
        ("pairs.probabilities * torch.nan", "negative or not finite"),
        ("None", "`score` returned NoneType"),
    ],
)
def test_wrong_scores_get_one_line_that_names_the_method(refused, file, scores, cause):
    file.write_text(MINE.replace("pairs.probabilities * self.weights", scores))
    line = refused(*EVAL, *METHOD)
    assert line.startswith("Error: mine")
    assert cause in line
    assert not any(Path("results").iterdir())


@pytest.mark.parametrize(
    ("address", "more", "cause"),
    [
        ("my idea.py", "", "as in mine.py:Mine"),
        ("other.py:Mine", "", "no such file"),
        ("my idea.py:Main", "", 'has no class Main; it has "Mine"'),
        ("my idea.py:Mine", "def (", "line 13"),
        (
            "my idea.py:Mine",
            "    def __init__(self, rate): pass",
            "`__init__` is missing a required argument: 'rate'",
        ),
        ("my idea.py:Mine", "    method = 'reweight'", "like a built-in"),
        ("my idea.py:Bare", "class Bare: pass", "derive it from sbg.Correction"),
        ("my idea.py:Bare", "class Bare(sbg.Correction): pass", "Bare has no `score`"),
    ],
)
def test_a_wrong_method_is_named(refused, file, address, more, cause):
    file.write_text(MINE + more)
    assert cause in refused(*EVAL, "--method", address)


def test_a_seed_without_a_method_is_refused(refused):
    assert "--seed is for --method" in refused(*EVAL, "--seed", 1)


def test_subclasses_and_neighbouring_files_make_variants(sbg, file):
    Path("ideas").mkdir()
    file.rename("ideas/first_idea.py")
    Path("ideas/second.py").write_text("from first_idea import Mine\nclass Mild(Mine):\n    power = 0.1\n")
    sbg(*EVAL, "--method", "ideas/first_idea.py:Mine", "--method", "ideas/second.py:Mild")
    assert pd.read_csv("results/summary.csv")["method"].tolist()[-2:] == [
        "mine (class=Mine, power=1.5)",
        "mine (class=Mild, power=0.1)",
    ]


def test_run_json_makes_the_table_again(sbg):
    sbg("train-bgan", "--name", "short", "--set", "iterations=3", "--set", "alpha=1", "--seed", 5)
    sbg(*EVAL, *METHOD, "--seed", 7, "--strength", 2)
    run, table = json.loads(Path("results/run.json").read_text()), Path("results/metrics.csv").read_bytes()
    assert (run["versions"]["torch"], run["device"]) == (torch.__version__.partition("+")[0], "cpu")
    assert {"train split", "val split", "test split", "short-seed5 generator"} < set(run["digests"])
    by_method = {row["method"]: row for row in run["rows"]}
    assert by_method["mine"]["settings"] == {"class": "Mine", "power": 1.5}

    shutil.rmtree("results")
    shutil.rmtree("cache.zarr/generators")
    short = by_method["short"]
    chosen = [f"--set={key}={short['settings'][key]}" for key in ("iterations", "alpha", "width")]
    sbg("train-bgan", "--name", short["method"], "--seed", short["seed"], *chosen)
    sbg(*shlex.split(run["command"])[1:])
    assert Path("results/metrics.csv").read_bytes() == table


def methods():
    return pd.read_csv("results/summary.csv")["method"].tolist()[len(BASELINE_ROWS) :]


def test_a_sweep_is_a_loop_that_ends_in_one_table(sbg):
    for power in (0.5, 1):
        sbg(*EVAL, *METHOD, "--set", f"power={power}")
    sbg(*EVAL, *METHOD, "--set", "power=0", "--name", "flat")
    assert sorted(methods()) == ["flat", "mine (power=0.5)", "mine (power=1.0)"]
    run = json.loads(Path("results/run.json").read_text())
    assert [row["settings"]["power"] for row in run["rows"][len(BASELINE_ROWS) :]] == [0, 1, 0.5]


SETTINGS = """
import sbg

class Mine(sbg.Correction):
    steps, is_on, label, widths, path, strength, width = 1, False, "a", (1, 2), None, 1, 4

    def __init__(self, rate=0.1, seed=0):
        self.derived = [rate, self.width * self.steps, seed]

    def score(self, pairs):
        return pairs.probabilities
"""


def test_set_reaches_attributes_and_arguments_before_anything_is_derived_from_them(file):
    file.write_text(SETTINGS)
    given = {"steps": "3", "is_on": "true", "label": "007", "widths": "[4, 5]", "path": "a b.npy"}
    given |= {"rate": "1e-3", "width": "8", "strength": "0.5"}
    (made,) = load_method(METHOD[1], [7], "named", given)
    assert [getattr(made, key) for key in given if key != "rate"] == [
        3,
        True,
        "007",
        (4, 5),
        "a b.npy",
        8,
        0.5,
    ]
    assert (made.derived, made.seed, made.method) == ([0.001, 24, 7], 7, "named")
    assert (type(made).steps, type(made)().width) == (1, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "stepz=1"], "has no setting 'stepz'; it has \"is_on\""),
        (["--set", "steps=many"], "give a number"),
        (["--set", "is_on=2"], "give true or false"),
        (["--set", "seed=2"], "has no setting 'seed'"),
        (["--set", "steps=1", "--set", "steps=2"], "gives steps twice"),
        (["--set", "derived=1"], "has no setting 'derived'"),
        (["--set", "steps"], "give KEY=VALUE"),
        (["--name", "reweight"], "like a built-in"),
        (["--name", "both", "--method", "inf"], "exactly one --method"),
    ],
)
def test_a_wrong_setting_or_name_is_refused(refused, file, options, cause):
    file.write_text(SETTINGS)
    assert cause in refused(*EVAL, *METHOD, *options)


def test_a_subclass_has_its_own_name_unless_its_parent_chose_one(file):
    file.write_text(
        SETTINGS + "class Child(Mine): pass\nclass Named(Mine): method = 'x'\nclass Last(Named): pass"
    )
    assert [load_method(f"{file}:{name}")[0].method for name in ("Mine", "Child", "Last")] == [
        "Mine",
        "Child",
        "x",
    ]


def test_a_namesake_from_another_class_does_not_replace_a_row(sbg, file):
    file.write_text(MINE + "class Mild(Mine):\n    power = 0.1\n")
    for name in ("Mine", "Mild", "Mine"):
        sbg(*EVAL, "--method", f"{file}:{name}")
    assert methods() == ["mine (class=Mine, power=1.5)", "mine (class=Mild, power=0.1)"]
    Path("other.py").write_text(MINE.replace("3 *", "2 *"))
    sbg(*EVAL, "--method", "other.py:Mine", "--seed", 1)
    assert len(methods()) == 3
    assert methods()[0] == "mine (class=Mine, file=../other.py, power=1.5)"


def test_a_name_with_other_settings_keeps_the_earlier_row(sbg):
    for power in (1, 2):
        sbg(*EVAL, *METHOD, "--name", "a@b", "--set", f"power={power}")
    assert methods() == ["a@b (power=2.0)", "a@b (power=1.0)"]


def test_runs_that_end_together_keep_each_others_rows():
    both_are_scoring = threading.Barrier(2)

    class Waiting(Sharpened):
        def score(self, pairs):
            both_are_scoring.wait(timeout=60)
            return super().score(pairs)

    rivals = [Waiting(Cache("cache.zarr").header, name) for name in "ab"]
    run = partial(stage.evaluate, "cache.zarr", out="results", report=False)
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, [rivals[:1], rivals[1:]]))
    assert sorted(methods()) == ["a", "b"]
