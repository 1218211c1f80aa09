import json
from functools import partial

import pytest
import torch

from sbg.core.errors import UserError
from sbg.models.checkpoint.load import describe_checkpoint, load_checkpoint
from sbg.models.detectors.build import build_detector, rebuild_detector
from sbg.settings import DetectorSettings, ModelSettings, Settings
from tests.models.checkpoint.random_checkpoints import (
    HEAD,
    PREDICTOR,
    PREDICTORS,
    TASKS,
    random_state,
    write_run,
)


@pytest.fixture
def run(tmp_path):
    return partial(write_run, tmp_path)


def load(path, classes=None, **model):
    return load_checkpoint(Settings(model=ModelSettings(checkpoint=path, **model)), classes)


@pytest.mark.parametrize("task", TASKS)
def test_the_config_beside_the_checkpoint_gives_the_task(run, task):
    path = run("vctree", task)
    found = describe_checkpoint(path)
    assert (found.model, found.task, found.config) == ("vctree", task, path.with_name("config.yml"))
    assert (found.num_classes, found.num_predicates) == (7, 12)
    assert load(path).task == task


def test_a_task_that_conflicts_with_the_config_is_refused(run):
    with pytest.raises(UserError, match=r"config.yml: .* for sgcls, not sgdet"):
        describe_checkpoint(run(), task="sgdet")
    with pytest.raises(UserError, match="for sgcls, not predcls"):
        load(run(), task="predcls")


def test_a_task_that_nothing_states_is_not_guessed(run):
    for attempt in (describe_checkpoint, load):
        with pytest.raises(UserError, match="give --task"):
            attempt(run(task=None))


def test_a_config_as_people_save_it_reads_like_a_clean_one(run):
    path = run(entries={"MODEL.ROI_BOX_HEAD.POOLER_SCALES": "(0.25, 0.125, 0.0625, 0.03125)"})
    clean, config = load(path).fingerprint, path.with_name("config.yml")
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load(path).fingerprint == clean


def test_thresholds_come_from_the_config(run):
    entries = {
        "INPUT.MIN_SIZE_TEST": 320,
        "MODEL.ROI_HEADS.NMS": 0.5,
        "TEST.RELATION.REQUIRE_OVERLAP": True,
        "TEST.RELATION.LATER_NMS_PREDICTION_THRES": 0.3,
        f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE",
    }
    model = load(run("causal", entries=entries))
    assert (model.detector.transform.short_side, model.detector.architecture.selection.nms_iou) == (320, 0.5)
    assert (model.config.require_overlap, model.config.late_nms_threshold) == (True, 0.3)
    assert model.config.effect == "TDE"
    assert load(run("causal", entries=entries), effect="none").config.effect == "none"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"add": ["roi_heads.attribute.predictor.att_score.weight"]}, "attribute head"),
        ({"add": ["backbone.body.conv_body.0.weight"]}, "VGG"),
        ({"add": [PREDICTOR + "context_layer.edge_gru.weight_ih"]}, "IMP"),
        ({"model": "causal", "add": [PREDICTOR + "ctx_gate_fc.weight"]}, "gate fusion"),
        ({"add": ["roi_heads.relation.union_feature_extractor.spatial_fc.0.weight"]}, "separate spatial"),
        ({"model": "causal", "drop": "_ctx_rnn"}, "VTransE context"),
        ({"model": "causal", "drop": "_ctx_rnn", "add": [PREDICTOR + "x.score_pre.bias"]}, "VCTree context"),
        ({"model": "causal", "entries": {f"{HEAD}.CAUSAL.EFFECT_TYPE": "NIE"}}, "NIE"),
        ({"entries": {f"{HEAD}.PREDICTOR": "PrototypeEmbeddingNetwork"}}, "PrototypeEmbeddingNetwork"),
        ({"entries": {f"{HEAD}.PREDICTOR": "VCTreePredictor"}}, "holds a MotifPredictor"),
        ({"entries": {f"{HEAD}.PREDICT_USE_VISION": False}}, "PREDICT_USE_VISION"),
        ({"entries": {"MODEL.FPN.USE_RELU": True}}, "USE_RELU"),
        ({"entries": {"MODEL.ROI_HEADS.NMS": "high"}}, "ROI_HEADS.NMS"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(run, change, named):
    for attempt in (describe_checkpoint, load):
        with pytest.raises(UserError, match=named):
            attempt(run(**change))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"drop": "layer3.2.bn2.running_var"}, "layer3.2.bn2.running_var is missing"),
        ({"drop": "layer4.2."}, "layer4.2.conv1.weight is missing"),
        ({"drop": "cell_anchors.3"}, "cell_anchors.3 is missing"),
        ({"drop": "post_emb.bias"}, "lacks 1 tensor"),
        ({"drop": "post_cat.weight"}, "lacks .*post_cat"),
        ({"add": [PREDICTOR + "post_emb.bias"]}, r"post_emb.bias has shape \[3\]"),
        ({"drop": "freq_bias"}, "PREDICT_USE_BIAS"),
        ({"drop": "reduce_channel"}, "POOLING_ALL_LEVELS"),
        ({"model": "transformer", "drop": "context_obj.layer_stack.1"}, "OBJ_LAYER = 1"),
        ({"add": ["rpn.head.conv.bias"]}, r"rpn.head.conv.bias has shape \(3,\)"),
        ({"add": ["roi_heads.box.extra.weight"]}, "roi_heads.box.extra.weight"),
        ({"add": [PREDICTOR + "extra.weight"]}, "predictor.extra.weight is not part"),
    ],
)
def test_a_missing_misshapen_or_unknown_tensor_is_refused(run, change, named):
    with pytest.raises(UserError, match=f"model_final.pth: .*{named}"):
        load(run(**change))


