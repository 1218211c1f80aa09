"""`sbg export`: every format gives back the row that was exported."""

import json
import shutil
import sys
import tracemalloc
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch

from sbg import Cache, Correction, UserError
from sbg.corrections import Inf
from sbg.evaluate import Results, evaluate
from sbg.export import export
from sbg.importing import import_results
from sbg.importing import writer as writer_module
from sbg.train_bgan import load_generators, train_bgan
from support.forks import BoxList
from support.outputs import draw_images, make_header, write_cache, write_split
from support.toy_outputs import write_toy_cache

FORMATS = ("jsonl", "eval_results", "sgbench")


class Rounded(Correction):
    """Has many equal scores, and scores above 1."""

    def score(self, pairs):
        return (pairs.probabilities * 20).round() + torch.arange(pairs.probabilities.shape[1]) / 64


@pytest.fixture(scope="module", params=["predcls", "sgcls", "sgdet"])
def scored(request, tmp_path_factory):
    """A cache with a generator of each recipe, and its results. Some images have no box or no relation."""
    cache = write_cache(
        tmp_path_factory.mktemp("export") / "cache.zarr", make_header(request.param), count=45
    )
    for recipe in ("balanced", "paper"):
        train_bgan(cache, recipe, iterations=5)
    return cache, evaluate(cache, [*load_generators(cache), Inf(), Rounded()], strengths=[0.5])


ROWS = ["none", "logit-adjust", "dlfe", "reweight", "inf", "sbg-balanced", "sbg-paper", "sbg-balanced@0.5"]
ROWS += ["logit-adjust@1", "dlfe@val", "reweight@val", "inf@val"]


@pytest.mark.parametrize("row", [*ROWS, "Rounded"])
def test_an_exported_eval_results_file_imports_as_a_model_with_the_rows_figures(scored, tmp_path, row):
    cache, results = scored
    export(cache, row if row in ROWS else Rounded(), tmp_path / "out.pytorch", format="eval_results")
    import_results(tmp_path / "out.pytorch", tmp_path / "again.zarr", split="test")
    again = Cache(tmp_path / "again.zarr")
    assert (again.header.task, again.header.predicates) == (cache.header.task, cache.header.predicates)
    (expected,), found = results.methods[row].seeds, evaluate(again).scores[0]
    assert found.ground_truth.image_ids == expected.ground_truth.image_ids
    # The file orders pairs by their best score, and that order decides between equal scores of one predicate.
    found, expected = (
        {key: value for key, value in dict(scores).items() if row != "Rounded" or "IMR" not in key[0]}
        for scores in (found, expected)
    )
    assert found == pytest.approx(expected, nan_ok=True)
    assert (again.header.score_kind == "softmax") == (row == "none") or row == "logit-adjust"


