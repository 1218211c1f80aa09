"""The Python of docs/guides/own-model.md, run as it stands."""

import numpy as np
import pandas as pd
import pytest
import torch

from tests.manual.pages import code_blocks


def one_stage_model(names, image):
    pairs, logits, features = names["run"](names["model"], image)
    best = logits[:, 0].argsort()[:20]
    boxes, labels = image["boxes"][pairs[best]] + 1, image["labels"][pairs[best]]
    return boxes, labels, torch.full(labels.shape, 0.9), logits[best, 1:] - logits[best, :1], features[best]


def classifier_rows(split, count):
    features = torch.randn(count, 12)
    logits, labels = torch.randn(count, 2) / 10, (features[:, 0] > 1).long()
    return {f"{split}_logits": logits, f"{split}_features": features, f"{split}_labels": labels}


def test_the_guide_leads_from_validation_to_an_exported_model(tmp_path, monkeypatch, sbg):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    *guide, triplets, classifier = code_blocks("docs/guides/own-model.md", "python")
    assert len(list(filter(None, guide[0].splitlines()))) == 5
    names = {}
    for block in guide:
        exec(block, names)

    table = pd.read_csv("results/summary.csv", index_col="method")
    assert table.loc["sbg-balanced", "mR@50"] > table.loc["none", "mR@50"] + 10
    for key in ("R@50", "mR@50"):
        assert names["metric"].compute()[key].item() == pytest.approx(
            table.loc["sbg-balanced", key], abs=1e-3
        )
    assert names["batch_scores"].shape == names["reweighted"].shape

    session, scores = onnxruntime.InferenceSession("corrected.onnx"), []
    for image in names["batch"]:
        given = image | {"pairs": names["run"](names["model"], image)[0]}
        scores += session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})
    assert len(set(map(len, scores))) > 1
    np.testing.assert_allclose(np.concatenate(scores), names["batch_scores"], rtol=1e-2, atol=1e-4)

    names["one_stage_model"] = lambda image: one_stage_model(names, image)
    exec(triplets, names)
    sbg("train-bgan", "--cache", "one-stage.zarr", "--iterations", 200)
    sbg("eval", "--cache", "one-stage.zarr", "--out", "one-stage", "--no-report")
    table = pd.read_csv("one-stage/summary.csv", index_col="method")
    assert table.loc["sbg-balanced", "mR@50"] > table.loc["none", "mR@50"] + 10

    names |= classifier_rows("train", 720) | classifier_rows("val", 720)
    exec(classifier, names)
    assert (names["classes_found"] == names["val_labels"]).float().mean() > 0.9
