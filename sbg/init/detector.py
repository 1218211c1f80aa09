"""Choosing the detector of a new project. torchvision, timm and transformers are imported only if needed."""

from pathlib import Path
from typing import get_args

import numpy as np

from sbg.core.console import note
from sbg.core.errors import UserError, refuse_detector_file
from sbg.datasets import Dataset
from sbg.settings import PRETRAINED_TRANSFORMER, DetectorKind, DetectorSettings, Settings, Task


def without_replaced_detector(
    settings: Settings, name: Path | str | None, checkpoint: Path | None
) -> Settings:
    """Remove the entries of the project's detector and checkpoint, if the options name other ones."""
    detector, model = settings.detector, settings.model
    names = (detector.name, detector.weights) if settings.has_hub_detector else (detector.kind,)
    if name in (None, *names) and checkpoint in (None, model.checkpoint, detector.weights):
        return settings
    entries = dict.fromkeys(["checkpoint", "checkpoint_config", "dictionary", "effect"])
    update = {
        "detector": DetectorSettings(images_at_once=detector.images_at_once),
        "model": model.model_copy(update=entries),
    }
    return settings.model_copy(update=update)


def with_detector(
    settings: Settings,
    name: Path | str | None,
    folder: Path | None,
    backbone: str | None,
    synonyms: Path | str | None,
    task: Task | None,
    has_checkpoint: bool,
) -> Settings:
    """Return `settings` with the detector that the options of `sbg init` ask for.

    Args:
        name: a kind of detector, the name of a model on the hub, or the path of a model's folder.
        folder: the absolute path of that folder, if `name` is one.
        task: the task that the options ask for, if any.
    """
    if name is None or name in get_args(DetectorKind):
        settings = settings.override("detector", kind=name, backbone=backbone)
        if (synonyms and not settings.has_hub_detector) or name == "transformers":
            option = "--synonyms" if synonyms else "the detector kind `transformers`"
            raise UserError(
                f"{option} needs a pretrained detector of the transformers library; "
                "name one with --detector, by its hub name or folder"
            )
        if settings.detector.kind == "none" and (
            settings.model.task != "predcls" or has_checkpoint or backbone
        ):
            raise UserError(
                "--detector none sees no pixels, "
                "so it cannot be used with --checkpoint, --backbone or a task other than predcls; "
                "leave out those options, or choose another detector"
            )
        if not settings.has_hub_detector:
            return settings
    elif not folder:
        refuse_detector_file(name)
        _require_hub_name(name)
    if has_checkpoint or backbone or task not in (None, "sgdet"):
        raise UserError(
            "a pretrained --detector cannot be used with --checkpoint, --backbone "
            "or a task other than sgdet; leave out those options"
        )
    from sbg.models.detectors.class_matching import read_synonyms

    synonym_table = read_synonyms(synonyms) if synonyms else None
    place = {"weights": folder} if folder else {"name": name and str(name)}
    settings = settings.override("detector", kind="transformers", synonyms=synonym_table, **place)
    return settings.override("model", task="sgdet")


def _require_hub_name(name: Path | str) -> None:
    if "/" not in str(name):
        raise UserError(
            f"--detector {name}: no such folder; give a detector's folder, a hub name such as OWNER/NAME, "
            "or one of torchvision, detectron2, maskrcnn-benchmark and none"
        )


def check_hub_detector(settings: Settings, dataset: Dataset) -> None:
    """Load the pretrained detector, and report how much of the data set its labels cover."""
    from sbg.models.detectors.matched import MatchedDetector

    detector = MatchedDetector.from_settings(settings.detector, dataset.classes)
    known = sorted(set(detector.match.classes) - {0})
    pairs = np.concatenate([scene.labels[scene.relations[:, :2]] for scene in dataset.splits["train"]])
    note(
        f"{detector.name} can find {len(known):,} of the {len(dataset.classes) - 1:,} classes. "
        f"So it can find both objects for at most {np.isin(pairs, known).all(axis=1).mean():.0%} "
        "of the training relations."
    )
    for line in detector.describe_unmatched():
        note(line)


def with_checked_backbone(settings: Settings, earlier: Settings | None) -> Settings:
    """Check the chosen backbone, or return `settings` with the default backbone of a new project.

    The default is written into the settings, because a file without the entry means the preset's backbone. If
    the `earlier` settings of the project have the same task and kind of detector, their backbone is kept.
    """
    detector, model = settings.detector, settings.model
    if detector.backbone is not None:
        from sbg.models.detectors.trunks import check_backbone

        check_backbone(detector.backbone, needs_pyramid=detector.kind == "detectron2")
        return settings
    if model.task == "predcls" or (detector.kind, detector.weights, model.preset) != (
        "torchvision",
        None,
        "small",
    ):
        return settings
    if earlier and (earlier.model.task, earlier.detector.kind) == (model.task, detector.kind):
        return settings
    return settings.override("detector", backbone=PRETRAINED_TRANSFORMER)


def with_detector_files(settings: Settings, weights: Path | None, config: Path | None) -> Settings:
    """Check that the detector's weights and config exist, and return `settings` with them."""
    kind = settings.detector.kind
    if kind == "maskrcnn-benchmark":
        raise UserError("--detector maskrcnn-benchmark needs its weights; name them with --checkpoint")
    if config and kind != "detectron2":
        raise UserError(
            f"{config}: --model-config is read only for a Scene-Graph-Benchmark checkpoint or detectron2; "
            "add --checkpoint FILE or --detector detectron2"
        )
    for path in (weights, config):
        if path and not path.is_file():
            raise UserError(f"{path}: no such file; check the path")
    return settings.override("detector", weights=weights, config=config)


def with_benchmark_checkpoint(
    settings: Settings,
    dataset: Dataset,
    path: Path,
    config: Path | None,
    model: str | None,
    task: Task | None,
) -> Settings:
    """Check a Scene-Graph-Benchmark checkpoint against the data set, and return `settings` with it."""
    from sbg.models.checkpoint.load import describe_checkpoint

    found = describe_checkpoint(path, config, task)
    sizes = {
        "classes": (found.num_classes, len(dataset.classes)),
        "predicates": (found.num_predicates, len(dataset.predicates)),
    }
    for kind, (in_checkpoint, in_dataset) in sizes.items():
        if in_checkpoint and in_checkpoint != in_dataset:
            raise UserError(
                f"{path}: the checkpoint has {in_checkpoint - 1} {kind} "
                f"and the data set has {in_dataset - 1} {kind}; "
                "use the data set that the checkpoint was trained on"
            )
    settings = settings.override("detector", kind="maskrcnn-benchmark")
    if found.model is None:
        return settings.override("detector", weights=path, config=found.config)
    if model and model != found.model:
        raise UserError(f"{path}: the checkpoint holds a {found.model} model, not {model}; leave out --model")
    return settings.override(
        "model", name=found.model, task=found.task, checkpoint=path, checkpoint_config=found.config
    )