def test_torch_loads_an_eval_results_file_as_box_lists(scored, tmp_path, monkeypatch):
    cache, _ = scored
    export(cache, "reweight", tmp_path / "out", format="eval_results")
    module = ModuleType("maskrcnn_benchmark.structures.bounding_box")
    module.BoxList = BoxList
    for name in ("maskrcnn_benchmark", "maskrcnn_benchmark.structures", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    contents = torch.load(tmp_path / "out", weights_only=False)
    (part,) = cache.parts("test")
    assert torch.cat([truth.bbox for truth in contents["groundtruths"]]).tolist() == part.gt_boxes.tolist()
    for prediction, count in zip(contents["predictions"], np.diff(part.pair_offsets), strict=True):
        fields = prediction.extra_fields
        assert (fields["pred_rel_scores"].shape, fields["rel_pair_idxs"].dtype) == ((count, 13), torch.int64)
        ranked = fields["pred_rel_scores"][:, 1:].amax(1) * fields["pred_scores"][
            fields["rel_pair_idxs"]
        ].prod(1)
        assert (ranked.diff() <= 0).all()


def test_given_objects_in_another_order_are_exported_in_the_ground_truths(tmp_path):
    header, images = make_header(), []
    for image in draw_images(header, 30):
        last = len(image["gt_labels"]) - 1
        objects = {"boxes": image["gt_boxes"][::-1], "labels": image["gt_labels"][::-1]}
        images.append(
            image | objects | {"pairs": last - image["pairs"], "scores": np.linspace(0.2, 1, last + 1)}
        )
    cache = write_split(tmp_path / "cache.zarr", header, "test", images)
    export(cache, "none", tmp_path / "out", format="eval_results")
    import_results(tmp_path / "out", tmp_path / "again.zarr", split="test")
    assert dict(evaluate(tmp_path / "again.zarr").scores[0]) == pytest.approx(dict(evaluate(cache).scores[0]))


def test_the_sgbench_package_scores_an_export_as_eval_does(tmp_path):
    sgbench = pytest.importorskip("sgbench.file")
    # No two boxes of an image overlap, and every predicate is in test, so the two definitions agree.
    header, images = make_header("sgcls", predicates=5), []
    for image in draw_images(header, 60, skill=1.5):
        corners = np.arange(len(image["gt_labels"]))[:, None] * 45 + (0, 0, 40, 40)
        images.append(image | {"gt_boxes": corners, "gt_relations": np.unique(image["gt_relations"], axis=0)})
    cache = write_split(tmp_path / "cache.zarr", header, "test", images)
    export(cache, Rounded(), tmp_path / "out.json", format="sgbench")
    theirs = sgbench.evaluate(tmp_path / "out.json", tmp_path / "out.json")
    (ours,) = evaluate(cache, [Rounded()]).methods["Rounded"].seeds
    keys = [(name, k) for name in ("R", "mR") for k in (20, 50, 100)]
    assert [100 * theirs[f"{name}@{k}"] for name, k in keys] == pytest.approx([ours[key] for key in keys])
    assert 5 < ours["R", 20] < ours["R", 100] < 95


def test_sgbench_reads_every_task_and_images_without_detections(scored, tmp_path):
    sgbench = pytest.importorskip("sgbench.file")
    cache, results = scored
    export(cache, "sbg-balanced", tmp_path / "out.json", format="sgbench")
    recall = 100 * sgbench.evaluate(tmp_path / "out.json", tmp_path / "out.json")["R@100"]
    assert recall == pytest.approx(results.methods["sbg-balanced"].mean(("R", 100)), abs=10)


@pytest.mark.usefixtures("in_toy_folder")
def test_the_lines_of_jsonl_are_graphs_that_recall_what_the_table_says(sbg):
    for seed in (3, 4):
        sbg("train-bgan", "--iterations", 10, "--seed", seed)
    assert "with seed 3" in sbg("export", "--method", "sbg-balanced", "--out", "graphs.jsonl")
    sbg("export", "--method", "sbg-balanced", "--seed", 4, "--top", 3, "--out", "graphs.jsonl")
    graphs = list(map(json.loads, Path("graphs.jsonl").read_text().splitlines()))
    cache, recalls = Cache("cache.zarr"), []
    for graph, truth in zip(graphs, cache.annotations("test"), strict=True):
        assert graph["image_id"] == truth.image_id
        assert [entry["label"] for entry in graph["objects"]] == [
            cache.header.classes[x] for x in truth.labels
        ]
        found = {(entry["subject"], entry["object"], entry["predicate"]) for entry in graph["relations"]}
        recalls.append(np.mean([(s, o, cache.header.predicates[p]) in found for s, o, p in truth.relations]))
    assert set(graphs[0]["relations"][0]) == {"subject", "object", "predicate", "score", "uncorrected"}
    (scores,) = evaluate(cache, load_generators(cache)[1:]).methods["sbg-balanced"].seeds
    assert 100 * np.mean(recalls) == pytest.approx(scores["R", 3])


@pytest.mark.usefixtures("in_toy_folder")
def test_a_users_method_is_fitted_again_for_its_export(sbg):
    Path("mine.py").write_text(
        "import sbg, torch\nclass Mine(sbg.Correction):\n    power = 1\n"
        "    def fit(self, train, val): self.weights = torch.rand(5) ** self.power\n"
        "    def score(self, pairs): return pairs.probabilities * self.weights"
    )
    method = "--method", "mine.py:Mine", "--set", "power=3", "--seed", 2
    sbg("eval", "--no-report", *method)
    assert "not compared" not in sbg("export", *method, "--format", "eval_results", "--out", "out.pytorch")
    sbg("import", "out.pytorch", "--split", "test", "--cache", "again.zarr")
    sbg("eval", "--no-report", "--cache", "again.zarr", "--out", "again")
    exported, again = (
        pd.read_csv(f"{folder}/summary.csv", index_col="method") for folder in ("results", "again")
    )
    assert again.loc["none", "R@50":].tolist() == exported.loc["Mine (power=3)", "R@50":].tolist()


def exported_recall(sbg, *options):
    printed = sbg("export", *options, "--format", "eval_results", "--out", "out.pytorch")
    assert "not compared" not in printed
    shutil.rmtree("again.zarr", ignore_errors=True)
    import_results("out.pytorch", "again.zarr", split="test")
    return evaluate("again.zarr").scores[0]["R", 50]


@pytest.mark.usefixtures("in_toy_folder")
def test_dlfe_is_exported_with_the_c_of_its_row(sbg, refused):
    Path("c.json").write_text("[0.9, 0.01, 0.5, 0.5, 0.5]")
    Path("other.json").write_text("[0.9, 0.5, 0.01, 0.5, 0.5]")
    sbg("eval", "--no-report", "--dlfe-c", "c.json")
    assert exported_recall(sbg, "--method", "dlfe") == Results.load("results").methods["dlfe"].mean(("R", 50))
    assert "--dlfe-c" in refused("export", "--method", "dlfe", "--dlfe-c", "other.json", "--out", "x")


@pytest.mark.usefixtures("in_toy_folder")
@pytest.mark.parametrize("strength", ["", "@val", "@2"])
def test_a_fit_that_does_not_repeat_is_exported_only_from_its_file(sbg, refused, strength):
    Path("mine.py").write_text(
        "import os, sbg, torch\nclass Mine(sbg.Correction):\n    strength, tuning_strengths = 1.0, (1, 2)\n"
        "    def fit(self, train, val):\n"
        "        self.lift = torch.eye(5)[int(os.path.exists('results/run.json')) + 1] * 50 + 1\n"
        "        self.remarks.append('a warning')\n"
        "    def score(self, pairs): return pairs.probabilities * self.lift ** self.strength"
    )
    sbg("eval", "--no-report", "--method", "mine.py:Mine", "--strength", 2, "--save-fit", "fit")
    method = "--method", f"mine.py:Mine{strength}"
    assert "--save-fit" in refused("export", *method, "--out", "out.jsonl")
    assert not Path("out.jsonl").exists()
    expected = Results.load("results").methods[f"Mine{strength}"].mean(("R", 50))
    assert exported_recall(sbg, *method, "--load-fit", "fit") == expected
    assert "a warning" in sbg("export", *method, "--load-fit", "fit", "--out", "out.jsonl")


@pytest.mark.usefixtures("in_toy_folder")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "name the row"),
        (["--method", "mine"], "FILE.py:CLASS"),
        (["--method", "mine.py"], "as in mine.py:Mine"),
        (["--method", "none@2"], "has no strength"),
        (["--method", "reweight@much"], "is not a strength"),
        (["--method", "reweight", "--seed", 1], "leave out --seed"),
        (["--method", "none", "--split", "other"], "has no split other"),
        (["--method", "none", "--set", "a=1"], "is a row of the table"),
        (["--method", "none", "--format", "eval_results", "--top", 5], "leave out --top"),
    ],
)
def test_a_wrong_request_is_named_and_writes_nothing(refused, options, cause):
    assert cause in refused("export", "--out", "out", *options)
    assert [path.name for path in Path().iterdir()] == ["cache.zarr"]


@pytest.mark.parametrize("format", FORMATS)
def test_only_an_earlier_export_is_replaced(toy_cache, tmp_path, format):
    for earlier in FORMATS:
        export(toy_cache, "none", tmp_path / "out", format=earlier)
        export(toy_cache, "none", tmp_path / "out", format=format)
    torch.save({"predictions": []}, tmp_path / "out", _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="was changed after sbg wrote it"):
        export(toy_cache, "none", tmp_path / "out", format=format)
    assert torch.load(tmp_path / "out", weights_only=False) == {"predictions": []}


@pytest.mark.parametrize("format", FORMATS)
def test_memory_does_not_grow_with_the_split(tmp_path, monkeypatch, format):
    monkeypatch.setattr(writer_module, "PART_IMAGES", 25)
    cache, peaks = Cache(write_toy_cache(tmp_path / "c", [("val", 75), ("test", 450)])), []
    for split in ("val", "val", "test"):
        tracemalloc.start()
        export(cache, "none", tmp_path / "out", split=split, format=format)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]
