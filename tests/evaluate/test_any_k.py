"""`sbg eval --k`, and the ranks from which users compute metrics of their own."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sbg.evaluate import Results, evaluate
from support.outputs import Sharpened, draw_image, make_header, with_rows, write_split

HEADER = make_header("sgcls")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    path = tmp_path_factory.mktemp("any_k") / "cache.zarr"
    for first_id, split in [(100, "train"), (0, "test")]:
        images = [draw_image(HEADER, first_id + index, boxes=10 + 3 * index, skill=1) for index in range(6)]
        cache = write_split(path, HEADER, split, images)
    return cache


def test_a_further_k_reaches_every_table_and_changes_no_other_value(cache, sbg, refused, tmp_path):
    options = ["--cache", cache.location, "--no-report", "--wmap"]
    sbg("eval", *options, "--out", tmp_path / "usual")
    printed = sbg("eval", *options, "--out", tmp_path / "deep", "--k", 1000, "--k", 300)
    assert "mR@50/100/300/1000" in printed
    for name in ("metrics", "means", "groups", "differences"):
        usual, deep = (pd.read_csv(tmp_path / folder / f"{name}.csv") for folder in ("usual", "deep"))
        assert {300, 1000} < set(deep["k"])
        pd.testing.assert_frame_equal(deep[~deep["k"].isin([300, 1000])].reset_index(drop=True), usual)
    summary = pd.read_csv(tmp_path / "deep/summary.csv")
    assert (summary["R@1000"] > summary["R@100"]).all()

    sbg("table", tmp_path / "deep", "--out", tmp_path, "--metric", "R@1000", "--metric", "IMR")
    table = pd.read_csv(tmp_path / "table.csv")
    assert table["sgcls R@1000"].tolist() == summary["R@1000"].tolist()
    assert table.columns[3:6].tolist() == ["sgcls IMR@10", "sgcls IMR@20", "sgcls IMR@50"]
    both = tmp_path / "deep", tmp_path / "usual"
    assert "`sbg eval --k`" in refused("table", *both, "--out", tmp_path, "--k", 1000)


@pytest.mark.parametrize("k", [0, -5, 10**9])
def test_an_impossible_k_is_refused(cache, refused, tmp_path, k):
    assert "K cannot be" in refused("eval", "--cache", cache.location, "--out", tmp_path, "--k", k)


def test_a_kept_row_has_no_value_for_what_it_was_not_scored_at(cache, tmp_path):
    first = evaluate(cache, [Sharpened(HEADER)], out=tmp_path, report=False)
    with_rows(first, lambda row: replace(row, ranks={"graph": row.ranks["graph"]})).save(tmp_path)
    results = evaluate(cache, out=tmp_path, ks=[1000], keep_methods=True)
    own = pd.read_csv(tmp_path / "metrics.csv").query("method == 'own'").set_index(["metric", "k"])["value"]
    assert own["R", 100] == pytest.approx(first.methods["own"].mean(("R", 100)), abs=1e-4)
    assert own[[("R", 1000), ("IMR", 10), ("pair-R", 50)]].isna().all()
    assert any("own was scored without R@1000" in note for note in results.notes)
    assert Results.load(tmp_path).ranks().query("method == 'own'")["independent_rank"].isna().all()


def test_the_ranks_give_the_metrics_back(cache, tmp_path):
    evaluate(cache, [Sharpened(HEADER, seed=seed) for seed in (0, 1)], out=tmp_path, report=False, ks=[300])
    results = Results.load(tmp_path)
    ranks = results.ranks().query("method == 'own' and seed == 1")
    scores = results.methods["own"].seeds[1]

    def recall(rows, column, k, by=()):
        return (rows[column] <= k).groupby([rows[name] for name in (*by, "image_id")]).mean()

    for k in (20, 300):
        assert 100 * recall(ranks, "rank", k).mean() == pytest.approx(scores["R", k])
        assert 100 * recall(ranks, "ng_rank", k).mean() == pytest.approx(scores["ng-R", k])
        assert 100 * recall(ranks.query("is_zero_shot"), "rank", k).mean() == pytest.approx(scores["zR", k])
        by_predicate = recall(ranks, "independent_rank", k, ["predicate"]).groupby("predicate").mean()
        assert 100 * by_predicate.sum() / 12 == pytest.approx(scores["IMR", k])
    distinct = ranks.query("not is_repeat")
    assert 100 * (distinct["predicted"] == distinct["predicate"]).mean() == pytest.approx(scores["Acc", 1])

    image = next(iter(cache.annotations("test")))
    own = ranks[ranks["image_id"] == image.image_id]
    assert own[["subject_box", "object_box"]].to_numpy().tolist() == image.relations[:, :2].tolist()
    assert own["object"].tolist() == np.array(HEADER.classes)[image.labels[image.relations[:, 1]]].tolist()
