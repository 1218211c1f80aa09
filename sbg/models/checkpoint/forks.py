"""Scene-Graph-Benchmark and the forks that keep its tensor names: how to recognise each and what it computes.

The same entry can mean different things in different forks. For example, IETrans's configs have PySGG's
entries, but IETrans reads none of them.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from sbg.core.errors import UserError
from sbg.models.checkpoint.config import RELATION_HEAD, Config
from sbg.models.checkpoint.entries import entry_names, is_among
from sbg.models.detectors.foreign import ForeignWeights
from sbg.settings import Task

Predictor = Literal["motif", "vctree", "transformer", "causal"]

USE_BIAS = f"{RELATION_HEAD}.PREDICT_USE_BIAS"
_USE_VISION = f"{RELATION_HEAD}.PREDICT_USE_VISION"
_PROPOSALS = f"{RELATION_HEAD}.RELATION_PROPOSAL_MODEL"


@dataclass(frozen=True)
class Departures:
    """The ways in which a fork labels objects and chooses pairs differently from Scene-Graph-Benchmark.

    The defaults describe Scene-Graph-Benchmark.

    Attributes:
        reports_detector_logits: Whether the final labels and scores come from the detector instead of the
            context stage.
        indexes_by_detector_labels: Whether the detector's labels pick the row of the frequency table.
        max_pairs: If set, only this many pairs are scored: those whose objects have the best detector scores.
        given_boxes_must_overlap: Whether given boxes must overlap to form a pair, as detections must under
            `REQUIRE_OVERLAP`.
    """

    reports_detector_logits: bool = False
    indexes_by_detector_labels: bool = False
    max_pairs: int | None = None
    given_boxes_must_overlap: bool = False


@dataclass(frozen=True)
class CodeBase:
    """The way in which Scene-Graph-Benchmark and PENET read a config. A fork overrides what it changed.

    Attributes:
        marks: The entries by which the fork is recognised.
        entries: The fork's other entries that Scene-Graph-Benchmark does not have.
        detector_values: For some entries of the detector, the only value that sbg implements.
        unused_tensors: A regular expression for the names of tensors that the fork stores but never reads.
        inclusive_boxes: The value of `Architecture.inclusive_boxes` for the fork.
    """

    config: Config

    marks: ClassVar[frozenset[str]] = frozenset()
    entries: ClassVar[frozenset[str]] = frozenset()
    detector_values: ClassVar[dict[str, Any]] = {}
    unused_tensors: ClassVar[str | None] = None
    inclusive_boxes: ClassVar[bool] = True

    def predictor_class(self) -> str:
        """Return the predictor class that the config names, or "" if it names none.

        A class that Scene-Graph-Benchmark has too is given the name that it has there.
        """
        return self.config.get(f"{RELATION_HEAD}.PREDICTOR", "")

    def relation_values(self, predictor: Predictor, task: Task) -> dict[str, Any]:
        """Return the only value that sbg implements for each entry that changes this predictor's output."""
        return {_USE_VISION: True}

    def frequency_switch(self, predictor: Predictor, is_stored: bool) -> tuple[str, bool]:
        """Return the entry that switches the frequency term, and whether the term is added at test time.

        `is_stored` says whether the checkpoint holds a frequency table.
        """
        is_always_added = is_stored and predictor in ("vctree", "causal")
        return USE_BIAS, is_always_added or self.config.get(USE_BIAS, True)

    def departures(self, predictor: Predictor, task: Task) -> Departures:
        return Departures()


# IETrans copied these entries from PySGG. In IETrans, none of them affects a predictor that sbg runs.
_PYSGG_ENTRIES = entry_names(
    {
        "": "GLOBAL_BUFFER_ON",
        RELATION_HEAD: """BODY_CATE_DROP_RATE BODY_REPEAT_FACTOR CAUSAL.OBJ_PAIR_LABEL_FREQUENCY_BIAS_BRANCH
            CLASSIFIER CLASSIFIER_WEIGHT_SCALE EDGE_FEATURES_REPRESENTATION EVALUATE_REL_PROPOSAL
            FIX_CLASSIFIER_WEIGHT FIX_FEATURE FREQUENCY_BAIS GEOMETRIC_FEATURES GPSNET_MODULE. GRCNN_MODULE.
            HEAD_CATE_DROP_RATE IMP_MODULE. KERN_MODULE. LONGTAIL_PART_DICT MAX_PROPOSAL_PAIR MSDN_MODULE.
            OBJECT_CLASSIFICATION_MANNER OBJECT_CLASSIFICATION_REFINE RELATION_PROPOSAL_MODEL.
            REL_OBJ_MULTI_TASK_LOSS REMOVE_TAIL_CLASSES REPEAT_DICT REPEAT_FACTOR RE_INITIALIZE_CLASSIFIER
            TAIL_REPEAT_FACTOR USE_BINARY_LOSS USE_GT_OBJ_LABEL_FOR_EMBEDDING WORD_EMBEDDING_FEATURES""",
    }
)


