"""Forks of Scene-Graph-Benchmark, each against the plain model of the same random tensors."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from sbg.core.errors import UserError
from sbg.models.boxes import box_iou, nms
from sbg.models.checkpoint.config import read_config
from sbg.models.checkpoint.detector import load_detector
from sbg.models.checkpoint.entries import unknown_entries
from sbg.models.checkpoint.load import describe_checkpoint, load_checkpoint
from sbg.models.detectors.config import Selection
from sbg.settings import ModelSettings, Settings
from tests.models.checkpoint.random_checkpoints import CONTEXT, HEAD, RELATION, write_run

IMAGE = Image.fromarray(np.random.default_rng(1).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(
    (90, 70)
)
# The last box nearly repeats the first, and the third meets no other.
BOXES = torch.tensor([[5.0, 5, 40, 30], [20, 25, 60, 60], [70, 8, 85, 20], [5, 5, 40, 30.5]])
LABELS = torch.tensor([3, 1, 4, 2])

BIAS, REFINE = f"{HEAD}.PREDICT_USE_BIAS", f"{HEAD}.OBJECT_CLASSIFICATION_REFINE"
MULTI_TASK, PROPOSALS = f"{HEAD}.REL_OBJ_MULTI_TASK_LOSS", f"{HEAD}.RELATION_PROPOSAL_MODEL"
PYSGG = {f"{HEAD}.FREQUENCY_BAIS": True, REFINE: False, MULTI_TASK: False}
IETRANS = PYSGG | {f"{HEAD}.TRAIN_USE_BIAS": False, BIAS: True, "TEST.INFERENCE": "SOFTMAX"}
SGG_BENCHMARK = {"MODEL.BACKBONE.TYPE": "R-50-FPN", f"{HEAD}.PREDICT_USE_VISION": False}


def sha_gcl(predictor, encoder="Motifs", use_bias=True):
    settings = {"RELATION_PREDICTOR": predictor, "BASIC_ENCODER": encoder, "USE_BIAS": use_bias}
    return {f"{HEAD}.PREDICTOR": "MotifPredictor"} | {f"GLOBAL_SETTING.{k}": v for k, v in settings.items()}


@pytest.fixture
def run(tmp_path):
    return partial(write_run, tmp_path)


def settings_of(path):
    return Settings(model=ModelSettings(checkpoint=path))


def load(path):
    return load_checkpoint(settings_of(path))


def outputs(model, boxes=BOXES):
    image = model.detector.prepare(IMAGE, IMAGE.size)
    (maps,) = model.feature_maps([image])
    given = {"predcls": (boxes, LABELS), "sgcls": (boxes,), "sgdet": ()}[model.task]
    objects = model.find_objects(image, maps, *given)
    pairs = model.candidate_pairs(objects)
    return SimpleNamespace(
        objects=objects, batch=objects.encoded[0], pairs=pairs, logits=model.score_pairs(objects, pairs)[0]
    )


def without_frequency_term(model, found):
    return found.logits - model.relation.frequency(found.objects.context_labels[found.pairs])


@pytest.mark.parametrize(
    ("model", "entries", "is_added"),
    [
        ("motif", {BIAS: False}, False),
        ("vctree", {BIAS: False}, True),
        ("vctree", IETRANS | {BIAS: False}, False),
        ("motif", IETRANS | {f"{HEAD}.FREQUENCY_BAIS": False}, True),
        ("motif", PYSGG | {BIAS: False}, True),
        ("motif", PYSGG | {f"{HEAD}.FREQUENCY_BAIS": False}, False),
        ("vctree", PYSGG | {f"{HEAD}.FREQUENCY_BAIS": False}, True),
        ("causal", PYSGG | {f"{HEAD}.CAUSAL.OBJ_PAIR_LABEL_FREQUENCY_BIAS_BRANCH": False}, False),
        ("motif", sha_gcl("MotifsLikePredictor", use_bias=False), False),
        ("vctree", sha_gcl("VCTreePredictor", use_bias=False), True),
        ("transformer", sha_gcl("TransLikePredictor", "Self-Attention"), False),
        ("vctree", SGG_BENCHMARK | {f"{HEAD}.USE_FREQUENCY_BIAS": False}, False),
    ],
)
def test_each_code_base_has_its_own_switch_for_the_frequency_term(run, model, entries, is_added):
    plain, fork = load(run(model, "predcls")), load(run(model, "predcls", entries=entries))
    reference = outputs(plain)
    expected = reference.logits if is_added else without_frequency_term(plain, reference)
    torch.testing.assert_close(outputs(fork).logits, expected)
    assert (fork.frequency_table() is not None) == (fork.fingerprint == plain.fingerprint) == is_added


def test_ietrans_reads_none_of_the_entries_that_it_took_from_pysgg(run):
    entries = IETRANS | {f"{HEAD}.MAX_PROPOSAL_PAIR": 2, f"{HEAD}.CLASSIFIER": "cosine_similarity"}
    assert load(run(entries=entries)).fingerprint == load(run()).fingerprint


def test_ietrans_asks_given_boxes_to_overlap(run):
    overlap = {"TEST.RELATION.REQUIRE_OVERLAP": True}
    assert len(outputs(load(run(entries=overlap))).pairs) == 12
    pairs = outputs(load(run(entries=IETRANS | overlap))).pairs
    assert pairs.tolist() == [[0, 1], [0, 3], [1, 0], [1, 3], [3, 0], [3, 1]]


@pytest.mark.parametrize(
    ("model", "refines", "multi_task", "keeps_detectors"),
    [
        ("motif", False, True, True),
        ("motif", True, False, True),
        ("motif", True, True, False),
        ("vctree", False, False, True),
        ("vctree", True, False, False),
    ],
)
def test_pysgg_reports_the_detectors_labels_unless_it_refines(
    run, model, refines, multi_task, keeps_detectors
):
    plain = outputs(load(run(model)))
    fork = outputs(load(run(model, entries=PYSGG | {REFINE: refines, MULTI_TASK: multi_task})))
    scores, columns = plain.batch.logits.softmax(dim=1)[:, 1:].max(dim=1)
    assert not torch.equal(columns + 1, plain.objects.labels)
    expected = (columns + 1, scores) if keeps_detectors else (plain.objects.labels, plain.objects.scores)
    torch.testing.assert_close((fork.objects.labels, fork.objects.scores), expected)
    assert torch.equal(fork.logits, plain.logits) == (refines or model != "motif")


@pytest.mark.parametrize("task", ["sgcls", "sgdet"])
def test_pysggs_motif_takes_only_its_frequency_rows_by_the_detectors_labels(run, task):
    plain, fork = load(run(task=task)), load(run(task=task, entries=PYSGG))
    reference, found = outputs(plain), outputs(fork)
    torch.testing.assert_close(without_frequency_term(fork, found), without_frequency_term(plain, reference))
    labels, batch = found.objects.context_labels, found.batch
    if task == "sgdet":
        assert torch.equal(batch.boxes_per_class[range(len(labels)), labels], batch.boxes)
    else:
        assert found.objects.labels[0] == found.objects.labels[3]
        assert labels[0] != labels[3]
        assert torch.equal(labels[1:3], found.objects.labels[1:3])


def test_pysgg_scores_only_the_pairs_of_its_best_detections(run):
    limit = PYSGG | {f"{HEAD}.MAX_PROPOSAL_PAIR": 8}
    every, kept = (outputs(load(run(task="sgdet", entries=entries))) for entries in (PYSGG, limit))
    scores = every.batch.logits.softmax(dim=1)[range(len(every.objects)), every.objects.context_labels]
    ranked = sorted(every.pairs.tolist(), key=lambda pair: -scores[pair].prod())
    assert kept.pairs.tolist() == sorted(ranked[:8])
    assert len(outputs(load(run(task="predcls", entries=limit))).pairs) == 12


def test_pysgg_is_known_by_its_tensors_when_its_config_is_hand_written(run):
    thresholds = [f"{RELATION}rel_pn_thres", f"{RELATION}rel_pn_thres_for_test"]
    assert load(run(add=thresholds)).fingerprint == load(run(entries=PYSGG)).fingerprint


def test_sgg_benchmark_clips_boxes_to_the_far_edges(run):
    stray = [f"{CONTEXT}lin_edge_text.weight"]
    beyond = torch.cat([BOXES[:3], torch.tensor([[50.0, 50, 200, 200]])])
    for task in ("predcls", "sgdet"):
        batch = outputs(load(run("transformer", task, entries=SGG_BENCHMARK, add=stray)), beyond).batch
        boxes = batch.boxes if task == "predcls" else batch.boxes_per_class.flatten(0, 1)
        torch.testing.assert_close(boxes[:, 2:].amax(dim=0), batch.sizes[0])


def test_sgg_benchmarks_nms_adds_no_pixel_and_keeps_the_best_of_a_class():
    boxes, scores = torch.tensor([[0.0, 0, 4, 4], [2, 0, 6, 4], [20, 0, 24, 4]]), torch.tensor([2.0, 1, 3])
    assert 1 / 3 < 0.4 < box_iou(boxes, boxes)[0, 1]
    assert (nms(boxes, scores, 0.4).tolist(), nms(boxes, scores, 0.4, False).tolist()) == ([0, 2], [0, 1, 2])
    head = torch.stack([torch.zeros(3), scores], dim=1), boxes[:, None].expand(3, 2, 4)
    assert Selection(nms_iou=0.4).choose(*head, inclusive=False)[0].tolist() == [0, 1, 2]
    assert Selection(max_per_class=1).choose(*head, inclusive=False)[0].tolist() == [2]


@pytest.mark.parametrize(
    ("model", "entries", "named"),
    [
        ("motif", {f"{HEAD}.NEW_GATE": True}, r"does not know \(MODEL.ROI_RELATION_HEAD.NEW_GATE\),"),
        ("motif", {"MODEL.RPN.SOFT_NMS": False}, "MODEL.RPN.SOFT_NMS"),
        ("motif", {f"TEST.X{number}": 1 for number in range(6)}, "TEST.X3 and 2 more"),
        ("motif", {f"{HEAD}.MAX_PROPOSAL_PAIR": 2048}, "MAX_PROPOSAL_PAIR"),
        ("motif", {"MODEL.META_ARCHITECTURE": "GeneralizedYOLO"}, "GeneralizedYOLO"),
        ("motif", {f"{HEAD}.PREDICTOR": "PrototypeEmbeddingNetwork"}, "PrototypeEmbeddingNetwork"),
        ("motif", {"model.roi_relation_head.predictor": "MotifPredictor"}, "Hydra"),
        ("motif", IETRANS | {"TEST.INFERENCE": "LOGITS"}, "TEST.INFERENCE = LOGITS"),
        ("motif", PYSGG | {f"{HEAD}.USE_BINARY_LOSS": True}, "USE_BINARY_LOSS"),
        ("motif", PYSGG | {f"{HEAD}.CLASSIFIER": "weighted_norm"}, "CLASSIFIER = weighted_norm"),
        ("motif", PYSGG | {f"{PROPOSALS}.SET_ON": True, f"{PROPOSALS}.METHOD": "rel_pn"}, "SET_ON"),
        ("motif", sha_gcl("MotifsLike_GCL"), "MotifsLike_GCL"),
        ("transformer", sha_gcl("TransLikePredictor", "Hybrid-Attention"), "BASIC_ENCODER Hybrid-Attention"),
        ("motif", SGG_BENCHMARK | {f"{HEAD}.LOGIT_ADJUSTMENT": True}, "LOGIT_ADJUSTMENT"),
        ("motif", SGG_BENCHMARK | {"INPUT.PADDING": True}, "INPUT.PADDING"),
        ("vctree", SGG_BENCHMARK, "true labels"),
    ],
)
def test_what_could_change_the_output_is_refused_by_name(run, model, entries, named):
    with pytest.raises(UserError, match=f"{named}.*`sbg import eval_results.pytorch`"):
        describe_checkpoint(run(model, entries=entries))


def test_ietrans_hand_written_configs_do_not_say_whether_the_table_is_added(run):
    with pytest.raises(UserError, match=f"lacks {BIAS}"):
        load(run(entries={"WSUPERVISE.METHOD": "VG_DS"}))


def test_entries_that_cannot_change_the_output_are_let_through(run):
    harmless = {
        "SOLVER.EMA": True,
        "DATASETS.SOURCE": "gqa",
        "WANDB.PROJECT": "x",
        "SEED": 3,
        "INPUT.CROP_TRAIN": True,
        f"{HEAD}.USE_FOCAL_LOSS": True,
        f"{HEAD}.OBJ_LOSS_WEIGHT": 0.5,
        f"{HEAD}.LOSS.GAMMA": 2,
        "MODEL.ROI_MASK_HEAD.NEW": 1,
    }
    assert load(run(entries=harmless)).fingerprint == load(run()).fingerprint
    unread = {f"{PROPOSALS}.SET_ON": True, f"{PROPOSALS}.METHOD": "RelAwareRelFeature"}
    assert load(run(entries=PYSGG | unread)).fingerprint == load(run(entries=PYSGG)).fingerprint


def test_a_real_training_runs_config_has_no_unknown_entry(shared):
    path = shared / "data/sgb-outputs/config.yml"
    assert unknown_entries(read_config(path, path), frozenset()) == []


def test_only_the_detectors_entries_count_for_its_use_alone(run):
    detector = load_detector(run(entries={f"{HEAD}.NEW_GATE": True}))
    assert "inclusive_boxes" not in detector.describe()["architecture"]
    with pytest.raises(UserError, match="SOFT_NMS"):
        load_detector(run(entries={"MODEL.ROI_HEADS.SOFT_NMS": True}))


def test_a_cache_of_the_plain_arithmetic_is_told_from_the_forks(run):
    """A cache of format version 1 is compared with the fingerprint of the model as it runs now."""
    plain = load(run()).fingerprint
    for entries, is_wrong in [({}, False), (IETRANS, False), ({BIAS: False}, True), (PYSGG, True)]:
        assert (load(run(entries=entries)).fingerprint != plain) == is_wrong
