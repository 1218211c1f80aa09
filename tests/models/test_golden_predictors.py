"""Relation features and predictors against Scene-Graph-Benchmark's outputs, from its inputs to each stage."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sbg.models.batch import ObjectBatch
from sbg.models.geometry import box_masks
from sbg.models.reference_keys import infer_config, load_relation_weights
from sbg.models.registry import model_class
from sbg.models.sampling import all_pairs
from sbg.models.zoo.motif import walking_order
from sbg.models.zoo.vctree import spanning_tree

VARIANTS = ["motif", "vctree", "transformer", "causal", "causal_tde"]
TASKS = ["predcls", "sgcls", "sgdet"]


def pyramid(channels):
    return SimpleNamespace(strides=(4, 8, 16, 32), channels=(channels,) * 4, aligned=False)


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "checkpoints"


@pytest.fixture(scope="module")
def states(folder):
    files = {name: torch.load(folder / f"{name}.pth", "cpu", weights_only=False) for name in VARIANTS[:4]}
    return {
        name: {key.removeprefix("module."): value for key, value in file["model"].items()}
        for name, file in files.items()
    }


@pytest.fixture(scope="module", params=["a", "b"])
def golden(request, folder):
    return {
        name: torch.from_numpy(array)
        for name, array in np.load(folder / f"outputs/{request.param}.npz").items()
    }


def load(state, effect="none"):
    config = infer_config(state, heads=3, effect=effect)
    model = model_class(config.name)(config, pyramid(12)).eval()
    load_relation_weights(model, state)
    return model.requires_grad_(False)


def golden_objects(golden, task, variant="motif"):
    boxes = golden[f"{task}/boxes"]
    return ObjectBatch(
        counts=[len(boxes)],
        maps=[[]],
        boxes=boxes,
        sizes=golden["image/resized_hw"].flip(0).float().expand(len(boxes), 2),
        pooled=boxes[:, :0],
        logits=golden.get(f"{task}/det_logits"),
        labels=golden[f"predcls/{variant}/context_labels"].long() if task == "predcls" else None,
        boxes_per_class=golden["sgdet/boxes_per_cls"] if task == "sgdet" else None,
    )


def assert_close(found, expected, tolerance):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_predictor_matches_the_reference(states, golden, variant, task, monkeypatch):
    model = load(states[variant.removesuffix("_tde")], "TDE" if variant == "causal_tde" else "none")
    expected = {
        key.rpartition("/")[2]: value for key, value in golden.items() if key.startswith(f"{task}/{variant}/")
    }
    objects, pairs = golden_objects(golden, task, variant), golden[f"{task}/pairs"].long()
    monkeypatch.setattr(model.features, "box_features", lambda *_: golden[f"{task}/box_features"])
    monkeypatch.setattr(model.features, "union_features", lambda *_: golden[f"{task}/union_features"])

    context = model.encode(objects)

    assert all_pairs(len(objects.boxes)).tolist() == pairs.tolist()
    assert context.labels.tolist() == expected["context_labels"].tolist()
    assert_close(context.edges, expected["edge_context"], 5e-5)
    assert_close(model.score(objects, context, pairs)[0], expected["rel_logits"], 5e-5)
    if task != "predcls":
        assert_close(context.logits, expected["obj_logits"], 5e-5)
    if variant == "vctree":
        scores = context.link_logits[0].sigmoid()
        assert_close(scores, expected["tree_scores"], 1e-5)
        links = sorted(spanning_tree(scores.numpy()), key=lambda link: link[1])
        assert [parent for parent, _ in links] == expected["tree_parent"].tolist()
    elif variant != "transformer":
        assert walking_order(objects).tolist() == expected["order"].tolist()
    if variant == "causal_tde":
        assert_close(context.counterfactual_edges, expected["edge_context_counterfactual"], 5e-5)


@pytest.mark.parametrize("task", TASKS)
def test_masks_and_their_features_match_the_reference(states, golden, task):
    objects = golden_objects(golden, task)
    masks = box_masks(objects.boxes, objects.sizes)[golden[f"{task}/pairs"][:3].long()]
    assert torch.equal(masks, golden[f"{task}/masks_head"].float())
    assert_close(load(states["motif"]).features.mask_convs(masks), golden[f"{task}/mask_features_head"], 1e-3)
