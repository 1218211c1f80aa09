"""The relation model inside a checkpoint. Tensors give its sizes, and the config gives the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sbg.errors import UserError
from sbg.models.checkpoint.config import RELATION_HEAD, Config
from sbg.models.checkpoint.variants import identify_predictor
from sbg.models.config import RelationConfig
from sbg.models.detectors.foreign import ForeignWeights
from sbg.models.reference_keys import RELATION_PREFIX, infer_config, load_relation_weights
from sbg.models.relation import RelationModel


def read_relation_config(weights: ForeignWeights, config: Config, effect: str | None) -> RelationConfig:
    """The relation model's shape. `effect` replaces the config's. An unsupported variant is refused."""
    predictor = identify_predictor(weights, config)
    unseen = {
        "heads": config.get(f"{RELATION_HEAD}.TRANSFORMER.NUM_HEAD", 8),
        "effect": _effect(weights, config, effect, is_causal=predictor == "causal"),
        "late_nms_threshold": config.get("TEST.RELATION.LATER_NMS_PREDICTION_THRES", 0.5),
        "require_overlap": config.get("TEST.RELATION.REQUIRE_OVERLAP", False),
    }
    with _naming(weights):
        relation = infer_config(weights.tensors, **unseen)  # type: ignore[arg-type]
    for entry, (found, standard) in _optional_parts(relation).items():
        if found != (stated := config.get(f"{RELATION_HEAD}.{entry}", standard)):
            raise UserError(
                f"{weights.path}: its tensors imply {entry} {found}, "
                f"but {config.path or 'the standard config'} has {stated}; "
                "use a complete checkpoint together with the config it was trained with"
            )
    return relation


def take_relation_model(weights: ForeignWeights, model: RelationModel) -> None:
    """Fill `model` from its tensors, and remove those from `weights`."""
    with _naming(weights):
        load_relation_weights(model, weights.tensors)
    weights.discard(f"^{RELATION_PREFIX}")


def _effect(weights: ForeignWeights, config: Config, asked: str | None, is_causal: bool) -> str:
    keeps_averages = is_causal and config.get(f"{RELATION_HEAD}.CAUSAL.EFFECT_ANALYSIS", True)
    if not keeps_averages:
        if asked == "TDE":
            raise UserError(
                f"{weights.path}: TDE needs a CausalAnalysisPredictor trained with EFFECT_ANALYSIS, "
                "which this is not; remove effect under [model]"
            )
        return "none"
    effect = asked or config.get(f"{RELATION_HEAD}.CAUSAL.EFFECT_TYPE", "none")
    if effect not in ("none", "TDE"):
        raise UserError(f'{config.path}: EFFECT_TYPE {effect} is not supported; change it to "none" or "TDE"')
    return effect


def _optional_parts(relation: RelationConfig) -> dict[str, tuple[Any, Any]]:
    """Entries that a lost tensor would silently change, with their value here and their standard one."""
    parts: dict[str, tuple[Any, Any]] = {"POOLING_ALL_LEVELS": (relation.all_levels, True)}
    if relation.frequency_keys is None:
        parts["PREDICT_USE_BIAS"] = (False, True)
    if relation.name != "transformer":
        return parts | {
            "CONTEXT_OBJ_LAYER": (relation.object_layers, 1),
            "CONTEXT_REL_LAYER": (relation.edge_layers, 1),
        }
    return parts | {
        "TRANSFORMER.OBJ_LAYER": (relation.object_layers, 4),
        "TRANSFORMER.REL_LAYER": (relation.edge_layers, 2),
        "TRANSFORMER.KEY_DIM": (relation.key_width, 64),
    }


@contextmanager
def _naming(weights: ForeignWeights) -> Iterator[None]:
    """Add the file and the remedy to what the key map refuses."""
    try:
        yield
    except UserError as error:
        raise UserError(
            f"{weights.path}: {error}; use a complete checkpoint of an unmodified predictor, "
            "or bring its outputs in with `sbg import`"
        ) from None
