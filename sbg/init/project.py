"""Writing the settings of a new project, once its data is seen to be usable."""

import json
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from sbg.boxes import BoxFormat
from sbg.datasets import Dataset, check_images, load_dataset, read_dictionary
from sbg.datasets.formats import recognise, unread_annotations
from sbg.datasets.images import UndecidedRotationError, exif_evidence
from sbg.datasets.public_names import survives_flipping
from sbg.datasets.source import Source
from sbg.datasets.splits import EarlierSplit, split_files
from sbg.errors import UserError
from sbg.files import replacing
from sbg.init.detector import (
    check_hub_detector,
    with_benchmark_checkpoint,
    with_checked_backbone,
    with_detector,
    with_detector_files,
)
from sbg.settings import (
    DataSettings,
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
    allow_overlap: bool = False,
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
    folder = _anchored(detector) if detector and Path(detector).is_dir() else None
    settings = with_detector(settings, detector, folder, backbone, synonyms, has_checkpoint=bool(checkpoint))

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
        allow_overlap=allow_overlap or None,
    )
    saved_split, saved_digests = (
        config.with_name(f"{config.stem}-{name}.json") for name in ("splits", "images")
    )
    # What an earlier `init` recorded of the image files still holds for those that are away now.
    recorded = source.model_copy(
        update={"image_digests": saved_digests if _is_recorded(config, path) else None}
    )
    dataset = load_dataset(recorded, keep_unrelated=True, earlier=_earlier_split(config, saved_split))
    _refuse_unread_splits(source, dataset)
    settings = settings.override("data", **source.model_dump() | {"image_sizes": dataset.measured_sizes})

    if checkpoint and detector in (None, "maskrcnn-benchmark"):
        settings = with_benchmark_checkpoint(settings, dataset, checkpoint, model_config, model, task)
    else:
        settings = with_detector_files(settings, checkpoint, model_config)
    if settings.model.checkpoint is None:  # Only training mirrors images.
        settings = settings.override("data", flip=survives_flipping(dataset.predicates))
    settings = with_checked_backbone(settings, config)
    if settings.detector.kind != "none":
        settings, dataset = _with_checked_images(settings, dataset)
    if settings.has_hub_detector:
        check_hub_detector(settings, dataset)

    files: dict[Path, str] = {}
    if dataset.seeded_splits:
        files |= split_files(saved_split, dataset.splits)
        settings = settings.override("data", splits=saved_split)
    if dataset.image_record:
        files[saved_digests] = dataset.image_record
        settings = settings.override("data", image_digests=saved_digests)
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


def _is_recorded(config: Path, path: Path) -> bool:
    """Whether the settings at `config` have a record of the image files of the data set at `path`."""
    with suppress(UserError):
        data = load_settings(config).data
        return bool(data and data.image_digests and data.path.resolve() == path.resolve())
    return False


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
        split
        for path in dataset.files
        if path != source.splits and path.is_relative_to(source.path)
        for split in Source(source).splits_of(path)
    }
    # Beside the files of val or test alone, one without such a name may be the training data.
    lacks_train = any(named) and "train" not in named
    for path, splits in unread.items():
        if splits or lacks_train:
            listed = ", ".join(file.name for file in dataset.files)
            role = f"a {splits[-1]} split" if splits else "part of the data set"
            raise UserError(
                f"{path}: it looks like {role}, but only {listed} would be read; merge or rename it, move it "
                "away, or name the one annotation file to use"
            )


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
