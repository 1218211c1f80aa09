"""A row that sbg defines is scored only when it is new, and the terminal ends with an answer."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from sbg.evaluate import Results, evaluate, paired_difference
from sbg.evaluate.notes import verdict
from sbg.metrics import scoring
from support.outputs import BASELINE_ROWS
from support.toy_outputs import folder_contents, write_toy_cache

pytestmark = pytest.mark.usefixtures("in_toy_folder")
EVAL = ("eval", "--no-report")


@pytest.fixture
def scored(monkeypatch, sbg):
    """Runs a command, and returns the names of the corrections that it scored or tuned."""
    names, score_pairs = set(), scoring.score_pairs
    monkeypatch.setattr(
        scoring, "score_pairs", lambda each, *rest: names.add(each.method) or score_pairs(each, *rest)
    )

    def run(*arguments):
        names.clear()
        sbg(*arguments)
        return set(names)

    return run


def tables():
    return {name: data for name, data in folder_contents(Path("results")).items() if name.endswith(".csv")}


def test_only_what_is_new_is_scored_and_the_tables_are_the_same(sbg, scored):
    everything = {"none", "logit-adjust", "dlfe", "reweight", "sbg-balanced"}
    sbg("train-bgan", "--iterations", 2)
    assert scored("eval") == everything
    report = Path("results/report.html").read_bytes()
    assert scored("eval") == scored(*EVAL) == scored("eval") == set()
    assert Path("results/report.html").read_bytes() == report
    assert scored(*EVAL, "--method", "inf") == {"inf"}
    assert scored(*EVAL, "--method", "inf") == set()
    sbg("train-bgan", "--iterations", 3)
    assert scored(*EVAL) == {"sbg-balanced"}
    reused = tables()
    assert scored(*EVAL, "--method", "inf", "--fresh") == everything | {"inf"}
    assert tables() == reused
    for options in (["--k", 200], ["--wmap"]):
        assert scored(*EVAL, *options) == everything


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_replaced_split_is_scored_again(scored, split):
    scored(*EVAL)
    write_toy_cache("other.zarr", [("train", 9), ("val", 9), ("test", 9)])
    shutil.rmtree(f"cache.zarr/{split}")
    shutil.copytree(f"other.zarr/{split}", f"cache.zarr/{split}")
    assert "logit-adjust" in scored(*EVAL)


def test_the_rows_of_one_split_are_not_taken_for_another():
    evaluate("cache.zarr", split="train", out="results", report=False)
    results = evaluate("cache.zarr", split="val", out="results", report=False)
    assert results.summary().equals(evaluate("cache.zarr", split="val").summary())


def test_rows_and_their_options_stay_until_they_are_asked_to_go(sbg):
    Path("c.json").write_text("[0.9, 0.01, 0.5, 0.5, 0.5]")
    sbg("train-bgan", "--iterations", 2)
    sbg(*EVAL, "--strength", 2, "--dlfe-c", "c.json")
    before = tables()
    evaluate("cache.zarr", out="results", report=False)
    assert tables() == before
    sbg("train-bgan", "--iterations", 2, "--seed", 1)
    sbg(*EVAL)
    assert len(Results.load("results").methods["sbg-balanced@2"].seeds) == 2
    shutil.rmtree("cache.zarr/generators")
    assert "left out" not in sbg(*EVAL)
    assert list(Results.load("results").methods) == BASELINE_ROWS
    with_c = tables()
    sbg(*EVAL, "--fresh")
    assert tables() != with_c


def test_the_terminal_shows_each_baseline_once_and_ends_with_the_verdict(sbg):
    sbg("train-bgan", "--iterations", 80, "--set", "width=32")
    lines = sbg(*EVAL).splitlines()
    results = Results.load("results")
    rows = [line.split()[0].partition("@")[0] for line in lines if re.search(r"\d / +\d", line)]
    assert rows == ["none", "logit-adjust", "dlfe", "reweight", "sbg-balanced"]
    assert not any("chosen on val" in line for line in lines)
    assert set(BASELINE_ROWS) < set(pd.read_csv("results/summary.csv")["method"])

    rival = max(BASELINE_ROWS, key=lambda name: results.methods[name].headline)
    lead = paired_difference(results.methods["sbg-balanced"].seeds, results.methods[rival].seeds)
    assert lines[-1].startswith(
        f"In A, sbg-balanced is {lead.value:.1f} points better than the best baseline, {rival}, "
        f"and this difference is significant (95% interval: {lead.low:.1f} to {lead.high:.1f})."
    )
    counts = dict(zip(results.predicates, results.ground_truth.predicate_counts(), strict=True))
    named = re.findall(r'"([^"]+)" \(\+([\d.]+) points from (\d+) relations', lines[-1])
    assert all(counts[name] == int(count) for name, _, count in named)
    assert lead.value / 2 <= sum(float(points) for _, points, _ in named) <= lead.value + 5


def test_without_a_method_the_verdict_is_on_the_best_baseline():
    text = verdict(evaluate("cache.zarr"))
    assert text == "In A, the best baseline, logit-adjust, is exactly as good as the uncorrected model."
