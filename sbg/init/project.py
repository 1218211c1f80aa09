"""Writing the settings of a new project, once its data is seen to be usable."""

import json
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from sbg.cache_schema.conventions import BoxFormat
from sbg.console import note
from sbg.datasets import Dataset, check_images, load_dataset, read_dictionary
from sbg.datasets.formats import recognise, unread_annotations
from sbg.datasets.images import UndecidedRotationError, exif_evidence
from sbg.datasets.public_names import survives_flipping
from sbg.datasets.source import Source
from sbg.datasets.splits import EarlierSplit, split_files
from sbg.errors import UserError
from sbg.files import replacing
from sbg.settings import (
    PRETRAINED_TRANSFORMER,
    DataSettings,
    DetectorKind,
    Exif,
    Settings,
    Task,
    load_settings,
    save_settings,
)


def init_project(
    data: Path | str,
    config: Path | str = "sbg.toml",
    *,
    splits: Path | str | None = None,
    images: Path | str | None = None,
    detector: Path | str | None = None,
    synonyms: Path | str | None = None,
    backbone: str | None = None,
    model: str | None = None,
    task: Task | None = None,
    preset: str | None = None,
    checkpoint: Path | str | None = None,
    model_config: Path | str | None = None,
    dictionary: Path | str | None = None,
    cache: Path | str | None = None,
    force: bool = False,
    exif: Exif | None = None,
    box_format: BoxFormat | None = None,
    first_class: Literal[0, 1] | None = None,
    first_predicate: Literal[0, 1] | None = None,
    format: str | None = None,
    top_classes: int | None = None,
    top_predicates: int | None = None,
    class_aliases: Path | str | None = None,
    predicate_aliases: Path | str | None = None,
) -> tuple[Settings, Dataset]:
    """Check the data set at `data` and write the settings file `config`. The options are `sbg init`'s.

    Splits that the data set lacks are seeded and saved beside `config`; an image that had a split there
    keeps it. Nothing is written unless every check passes, and nothing is replaced without `force`.
    """
    config, path = _anchored(config), _anchored(data)
    splits, images, checkpoint, model_config, class_aliases, predicate_aliases = (
        _anchored(given) if given else None
        for given in (splits, images, checkpoint, model_config, class_aliases, predicate_aliases)
    )
    if config.exists() and not force:
        raise UserError(
            f"{config}: it exists already; name another with --config, or replace it with --force"
        )
    settings = _outputs_beside(config, str(cache or ""))
    settings = settings.override("model", name=model, task=task, preset=preset)
    if detector is None or detector in get_args(DetectorKind):
        settings = settings.override("detector", kind=detector, backbone=backbone)
        if synonyms or settings.has_hub_detector:
            option = "--synonyms" if synonyms else "that kind"
            raise UserError(
                f"{option} needs a detector of transformers; give --detector its hub name or folder"
            )
    elif "/" not in str(detector) and not Path(detector).is_dir():
        raise UserError(
            f"--detector {detector}: no such folder; name one, a model on the hub such as OWNER/NAME, or one "
            "of torchvision, detectron2, maskrcnn-benchmark and none"
        )
    elif checkpoint or backbone or task not in (None, "sgdet"):
        raise UserError(
            f"--detector {detector} takes no --checkpoint or --backbone and no task but sgdet; drop those"
        )
    else:
        settings = _with_hub_detector(settings, detector, synonyms)
    if settings.detector.kind == "none" and (settings.model.task != "predcls" or checkpoint or backbone):
        raise UserError(
            "--detector none sees no pixels, so it takes no --checkpoint or --backbone and no task but "
            "predcls; leave out one or the other"
        )

    source = DataSettings(
        path=path,
        format=format or recognise(path),
        splits=splits,
        images=images,
        exif=exif,
        box_format=box_format,
        first_class=first_class,
        first_predicate=first_predicate,
        top_classes=top_classes,
        top_predicates=top_predicates,
        class_aliases=class_aliases,
        predicate_aliases=predicate_aliases,
    )
    saved_split = config.with_name(f"{config.stem}-splits.json")
    dataset = load_dataset(source, keep_unrelated=True, earlier=_earlier_split(config, saved_split))
    _refuse_unread_splits(source, dataset)
    found = {"flip": survives_flipping(dataset.predicates), "image_sizes": dataset.measured_sizes}
    settings = settings.override("data", **source.model_dump() | found)

    if checkpoint and detector in (None, "maskrcnn-benchmark"):
        settings = _with_benchmark_checkpoint(settings, dataset, checkpoint, model_config, model, task)
    else:
        settings = _with_detector_files(settings, checkpoint, model_config)
    settings = _with_checked_backbone(settings)
    if settings.detector.kind != "none":
        settings, dataset = _with_checked_images(settings, dataset)

    if settings.has_hub_detector:
        _check_hub_detector(settings, dataset)

    files: dict[Path, str] = {}
    if dataset.seeded_splits:
        files |= split_files(saved_split, dataset.splits)
        settings = settings.override("data", splits=saved_split)
    if dictionary:
        _check_dictionary(dictionary, dataset)
        settings = settings.override("model", dictionary=_anchored(dictionary))
    elif settings.model.checkpoint:
        # A checkpoint holds no names, and `sbg predict` must do without the data set.
        saved = config.with_name(f"{config.stem}-names.json")
        files[saved] = json.dumps(
            {"ind_to_classes": dataset.classes, "ind_to_predicates": dataset.predicates}
        )
        settings = settings.override("model", dictionary=saved)
    _write_files(files, force)
    save_settings(settings, config)
    return load_settings(config), dataset


