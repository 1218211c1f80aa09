"""`sbg train-sgg`: from a data set to the weights that stage 1 freezes."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sbg.console import note
from sbg.datasets import Dataset, Scene, check_pictures, fingerprint, load_dataset
from sbg.devices import World, join_world
from sbg.errors import UserError
from sbg.files import replacing
from sbg.models.model import SceneGraphModel, digest
from sbg.models.weights import load_weights, read_header, save_weights
from sbg.settings import Settings
from sbg.train_sgg.box_classifier import fit_box_classifier
from sbg.train_sgg.build import build_model
from sbg.train_sgg.counts import Counts
from sbg.train_sgg.examples import Examples
from sbg.train_sgg.objective import Objective
from sbg.train_sgg.recipe import Recipe, choose_recipe
from sbg.train_sgg.trainer import StepHook, Trainer
from sbg.train_sgg.validation import validate


def train_sgg(settings: Settings, on_step: StepHook | None = None, *, force: bool = False) -> SceneGraphModel:
    """Train the model of `settings`, save it as `settings.model.weights` and return it, frozen.

    A run that was stopped resumes, and one that is finished is not repeated. The resolved settings and the
    validation figures go into the weights, and beside them into a `.training.json`.

    Args:
        on_step: called after each step with the `logits`, `union_features` and `labels` of its sampled pairs.
        force: replace weights that were trained with other settings or data, rather than refuse.
    """
    _check_settings(settings)
    dataset = load_dataset(settings.require_data())
    with join_world() as world:
        _train(settings, dataset, world, on_step, force)
        world.wait_for_all()
    return load_weights(settings.model.weights)


def _train(settings: Settings, dataset: Dataset, world: World, on_step: StepHook | None, force: bool) -> None:
    path, train = settings.model.weights, dataset.splits["train"]
    counts = Counts.of(train, len(dataset.classes), len(dataset.predicates), settings.model.preset == "paper")
    torch.manual_seed(settings.train.seed)
    model = build_model(settings, dataset, counts)
    recipe = choose_recipe(settings, len(train))
    val = _validation_scenes(dataset, recipe)
    record = _describe_run(model, recipe, train, val)
    if path.exists() and not force:
        if read_header(path)["training"]["run"] != record["run"]:
            raise UserError(
                f"{path}: holds a model trained with other settings or data; set model.weights to another "
                "file, or replace it with `sbg train-sgg --force`"
            )
        if on_step is None:
            note(f"{path} is already trained with these settings.")
            return
    if model.detector.strides:
        check_pictures([*train, *val])
    path.parent.mkdir(parents=True, exist_ok=True)
    world.wait_for_all()

    examples = Examples(model.to(world.device))
    if model.box_classifier is not None:
        fit_box_classifier(model.box_classifier, examples, train)
    resistance = counts.resistance_bias() if recipe.rtpb else torch.zeros(len(dataset.predicates))
    objective = Objective(recipe, resistance.to(world.device))
    # Named after the run, so that a run with other settings neither resumes from it nor destroys it.
    resume_file = path.with_name(f"{path.stem}.{record['run'][:12]}.resume")
    if model.config.name == "frequency":
        loss, recall = validate(examples, val, objective)
        record["kept"] = {"step": 0, "loss": loss, "R@100": recall}
    else:
        trainer = Trainer(examples, objective, train, val, world)
        trainer.run(resume_file, on_step)
        record |= {"validation": trainer.history, "kept": trainer.kept}
    if world.rank == 0:
        _save(model, settings, record)
        resume_file.unlink(missing_ok=True)


def _check_settings(settings: Settings) -> None:
    wanted = settings.model
    if wanted.checkpoint is not None:
        raise UserError(f"{wanted.checkpoint}: a checkpoint needs no training; go on with `sbg extract`")
    if wanted.effect == "TDE":
        raise UserError("model.effect: TDE needs a checkpoint of the causal predictor; remove the entry")
    if wanted.name == "frequency" and settings.train.rtpb:
        raise UserError("train.rtpb: the frequency baseline has no loss for RTPB to act on; set it to false")


def _validation_scenes(dataset: Dataset, recipe: Recipe) -> list[Scene]:
    scenes = [scene for scene in dataset.splits["val"] if len(scene.relations)]
    chosen = np.random.default_rng(0).permutation(len(scenes))[: recipe.validation_images]
    return [scenes[index] for index in sorted(chosen)]


def _describe_run(
    model: SceneGraphModel, recipe: Recipe, train: list[Scene], val: list[Scene]
) -> dict[str, Any]:
    """The recipe and the data, and as `run` a digest of these, the architecture and the initial weights."""
    record = {"recipe": asdict(recipe), "data": {"train": fingerprint(train), "val": fingerprint(val)}}
    return record | {"run": digest([record, model.describe()], model.state_dict())}


def _save(model: SceneGraphModel, settings: Settings, record: dict[str, Any]) -> None:
    path: Path = settings.model.weights
    save_weights(model, path, record)
    resolved = {
        "settings": settings.model_dump(mode="json", include={"data", "detector", "model", "train"}),
        "relation": asdict(model.config),
        **record,
    }
    with replacing(path.with_suffix(".training.json")) as scratch:
        scratch.write_text(json.dumps(resolved, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    note(
        f"Kept the weights of step {record['kept']['step']:,}: validation R@100 {record['kept']['R@100']:.1f}"
    )
