"""Groups of predicates, confusions, the spread over seeds, and the choices of `sbg table`."""

import json
import shutil
import statistics
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sbg.core.errors import UserError
from sbg.evaluate import Results, Selection, evaluate, join_results, paired_difference
from sbg.evaluate.groups import thirds
from support.outputs import (
    Sharpened,
    as_records,
    draw_images,
    make_header,
    probabilities,
    with_rows,
    write_cache,
    write_split,
)
from support.plain_loop import recalls
from support.simulation import GROUP_NAMES, coverage

HEADER = make_header()
INTERVAL = ["value", "ci_low", "ci_high"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Results with three seeds of `own`, beside their cache."""
    folder = tmp_path_factory.mktemp("paper")
    cache = write_cache(folder / "cache.zarr", HEADER, ["train", "test"])
    evaluate(cache, [Sharpened(HEADER, seed=seed) for seed in range(3)], out=folder, report=False)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return Results.load(folder)


def joined(*all_results, **options):
    return join_results(
        {Path(str(index)): each for index, each in enumerate(all_results)}, Selection(**options)
    )


def test_thirds_follow_the_training_counts():
    assert thirds([1, 9, 0, 5, 5, 5, 2]) == {"head": [2, 4], "body": [5, 6], "tail": [1, 3, 7]}
    assert [len(each) for each in thirds(range(50)).values()] == [16, 17, 17]
    assert thirds(None) == thirds([0, 0, 0]) == thirds([4, 1]) == {}


def test_a_group_has_the_mean_of_its_predicates_recalls(folder, results):
    groups = pd.read_csv(folder / "groups.csv").query("k == 50").set_index(["method", "group"])
    by_predicate = pd.read_csv(folder / "per_predicate.csv").fillna({"R@50": 0})
    expected = by_predicate.groupby(["method", "group"])["R@50"].mean()
    pd.testing.assert_series_equal(groups["value"].sort_index(), expected, check_names=False, atol=1e-3)
    assert ((groups["ci_low"] <= groups["value"]) & (groups["value"] < groups["ci_high"] + 1e-9)).all()
    own = groups.loc["own"]
    whole = np.average(own["value"], weights=own["predicates"])
    assert whole == pytest.approx(results.methods["own"].mean(("mR", 50)), abs=1e-3)
    assert own["count"].sum() == len(results.ground_truth.images)


def test_the_intervals_of_groups_hold_the_true_value():
    assert min(coverage(30, 12, 100, GROUP_NAMES).values()) >= 85


def test_the_users_groups_reach_every_output_as_text(folder, sbg, tmp_path):
    name = "=<b>_100%"
    (tmp_path / "g.json").write_text(
        json.dumps({name: ["predicate 3", "predicate 1"], "rare": ["predicate 2"]})
    )
    printed = sbg(
        "eval", "--cache", folder / "cache.zarr", "--out", tmp_path, "--groups", tmp_path / "g.json"
    )
    assert (
        f"{name} has 2 predicates, rare has 1 predicate. The groups leave out 9 of the predicates" in printed
    )
    assert pd.read_csv(tmp_path / "groups.csv")["group"].unique().tolist() == [f"'{name}", "rare"]
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "=&lt;b&gt;_100%-mR@100" in report
    assert "Commonest after" in report

    sbg("table", tmp_path, "--out", tmp_path, "--metric", f"{name}-mR@50")
    assert r"PredCls =\<b\>\_100%-mR@50" in (tmp_path / "table.md").read_text()
    assert r"\textgreater{}\_100\%-mR" in (tmp_path / "table.tex").read_text().replace(r"\penalty9999{}", "")
    stored = pd.read_csv(tmp_path / "table.csv")
    assert stored.iloc[0, 2] == pytest.approx(
        Results.load(folder).scores[0].by_predicate("mR", 50)[[0, 2]].mean(), abs=1e-4
    )
    sbg("table", folder, "--out", tmp_path, "--metric", f"{name}-mR@50", "--groups", tmp_path / "g.json")
    regrouped = pd.read_csv(tmp_path / "table.csv").query("method != 'own'")
    pd.testing.assert_frame_equal(regrouped.drop(columns="note"), stored.drop(columns="note"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not JSON"),
        ('["predicate 1"]', "holds no groups"),
        ('{"a": []}', "not a list of predicate names"),
        ('{"a": [1]}', "not a list of predicate names"),
        ('{"a": ["predicat 12"]}', 'the most similar names are "predicate 12"'),
        ('{"a": ["predicate 1"], "b": ["predicate 1"]}', "listed 2 times"),
        ('{"a": ["predicate 1"], "a": ["predicate 2"]}', "is empty, or is already used"),
        ('{"ng": ["predicate 1"]}', "is empty, or is already used"),
    ],
)
def test_wrong_groups_are_refused(folder, refused, tmp_path, text, cause):
    (tmp_path / "g.json").write_text(text)
    assert cause in refused("table", folder, "--out", tmp_path, "--groups", tmp_path / "g.json")


def test_one_test_set_cannot_have_two_tails(results):
    other = replace(results, model="other", train_counts=results.train_counts[::-1]).with_groups()
    assert len(joined(results, other).frame) == 8
    with pytest.raises(UserError, match='different predicates in group "tail"'):
        joined(results, other, metrics=["tail-mR"])


def plain_confusions(header, records, lift):
    counts = Counter()
    for image in records:
        scores = probabilities(header, image) * lift
        weighted = scores.max(axis=1, initial=0) * image.object_scores[image.pairs].prod(axis=1)
        for row in set(map(tuple, image.gt_relations.tolist())):
            matches = [
                index
                for index, pair in enumerate(image.pairs)
                if (
                    recalls(image, (*pair, row[2]), row)
                    if header.task == "sgdet"
                    else tuple(image.object_sources[pair]) == row[:2]
                )
            ]
            if matches and (best := scores[max(matches, key=weighted.__getitem__)].argmax() + 1) != row[2]:
                counts[header.predicates[row[2]], header.predicates[best]] += 1
    return counts


@pytest.mark.parametrize("task", ["sgcls", "sgdet"])
def test_confusions_are_those_of_a_plain_loop(tmp_path, task):
    header = make_header(task)
    images = draw_images(header, 25, skill=1)
    cache = write_split(tmp_path / "cache.zarr", header, "test", images)
    evaluate(cache, [Sharpened(header, seed=seed) for seed in (0, 4)], out=tmp_path, report=False)
    before, *seeds = (
        plain_confusions(header, as_records(header, images), np.arange(1, 13) ** power) for power in (0, 1, 2)
    )
    after = seeds[0] + seeds[1]

    def found(limit):
        own = Results.load(tmp_path).confusions(limit).query("method == 'own'")
        return {
            (row.true_predicate, row.predicted_predicate): (row.count_before, row.count_after)
            for row in own.itertuples()
        }

    assert found(999) == {key: (before[key], after[key] / 2) for key in before | after}
    few = np.array(list(found(3).values()))
    assert len(few) <= 6 < len(before)
    assert few[:3, 0].tolist() == [count for _, count in before.most_common(3)]
    assert sorted(2 * few[:, 1])[:-4:-1] == [count for _, count in after.most_common(3)]


def test_a_model_without_a_mistake_has_no_confusions(tmp_path):
    header = make_header(predicates=1)
    evaluate(write_cache(tmp_path / "cache.zarr", header, ["train", "test"], 6), out=tmp_path)
    assert pd.read_csv(tmp_path / "confusions.csv").empty
    assert "Commonest" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_kept_row_has_the_confusions_that_its_tallies_hold(folder, tmp_path):
    def again():
        return evaluate(folder / "cache.zarr", out=tmp_path, report=False, keep_methods=True)

    evaluate(
        folder / "cache.zarr", [Sharpened(HEADER, seed=seed) for seed in range(3)], out=tmp_path, report=False
    )
    results = again()
    for name in ("confusions.csv", "groups.csv", "means.csv"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()
    with_rows(results, lambda row: replace(row, predictions=None) if row.method == "own" else row).save(
        tmp_path
    )
    assert any('scored "own", and did not save which' in note for note in again().notes)
    assert "own" not in set(pd.read_csv(tmp_path / "confusions.csv")["method"])
    assert "own" in set(pd.read_csv(tmp_path / "groups.csv")["method"])


def test_the_seed_mean_comes_with_its_interval_and_spread(folder):
    means, seeds = (
        pd.read_csv(folder / name).query("metric == 'F' and k == 50").set_index("method")
        for name in ("means.csv", "metrics.csv")
    )
    own, values = means.loc["own"], seeds.loc["own", "value"].tolist()
    expected = [3, statistics.mean(values), statistics.stdev(values), min(values), max(values)]
    assert own[["seeds", "value", "seed_std", "seed_min", "seed_max"]].tolist() == pytest.approx(
        expected, abs=1e-3
    )
    assert own["ci_low"] < own["value"] < own["ci_high"]
    assert means.loc["none", INTERVAL].tolist() == seeds.loc["none", INTERVAL].tolist()
    assert np.isnan(means.loc["none", "seed_std"])


def test_rows_metrics_and_k_come_in_the_order_given(folder, results, sbg, tmp_path):
    choice = "--row own --row toy/none --metric tail-mR --metric F --metric Acc@1 --k 50 --k 7"
    printed = sbg("table", folder, "--out", tmp_path, "--intervals", "--spread", *choice.split())
    table = pd.read_csv(tmp_path / "table.csv").set_index("method")
    assert table.index.tolist() == ["own", "none"]
    assert table.columns[1:6].tolist() == [
        f"predcls {key}" for key in ("tail-mR@50", "tail-mR@7", "F@50", "F@7", "Acc@1")
    ]
    own, none = (results.methods[name].seeds for name in table.index)
    assert table.loc["none", "predcls F@7"] == pytest.approx(none[0]["F", 7], abs=1e-4)

    mean = pd.read_csv(folder / "groups.csv").query("method == 'own' and group == 'tail' and k == 50").iloc[0]
    columns = [f"predcls tail-mR@50{suffix}" for suffix in ("", " ci_low", " ci_high", " seed_std")]
    assert table.loc["own", columns].tolist() == mean[[*INTERVAL, "seed_std"]].tolist()
    assert f"{mean.value:.1f} ±{mean.seed_std:.1f} [{mean.ci_low:.1f}, {mean.ci_high:.1f}]" in printed
    assert "thirds of the predicates" in printed
    difference = pd.read_csv(tmp_path / "table_differences.csv").query("metric == 'tail-mR' and k == 50")
    (found,) = difference[INTERVAL].to_numpy()
    assert found == pytest.approx(paired_difference(none, own, [("tail-mR", 50)]), abs=1e-4)


@pytest.mark.parametrize(
    ("option", "known"),
    [
        (("--row", "own2"), '"reweight", "own"), a model ("toy")'),
        (("--metric", "mr"), '"triplet-F-Acc", "head-mR"'),
        (("--metric", "R@x"), "from 1 to 100"),
        (("--k", 101), "from 1 to 100"),
    ],
)
def test_an_unknown_choice_lists_the_known_ones(folder, refused, tmp_path, option, known):
    assert known in refused("table", folder, "--out", tmp_path, *option)
    assert not any(tmp_path.iterdir())


def test_the_best_are_bold_as_they_are_shown(results):
    def model(name, *misses):
        """With a row for each number of missed relations, and accuracies a fraction of a point apart."""
        rows = np.flatnonzero(results.ground_truth.is_distinct)
        ranks = [np.isin(np.arange(len(results.ground_truth.images)), rows[:count]) for count in misses]
        (first, *_), records = results.records, []
        for count, each in zip(misses, ranks, strict=True):
            scores = replace(first.scores, ranks=first.scores.ranks | {"predicate": each})
            key = first.key.model_copy(update={"name": f"{name}{count}"})
            records.append(first.model_copy(update={"key": key, "scores": scores}))
        return replace(results, model=name, records=records)

    def bold(*models, **options):
        table = joined(*models, metrics=["Acc@1"], **options)
        names = [line.split(" | ")[-2] for line in table.markdown.splitlines() if "**" in line]
        assert names == [line.split(" & ")[0] for line in table.latex.splitlines() if r"\textbf" in line]
        return names

    values = [each["Acc", 1] for each in model("a", *range(20)).scores]
    tie = next(index for index in range(19) if round(values[index]) == round(values[index + 1]))
    assert bold(model("a", tie + 1, tie, 30), decimals=0) == [f"a{tie + 1}", f"a{tie}"]
    assert bold(model("a", tie + 1, tie, 30)) == [f"a{tie}"]
    both = model("a", 5, 3), model("b", 1, 9)
    assert bold(*both) == ["b1"]
    assert bold(*both, bold="model") == ["a3", "b1"]
    assert bold(*both, bold="none") == bold(model("a", 1)) == []
    assert bold(both[0], replace(both[1], test_set="another", ground_truth_digest="another")) == ["a3", "b1"]


def test_a_metric_is_shown_for_the_tasks_that_have_it(results):
    sgdet = replace(
        with_rows(results, lambda row: replace(row, ranks={"graph": row.ranks["graph"]})), task="sgdet"
    )
    assert joined(sgdet, results, metrics=["Acc@1", "R@20"]).frame.columns[2:].tolist() == [
        "predcls Acc@1",
        "predcls R@20",
        "sgdet R@20",
    ]
    assert "none of the chosen metrics: 0." in joined(sgdet, results, metrics=["Acc"]).notes[-1]


def test_a_table_that_is_taller_than_a_page_says_so(results):
    keys = [f"R@{k}" for k in range(1, 100)]
    assert any("taller than a page" in note for note in joined(results, metrics=keys).notes)
    assert not any("taller than a page" in note for note in joined(results).notes)


@pytest.mark.parametrize("version", [1, 2])
def test_released_results_have_groups_and_intervals(version, tmp_path, sbg):
    shutil.unpack_archive(Path(__file__).parents[1] / f"released/version-{version}.zip", tmp_path / "project")
    shutil.move(tmp_path / "project/results", tmp_path)
    sbg("table", tmp_path / "results", "--out", tmp_path, "--metric", "head-mR@100", "--intervals")
    low, value, high = (pd.read_csv(tmp_path / "table.csv").iloc[:, column] for column in (3, 2, 4))
    assert ((low <= value) & (value <= high)).all()
