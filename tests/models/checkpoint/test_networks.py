"""Random checkpoints through all three tasks, against a plain reading of their tensors."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from sbg.models.batch import ObjectBatch
from sbg.models.checkpoint.load import load_checkpoint
from sbg.settings import ModelSettings, Settings
from tests.models.checkpoint.plain_network import run_network
from tests.models.checkpoint.random_checkpoints import (
    HEAD,
    PREDICTORS,
    TASKS,
    TINY,
    config_entries,
    random_state,
    write_run,
)

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)).resize(
    (250, 190)
)
# Once resized, they are pooled from all four levels.
BOXES = torch.tensor(
    [
        [8.0, 10, 40, 45],
        [30, 25, 100, 80],
        [90, 60, 230, 170],
        [2, 3, 245, 186],
        [150, 20, 175, 60],
        [20, 120, 80, 180],
    ]
)
LABELS = torch.tensor([3, 1, 6, 2, 3, 5])
GIVEN = {"predcls": (BOXES, LABELS), "sgcls": (BOXES,), "sgdet": ()}
VARIANTS = [*PREDICTORS, "causal+tde"]


def entries_of(variant):
    return {"INPUT.MIN_SIZE_TEST": 420, f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE" if "+" in variant else "none"}


def load(folder, variant, task, **sizes):
    path = write_run(folder, variant.removesuffix("+tde"), task, entries=entries_of(variant), **sizes)
    return load_checkpoint(Settings(model=ModelSettings(checkpoint=path)))


def find_objects(model, *given):
    prepared = model.detector.prepare(IMAGE, IMAGE.size)
    return model.find_objects(prepared, *model.feature_maps([prepared]), *given)


def run_plainly(variant, task, state):
    name = variant.removesuffix("+tde")
    return run_network(state, config_entries(name, task) | entries_of(variant), name, IMAGE, *GIVEN[task])


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=1e-4)


def assert_computes(model, task, expected):
    objects = find_objects(model, *GIVEN[task])
    pairs = model.candidate_pairs(objects)
    logits, union_features = model.score_pairs(objects, pairs)
    assert list(map(tuple, pairs.tolist())) == expected.pairs
    assert (objects.labels.tolist(), objects.context_labels.tolist()) == (
        expected.labels,
        expected.context_labels,
    )
    assert len(set(expected.labels)) > 1
    assert_close(objects.boxes, expected.boxes, 1e-2)
    assert_close(objects.scores, expected.scores)
    assert_close(union_features, expected.union_features)
    assert_close(logits, expected.logits)
    if expected.link_logits is not None:
        assert_close(objects.encoded[1].link_logits[0], expected.link_logits, 1e-5)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_computes_what_its_tensors_say(tmp_path, variant, task):
    model = load(tmp_path, variant, task)
    assert (model.name, model.task) == (variant, task)
    assert_computes(model, task, run_plainly(variant, task, random_state(variant.removesuffix("+tde"))))


def test_union_features_are_widened_to_the_pair_vector(tmp_path):
    expected = run_plainly("motif", "predcls", random_state("motif", replace(TINY, pooling=34)))
    assert_computes(load(tmp_path, "motif", "predcls", pooling=34), "predcls", expected)


def test_the_proposals(tmp_path):
    model, expected = load(tmp_path, "motif", "sgdet"), run_plainly("motif", "sgdet", random_state("motif"))
    prepared = model.detector.prepare(IMAGE, IMAGE.size)
    proposals, objectness = model.detector.rpn(*model.feature_maps([prepared]), prepared.size)
    assert_close(proposals, expected.proposals, 1e-2)
    assert_close(objectness, expected.objectness)


@pytest.mark.parametrize("name", PREDICTORS)
def test_every_tensor_moves_an_output_that_is_compared(name):
    """Otherwise the comparisons could not tell where it landed."""
    state = {key: value.float().clone().requires_grad_() for key, value in random_state(name).items()}
    for variant in (variant for variant in VARIANTS if variant.startswith(name)):
        found = run_plainly(variant, "sgdet", state)
        outputs = (
            found.proposals,
            found.objectness,
            found.boxes,
            found.scores,
            found.logits,
            found.link_logits,
        )
        sum(output.square().sum() for output in outputs if output is not None).backward()
    idle = [key for key, value in state.items() if value.grad is None or not value.grad.any()]
    ignored = r"num_batches_tracked|untreated_(?!edg_feat|spt)|avg_post_ctx|decoderLSTM\.embed_"
    ignored += "" if name == "causal" else "|untreated_edg_feat"
    assert idle == [key for key in state if re.search(ignored, key)]


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
@pytest.mark.parametrize("name", ["motif", "vctree", "transformer"])
def test_the_order_of_the_boxes_does_not_matter(tmp_path, name, task):
    model, order = load(tmp_path, name, task), torch.tensor([4, 2, 0, 5, 1, 3])
    listed, shuffled = (
        find_objects(model, *GIVEN[task]),
        find_objects(model, *(each[order] for each in GIVEN[task])),
    )
    pairs = model.candidate_pairs(shuffled)
    assert torch.equal(shuffled.labels, listed.labels[order])
    assert_close(model.score_pairs(shuffled, pairs)[0], model.score_pairs(listed, order[pairs])[0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_images_in_a_batch_do_not_see_each_other(tmp_path, variant):
    model = load(tmp_path, variant, "sgdet")
    whole, _ = find_objects(model).encoded
    names = ("boxes", "sizes", "pooled", "logits", "boxes_per_class")
    images = [
        replace(whole, counts=[count], **{name: getattr(whole, name)[-count:] for name in names})
        for count in (5, 1, len(whole.boxes), 2)
    ]

    together, alone = (
        model.relation.encode(ObjectBatch.join(images)),
        list(map(model.relation.encode, images)),
    )

    assert together.labels.tolist() == torch.cat([context.labels for context in alone]).tolist()
    assert_close(together.logits, torch.cat([context.logits for context in alone]), 5e-5)
    assert_close(together.edges, torch.cat([context.edges for context in alone]), 5e-5)
