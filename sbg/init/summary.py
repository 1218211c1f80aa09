"""What `sbg init` prints about a data set: its files, its splits, its long tail and its repairs."""

from collections import Counter

import numpy as np
from rich.cells import cell_len, set_cell_size

from sbg.datasets import Dataset
from sbg.datasets.formats import unread_annotations
from sbg.datasets.source import Source
from sbg.metrics.open_images import is_open_images
from sbg.overlap.groups import many_folders
from sbg.settings import Settings

_HEAD, _TAIL = 10, 5
_BAR_WIDTH = 30
_NAME_WIDTH = 28


def summarise(dataset: Dataset) -> list[str]:
    """Return the lines that show the sizes of the splits, the long tail and the repairs."""
    lines = [f"{len(dataset.classes) - 1:,} classes, {len(dataset.predicates) - 1:,} predicates"]
    for split, scenes in dataset.splits.items():
        relations = [len(scene.relations) for scene in scenes if len(scene.relations)]
        origin = "  (a seeded random draw, stratified by predicate)" if split in dataset.seeded_splits else ""
        lines.append(f"  {split:<5} {len(relations):>7,} images {sum(relations):>9,} relations{origin}")
    drawn = [
        scene.file_name for split in ("train", *dataset.seeded_splits) for scene in dataset.splits[split]
    ]
    if dataset.seeded_splits and (folders := many_folders(drawn)):
        lines.append(
            f"The images lie in {len(folders):,} folders, and each folder may hold one video. "
            "So the draw keeps a folder in one split wherever it can."
        )
    lines += [*dataset.test_notes, "", *_long_tail(dataset)]
    if dataset.repairs:
        lines += ["", "Repaired or dropped"]
        lines += [f"  {count:>9,}  {what}" for what, count in dataset.repairs.most_common()]
    return lines


def list_inputs(settings: Settings, dataset: Dataset) -> list[str]:
    """Return a line for every file that was read, and for every nearby annotation file that was not."""
    data, model, detector = settings.require_data(), settings.model, settings.detector
    given = (model.checkpoint, model.checkpoint_config, detector.weights, detector.config)
    counts_by_folder = Counter(
        scene.image_path.parent
        for scenes in dataset.splits.values()
        for scene in scenes
        if scene.image_path and scene.file_digest
    )
    folders = [f"{count:,} images in {folder}" for folder, count in counts_by_folder.most_common(_HEAD)]
    lines = [f"Read {item}" for item in (*dataset.files, *filter(None, given), *folders)]
    if len(counts_by_folder) > _HEAD:
        lines.append(f"Read the images in {len(counts_by_folder) - _HEAD:,} more folders")
    if data.exif:
        lines.append(
            f"Images with an EXIF rotation are read {'upright' if data.exif == 'upright' else 'as stored'}"
        )
    lines += [f"Not read: {path}" for path in unread_annotations(data, dataset.files, any_format=True)]
    if data.format == "vg":
        aliases = [path for path in Source(data).glob("*alias*.txt") if path not in dataset.files]
        lines += [
            f"Not read: {path}; pass it to --class-aliases or --predicate-aliases to use it"
            for path in aliases
        ]
    return lines


def next_commands(settings: Settings) -> list[str]:
    """Return the subcommands that `sbg run` would run in a new project."""
    training = ["train-detector"] * settings.needs_detector + ["train-sgg"] * (not settings.model.checkpoint)
    return [*training, "extract --split all", "train-bgan", "eval"]


def hints(settings: Settings, dataset: Dataset) -> list[str]:
    """Return advice on options that this data set needs and that the usual commands do not set."""
    if settings.require_data().format == "open-images" and not is_open_images(dataset.predicates):
        return [
            "The data set's predicates differ from those of Open Images, "
            "so wmAP and the weighted score are computed only with `sbg eval --wmap`."
        ]
    return []


def _long_tail(dataset: Dataset) -> list[str]:
    labels = np.concatenate([scene.relations[:, 2] for scene in dataset.splits["train"]])
    counts = np.bincount(labels, minlength=len(dataset.predicates))
    order = [index for index in np.argsort(-counts, kind="stable") if counts[index]]
    hidden = order[_HEAD:-_TAIL] if len(order) > _HEAD + _TAIL + 1 else []
    shown = order[:_HEAD] + order[-_TAIL:] if hidden else order
    names = [dataset.predicates[index] for index in shown]
    width = min(max(map(cell_len, names)), _NAME_WIDTH)
    lines = [
        f"  {set_cell_size(name, width)} {count:>8,} {count / len(labels):>6.1%}  "
        + "#" * round(_BAR_WIDTH * count / counts.max())
        for name, count in zip(names, counts[shown].tolist(), strict=True)
    ]
    if hidden:
        share = counts[hidden].sum() / len(labels)
        lines.insert(_HEAD, f"  ... {len(hidden):,} more predicates have {share:.1%} of the relations")
    if absent := [repr(dataset.predicates[index]) for index in np.flatnonzero(counts == 0)[1:]]:
        listed = ", ".join(absent[:_TAIL]) + (", ..." if len(absent) > _TAIL else "")
        lines.append(f"  No training relation has these predicates ({len(absent):,} in all): {listed}")
    return ["Training relations by predicate", *(line.rstrip() for line in lines)]
