import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from sbg.errors import UserError
from sbg.models.checkpoint import describe_checkpoint, load_checkpoint
from sbg.models.detectors.build import build_detector, rebuild_detector
from sbg.models.detectors.foreign import read_foreign_weights
from sbg.settings import DetectorSettings, ModelSettings, Settings

HEAD = "MODEL.ROI_RELATION_HEAD"
PREDICTOR = "roi_heads.relation.predictor."
SGCLS = {f"{HEAD}.USE_GT_BOX": True, f"{HEAD}.USE_GT_OBJECT_LABEL": False}


@pytest.fixture
def run(checkpoints, tmp_path):
    """Lays out a training run's folder: a golden checkpoint with tensors and config entries changed."""

    def write(name="motif", entries=None, add=(), drop=None):
        state = read_foreign_weights(checkpoints / f"{name}.pth").tensors
        state = {key: value for key, value in state.items() if not (drop and drop in key)}
        torch.save({"model": state | {key: torch.zeros(3) for key in add}}, tmp_path / "model_final.pth")
        tree = yaml.safe_load((checkpoints / f"{name}.yaml").read_text())
        for entry, value in (SGCLS | (entries or {})).items():
            *sections, leaf = entry.split(".")
            node = tree
            for section in sections:
                node = node.setdefault(section, {})
            node[leaf] = value
        (tmp_path / "config.yml").write_text(yaml.safe_dump(tree))
        return tmp_path / "model_final.pth"

    return write


def load(path, classes=None, **model):
    return load_checkpoint(Settings(model=ModelSettings(checkpoint=path, **model)), classes)


@pytest.mark.parametrize(
    ("boxes", "labels", "task"), [(True, True, "predcls"), (True, False, "sgcls"), (False, False, "sgdet")]
)
def test_the_config_beside_the_checkpoint_gives_the_task(run, boxes, labels, task):
    path = run("vctree", {f"{HEAD}.USE_GT_BOX": boxes, f"{HEAD}.USE_GT_OBJECT_LABEL": labels})
    found = describe_checkpoint(path)
    assert (found.model, found.task, found.config) == ("vctree", task, path.with_name("config.yml"))
    assert (found.num_classes, found.num_predicates) == (21, 11)
    assert load(path).task == task


def test_a_task_that_conflicts_with_the_config_is_refused(run):
    with pytest.raises(UserError, match=r"config.yml: .* for sgcls, not sgdet"):
        describe_checkpoint(run(), task="sgdet")
    with pytest.raises(UserError, match="for sgcls, not predcls"):
        load(run(), task="predcls")


def test_a_task_that_nothing_states_is_not_guessed(checkpoints):
    for attempt in (describe_checkpoint, load):
        with pytest.raises(UserError, match="give --task"):
            attempt(checkpoints / "motif.pth")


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
    model = load(run("causal", entries))
    assert (model.detector.framing.short_side, model.detector.architecture.selection.nms_iou) == (320, 0.5)
    assert (model.config.require_overlap, model.config.late_nms_threshold) == (True, 0.3)
    assert model.config.effect == "TDE"
    assert load(run("causal", entries), effect="none").config.effect == "none"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"add": ["roi_heads.attribute.predictor.att_score.weight"]}, "attribute head"),
        ({"add": ["backbone.body.conv_body.0.weight"]}, "VGG"),
        ({"add": [PREDICTOR + "context_layer.edge_gru.weight_ih"]}, "IMP"),
        ({"name": "causal", "add": [PREDICTOR + "ctx_gate_fc.weight"]}, "gate fusion"),
        ({"add": ["roi_heads.relation.union_feature_extractor.spatial_fc.0.weight"]}, "separate spatial"),
        ({"name": "causal", "drop": "_ctx_rnn"}, "VTransE context"),
        ({"name": "causal", "drop": "_ctx_rnn", "add": [PREDICTOR + "x.score_pre.bias"]}, "VCTree context"),
        ({"name": "causal", "entries": {f"{HEAD}.CAUSAL.EFFECT_TYPE": "NIE"}}, "NIE"),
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
        ({"drop": "freq_bias"}, "PREDICT_USE_BIAS"),
        ({"drop": "reduce_channel"}, "POOLING_ALL_LEVELS"),
        ({"name": "transformer", "drop": "context_obj.layer_stack.3"}, "OBJ_LAYER 3"),
        ({"add": ["rpn.head.conv.bias"]}, r"rpn.head.conv.bias has shape \(3,\)"),
        ({"add": ["roi_heads.box.extra.weight"]}, "roi_heads.box.extra.weight"),
        ({"add": [PREDICTOR + "extra.weight"]}, "predictor.extra.weight"),
    ],
)
def test_a_missing_misshapen_or_unknown_tensor_is_refused(run, change, named):
    with pytest.raises(UserError, match=f"model_final.pth: .*{named}"):
        load(run(**change))


def test_a_transformers_heads_are_not_guessed(checkpoints, tmp_path):
    with pytest.raises(UserError, match="KEY_DIM"):
        load(Path(shutil.copy(checkpoints / "transformer.pth", tmp_path)), task="sgcls")


def test_a_model_trained_without_the_frequency_term_loads(run):
    assert load(run(entries={f"{HEAD}.PREDICT_USE_BIAS": False}, drop="freq_bias")).frequency_table() is None


@pytest.mark.parametrize(
    ("name", "entries"), [("motif", {}), ("causal", {f"{HEAD}.CAUSAL.EFFECT_ANALYSIS": False})]
)
def test_tde_needs_the_causal_predictors_averages(run, name, entries):
    with pytest.raises(UserError, match="TDE needs"):
        load(run(name, entries), effect="TDE")


def test_names_come_from_the_data_set_or_a_dictionary_or_are_numbers(run, tmp_path):
    path, dictionary = run(), tmp_path / "dicts.json"
    classes, predicates = {f"c{i}": i for i in range(1, 21)}, {f"p{i}": i for i in range(1, 11)}
    dictionary.write_text(json.dumps({"label_to_idx": classes, "predicate_to_idx": predicates}))
    of_data = ["__background__", *"abcdefghijklmnopqrst"]

    assert load(path).classes[1:3] == ("1", "2")
    assert load(path, dictionary=dictionary).predicates[10] == "p10"
    assert load(path, of_data).classes == tuple(of_data)
    with pytest.raises(UserError, match="has 20 classes and the data set has 3"):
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
    assert (found.model, found.task, found.num_classes) == (None, None, 21)
    with pytest.raises(UserError, match="no relation model"):
        load(path)

    settings = Settings(
        detector=DetectorSettings(kind="maskrcnn-benchmark", weights=path), model=ModelSettings(task="sgdet")
    )
    detector = build_detector(settings, ["class"] * 21)
    assert detector.architecture.selection.max_detections == 80
    again = rebuild_detector(json.loads(json.dumps(detector.describe())))
    again.load_state_dict(detector.state_dict())
    assert again.architecture == detector.architecture
    with pytest.raises(UserError, match="detects 20 classes, but the data set has 4"):
        build_detector(settings, ["class"] * 5)