class IETrans(CodeBase):
    """IETrans, which stores the frequency table even if it does not add it, and can turn it off in VCTree."""

    marks = entry_names({"": "IETRANS. WSUPERVISE.", RELATION_HEAD: "FAKE_FREQ_BIAS TRAIN_USE_BIAS"})
    entries = _PYSGG_ENTRIES | entry_names(
        {"": "EM.MODE", "TEST": "CUSTUM_BBOX_PATH INFERENCE METRIC ONLY_ACC"}
    )

    def relation_values(self, predictor: Predictor, task: Task) -> dict[str, Any]:
        return {_USE_VISION: True, "TEST.INFERENCE": "SOFTMAX"}

    def frequency_switch(self, predictor: Predictor, is_stored: bool) -> tuple[str, bool]:
        if predictor == "causal":
            return super().frequency_switch(predictor, is_stored)
        if is_stored and USE_BIAS not in self.config.entries:
            raise UserError(
                f"{self.config.path}: the config lacks {USE_BIAS}, "
                "which IETrans's scripts set on the command line; "
                "use --model-config to name the config.yml that the checkpoint's training wrote, "
                "or add that entry"
            )
        return USE_BIAS, self.config.get(USE_BIAS, False)

    def departures(self, predictor: Predictor, task: Task) -> Departures:
        must_overlap = self.config.get("TEST.RELATION.REQUIRE_OVERLAP", False)
        return Departures(given_boxes_must_overlap=must_overlap and task != "sgdet")


class PySGG(CodeBase):
    """PySGG, which by default keeps the detector's labels and scores a limited number of pairs."""

    marks = entry_names(
        {RELATION_HEAD: "BGNN_MODULE. FREQUENCY_BAIS OBJECT_CLASSIFICATION_REFINE REL_OBJ_MULTI_TASK_LOSS"}
    )
    entries = _PYSGG_ENTRIES
    detector_values: ClassVar = {"DATASETS.LOAD_PRECOMPUTE_DETECTION_BOX": False}
    unused_tensors = r"\.rel_pn_thres(_for_test)?$"

    def relation_values(self, predictor: Predictor, task: Task) -> dict[str, Any]:
        values: dict[str, Any] = {_USE_VISION: True, f"{RELATION_HEAD}.GEOMETRIC_FEATURES": True}
        if predictor in ("motif", "causal"):
            values[f"{RELATION_HEAD}.CLASSIFIER"] = "linear"
            values[f"{RELATION_HEAD}.CLASSIFIER_WEIGHT_SCALE"] = False
        if task != "predcls":
            values[f"{RELATION_HEAD}.USE_BINARY_LOSS"] = False
        # The other methods of proposing pairs belong to predictors that sbg lacks.
        if self.config.get(f"{_PROPOSALS}.METHOD", "gt") == "rel_pn":
            values[f"{_PROPOSALS}.SET_ON"] = False
        return values

    def frequency_switch(self, predictor: Predictor, is_stored: bool) -> tuple[str, bool]:
        switches = {"motif": "FREQUENCY_BAIS", "causal": "CAUSAL.OBJ_PAIR_LABEL_FREQUENCY_BIAS_BRANCH"}
        if predictor not in switches:
            return super().frequency_switch(predictor, is_stored)
        entry = f"{RELATION_HEAD}.{switches[predictor]}"
        return entry, self.config.get(entry, True)

    def departures(self, predictor: Predictor, task: Task) -> Departures:
        if task == "predcls":
            # PySGG's limit on pairs needs detector scores. In PredCls it stops the run instead.
            return Departures()
        refines = self.config.get(f"{RELATION_HEAD}.OBJECT_CLASSIFICATION_REFINE", False)
        trains_decoder = self.config.get(f"{RELATION_HEAD}.REL_OBJ_MULTI_TASK_LOSS", False)
        return Departures(
            reports_detector_logits=not refines or (predictor == "motif" and not trains_decoder),
            indexes_by_detector_labels=predictor == "motif" and not refines,
            max_pairs=self.config.get(f"{RELATION_HEAD}.MAX_PROPOSAL_PAIR", 2048),
        )


