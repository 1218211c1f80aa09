"""`sbg train-sgg`: from a data set to the weights that stage 1 freezes."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from sbg.cache_schema import Lineage
from sbg.core.console import note
from sbg.core.devices import World, explain_out_of_memory, join_world
from sbg.core.errors import UserError
from sbg.core.files import is_unrecorded_json, remove_if_own, replacing, require_replaceable, take_over
from sbg.core.weight_files import digest
from sbg.datasets import Scene, check_images, fingerprint
from sbg.datasets.splits import validation_sample
from sbg.models import starter
from sbg.models.model import SceneGraphModel
from sbg.models.registry import model_class
from sbg.models.weights import load_weights, read_header, save_weights, trained_method
from sbg.project.check import changed_data, outdated_in, require_current
from sbg.project.decisions import is_model_trained, require_replaceable_model
from sbg.project.lineages import model_lineage
from sbg.project.project import Project
from sbg.project.records import read_model_lineage
from sbg.project.stages import DETECTOR, MODEL
from sbg.settings import NO_DEBIASING, Settings
from sbg.train_sgg.box_classifier import fit_box_classifier
from sbg.train_sgg.build import build_model
from sbg.train_sgg.counts import Counts
from sbg.train_sgg.examples import Examples
from sbg.train_sgg.method import Setup, method_class
from sbg.train_sgg.recipe import RelationTraining, choose_training
from sbg.train_sgg.trainer import StepHook, Trainer
from sbg.train_sgg.validation import validate

_RESUME_VERSION = 2
_RECORD_SUFFIX = ".training.json"


@explain_out_of_memory('set model.preset to "small" and lower train.batch_size')
def train_sgg(settings: Settings, on_step: StepHook | None = None, *, force: bool = False) -> SceneGraphModel:
    """Train the relation model that `settings` describe, and save it as `settings.model.weights`.

    This is `sbg train-sgg` as a function. A run that was stopped resumes, and a run that has finished is not
    repeated. The resolved settings and the validation results are stored in the weights file, and in a
    `.training.json` file beside it.

    Args:
        settings: The project's settings, as `sbg.load_settings` returns them.
        on_step: A function that is called after each step with three tensors: the `logits`, `union_features`
            and `labels` of the sampled pairs. It must see every step, so training then always starts from the
            beginning, even if the weights exist.
        force: Whether to train although the weights exist. Without it, weights that were trained with other
            settings or data are refused. Weights that are not this project's own are never replaced.

    Returns:
        The trained model, frozen.

    Raises:
        UserError: If the settings describe nothing that can be trained, the data set cannot be read, or the
            detector or the existing weights are out of date. Also if the loss is not finite, or the GPU runs
            out of memory.
    """
    _check_settings(settings)
    project = Project(settings)
    require_current(project, DETECTOR)
    if not force and is_model_trained(project) and on_step is None:
        note(f"{settings.model.weights} is already trained with these settings.")
        return load_weights(settings.model.weights)
    with join_world() as world:
        _train(project, world, on_step)
        world.wait_for_all()
    return load_weights(settings.model.weights)


def _train(project: Project, world: World, on_step: StepHook | None) -> None:
    if world.rank == 0:
        require_replaceable_model(project)
        record_path = project.settings.model.weights.with_suffix(_RECORD_SUFFIX)
        if is_unrecorded_json(record_path, "settings", "relation", "run"):
            take_over(record_path.parent, [record_path.name])
        require_replaceable([record_path], "set model.weights to another file")
    dataset, project = project.require_data().dataset.related(), project.refreshed()
    settings = project.settings
    path, train = settings.model.weights, dataset.splits["train"]
    counts = Counts.of(train, len(dataset.classes), len(dataset.predicates), settings.model.preset == "paper")
    torch.manual_seed(settings.train.seed)
    model = build_model(settings, dataset, counts)
    method_type = method_class(settings.train.debias)
    training = choose_training(settings, len(train))
    if method_type.shard_images > 1:
        training = replace(
            training, shards=max(1, min(training.shards, training.batch_size // method_type.shard_images))
        )
    val = validation_sample(dataset.splits["val"], training.validation_images)
    record = _describe_run(model, training, train, val)
    plain = _plain_model(project, world) if method_type.needs_plain else None
    if model.detector.strides or (plain and plain.detector.strides):
        check_images([*train, *val])
    lineage = model_lineage(project, method_type.needs_plain)
    path.parent.mkdir(parents=True, exist_ok=True)
    world.wait_for_all()

    model.detector.store_outputs(settings.frozen_outputs)
    examples = Examples(model.to(world.device))
    if model.box_classifier is not None:
        fit_box_classifier(model.box_classifier, examples, train, training.flip)
    method = method_type(
        Setup(training_settings=training, counts=counts, examples=examples, train=train, val=val, plain=plain)
    )
    method.to(world.device)
    del plain  # This frees the memory of the plain model's detector.
    # The resume file is named after the run, so a run with other settings neither reads nor overwrites it.
    run = digest([_RESUME_VERSION, record["run"], lineage.inputs, lineage.settings.get("data.exif")], {})
    resume_path = path.with_name(f"{path.stem}.{run[:12]}.resume")
    if model.relation.counts_only:
        loss, recall = validate(examples, val, method)
        record["kept"] = {"step": 0, "loss": loss, "R@100": recall}
    else:
        trainer = Trainer(examples, method, val, world)
        trainer.run(resume_path, on_step)
        record |= {"validation": trainer.history, "kept": trainer.kept}
        if training.debias == NO_DEBIASING:
            record["label_frequencies"] = trainer.label_frequencies.running.tolist()
    if world.rank == 0:
        _save(model, settings, record, lineage)
        remove_if_own(resume_path)


def _plain_model(project: Project, world: World) -> SceneGraphModel:
    """Return the frozen plain model that a debiasing method starts from.

    That is `train.plain_weights`, or else a PredCls model that is trained here and kept beside the weights.
    """
    settings = project.settings
    # The weights must not depend on whether the plain model was trained just now.
    with torch.random.fork_rng(devices=[]):
        if (path := settings.train.plain_weights) is not None:
            _check_plain_weights(project, path)
        else:
            path = settings.model.weights.with_suffix(".plain.safetensors")
            note(f"{settings.train.debias} starts from a plain model (one without debiasing), {path}.")
            plain_settings = settings.override(
                "model", weights=path, task="predcls", label=settings.model.name
            )
            plain_project = project.refreshed(plain_settings.override("train", debias=NO_DEBIASING))
            is_current = path.exists() and not any(outdated_in(plain_project, MODEL, is_asked_for=True))
            world.wait_for_all()
            if is_current:
                note(f"{path} is already trained with these settings.")
            else:
                _train(plain_project, world, on_step=None)
            world.wait_for_all()
        return load_weights(path).to(world.device)


def _check_plain_weights(project: Project, path: Path) -> None:
    lineage = read_model_lineage(project, path)
    if path.resolve() == project.settings.model.weights.resolve():
        problem = "is also model.weights, which this training replaces"
    elif lineage is None or not lineage.inputs:
        problem = "is not a complete model from `sbg train-sgg`" if path.exists() else "does not exist"
    elif (method := trained_method(read_header(path))) != NO_DEBIASING:
        problem = f"was trained with {method}"
    elif change := changed_data(project, lineage):
        problem = f"was trained on other data ({change})"
    else:
        return
    raise UserError(
        f"train.plain_weights: {path} {problem}; "
        "name a model that was trained on this data set without debiasing, or remove the entry"
    )


def _check_settings(settings: Settings) -> None:
    model = settings.model
    if model.checkpoint is not None:
        raise UserError(f"{model.checkpoint}: a checkpoint needs no training; go on with `sbg extract`")
    if model.weights.resolve() == starter.MODEL.resolve():
        raise UserError(
            f"{model.weights}: the starter model is part of sbg and must not be replaced; "
            "set model.weights to another file"
        )
    if model.effect == "TDE":
        raise UserError(
            'model.effect = "TDE" works only with a checkpoint of the causal predictor, '
            "which sbg cannot train; remove model.effect from the settings file"
        )
    train = settings.train
    method_class(train.debias)
    if model_class(model.name, for_training=True).counts_only and train.debias != NO_DEBIASING:
        raise UserError(
            f"the {model.name} baseline only counts relations, "
            f"so it has no loss for {train.debias} to change; "
            "choose another model.name, or train without debiasing"
        )


def _describe_run(
    model: SceneGraphModel, training: RelationTraining, train: list[Scene], val: list[Scene]
) -> dict[str, Any]:
    """Return the record of the training settings and the data.

    Its entry `run` is a digest of both, of the architecture and of the initial weights.
    """
    record = {"recipe": asdict(training), "data": {"train": fingerprint(train), "val": fingerprint(val)}}
    return record | {"run": digest([record, model.describe()], model.state_dict())}


def _save(model: SceneGraphModel, settings: Settings, record: dict[str, Any], lineage: Lineage) -> None:
    path: Path = settings.model.weights
    save_weights(model, path, record | {"lineage": lineage.model_dump()})
    resolved = {
        "settings": settings.model_dump(mode="json", include={"data", "detector", "model", "train"}),
        "relation": asdict(model.config),
        **record,
        "inputs": lineage.inputs,
    }
    with replacing(path.with_suffix(_RECORD_SUFFIX)) as scratch:
        scratch.write_text(json.dumps(resolved, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    note(
        f"The weights of step {record['kept']['step']:,} are kept. "
        f"Their validation R@100 is {record['kept']['R@100']:.1f}."
    )