def test_a_transformers_heads_are_not_guessed(run):
    path = run("transformer", object_layers=4, edge_layers=2)
    path.with_name("config.yml").unlink()
    with pytest.raises(UserError, match="KEY_DIM"):
        load(path, task="sgcls")


@pytest.mark.parametrize("model", PREDICTORS)
def test_every_way_of_saving_gives_one_model(run, model):
    path, state = run(model), random_state(model)
    expected = load(path).fingerprint
    halves = {key: value.half() if value.is_floating_point() else value for key, value in state.items()}
    torch.save({"model": halves, "optimizer": {"state": {}}}, path, _use_new_zipfile_serialization=False)
    assert load(path).fingerprint == expected
    torch.save(state, path)
    assert load(path).fingerprint == expected
    torch.save(state | {PREDICTOR + "post_emb.bias": -state[PREDICTOR + "post_emb.bias"]}, path)
    assert load(path).fingerprint != expected


def test_a_model_trained_without_the_frequency_term_loads(run):
    assert load(run(entries={f"{HEAD}.PREDICT_USE_BIAS": False}, drop="freq_bias")).frequency_table() is None


@pytest.mark.parametrize(
    ("name", "entries"), [("motif", {}), ("causal", {f"{HEAD}.CAUSAL.EFFECT_ANALYSIS": False})]
)
def test_tde_needs_the_causal_predictors_averages(run, name, entries):
    with pytest.raises(UserError, match="TDE needs"):
        load(run(name, entries=entries), effect="TDE")


def test_only_tde_misses_the_averages(run):
    path = run("causal", drop="untreated")
    assert load(path).name == "causal"
    with pytest.raises(UserError, match=r"lacks 2 tensor.*average"):
        load(path, effect="TDE")


def test_names_come_from_the_data_set_or_a_dictionary_or_are_numbers(run, tmp_path):
    path, dictionary = run(), tmp_path / "dicts.json"
    classes, predicates = {f"c{i}": i for i in range(1, 7)}, {f"p{i}": i for i in range(1, 12)}
    dictionary.write_text(json.dumps({"label_to_idx": classes, "predicate_to_idx": predicates}))
    of_data = ["__background__", *"abcdef"]

    assert load(path).classes[1:3] == ("1", "2")
    assert load(path, dictionary=dictionary).predicates[10] == "p10"
    assert load(path, of_data).classes == tuple(of_data)
    with pytest.raises(UserError, match="has 6 classes and the data set has 3"):
        load(path, of_data[:4])
    with pytest.raises(UserError, match="different classes"):
        load(path, of_data, dictionary=dictionary)


def test_a_detector_only_checkpoint_serves_as_a_detector(run):
    own_training = {
        "MODEL.RELATION_ON": False,
        "MODEL.ROI_HEADS.NMS_FILTER_DUPLICATES": False,
        "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 256,
    }
    path = run(entries=own_training, drop="roi_heads.relation.")
    found = describe_checkpoint(path, task="sgdet")
    assert (found.model, found.task, found.num_classes) == (None, None, 7)
    with pytest.raises(UserError, match="no relation model"):
        load(path)

    settings = Settings(
        detector=DetectorSettings(kind="maskrcnn-benchmark", weights=path), model=ModelSettings(task="sgdet")
    )
    detector = build_detector(settings, ["class"] * 7)
    assert detector.architecture.selection.max_detections == 80
    again = rebuild_detector(json.loads(json.dumps(detector.describe())))
    again.load_state_dict(detector.state_dict())
    assert again.architecture == detector.architecture
    with pytest.raises(UserError, match="the detector has 6 classes, but the data set has 4"):
        build_detector(settings, ["class"] * 5)
