"""The detector of a new project. What needs torchvision, timm or transformers imports them late."""

from contextlib import suppress
from pathlib import Path
from typing import get_args

import numpy as np

from sbg.console import note
from sbg.datasets import Dataset
from sbg.errors import UserError
from sbg.settings import PRETRAINED_TRANSFORMER, DetectorKind, Settings, Task, load_settings


def with_detector(
    settings: Settings,
    name: Path | str | None,
    folder: Path | None,
    backbone: str | None,
    synonyms: Path | str | None,
    has_checkpoint: bool,
) -> Settings:
    """`name` is a kind, a model on the hub, or the `folder` of one."""
    if name is None or name in get_args(DetectorKind):
        settings = settings.override("detector", kind=name, backbone=backbone)
        if synonyms or settings.has_hub_detector:
            option = "--synonyms" if synonyms else "that kind"
            raise UserError(
                f"{option} needs a detector of transformers; give --detector its hub name or folder"
            )
        if name == "none" and (settings.model.task != "predcls" or has_checkpoint or backbone):
            raise UserError(
                "--detector none sees no pixels, so it takes no --checkpoint or --backbone and no task but "
                "predcls; leave out one or the other"
            )
        return settings
    if "/" not in str(name) and not folder:
        raise UserError(
            f"--detector {name}: no such folder; name one, a model on the hub such as OWNER/NAME, or one "
            "of torchvision, detectron2, maskrcnn-benchmark and none"
        )
    has_other_task = "task" in settings.model.model_fields_set and settings.model.task != "sgdet"
    if has_checkpoint or backbone or has_other_task:
        raise UserError(
            f"--detector {name} takes no --checkpoint or --backbone and no task but sgdet; drop those"
        )
    from sbg.models.detectors.class_matching import read_synonyms

    own = read_synonyms(synonyms) if synonyms else None
    place = {"weights": folder} if folder else {"name": str(name)}
    settings = settings.override("detector", kind="transformers", synonyms=own, **place)
    return settings.override("model", task="sgdet")


def check_hub_detector(settings: Settings, dataset: Dataset) -> None:
    """Load it, and say how much of the data set its labels cover."""
    from sbg.models.detectors.matched import MatchedDetector

    detector = MatchedDetector.from_settings(settings.detector, dataset.classes)
    known = sorted(set(detector.match.classes) - {0})
    pairs = np.concatenate([scene.labels[scene.relations[:, :2]] for scene in dataset.splits["train"]])
    note(
        f"{detector.name} can find {len(known):,} of the {len(dataset.classes) - 1:,} classes, and so both "
        f"objects of {np.isin(pairs, known).all(axis=1).mean():.0%} of the training relations at most."
    )
    for line in detector.describe_unmatched():
        note(line)


def with_checked_backbone(settings: Settings, config: Path) -> Settings:
    """A new project's default is written out, because files that leave the entry out mean the preset's.

    The project of the same task at `config`, which is being replaced, keeps its own.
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
    backbone: str | None = PRETRAINED_TRANSFORMER
    with suppress(UserError):
        earlier = load_settings(config)
        if (earlier.model.task, earlier.detector.kind) == (model.task, detector.kind):
            backbone = earlier.detector.backbone
    return settings.override("detector", backbone=backbone)


def with_detector_files(settings: Settings, weights: Path | None, config: Path | None) -> Settings:
    kind = settings.detector.kind
    if kind == "maskrcnn-benchmark":
        raise UserError("--detector maskrcnn-benchmark needs its weights; name them with --checkpoint")
    if config and kind != "detectron2":
        raise UserError(f"{config}: nothing here reads it; add --checkpoint FILE or --detector detectron2")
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
    from sbg.models.checkpoint import describe_checkpoint

    found = describe_checkpoint(path, config, task)
    sizes = {
        "classes": (found.num_classes, len(dataset.classes)),
        "predicates": (found.num_predicates, len(dataset.predicates)),
    }
    for kind, (own, wanted) in sizes.items():
        if own and own != wanted:
            raise UserError(
                f"{path}: it has {own - 1} {kind} and the data set has {wanted - 1}; "
                "use the data set that it was trained on"
            )
    settings = settings.override("detector", kind="maskrcnn-benchmark")
    if found.model is None:
        return settings.override("detector", weights=path, config=found.config)
    if model and model != found.model:
        raise UserError(f"{path}: it holds a {found.model} model, not {model}; leave out --model")
    return settings.override(
        "model", name=found.model, task=found.task, checkpoint=path, checkpoint_config=found.config
    )
