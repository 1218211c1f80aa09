"""From a checkpoint file and an image file to every array that Scene-Graph-Benchmark computes of them."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from sbg.models.checkpoint.config import read_config
from sbg.models.checkpoint.detector import load_detector
from sbg.models.checkpoint.load import load_checkpoint
from sbg.models.detectors.foreign import read_foreign_weights
from sbg.models.geometry import box_masks
from sbg.models.model import rescale
from sbg.models.zoo.motif import walking_order
from sbg.models.zoo.vctree import Forest
from sbg.settings import ModelSettings, Settings
from tests.models.checkpoint.plain_network import run_network
from tests.models.checkpoint.random_checkpoints import HEAD, PREDICTORS, X101, tensor_shapes

MAPS, BOXES, FEATURES, SCORES, EXACT = 2e-4, 1e-2, 1e-3, 2e-4, 0
VARIANTS = ["motif", "vctree", "transformer", "causal", "causal_tde"]


@cache
def golden(folder, stem):
    with np.load(folder / f"outputs/{stem}.npz") as arrays:
        return dict(arrays)


def compare(expected, prefix, found):
    """Every golden array directly under `prefix` must be in `found`, as (value, tolerance)."""
    names = {name.rpartition("/")[2] for name in expected if name.rpartition("/")[0] == prefix}
    assert names
    assert names <= set(found)
    for name in sorted(names):
        value, tolerance = found[name]
        # Nearly equal scores swap places further down the ranking.
        rows = slice(20 if name in ("ranked_pairs", "ranked_predicates") else None)
        ours, theirs = np.asarray(value, dtype=float), expected[f"{prefix}/{name}"]
        assert ours.shape == theirs.shape, name
        np.testing.assert_allclose(ours[rows], theirs[rows], atol=tolerance, rtol=0, err_msg=name)


def annotated_image(folder, stem):
    """The image with its ground-truth boxes and labels."""
    annotation = json.loads((folder / "images/annotations.json").read_text())[f"{stem}.png"]
    with Image.open(folder / f"images/{stem}.png") as image:
        return image.convert("RGB"), torch.tensor(annotation["boxes"]), torch.tensor(annotation["labels"])


@pytest.mark.parametrize("stem", ["a", "b"])
def test_the_detector_stage_by_stage(checkpoints, stem):
    detector = load_detector(checkpoints / "causal.pth")
    image, boxes, _ = annotated_image(checkpoints, stem)
    seen = {}
    watched = {"c2": detector.backbone.stages[0], "c5": detector.backbone.stages[3]}
    for name, module in watched.items():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output[0]}))
    preprocessed = detector.prepare(image, image.size)
    maps = detector.feature_maps(preprocessed.pixels[None])
    proposals, objectness = detector.rpn(maps, preprocessed.size)
    logits, _ = detector.box_head(maps, proposals, preprocessed.size)
    assert detector.padded_size(image.size) == preprocessed.pixels.shape[:0:-1]
    found = {
        "resized_hw": (preprocessed.size[::-1], EXACT),
        "padded_hw": (preprocessed.pixels.shape[1:], EXACT),
        "input_sub": (preprocessed.pixels[:, ::23, ::23], MAPS),
        "gt_boxes": (rescale(boxes, image.size, preprocessed.size), MAPS),
        "c2_sub": (seen["c2"][:, ::16, ::16], MAPS),
        "c5_sub": (seen["c5"][:, ::6, ::6], MAPS),
        "p2_sub": (maps[0][0, :, ::13, ::13], MAPS),
        "p5": (maps[3][0], MAPS),
        "rpn_logits_p5": (detector.rpn.objectness(detector.rpn.conv(maps[3]).relu())[0], MAPS),
        "proposals": (proposals, BOXES),
        "proposal_scores": (objectness, SCORES),
        "proposal_logits": (logits, FEATURES),
    }
    compare(golden(checkpoints, stem), "image", found)


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_whole_model(checkpoints, variant, task):
    path, effect = checkpoints / f"{variant.removesuffix('_tde')}.pth", "TDE" if "tde" in variant else None
    model = load_checkpoint(Settings(model=ModelSettings(checkpoint=path, task=task, effect=effect)))
    for stem in ("a", "b"):
        image, boxes, labels = annotated_image(checkpoints, stem)
        preprocessed = model.detector.prepare(image, image.size)
        (maps,) = model.feature_maps([preprocessed])
        given = {"predcls": (boxes, labels), "sgcls": (boxes,), "sgdet": ()}[task]
        objects = model.find_objects(preprocessed, maps, *given)
        pairs = model.candidate_pairs(objects)
        logits, union = model.score_pairs(objects, pairs)

        expected = golden(checkpoints, stem)
        compare(expected, task, inputs_of_predictor(model, preprocessed, maps, objects, pairs, union))
        compare(
            expected, f"{task}/{variant}", outputs_of_predictor(model, preprocessed, objects, pairs, logits)
        )


@pytest.mark.parametrize("name", PREDICTORS)
def test_the_random_checkpoints_have_the_names_and_shapes_of_real_ones(checkpoints, name):
    groups = json.loads((checkpoints / "keys_x101.json").read_text())
    real = groups["detector"] | groups["relation_features"] | groups[PREDICTORS[name]]
    assert tensor_shapes(name, X101) == {key: tuple(shape) for key, shape in real.items()}


@pytest.mark.parametrize(
    ("variant", "task"), list(zip(VARIANTS, ["sgdet", "sgcls", "sgcls", "predcls", "sgcls"], strict=True))
)
def test_the_plain_network_is_right_too(checkpoints, variant, task):
    name = variant.removesuffix("_tde")
    path = checkpoints / f"{name}.pth"
    state = {key: value.float() for key, value in read_foreign_weights(path).tensors.items()}
    config = read_config(path).entries | {"INPUT.MIN_SIZE_TEST": 600}
    config[f"{HEAD}.CAUSAL.EFFECT_TYPE"] = "TDE" if "tde" in variant else "none"
    image, boxes, labels = annotated_image(checkpoints, "a")
    given = {"predcls": (boxes, labels), "sgcls": (boxes,), "sgdet": ()}[task]
    found, expected = run_network(state, config, name, image, *given), golden(checkpoints, "a")
    assert found.labels == expected[f"{task}/{variant}/final_labels"].tolist()
    np.testing.assert_allclose(found.logits, expected[f"{task}/{variant}/rel_logits"], atol=FEATURES, rtol=0)


def inputs_of_predictor(model, preprocessed, maps, objects, pairs, union):
    (batch, _), features, detector = objects.encoded, model.relation.features, model.detector
    masks = box_masks(batch.boxes, batch.sizes)[pairs[:3]]
    both = batch.boxes[pairs[:3]]
    unions = torch.cat([both[..., :2].amin(dim=1), both[..., 2:].amax(dim=1)], dim=1)
    found = {
        "boxes": (batch.boxes, BOXES),
        "det_logits": (batch.logits, FEATURES),
        "boxes_per_cls": (batch.boxes_per_class, BOXES),
        "pairs": (pairs, EXACT),
        "box_features": (features.box_features(batch), FEATURES),
        "union_features": (union, FEATURES),
        "masks_head": (masks, EXACT),
        "mask_features_head": (features.mask_convs(masks), FEATURES),
        "union_visual_head": (features._visual_map(maps, unions), FEATURES),
    }
    if model.task != "sgdet":
        return found
    logits, boxes_per_class = detector.box_head(
        maps, detector.rpn(maps, preprocessed.size)[0], preprocessed.size
    )
    rows, labels = detector.architecture.selection.choose(logits, boxes_per_class)
    return found | {
        "det_proposal": (rows, EXACT),
        "det_labels": (labels, EXACT),
        "det_scores": (logits.softmax(dim=1)[rows, labels], SCORES),
    }


def outputs_of_predictor(model, preprocessed, objects, pairs, logits):
    batch, context = objects.encoded
    certain = torch.nn.functional.one_hot(objects.labels, len(model.classes)) * 2000.0 - 1000
    best, predicates = logits.softmax(dim=1)[:, 1:].max(dim=1)
    scores, ranking = (best * objects.scores[pairs].prod(dim=1)).sort(descending=True, stable=True)
    found = {
        "obj_logits": (certain if model.task == "predcls" else context.logits, FEATURES),
        "context_labels": (objects.context_labels, EXACT),
        "edge_context": (objects.features, FEATURES),
        "edge_context_counterfactual": (context.counterfactual_edges, FEATURES),
        "rel_logits": (logits, FEATURES),
        "final_boxes": (rescale(objects.boxes, preprocessed.original_size, preprocessed.size), BOXES),
        "final_labels": (objects.labels, EXACT),
        "final_scores": (objects.scores, SCORES),
        "ranked_pairs": (pairs[ranking], EXACT),
        "ranked_predicates": (predicates[ranking] + 1, EXACT),
        "ranked_scores": (scores, SCORES),
        "order": (walking_order(batch), EXACT),
    }
    if context.link_logits is None:
        return found
    links = context.link_logits.sigmoid()
    return found | {"tree_scores": (links[0], SCORES), "tree_parent": (tree_parents(links), EXACT)}


def tree_parents(links):
    """Each node's parent before the tree was made binary, where a later sibling hangs from an earlier one."""
    forest, count = Forest.grow(links, [links.shape[1]]), links.shape[1]
    parents = {count: -1}
    for node in torch.cat(forest.levels).tolist():
        above = int(forest.parents[node])
        parents[node] = above if above < count and forest.left[above] == node else parents[above]
    return [parents[node] for node in range(count)]