class ShaGcl(CodeBase):
    """SHA-GCL, which names its predictor under `GLOBAL_SETTING` and leaves `PREDICTOR` at its default."""

    marks = entry_names(
        {
            "GLOBAL_SETTING": """BASIC_ENCODER CHOOSE_BEST_MODEL_BY_METRIC DATASET_CHOICE GCL_SETTING.
                PRINT_INTERVAL RELATION_PREDICTOR USE_BIAS"""
        }
    )
    entries = entry_names(
        {
            "MODEL": "PRETRAINED_DETECTOR_CKPT_GQA PRETRAINED_DETECTOR_CKPT_VG",
            "MODEL.ROI_BOX_HEAD": "GQA_200_NUM_CLASSES VG_NUM_CLASSES",
            RELATION_HEAD: "GQA_200_NUM_CLASSES VG_NUM_CLASSES",
        }
    )

    def predictor_class(self) -> str:
        name = self.config.get("GLOBAL_SETTING.RELATION_PREDICTOR", "")
        renamed = {
            "MotifsLikePredictor": ("Motifs", "MotifPredictor"),
            "TransLikePredictor": ("Self-Attention", "TransformerPredictor"),
        }
        if name not in renamed:
            return name
        plain_encoder, plain_name = renamed[name]
        encoder = self.config.get("GLOBAL_SETTING.BASIC_ENCODER", plain_encoder)
        return plain_name if encoder == plain_encoder else f"{name} with BASIC_ENCODER {encoder}"

    def frequency_switch(self, predictor: Predictor, is_stored: bool) -> tuple[str, bool]:
        entry = "GLOBAL_SETTING.USE_BIAS"
        if predictor == "motif":
            return entry, self.config.get(entry, True)
        # Whatever the entries say, SHA-GCL's VCTree adds the table and its Transformer only stores it.
        return entry, predictor != "transformer"


class SggBenchmark(CodeBase):
    """SGG-Benchmark up to its tag REACTv1, with a Faster R-CNN.

    `read_config` refuses the Hydra configs of later versions.
    """

    marks = entry_names(
        {"": "METRIC_TO_TRACK", "MODEL": "BACKBONE.TYPE BOX_HEAD YOLO.", RELATION_HEAD: "USE_FREQUENCY_BIAS"}
    )
    entries = entry_names(
        {
            "INPUT": "PADDING",
            "MODEL": "BACKBONE.EXTRA_CONFIG BACKBONE.FREEZE BACKBONE.NMS_THRESH TEXT_EMBEDDING",
            RELATION_HEAD: """CLASSIFIER LOGIT_ADJUSTMENT LOGIT_ADJUSTMENT_TAU LOSS MLP_HEAD_DIM SQUAT_MODULE.
                TEXTUAL_FEATURES_ONLY USE_SPATIAL_FEATURES USE_UNION_FEATURES VISUAL_FEATURES_ONLY""",
            "TEST": "COMPUTE_DCS INFORMATIVE TOP_K",
        }
    )
    detector_values: ClassVar = {"INPUT.PADDING": False, "MODEL.BOX_HEAD": True}
    unused_tensors = r"\.lin_edge_text\."
    inclusive_boxes = False

    def relation_values(self, predictor: Predictor, task: Task) -> dict[str, Any]:
        values = {
            "MODEL.BACKBONE.FREEZE": False,
            f"{RELATION_HEAD}.LOGIT_ADJUSTMENT": False,
            f"{RELATION_HEAD}.USE_SPATIAL_FEATURES": True,
            f"{RELATION_HEAD}.USE_UNION_FEATURES": True,
        }
        if predictor == "transformer":
            values[f"{RELATION_HEAD}.TEXTUAL_FEATURES_ONLY"] = False
            values[f"{RELATION_HEAD}.VISUAL_FEATURES_ONLY"] = False
        return values

    def frequency_switch(self, predictor: Predictor, is_stored: bool) -> tuple[str, bool]:
        # The entry's default differs between versions, but this fork stores the table only if it adds it.
        entry = f"{RELATION_HEAD}.USE_FREQUENCY_BIAS"
        return entry, self.config.get(entry, is_stored)

    def departures(self, predictor: Predictor, task: Task) -> Departures:
        if task == "sgcls" and predictor in ("transformer", "vctree"):
            raise UserError(
                f"{self.config.path}: in SGCls, SGG-Benchmark gives this predictor the true labels, "
                "so the task is really PredCls; set USE_GT_OBJECT_LABEL to true in a copy of the config, "
                "or import the checkpoint's results with `sbg import eval_results.pytorch`"
            )
        return Departures()


def recognise(config: Config, weights: ForeignWeights | None = None) -> CodeBase:
    """Return the code base that wrote `config`.

    PySGG's hand-written configs have none of its `marks`, so PySGG is also recognised by its tensors.
    """
    # The order matters: IETrans has PySGG's marks too, and some SGG-Benchmark configs have SHA-GCL's.
    for fork in (IETrans, SggBenchmark, ShaGcl, PySGG):
        if any(is_among(name, fork.marks) for name in config.entries):
            return fork(config)
    return PySGG(config) if weights and weights.has(".rel_pn_thres") else CodeBase(config)
