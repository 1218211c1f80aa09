import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from sbg import Cache, load_settings
from sbg.cache_schema import Part
from sbg.datasets import load_dataset, read_image
from sbg.extract import probes
from sbg.extract.recorder import Recorder, batch_rows
from sbg.models import RelationModel, SceneGraphModel, load_model
from sbg.models.model import best_pairs
from sbg.settings import ExtractSettings
from support.toy_outputs import folder_contents

EXTRACT_TEST = ("extract", "--split", "test", "--part-images", 2)


@pytest.fixture(scope="module")
def model_and_scenes(extracted):
    settings = load_settings(extracted / "sbg.toml")
    return load_model(settings), load_dataset(settings.data).splits["test"]


def test_the_cache_holds_what_a_plain_loop_computes(extracted, model_and_scenes):
    model, scenes = model_and_scenes
    cache = Cache(extracted / "cache.zarr")
    stored = [
        part.slice(row, row + 1) for part in cache.parts("test", {"union_features"}) for row in range(2)
    ]
    for scene, image in zip(scenes, stored, strict=True):
        preprocessed = model.detector.prepare(read_image(scene), (scene.width, scene.height))
        (maps,) = model.feature_maps([preprocessed])
        objects = model.find_objects(
            preprocessed, maps, torch.tensor(scene.boxes), torch.tensor(scene.labels)
        )
        logits, features = model.score_pairs(objects, torch.tensor(image.pairs))
        assert image.image_ids == (scene.image_id,)
        assert len(image.pairs) == len(scene.boxes) * (len(scene.boxes) - 1)
        np.testing.assert_allclose(image.logits, logits, atol=1e-5)
        np.testing.assert_allclose(
            image.union_features, cache.projection()(features.numpy()), rtol=2e-3, atol=1e-4
        )


@pytest.mark.parametrize("coverage", ["all", "sampled", "annotated"])
def test_a_box_without_area_stays_in_the_truth_and_shifts_no_label(extracted, model_and_scenes, coverage):
    model, scenes = model_and_scenes
    scene = replace(
        scenes[0],
        boxes=np.array([[5, 5, 5, 5], [0, 0, 30, 30], [40, 40, 90, 90]], dtype=np.float32),
        labels=np.array([1, 2, 3]),
        relations=np.array([[0, 1, 2], [2, 1, 3], [1, 1, 4]]),
    )
    cache = Cache(extracted / "cache.zarr")
    ((_, record),) = Recorder(model, cache.header, ExtractSettings(), cache.projection()).records(
        [scene], coverage
    )
    assert (len(record.gt_relations), record.object_sources.tolist()) == (3, [1, 2])
    assert np.column_stack([record.pairs, record.pair_labels])[record.pair_labels > 0].tolist() == [[1, 0, 3]]


def test_a_batch_holds_one_padded_size(model_and_scenes):
    model, scenes = model_and_scenes
    mixed = [replace(scene, width=128 if row % 3 else 400) for row, scene in enumerate(scenes[:7])]
    assert batch_rows(mixed, model.detector, 3) == [[0, 3, 6], [1, 2, 4], [5]]


def test_gpu_sized_batches_give_the_rows_of_single_images(extracted, model_and_scenes, monkeypatch):
    model, scenes = model_and_scenes
    monkeypatch.setattr(
        "sbg.extract.recorder.batch_rows", lambda scenes, detector, _: batch_rows(scenes, detector, 8)
    )
    cache = Cache(extracted / "cache.zarr")
    records = dict(
        Recorder(model, cache.header, ExtractSettings(), cache.projection()).records(scenes, "all")
    )
    batched = Part.join([records[row] for row in range(len(scenes))])
    np.testing.assert_allclose(
        batched.logits, np.concatenate([part.logits for part in cache.parts("test")]), atol=1e-4
    )


def test_dropped_pairs_are_bounded_for_each_predicate():
    logits = torch.tensor([[0.1, 0.8, 0.1], [0.8, 0.1, 0.1], [0.1, 0.2, 0.7], [0.4, 0.5, 0.1]]).log()
    pairs = torch.tensor([[0, 1], [1, 0], [0, 2], [2, 0]])
    kept, bounds = best_pairs(logits, pairs, torch.tensor([1.0, 1.0, 0.5]), 2)
    assert kept.tolist() == [0, 2]
    assert bounds.tolist() == pytest.approx([0.25, 0.1])
    assert best_pairs(logits, pairs, torch.ones(3), 9)[1].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(None, "mixed"), ("rounds", "mixed"), ("moves", "float32"), ("overflows", "float32")],
)
def test_mixed_precision_is_chosen_only_where_the_logits_hardly_move(
    extracted, model_and_scenes, monkeypatch, fault, expected
):
    model, scenes = model_and_scenes
    score_pairs = SceneGraphModel.score_pairs

    def faulty(*arguments):
        logits, features = score_pairs(*arguments)
        if fault and torch.is_autocast_enabled("cpu"):
            logits = logits + {"rounds": 0.01, "moves": 0.1, "overflows": torch.inf}[fault]
        return logits, features

    monkeypatch.setattr(SceneGraphModel, "score_pairs", faulty)
    assert (
        probes.choose_precision(model, Cache(extracted / "cache.zarr").header, ExtractSettings(), scenes[:3])
        == expected
    )


