"""Describing a checkpoint and loading its model.

The tensors give the model's sizes, and the config gives its other settings.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from sbg.cache_schema.header import BACKGROUND
from sbg.core.errors import UserError
from sbg.datasets import read_dictionary
from sbg.models.checkpoint.config import IMPORT_INSTEAD, RELATION_HEAD, Config, read_config
from sbg.models.checkpoint.detector import read_architecture, take_detector
from sbg.models.checkpoint.fork_model import ForkModel
from sbg.models.checkpoint.forks import CodeBase, Departures, Predictor, recognise
from sbg.models.checkpoint.variants import check_entries, identify_predictor
from sbg.models.config import RelationConfig
from sbg.models.detectors.foreign import ForeignWeights, read_foreign_weights
from sbg.models.model import SceneGraphModel
from sbg.models.reference_keys import RELATION_PREFIX, infer_config, load_relation_weights
from sbg.settings import Settings, Task

Names = Sequence[str]

_FREQUENCY_TABLE = ".predictor.freq_bias."


@dataclass(frozen=True)
class CheckpointSummary:
    """What a checkpoint holds. For a detector-only checkpoint, `model`, `task` and `num_predicates` are None.

    Attributes:
        model: The model's name, as `model.name` in the settings. The causal predictor counts as `motif`,
            whose context stage it uses.
        config: The config file that was named or found.
        num_classes: The number of classes, including the background.
        num_predicates: The number of predicates, including the background.
    """

    model: str | None
    task: Task | None
    config: Path | None
    num_classes: int
    num_predicates: int | None


def describe_checkpoint(
    path: Path, config: Path | None = None, task: Task | None = None
) -> CheckpointSummary:
    """Read what a checkpoint holds, without building the model.

    Raises:
        UserError: If sbg does not support the variant, if `task` contradicts the config, or if a relation
            model's task is given neither by `task` nor by the config.
    """
    entries, weights = read_config(path, config), read_foreign_weights(path)
    num_classes = read_architecture(weights, entries).num_classes
    if not weights.has(RELATION_PREFIX):
        return CheckpointSummary(None, None, entries.path, num_classes, None)
    relation, task, _ = _read_relation_model(weights, entries, num_classes, task, effect=None)
    model = "motif" if relation.name == "causal" else relation.name
    return CheckpointSummary(model, task, entries.path, relation.num_classes, relation.num_predicates)


def load_checkpoint(
    settings: Settings, classes: Names | None = None, predicates: Names | None = None
) -> SceneGraphModel:
    """Load the frozen model of `settings.model.checkpoint` on the CPU.

    The model's names are `classes` and `predicates`, with the background first. Without them, the names come
    from the settings' dictionary. Without that, each name is the label's number.
    """
    section, path = settings.model, settings.model.checkpoint
    if path is None:
        raise UserError("the settings name no checkpoint; set `checkpoint` under [model]")
    config, weights = read_config(path, section.checkpoint_config), read_foreign_weights(path)
    detector = take_detector(weights, config)
    if not weights.has(RELATION_PREFIX):
        raise UserError(
            f"{path}: the checkpoint holds a detector but no relation model; "
            "use a checkpoint that holds both, or train a relation model on this detector "
            "with `sbg init DATA --checkpoint FILE` and `sbg train-sgg`"
        )
    asked = section.task if "task" in section.model_fields_set else None
    relation, task, departures = _read_relation_model(
        weights, config, detector.num_classes, asked, section.effect
    )
    dictionary = read_dictionary(section.dictionary) if section.dictionary else (None, None)
    classes = _resolve_names(path, "classes", relation.num_classes, classes, dictionary[0])
    predicates = _resolve_names(path, "predicates", relation.num_predicates, predicates, dictionary[1])

    parts = detector, relation, task, classes, predicates, section.label
    model = (
        SceneGraphModel(*parts) if departures == Departures() else ForkModel(*parts, departures=departures)
    )
    with _add_file_and_fix(weights):
        load_relation_weights(model.relation, weights.tensors)
    weights.discard(f"^{RELATION_PREFIX}")
    weights.refuse_leftovers()
    return model.eval().requires_grad_(False)


def _resolve_task(path: Path, config: Config, asked: Task | None) -> Task:
    if asked and config.task and asked != config.task:
        raise UserError(
            f"{config.path}: the config says that {path.name} was trained for {config.task}, not {asked}; "
            f"give --task {config.task}, or name a checkpoint and a config for {asked}"
        )
    if task := asked or config.task:
        return task
    raise UserError(
        f"{path}: neither the tensors nor a config say which task the checkpoint was trained for; "
        "put the config.yml of its training in the same folder, or give --task predcls, sgcls or sgdet"
    )


def _resolve_names(
    path: Path, kind: str, count: int, from_data: Names | None, from_dictionary: Names | None
) -> Names:
    names = from_data or from_dictionary or [BACKGROUND, *map(str, range(1, count))]
    if len(names) != count:
        source = "data set" if from_data else "dictionary"
        raise UserError(
            f"{path}: the checkpoint has {count - 1} {kind} and the {source} has {len(names) - 1} {kind}; "
            f"use the {source} that the checkpoint was trained with"
        )
    if from_dictionary and tuple(names) != tuple(from_dictionary):
        raise UserError(
            f"{path}: the checkpoint's dictionary and the data set list different {kind}; "
            "use the data set that the checkpoint was trained on"
        )
    return names


def _read_relation_model(
    weights: ForeignWeights,
    config: Config,
    detector_classes: int | None,
    task: Task | None,
    effect: str | None,
) -> tuple[RelationConfig, Task, Departures]:
    """Work out what the checkpoint's own code computes, and refuse a variant that sbg does not support.

    Tensors that this code would not read are removed from `weights`. If `effect` is given, it replaces the
    config's effect.
    """
    code_base = recognise(config, weights)
    predictor = identify_predictor(weights, code_base)
    task = _resolve_task(weights.path, config, task)
    check_entries(weights, code_base, predictor, task)
    _discard_unused(weights, code_base, predictor)
    relation = _read_relation_config(weights, config, predictor, effect)
    if task != "predcls" and relation.num_classes != detector_classes:
        raise UserError(
            f"{weights.path}: the detector and the relation model have different classes, "
            f"which sbg supports only in PredCls; {IMPORT_INSTEAD}"
        )
    return relation, task, code_base.departures(predictor, task)


def _discard_unused(weights: ForeignWeights, code_base: CodeBase, predictor: Predictor) -> None:
    if code_base.unused_tensors:
        weights.discard(code_base.unused_tensors)
    is_stored = weights.has(_FREQUENCY_TABLE)
    entry, is_added = code_base.frequency_switch(predictor, is_stored)
    if not is_added:
        weights.discard(re.escape(_FREQUENCY_TABLE))
    elif not is_stored:
        _refuse_mismatch(weights, code_base.config, entry, found=False, stated=True)


def _read_relation_config(
    weights: ForeignWeights, config: Config, predictor: Predictor, effect: str | None
) -> RelationConfig:
    fields = {
        "heads": config.get(f"{RELATION_HEAD}.TRANSFORMER.NUM_HEAD", 8),
        "effect": _effect(weights, config, effect, is_causal=predictor == "causal"),
        "late_nms_threshold": config.get("TEST.RELATION.LATER_NMS_PREDICTION_THRES", 0.5),
        "require_overlap": config.get("TEST.RELATION.REQUIRE_OVERLAP", False),
    }
    with _add_file_and_fix(weights):
        relation = infer_config(weights.tensors, **fields)  # type: ignore[arg-type]
    for entry, (found, standard) in _optional_parts(relation).items():
        if found != (stated := config.get(f"{RELATION_HEAD}.{entry}", standard)):
            _refuse_mismatch(weights, config, entry, found, stated)
    return relation


def _refuse_mismatch(
    weights: ForeignWeights, config: Config, entry: str, found: Any, stated: Any
) -> NoReturn:
    raise UserError(
        f"{weights.path}: the checkpoint's tensors imply {entry} = {found}, "
        f"but {config.path or 'the standard config'} gives the value {stated}; "
        "use a complete checkpoint together with the config that it was trained with"
    )


def _effect(weights: ForeignWeights, config: Config, asked: str | None, is_causal: bool) -> str:
    keeps_averages = is_causal and config.get(f"{RELATION_HEAD}.CAUSAL.EFFECT_ANALYSIS", True)
    if not keeps_averages:
        if asked == "TDE":
            raise UserError(
                f"{weights.path}: TDE needs a CausalAnalysisPredictor that was trained with EFFECT_ANALYSIS, "
                "and this checkpoint does not hold one; "
                "remove the entry `effect` under [model] in the settings file"
            )
        return "none"
    effect = asked or config.get(f"{RELATION_HEAD}.CAUSAL.EFFECT_TYPE", "none")
    if effect not in ("none", "TDE"):
        raise UserError(f'{config.path}: EFFECT_TYPE {effect} is not supported; change it to "none" or "TDE"')
    return effect


def _optional_parts(relation: RelationConfig) -> dict[str, tuple[Any, Any]]:
    """Return the found and the standard value of each entry that a missing tensor would silently change."""
    parts: dict[str, tuple[Any, Any]] = {"POOLING_ALL_LEVELS": (relation.all_levels, True)}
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
def _add_file_and_fix(weights: ForeignWeights) -> Iterator[None]:
    """Add the file's path and a fix to the errors of `reference_keys`, which give only the cause."""
    try:
        yield
    except UserError as error:
        raise UserError(
            f"{weights.path}: {error}; use a complete checkpoint of an unmodified predictor, "
            f"or {IMPORT_INSTEAD}"
        ) from None
