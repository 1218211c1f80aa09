"""The values that Scene-Graph-Benchmark's and IETrans' own evaluators return, through the commands."""

import json
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def scored(sbg, tmp_path):
    def run(case, task, folder=Path(__file__).parents[1] / "metrics/golden"):
        cache = tmp_path / "cache.zarr"
        sbg("import", folder / f"{case}.npz", "--cache", cache, "--split", "test", "--task", task)
        sbg("eval", "--cache", cache, "--out", tmp_path, "--no-report")
        metrics = pd.read_csv(tmp_path / "metrics.csv").set_index(["metric", "k"])["value"]
        expected = json.loads((folder / "expected.json").read_text())[case]
        return metrics, pd.read_csv(tmp_path / "per_predicate.csv"), expected

    return run


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_recalls(scored, task):
    metrics, predicates, expected = scored(task, task)
    assert predicates["count"].tolist() == expected["gt_count_per_predicate"]
    for k in (20, 50, 100):
        for name in ("R", "mR", "ng-R", "ng-mR", "zR", "ng-zR"):
            assert metrics[name, k] / 100 == pytest.approx(expected[name][str(k)], abs=1e-6)
        for name, key in [("R", "per_predicate_recall"), ("ng-R", "ng_per_predicate_recall")]:
            recalls = predicates[f"{name}@{k}"].fillna(0) / 100
            assert recalls.tolist() == pytest.approx(expected[key][str(k)], abs=1e-6)


def test_accuracies(scored, shared):
    metrics, predicates, expected = scored("facc", "sgcls", shared / "reference/metrics")
    assert "R" not in metrics
    for prefix, variant in [("", "predicate"), ("triplet-", "triplet")]:
        for k in (1, 5, 10):
            values = expected[variant][str(k)]
            for name in ("Acc", "mAcc", "F-Acc"):
                assert metrics[prefix + name, k] == pytest.approx(values[name], abs=0.01)
            hits = (predicates[f"{prefix}Acc@{k}"] * predicates["count"] / 100).round()
            assert hits.tolist() == values["hits_per_predicate"]
