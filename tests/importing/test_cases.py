"""Results files as users hold them."""

import pandas as pd
import pytest

from sbg import Cache


@pytest.fixture
def cases(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shared / "cases/files"


def recall(sbg):
    sbg("eval", "--no-report")
    table = pd.read_csv("results/summary.csv", index_col="method")
    assert table.notna().all(axis=None)
    return table.loc["none", "R@50"]


@pytest.mark.parametrize(
    ("case", "expected", "said"),
    [
        ("sggb-predicate-id-0-silent", 20, "'rests on' has id 0, which the model took for the background"),
        ("sggb-roboflow-class-0", 100, "test holds 12 images"),
        ("sggb-two-predicates", 66.67, "SGG-Benchmark keeps a random one"),
    ],
)
def test_sgg_benchmarks_predictions(cases, sbg, case, expected, said):
    data = cases / case / "data"
    options = "--split", "test", "--annotations", data, "--dictionary", data / "train/_annotations.coco.json"
    assert said in sbg("import", cases / case / "predictions.pth", *options)
    assert recall(sbg) == pytest.approx(expected, abs=0.01)
    assert Cache("cache.zarr").header.classes[1] == "kettle"


def test_the_results_of_a_model_built_on_detectron2(cases, sbg):
    printed = sbg("import", cases / "detectron2-results/scenegraph_predictions.pth", "--split", "test")
    assert "predcls" in printed
    assert "12 images, 24 relations" in printed
    assert Cache("cache.zarr").annotations("test")[0].size == (320, 240)
    assert recall(sbg) == 100


@pytest.mark.parametrize("name", ["custom_prediction.pk", "results.mat", "triplets.json"])
def test_another_format_is_sent_to_the_writer(cases, refused, name):
    line = refused("import", cases / "other-result-files" / name, "--split", "test")
    assert "sbg does not read this format" in line
    assert "CacheWriter" in line
