import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from sbg import fitting_splits
from sbg.core.errors import UserError
from sbg.corrections import Dlfe, LogitAdjust
from sbg.evaluate import Results, evaluate, score_parts
from support.outputs import (
    BASELINE_ROWS,
    Sharpened,
    as_records,
    draw_image,
    draw_images,
    keep_best,
    make_header,
    probabilities,
    write_cache,
    write_split,
)
from support.toy_outputs import folder_contents

HEADER = make_header()
CSV_FILES = ["confusions", "differences", "groups", "means", "metrics", "per_predicate", "summary"]
TABLES = [*(f"{name}.csv" for name in CSV_FILES), "tallies.npz"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write_cache(tmp_path_factory.mktemp("stage") / "cache.zarr", HEADER)


def told(results, words):
    return any(words in note for note in results.notes)


def test_the_command_writes_the_same_bytes_twice(cache, sbg, tmp_path):
    for name in ("first", "second"):
        printed = sbg("eval", "--cache", cache.location, "--out", tmp_path / name)
    files = sorted(path.name for path in (tmp_path / "first").glob("[!.]*"))
    assert files == sorted([*TABLES, "per_predicate.svg", "report.html", "run.json", "tradeoff.svg"])
    for name in set(files) - {
        "run.json",
        "tallies.npz",
    }:  # They hold the command, with its --out, and the times.
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    assert "mR@50/100" in printed
    assert "chosen on val." in (tmp_path / "first/report.html").read_text()

    lines = (tmp_path / "first" / "metrics.csv").read_text().splitlines()
    assert lines[0] == "model,method,seed,task,split,metric,k,value,ci_low,ci_high"
    assert lines[1].startswith("toy,none,,predcls,test,R,20,")
    metrics = pd.read_csv(tmp_path / "first" / "metrics.csv")
    assert metrics["method"].unique().tolist() == BASELINE_ROWS
    assert metrics["value"].between(metrics["ci_low"], metrics["ci_high"]).all()


def test_the_command_finds_the_generators_of_the_cache(sbg, tmp_path):
    rng = np.random.default_rng(0)
    for first_id, split in [(0, "test"), (100, "train")]:
        images = [
            image | {"union_features": rng.normal(size=(len(image["pairs"]), 16))}
            for image in draw_images(HEADER, 20, first_id)
        ]
        cache = write_split(tmp_path / "cache.zarr", HEADER, split, images).location
    sbg("train-bgan", "--cache", cache, "--iterations", 10)
    sbg("eval", "--cache", cache, "--out", tmp_path, "--strength", 0)
    summary = pd.read_csv(tmp_path / "summary.csv").set_index("method")
    assert summary.index[-2:].tolist() == ["sbg-balanced", "sbg-balanced@0"]
    assert summary.loc["sbg-balanced@0", "mR@100"] < summary.loc["sbg-balanced", "mR@100"]
    assert "What sbg-balanced fixed" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (tmp_path / "training.svg").is_file()


def test_seeds_have_rows_of_their_own_and_are_averaged(cache):
    results = evaluate(cache, [Sharpened(HEADER, seed=seed) for seed in (0, 1)])
    seeds = results.metrics().query("method == 'own' and metric == 'mR' and k == 50")
    summary = results.summary().set_index("method")
    assert seeds["seed"].tolist() == [0, 1]
    assert seeds["value"].nunique() == summary.loc["own", "seeds"] == 2
    assert summary.loc["own", "mR@50"] == pytest.approx(seeds["value"].mean())
    gain = results.differences().query("method == 'own' and baseline == 'none' and metric == 'headline'")
    headlines = summary[["A@50", "A@100"]].mean(axis=1)
    assert gain["value"].item() == pytest.approx(headlines["own"] - headlines["none"])
    assert told(results, "own, seed 1: kept its starting point")


def test_strength_adds_rows_under_their_own_names(cache):
    summary = evaluate(cache, [Sharpened(HEADER)], strengths=[2, 1, 0]).summary().set_index("method")
    assert summary.index[-3:].tolist() == ["own", "own@0", "own@2"]
    assert summary.loc["own@0"].tolist() == summary.loc["none"].tolist()
    assert summary.loc["own@2", "R@50"] < summary.loc["own", "R@50"]


@pytest.mark.parametrize(
    ("corrections", "options", "message"),
    [
        ([], {"strengths": [2]}, "run `sbg train-bgan`"),
        ([Sharpened(HEADER)], {"strengths": [-1]}, "0 or more"),
        ([Sharpened(HEADER)], {"strengths": [float("nan")]}, "finite"),
        ([Sharpened(HEADER), Sharpened(HEADER)], {}, "its own name"),
    ],
)
def test_bad_requests_leave_earlier_results_alone(cache, tmp_path, corrections, options, message):
    evaluate(cache, out=tmp_path, report=False)
    before = folder_contents(tmp_path)
    with pytest.raises(UserError, match=message):
        evaluate(cache, corrections, out=tmp_path, **options)
    assert folder_contents(tmp_path) == before


def test_missing_features_and_missing_relations_are_refused(cache, tmp_path):
    correction = Sharpened(HEADER)
    correction.feature_arrays = frozenset({"union_features"})
    with pytest.raises(UserError, match="lacks union_features"):
        evaluate(cache, [correction])
    bare = write_split(
        tmp_path / "bare.zarr", HEADER, "test", [draw_image(HEADER, 0, 3) | {"gt_relations": []}]
    )
    with pytest.raises(UserError, match="no relations"):
        evaluate(bare)


def test_an_earlier_report_does_not_outlive_its_tables(cache, tmp_path):
    evaluate(cache, out=tmp_path)
    for name in ("training.svg", "notes.txt"):
        (tmp_path / name).write_text("mine")
    evaluate(cache, out=tmp_path, report=False)
    names = {path.name for path in tmp_path.iterdir()} - {".sbg-lock"}  # Some versions of filelock delete it.
    assert names == {*TABLES, "run.json", "notes.txt", "training.svg", ".sbg"}


@pytest.mark.parametrize(
    ("splits", "methods", "reason"),
    [
        (["test"], ["none"], "no training relations to count"),
        (["val", "test"], ["none"], "dlfe is left out"),
        (["train", "test"], ["none", "dlfe", "reweight"], "it needs a val split"),
    ],
)
def test_methods_that_the_cache_does_not_allow_are_left_out(tmp_path, splits, methods, reason):
    results = evaluate(write_cache(tmp_path / "cache.zarr", HEADER, splits, count=8))
    assert list(results.methods) == methods
    assert told(results, reason)


def test_nothing_is_tuned_on_a_copy_of_the_test_split(tmp_path):
    """Such a copy can no longer be written, but version 1 took it."""
    write_cache(tmp_path / "cache.zarr", HEADER, ["train", "test"], count=8)
    shutil.copytree(tmp_path / "cache.zarr/test", tmp_path / "cache.zarr/val")
    results = evaluate(tmp_path / "cache.zarr")
    assert "logit-adjust" not in results.methods
    assert told(results, "copy of the test split")


@pytest.mark.parametrize("split", ["train", "val"])
def test_scoring_the_split_that_was_fitted_on_says_so(cache, split):
    assert told(evaluate(cache, split=split), "their values are optimistic")


def test_logit_adjustment_is_the_best_on_val(cache):
    counts = cache.predicate_counts()
    rivals = [LogitAdjust(HEADER, counts, tau, kind) for tau in (0, 0.5, 1) for kind in ("uniform", "zero")]
    chosen, *others = score_parts(
        HEADER, cache.parts("val"), [LogitAdjust().fit_on(*fitting_splits(cache)), *rivals]
    )
    assert chosen.headline >= max(each.headline for each in others) > others[0].headline


def test_untrained_and_absent_predicates_are_named(tmp_path):
    header = make_header(predicates=["on", "near", "never"])
    for first_id, split in [(100, "test"), (0, "train")]:
        images = draw_images(header, 10, first_id)
        for image in images:
            image["gt_relations"] = image["gt_relations"][image["gt_relations"][:, 2] < 3]
        cache = write_split(tmp_path / "cache.zarr", header, split, images)
    results = evaluate(cache)
    assert told(results, 'no training relations, so they are not adjusted: "never"')
    assert told(results, "mR is capped at 66.7, because test lacks 1 of the 3 predicates")
    assert told(results, 'do not occur in test: "never"')

    records = as_records(header, images)
    own = np.concatenate([probabilities(header, each)[each.pair_labels == 2, 1] for each in records])
    assert Dlfe().fit_on(*fitting_splits(cache)).frequencies[1:].tolist() == pytest.approx([own.mean(), 1])


@pytest.mark.parametrize("form", ["list", "background", "names"])
def test_dlfe_takes_the_users_c(tmp_path, form):
    values = np.linspace(0.5, 0.01, 12).tolist()
    named = dict(reversed(list(zip(HEADER.predicates[1:], values, strict=True))))
    given = {"list": values, "background": [1, *values], "names": named}[form]
    (tmp_path / "c.json").write_text(json.dumps(given), encoding="utf-8-sig")
    cache = write_cache(tmp_path / "cache.zarr", HEADER, ["test"], count=8)
    (expected,) = score_parts(HEADER, cache.parts("test"), [Dlfe(HEADER, values)])
    assert dict(evaluate(cache, dlfe_frequencies=tmp_path / "c.json").scores[1]) == dict(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[0.1, ", "not JSON"),
        ("[0.1]", "list of 12"),
        ("{}", "'predicate 1' has c = None"),
        (str([0] * 12), "c = 0"),
    ],
)
def test_a_wrong_c_is_refused(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(UserError, match=message):
        Dlfe.from_json(HEADER, tmp_path / "c.json")


def test_annotated_pairs_get_only_the_acc_family(tmp_path):
    for first_id, split in enumerate(["train", "val", "test"]):
        images = draw_images(HEADER, 12, 100 * first_id, skill=1)
        for image, record in zip(images, as_records(HEADER, images), strict=True):
            image |= {name: image[name][record.pair_labels > 0] for name in ("pairs", "logits")}
        cache = write_split(tmp_path / "cache.zarr", HEADER, split, images)
    results = evaluate(cache, out=tmp_path)
    assert list(results.methods) == BASELINE_ROWS
    assert all("Acc" in name for name in results.metrics()["metric"])
    assert "F-Acc@10" in results.summary()
    assert "Acc against mAcc" in (tmp_path / "report.html").read_text()


def test_dropped_pairs_mark_what_is_not_proven(tmp_path):
    header = make_header("sgdet")
    images = [keep_best(header, draw_image(header, index, 6, detections=15), 70) for index in range(8)]
    results = evaluate(
        write_split(tmp_path / "cache.zarr", header, "test", images), [Sharpened(header)], out=tmp_path
    )
    marks = (
        pd.read_csv(tmp_path / "metrics.csv").query("metric == 'R'").set_index(["method", "k"])["approximate"]
    )
    assert marks["none"].tolist() == [False, False, True]
    assert marks["own"].all()
    assert all("approximate" in pd.read_csv(tmp_path / name) for name in TABLES[:-1] if name != "groups.csv")
    assert told(results, "The dropped pairs could change")
    assert Results.load(tmp_path).scores[0].exact_k == results.scores[0].exact_k


def test_no_zero_shot_row_gives_an_empty_value(tmp_path):
    for shift, split in enumerate(["train", "test"]):
        images = [image | {"gt_boxes": image["gt_boxes"] + 9 * shift} for image in draw_images(HEADER, 4)]
        cache = write_split(tmp_path / "cache.zarr", HEADER, split, images)
    evaluate(cache, out=tmp_path, report=False)
    assert "toy,none,,predcls,test,zR,20,,,\n" in (tmp_path / "metrics.csv").read_text()


def test_importing_the_stage_does_not_import_matplotlib():
    code = "import sys, sbg.evaluate; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
