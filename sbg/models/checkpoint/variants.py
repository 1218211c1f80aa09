"""Identifying which of Scene-Graph-Benchmark's networks a checkpoint holds, and refusing unsupported ones."""

from typing import Any, NoReturn

from sbg.core.errors import UserError
from sbg.models.checkpoint.config import IMPORT_INSTEAD, RELATION_HEAD, Config
from sbg.models.checkpoint.entries import DETECTOR_SECTIONS, is_among, unknown_entries
from sbg.models.checkpoint.forks import CodeBase, Predictor
from sbg.models.detectors.foreign import ForeignWeights
from sbg.settings import Task

_MAX_ENTRIES_SHOWN = 4

# Each predictor has its class name in Scene-Graph-Benchmark, and a fragment of a tensor's name that
# distinguishes it from the predictors listed after it.
_PREDICTORS: dict[Predictor, tuple[str, str]] = {
    "causal": ("CausalAnalysisPredictor", ".vis_compress."),
    "transformer": ("TransformerPredictor", ".context_obj.layer_stack."),
    "vctree": ("VCTreePredictor", ".score_pre."),
    "motif": ("MotifPredictor", ".obj_ctx_rnn.weight_ih_l0"),
}

# These unsupported variants are recognised by a fragment of a tensor's name.
_DETECTOR_VARIANTS = {
    "backbone.body.conv_body.": "the VGG backbone",
    ".conv2.offset.": "deformable convolutions",
    "roi_heads.attribute.": "the attribute head",
}
_RELATION_VARIANTS = {
    ".edge_gru.": "the IMP predictor",
    ".ctx_gate_fc.": "gate fusion (FUSION_TYPE gate)",
    ".spatial_fc.": "separate spatial features (SEPARATE_SPATIAL)",
}

# These config entries change what the network computes. Each has the only value that sbg implements.
_DETECTOR_ENTRIES: dict[str, Any] = {
    "INPUT.TO_BGR255": True,
    "DATALOADER.SIZE_DIVISIBILITY": 32,
    "MODEL.ATTRIBUTE_ON": False,
    "MODEL.CLS_AGNOSTIC_BBOX_REG": False,
    "MODEL.RPN_ONLY": False,
    "MODEL.FPN.USE_GN": False,
    "MODEL.FPN.USE_RELU": False,
    "MODEL.RESNETS.RES5_DILATION": 1,
    "MODEL.RESNETS.TRANS_FUNC": "BottleneckWithFixedBatchNorm",
    "MODEL.RPN.ANCHOR_STRIDE": (4, 8, 16, 32, 64),
    "MODEL.RPN.MIN_SIZE": 0,
    "MODEL.ROI_HEADS.NMS_FILTER_DUPLICATES": True,
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "FPN2MLPFeatureExtractor",
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2,
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": (0.25, 0.125, 0.0625, 0.03125),
    "TEST.BBOX_AUG.ENABLED": False,
}
_RELATION_ENTRIES: dict[str, Any] = {f"{RELATION_HEAD}.FEATURE_EXTRACTOR": "RelationFeatureExtractor"}
_CAUSAL_ENTRIES: dict[str, Any] = {
    f"{RELATION_HEAD}.CAUSAL.CONTEXT_LAYER": "motifs",
    f"{RELATION_HEAD}.CAUSAL.FUSION_TYPE": "sum",
    f"{RELATION_HEAD}.CAUSAL.SEPARATE_SPATIAL": False,
    f"{RELATION_HEAD}.CAUSAL.SPATIAL_FOR_VISION": True,
}


def check_detector(weights: ForeignWeights, code_base: CodeBase) -> None:
    """Refuse a detector that is not a ResNet or ResNeXt with FPN, or whose config has an unknown entry."""
    _check(weights, {}, code_base.config, {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"})
    if not weights.has("backbone.body."):
        raise UserError(
            f"{weights.path}: the file is not a Scene-Graph-Benchmark checkpoint "
            "(no tensor is named backbone.body.*); "
            "if the weights are detectron2's, "
            'set kind = "detectron2" and `weights` under [detector] in the settings file'
        )
    _check(weights, _DETECTOR_VARIANTS, code_base.config, _DETECTOR_ENTRIES | code_base.detector_values)
    if not weights.has("backbone.fpn."):
        _refuse(weights, "a backbone without FPN")
    unknown = unknown_entries(code_base.config, code_base.marks | code_base.entries)
    _refuse_unknown(code_base.config, [name for name in unknown if is_among(name, DETECTOR_SECTIONS)])


def identify_predictor(weights: ForeignWeights, code_base: CodeBase) -> Predictor:
    """Identify a checkpoint's predictor by its tensors. The config must not name another predictor."""
    config, stated = code_base.config, code_base.predictor_class()
    _check(weights, _RELATION_VARIANTS, config, _RELATION_ENTRIES)
    if stated and stated not in {class_name for class_name, _ in _PREDICTORS.values()}:
        _refuse(weights, f"the predictor {stated}")
    found = [name for name, (_, fragment) in _PREDICTORS.items() if weights.has(fragment)]
    if not found:
        _refuse(weights, "a predictor other than Motif, VCTree, Transformer and the causal predictor")
    class_name = _PREDICTORS[found[0]][0]
    if stated and stated != class_name:
        raise UserError(
            f"{weights.path}: the checkpoint holds a {class_name}, but {config.path} describes a {stated}; "
            "use --model-config to name the config that this checkpoint was trained with"
        )
    if found[0] == "causal":
        if "motif" not in found:
            context = "VCTree" if "vctree" in found else "VTransE"
            _refuse(weights, f"the causal predictor with a {context} context")
        _check(weights, {}, config, _CAUSAL_ENTRIES)
        if not weights.has(".spt_emb."):
            _refuse(weights, "the causal predictor without SPATIAL_FOR_VISION")
    return found[0]


def check_entries(weights: ForeignWeights, code_base: CodeBase, predictor: Predictor, task: Task) -> None:
    """Refuse config entries that sbg does not know, and values that sbg does not implement."""
    _check(weights, {}, code_base.config, code_base.relation_values(predictor, task))
    _refuse_unknown(code_base.config, unknown_entries(code_base.config, code_base.marks | code_base.entries))


def _refuse_unknown(config: Config, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - _MAX_ENTRIES_SHOWN} more" if len(names) > _MAX_ENTRIES_SHOWN else ""
        raise UserError(
            f"{config.path}: the config has entries that sbg does not know "
            f"({', '.join(names[:_MAX_ENTRIES_SHOWN])}{more}), which could change the model's output; "
            f"{IMPORT_INSTEAD}. If these entries only concern training, "
            "you can instead delete them from a copy of the config and use that copy"
        )


def _check(
    weights: ForeignWeights, variants: dict[str, str], config: Config, supported_values: dict[str, Any]
) -> None:
    for fragment, variant in variants.items():
        if weights.has(fragment):
            _refuse(weights, variant)
    for name, implemented in supported_values.items():
        if (value := config.get(name, implemented)) != implemented:
            _refuse(weights, f"the entry {name} = {value} (in {config.path})")


def _refuse(weights: ForeignWeights, variant: str) -> NoReturn:
    raise UserError(
        f"{weights.path}: the checkpoint uses {variant}, which sbg does not support; {IMPORT_INSTEAD}"
    )