def _earlier_split(config: Path, saved_split: Path) -> EarlierSplit | None:
    """The split file that the settings at `config` name, or else the one that was saved beside them."""
    paths = [saved_split]
    with suppress(UserError):
        data = load_settings(config).data
        paths = [data.splits, saved_split] if data and data.splits else paths
    for path in paths:
        with suppress(UserError):
            return EarlierSplit.read(path)
    return None


def _refuse_unread_splits(source: DataSettings, dataset: Dataset) -> None:
    """A user who names a folder means all of it. One who names a file has chosen."""
    if not source.path.is_dir():
        return
    unread = unread_annotations(source, dataset.files)
    named = {
        Source(source).split_of(path)
        for path in dataset.files
        if path != source.splits and path.is_relative_to(source.path)
    }
    # Beside the files of val or test alone, one without such a name may be the training data.
    lacks_train = any(named) and "train" not in named
    for path, split in unread.items():
        if split or lacks_train:
            listed = ", ".join(file.name for file in dataset.files)
            raise UserError(
                f"{path}: it looks like {f'a {split} split' if split else 'part of the data set'}, but only "
                f"{listed} would be read; merge or rename it, move it away, or name the one annotation file "
                "to use"
            )


def _with_hub_detector(settings: Settings, name: Path | str, synonyms: Path | str | None) -> Settings:
    from sbg.models.detectors.class_matching import read_synonyms  # torchvision is slow to import

    place = {"weights": _anchored(name)} if Path(name).is_dir() else {"name": str(name)}
    own = read_synonyms(synonyms) if synonyms else None
    return settings.override("detector", kind="transformers", synonyms=own, **place).override(
        "model", task="sgdet"
    )


def _check_hub_detector(settings: Settings, dataset: Dataset) -> None:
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


def _with_checked_backbone(settings: Settings) -> Settings:
    """A new project's default is written out, because files that leave the entry out mean the preset's."""
    detector, model = settings.detector, settings.model
    if detector.backbone is not None:
        from sbg.models.detectors.backbone import check_backbone  # timm is slow to import

        check_backbone(detector.backbone, needs_pyramid=detector.kind == "detectron2")
    elif (detector.kind, detector.weights, model.preset) == ("torchvision", None, "small"):
        return settings.override(
            "detector", backbone=None if model.task == "predcls" else PRETRAINED_TRANSFORMER
        )
    return settings


def _with_checked_images(settings: Settings, dataset: Dataset) -> tuple[Settings, Dataset]:
    """Where a rotation keeps an image's size, those whose size it changes show how all were annotated."""
    scenes = [scene for own in dataset.related().splits.values() for scene in own]
    try:
        check_images(scenes)
    except UndecidedRotationError:
        if (exif := exif_evidence(scenes)) is None:
            raise
        splits = {
            split: [replace(scene, exif=exif) for scene in own] for split, own in dataset.splits.items()
        }
        return _with_checked_images(settings.override("data", exif=exif), replace(dataset, splits=splits))
    return settings, dataset


def _anchored(path: Path | str) -> Path:
    """An absolute path that keeps its links where it can, so that a link inside a project moves with it."""
    path = Path(path)
    return path.resolve() if ".." in path.parts else path.absolute()


def _outputs_beside(config: Path, cache: str) -> Settings:
    """Default settings whose outputs are named after `config`, so that configs can share a folder."""
    defaults = Settings()

    def beside(name: Path | str) -> Path:
        return config.with_name(str(name) if config.name == "sbg.toml" else f"{config.stem}-{name}")

    if "://" not in cache:
        cache = str(_anchored(cache) if cache else beside(defaults.cache))
    settings = Settings(cache=cache, results=beside(defaults.results))
    return settings.override("model", weights=beside(defaults.model.weights))


def _with_detector_files(settings: Settings, weights: Path | None, config: Path | None) -> Settings:
    kind = settings.detector.kind
    if kind == "maskrcnn-benchmark":
        raise UserError("--detector maskrcnn-benchmark needs its weights; name them with --checkpoint")
    if config and kind != "detectron2":
        raise UserError(f"{config}: nothing here reads it; add --checkpoint FILE or --detector detectron2")
    for path in (weights, config):
        if path and not path.is_file():
            raise UserError(f"{path}: no such file; check the path")
    return settings.override("detector", weights=weights, config=config)


def _with_benchmark_checkpoint(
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


def _check_dictionary(path: Path | str, dataset: Dataset) -> None:
    for listed, own in zip(read_dictionary(path), (dataset.classes, dataset.predicates), strict=True):
        for index, (theirs, ours) in enumerate(zip_longest(listed, own)):
            if theirs != ours:
                raise UserError(
                    f"{path}: its name {index} is {theirs!r} where the data set has {ours!r}; "
                    "use the data set that the checkpoint was trained on"
                )


def _write_files(files: dict[Path, str], force: bool) -> None:
    for path, text in files.items():
        if path.exists() and path.read_bytes() != text.encode() and not force:
            raise UserError(f"{path}: it exists with other contents; move it, or replace it with --force")
    for path, text in files.items():
        with replacing(path) as scratch:
            scratch.write_bytes(text.encode())