@pytest.mark.parametrize("method", ["feature_maps", "score_pairs"])
def test_a_batch_that_overflows_later_is_done_in_float32(extracted, model_and_scenes, monkeypatch, method):
    model, scenes = model_and_scenes
    cache, calls, original = (
        Cache(extracted / "cache.zarr"),
        itertools.count(),
        getattr(SceneGraphModel, method),
    )

    def overflowing_once(*arguments):
        result = original(*arguments)
        if torch.is_autocast_enabled("cpu") and next(calls) == 1:
            (result[0][0] if method == "feature_maps" else result[0]).fill_(torch.inf)
        return result

    monkeypatch.setattr(SceneGraphModel, method, overflowing_once)
    header = cache.header.model_copy(update={"precision": "mixed"})
    recorder = Recorder(model, header, ExtractSettings(), cache.projection())
    records = dict(recorder.records(scenes[:2], "all"))
    exact = next(cache.parts("test"))
    assert recorder.overflows == 1
    assert [np.array_equal(records[row].logits, exact.slice(row, row + 1).logits) for row in (0, 1)] == [
        False,
        True,
    ]


def test_options_shape_the_cache(project, sbg):
    options = (
        "--features",
        "backbone",
        "--feature-width",
        "full",
        "--image-features",
        "--pairs",
        "annotated",
    )
    sbg("extract", "--split", "val", "--cache", "other.zarr", *options)
    cache = Cache("other.zarr")
    (part,) = cache.parts("val", {"union_features", "image_features"})
    assert cache.projection() is None
    assert part.image_features.shape == (4, cache.header.feature_width)
    assert (cache.manifest("val").coverage, len(part.pairs)) == ("annotated", len(part.gt_relations))


def retrain(project, sbg):
    (project / "sbg.toml").write_text(
        (project / "sbg.toml").read_text().replace("iterations = 4", "iterations = 5")
    )
    sbg("train-sgg", "--force")


def relabel(project, sbg):
    path = project / "my scenes" / "val" / "_annotations.coco.json"
    annotations = json.loads(path.read_text())
    annotations["annotations"][0]["bbox"][2] += 1
    path.write_text(json.dumps(annotations))


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (retrain, (), "cache.zarr is out of date: train.iterations"),
        (relabel, (), "annotations of split val have changed"),
        (None, ("--features", "backbone"), "different feature source"),
        (None, ("--feature-width", 8), "different feature width"),
        (None, ("--split", "val", "--pairs", "annotated"), "extract.pairs changed from all to annotated"),
        (None, ("--keep-best", 5), "is for sgdet"),
        (lambda project, _: next(project.glob("my scenes/test/*.png")).unlink(), (), ".png"),
    ],
)
def test_other_weights_data_or_settings_never_mix_in(project, sbg, refused, change, options, cause):
    before = folder_contents(project / "cache.zarr")
    if change:
        change(project, sbg)
    assert cause in refused(*EXTRACT_TEST, *options)
    assert folder_contents(project / "cache.zarr") == before


def test_a_split_is_not_finished_with_other_images_than_it_was_begun_with(project, sbg, refused):
    sbg(*EXTRACT_TEST)
    (project / "cache.zarr/test/zarr.json").unlink()
    Image.new("RGB", (128, 128)).save(min(project.glob("my scenes/test/*.png")))
    assert "other data or settings" in refused(*EXTRACT_TEST)
    before = {path.name for path in project.glob("cache.zarr/test/part-*")}
    sbg(*EXTRACT_TEST, "--force")
    assert before.isdisjoint(Cache("cache.zarr").manifest("test").parts)


def test_a_disk_that_is_too_small_is_refused_first(project, refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 5000))
    assert "GB are free" in refused(*EXTRACT_TEST, "--cache", "new.zarr")
    assert not (project / "new.zarr").exists()


@pytest.mark.parametrize(("output", "value", "cause"), [(0, torch.nan, "NaN"), (1, 1e9, "overflows float16")])
def test_a_bad_value_stops_extraction_and_names_the_image(
    project, refused, monkeypatch, model_and_scenes, output, value, cause
):
    score, calls = RelationModel.score, []

    def spoilt(*arguments):
        calls.append(score(*arguments))
        if len(calls) == 6:
            calls[-1][output][0, 0] = value
        return calls[-1]

    monkeypatch.setattr(RelationModel, "score", spoilt)
    line = refused(*EXTRACT_TEST)
    assert cause in line
    assert f"image {model_and_scenes[1][5].image_id}:" in line
    assert "unfinished" in refused("eval")
