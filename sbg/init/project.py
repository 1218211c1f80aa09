"""Checking a data set, and writing the settings of a new project for it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from sbg.core.boxes import BoxFormat
from sbg.core.errors import UserError
from sbg.core.files import numbered, replacing, why_protected
from sbg.datasets import Dataset, check_images, load_dataset, read_dictionary
from sbg.datasets.formats import recognise, unread_annotations
from sbg.datasets.images import UndecidedRotationError, exif_evidence
from sbg.datasets.public_names import survives_flipping
from sbg.datasets.source import Source
from sbg.datasets.splits import EarlierSplit, is_saved_split, split_files
from sbg.init.detector import (
    check_hub_detector,
    with_benchmark_checkpoint,
    with_checked_backbone,
    with_detector,
    with_detector_files,
    without_replaced_detector,
)
from sbg.init.settings_file import save_settings
from sbg.settings import BoxScale, DataSettings, Exif, Settings, Task, load_settings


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
    box_scale: BoxScale | None = None,
    first_class: Literal[0, 1] | None = None,
    first_predicate: Literal[0, 1] | None = None,
    format: str | None = None,
    top_classes: int | None = None,
    top_predicates: int | None = None,
    class_aliases: Path | str | None = None,
    predicate_aliases: Path | str | None = None,
    allow_overlap: bool = False,
) -> tuple[Settings, Dataset]:
    """Check a data set and write a settings file for it, as `sbg init` does.

    Splits that the data set lacks are drawn with a fixed seed and saved beside `config`. An image that
    already has a split there keeps it. Nothing is written unless every check passes.

    Args:
        data: the data set's folder, or one of its annotation files.
        config: the settings file to write. The project's outputs go beside it. Unless the file is called
            `sbg.toml`, their names begin with its stem.
        splits: a JSON file that lists the images of train, val and test. It replaces the data set's split.
        images: the folder of images, if they are not beside the annotations or in `images/`.
        detector: "torchvision" (the default), "detectron2", "maskrcnn-benchmark", or "none" to work from
            labels and boxes alone. It may also be the hub name or the folder of a pretrained detector of the
            transformers library.
        synonyms: a JSON file that maps the labels of such a pretrained detector to the data set's classes.
        backbone: the name of a timm model, or "tiny", which needs no download. The default depends on the
            preset and the task.
        model: the name of the relation model. The default is the checkpoint's model, or "transformer".
        task: "predcls", "sgcls" or "sgdet". The default is the checkpoint's task, "sgdet" with a pretrained
            detector, and otherwise "predcls".
        preset: "small" (the default) or "paper".
        checkpoint: a Scene-Graph-Benchmark checkpoint, whole or detector-only, or the folder of its run. If
            `detector` is "torchvision" or "detectron2", it is the weights of that detector.
        model_config: the checkpoint's YAML config if it is not beside the checkpoint, or a detectron2 config.
        dictionary: a file with the checkpoint's class and predicate names, which are checked against the
            data set's. By default, the data set's names are saved for a whole checkpoint.
        cache: another place for the cache, as a folder or an `s3://` address.
        force: update the settings file if it exists. Only the entries that the arguments give, and those that
            follow from them, are changed. The other entries and the comments stay.
        exif: "raw" if the boxes fit the images' stored pixels, or "upright" if they fit the images after
            their EXIF rotation. By default, the annotated sizes decide, and public data sets are "raw".
        box_format: how the boxes are written, such as "xyxy", if the files depart from their format.
        box_scale: the longer side of the image in which the boxes were measured, or "pixels" for each image's
            own size, if the files depart from their format.
        first_class: the number of the first real class, if the files depart from their format.
        first_predicate: the number of the first real predicate, if the files depart from their format.
        format: the name of the annotation format, such as "coco". By default, it is recognised from the
            contents of the files.
        top_classes: how many of the most frequent classes to keep, for format "vg". The default is 150.
        top_predicates: how many of the most frequent predicates to keep, for format "vg". The default is 50.
        class_aliases: a text file of class names that count as one, for format "vg". Each line is
            `NAME,ALIAS,ALIAS`.
        predicate_aliases: the same kind of file for predicate names.
        allow_overlap: keep the images that seem to be in two splits. Every table then carries a warning.

    Returns:
        The settings as they were saved, and the data set. The data set includes the images that have no
            relation.

    Raises:
        UserError: if the annotations, the images or the checkpoint fail a check, if two options conflict, or
            if the settings file exists and `force` is not set.
    """
    config, path = _absolute(config), _absolute(data)
    splits, images, checkpoint, model_config, class_aliases, predicate_aliases = (
        _absolute(given) if given else None
        for given in (splits, images, checkpoint, model_config, class_aliases, predicate_aliases)
    )
    if checkpoint:
        from sbg.models.checkpoint.config import checkpoint_file  # torchvision is slow to import

        checkpoint = checkpoint_file(checkpoint)
    if config.exists() and not force:
        raise UserError(
            f"{config}: the settings file exists already; "
            "choose another name with --config, or add --force to change only the entries that you give"
        )
    earlier = load_settings(config) if config.exists() else None
    folder = _absolute(detector) if detector and Path(detector).is_dir() else None
    settings = (
        without_replaced_detector(earlier, folder or detector, checkpoint)
        if earlier
        else _outputs_beside(config)
    )
    if cache:
        settings = settings.model_copy(
            update={"cache": str(cache if "://" in str(cache) else _absolute(cache))}
        )
    settings = settings.override("model", name=model, task=task, preset=preset)
    settings = with_detector(settings, detector, folder, backbone, synonyms, task, bool(checkpoint))

    settings = _without_saved_entries(settings, config, path).override(
        "data",
        path=path,
        format=format,
        splits=splits,
        images=images,
        exif=exif,
        box_format=box_format,
        box_scale=box_scale,
        first_class=first_class,
        first_predicate=first_predicate,
        top_classes=top_classes,
        top_predicates=top_predicates,
        class_aliases=class_aliases,
        predicate_aliases=predicate_aliases,
        allow_overlap=allow_overlap or None,
    )
    settings = settings.override("data", format=settings.require_data().format or recognise(path))
    source, earlier_split = settings.require_data(), _earlier_split(config, earlier)
    dataset = load_dataset(source, keep_unrelated=True, earlier=earlier_split)
    _refuse_unread_splits(source, dataset)
    if earlier and earlier_split and not source.splits:
        earlier_split.require_kept(dataset.splits)
    same_data = (
        earlier.data if earlier and earlier.data and earlier.data.path.resolve() == path.resolve() else None
    )
    # Where the images are absent, the sizes that were measured earlier still hold.
    settings = settings.override("data", image_sizes=same_data and same_data.image_sizes)
    settings = settings.override("data", image_sizes=dataset.measured_sizes)

    if settings.detector.kind == "maskrcnn-benchmark" and (
        kept := settings.model.checkpoint or settings.detector.weights
    ):
        # The project's checkpoint must fit the data set as it is now.
        checkpoint, task = kept, settings.model.task if "task" in settings.model.model_fields_set else None
        model_config = model_config or settings.model.checkpoint_config or settings.detector.config
    if checkpoint and detector in (None, "maskrcnn-benchmark"):
        settings = with_benchmark_checkpoint(settings, dataset, checkpoint, model_config, model, task)
    else:
        settings = with_detector_files(settings, checkpoint, model_config)
    if not same_data and settings.model.checkpoint is None:  # Only training mirrors images.
        settings = settings.override("data", flip=survives_flipping(dataset.predicates))
    settings = with_checked_backbone(settings, earlier)
    if settings.detector.kind != "none":
        settings, dataset = _with_checked_images(settings, dataset)
    if settings.has_hub_detector:
        check_hub_detector(settings, dataset)

    if dictionary := dictionary or settings.model.dictionary:
        _check_dictionary(dictionary, dataset)
        settings = settings.override("model", dictionary=_absolute(dictionary))
    elif settings.model.checkpoint:
        # A checkpoint holds no names, and `sbg predict` must work without the data set.
        names = json.dumps({"ind_to_classes": dataset.classes, "ind_to_predicates": dataset.predicates})
        settings = settings.override("model", dictionary=_save_beside(config, "names", {".json": names}))
    if dataset.seeded_splits:
        settings = settings.override(
            "data", splits=_save_beside(config, "splits", split_files(dataset.splits))
        )
    if record := dataset.image_record:
        settings = settings.override("data", image_digests=_save_beside(config, "images", {".json": record}))
    save_settings(settings, config)
    return load_settings(config), dataset


def _without_saved_entries(settings: Settings, config: Path, path: Path) -> Settings:
    """Remove the entries that an earlier `sbg init` derived from the data set, which may have changed."""
    if (data := settings.data) is None:
        return settings
    derived = ["image_sizes"]
    if data.splits and (is_saved_split(data.splits) or data.splits.stem == f"{config.stem}-splits"):
        derived.append("splits")
    # For the same data set, the saved digests still stand for the image files that are absent.
    if data.path.resolve() != path.resolve():
        derived += ["format", "image_digests"]
    return settings.model_copy(update={"data": data.model_copy(update=dict.fromkeys(derived))})


def _earlier_split(config: Path, earlier: Settings | None) -> EarlierSplit | None:
    """Read the split file that the `earlier` settings name, or else the one saved beside `config`."""
    if earlier and earlier.data and (path := earlier.data.splits):
        return EarlierSplit.read(path) if path.exists() else None
    with suppress(UserError):
        return EarlierSplit.read(config.with_name(f"{config.stem}-splits.json"))
    return None


def _save_beside(config: Path, name: str, texts: Mapping[str, str]) -> Path:
    """Save a file for each suffix in `texts`, and return the first. A name that is taken gets a number."""
    for stem in numbered(f"{config.stem}-{name}"):
        files = {config.with_name(stem + suffix): text.encode() for suffix, text in texts.items()}
        changed = [path for path in files if not (path.is_file() and path.read_bytes() == files[path])]
        if not any(map(why_protected, changed)):
            break
    for path in changed:
        with replacing(path) as scratch:
            scratch.write_bytes(files[path])
    return next(iter(files))


def _refuse_unread_splits(source: DataSettings, dataset: Dataset) -> None:
    """Refuse a folder with an annotation file that looks like a split but was not read.

    A user who names a folder means all of it. A user who names a file has chosen that file.
    """
    if not source.path.is_dir():
        return
    unread = unread_annotations(source, dataset.files)
    named = {
        split
        for path in dataset.files
        if path != source.splits and path.is_relative_to(source.path)
        for split in Source(source).splits_of(path)
    }
    # If only val or test files were read, a file whose name mentions no split may be the training data.
    lacks_train = any(named) and "train" not in named
    for path, splits in unread.items():
        if splits or lacks_train:
            listed = ", ".join(file.name for file in dataset.files)
            role = f"a {splits[-1]} split" if splits else "part of the data set"
            raise UserError(
                f"{path}: this file looks like {role}, but only {listed} would be read; "
                "merge, rename or move this file, or give one annotation file as the data set"
            )


def _with_checked_images(settings: Settings, dataset: Dataset) -> tuple[Settings, Dataset]:
    """Check the image files, and set `exif` if it is needed and can be inferred.

    It is needed if an EXIF rotation keeps an image's size. The images whose rotation changes their size then
    show how all images were annotated.
    """
    scenes = [scene for split_scenes in dataset.related().splits.values() for scene in split_scenes]
    try:
        check_images(scenes)
    except UndecidedRotationError:
        if (exif := exif_evidence(scenes)) is None:
            raise
        splits = {
            split: [replace(scene, exif=exif) for scene in split_scenes]
            for split, split_scenes in dataset.splits.items()
        }
        return _with_checked_images(settings.override("data", exif=exif), replace(dataset, splits=splits))
    return settings, dataset


def _absolute(path: Path | str) -> Path:
    """Make a path absolute, keeping its symlinks if possible, so that links in a project move with it."""
    path = Path(path)
    return path.resolve() if ".." in path.parts else path.absolute()


def _outputs_beside(config: Path) -> Settings:
    """Return default settings with outputs named after `config`, so that projects can share a folder."""
    defaults = Settings()

    def beside(name: Path | str) -> Path:
        return config.with_name(str(name) if config.name == "sbg.toml" else f"{config.stem}-{name}")

    settings = Settings(cache=str(beside(defaults.cache)), results=beside(defaults.results))
    return settings.override("model", weights=beside(defaults.model.weights))


def _check_dictionary(path: Path | str, dataset: Dataset) -> None:
    for kind, listed, names in zip(
        ("class", "predicate"), read_dictionary(path), (dataset.classes, dataset.predicates), strict=True
    ):
        for index, (listed_name, name) in enumerate(zip_longest(listed, names, fillvalue="(none)")):
            if listed_name != name:
                raise UserError(
                    f"{path}: {kind} {index} is {listed_name!r} where the data set has {name!r}; "
                    "use the data set that the checkpoint was trained on"
                )
