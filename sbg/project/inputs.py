"""The inputs that an output can depend on. A lineage holds the digest of each input under its key."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import xxhash

from sbg.cache_schema.images import ImageDigests
from sbg.cache_schema.lineage import generator_key, split_key
from sbg.core.digests import digest, digest_bytes
from sbg.datasets import SPLITS, Dataset, Scene
from sbg.project.data import SplitSummary
from sbg.project.project import FILE_ENTRIES, Project

DETECTOR_IMAGES = "detector"
"""A name that is used like a split's name, and means all training images, with or without relations."""


class Input(NamedTuple):
    """Something in a project that an output was made from.

    Attributes:
        digest: A function that returns the digest of the present contents, or None if they are not available.
        describe_change: A function that says that the input has changed. It gets the output's images.
        is_data: Whether the input is part of the data set.
    """

    key: str
    digest: Callable[[], str | None]
    describe_change: Callable[[ImageDigests], str]
    is_data: bool = False


def names(project: Project, kind: str) -> Input:
    """Return the input for the names of the data set's `classes`, or of its `predicates`."""
    return Input(
        kind,
        lambda: digest(getattr(project.data.summary, kind)) if project.data else None,
        lambda _: f"the names of the {kind} in {data_files(project)} have changed",
        is_data=True,
    )


def ground_truth(project: Project, images: str) -> Input:
    """Return the input for which images a split has, and for their annotations."""

    def describe_change(_: ImageDigests) -> str:
        split_file, split = project.settings.require_data().splits, _split_of(images)
        files = " or ".join(project.require_data().summary.splits[split].origins)
        return f"the annotations of split {split} have changed in {files}" + (
            f", or {split_file} assigns other images to the split" if split_file else ""
        )

    return Input(
        f"{images} ground truth",
        lambda: _summary(project, images).ground_truth if project.data else None,
        describe_change,
        is_data=True,
    )


def image_files(project: Project, images: str) -> Input:
    """Return the input for the bytes of a split's image files."""

    def describe_change(known: ImageDigests) -> str:
        summary, pixels = _summary(project, images), set(known[:, 1].tolist())
        files = zip(summary.paths, summary.digests[:, 1].tolist(), strict=False)
        new = next((path for path, digest in files if pixels and digest not in pixels), None)
        example = f", including {new}" if new else ""
        return f"the image files of split {_split_of(images)} have changed{example}"

    return Input(
        f"{images} files",
        lambda: _summary(project, images).image_files if has_image_files(project, images) else None,
        describe_change,
        is_data=True,
    )


def named_file(project: Project, entry: str) -> Input:
    """Return the input for the file that an entry of the settings names, or for the files of its folder."""

    def present() -> str | None:
        path = _path_of(project, entry)
        if path is None or not project.is_here(path):
            return None
        if path.is_dir():
            files = (file for file in sorted(path.glob("[!.]*")) if file.is_file())
            return digest([[file.name, digest_bytes(file, xxhash.xxh3_128)] for file in files])
        return digest_bytes(path, xxhash.xxh3_128)

    return Input(entry, present, lambda _: f"{_path_of(project, entry)} has changed")


def cached_split(project: Project, split: str) -> Input:
    return Input(
        split_key(split),
        lambda: project.cache.manifest(split).digest if project.cache else None,
        lambda _: f"split {split} of {project.settings.cache} was replaced",
    )


def cached_generator(project: Project, name: str) -> Input:
    return Input(
        generator_key(name),
        lambda: xxhash.xxh3_64_hexdigest(project.cache.read_generator(name)) if project.cache else None,
        lambda _: f"generator {name} of {project.settings.cache} was replaced",
    )


def project_inputs(project: Project) -> list[Input]:
    """Return every input that is part of the data set, and every file that the settings can name."""
    splits = (DETECTOR_IMAGES, *SPLITS)
    return [
        *(names(project, kind) for kind in ("classes", "predicates")),
        *(kind(project, images) for images in splits for kind in (ground_truth, image_files)),
        *(named_file(project, entry) for entry in FILE_ENTRIES),
    ]


def cache_inputs(project: Project) -> list[Input]:
    """Return the cache's finished splits and its generators. Deleted ones cannot be compared."""
    splits = project.cache.splits() if project.cache else ()
    return [*(cached_split(project, split) for split in splits), *generator_inputs(project)]


def generator_inputs(project: Project) -> list[Input]:
    return (
        [cached_generator(project, name) for name in project.cache.generator_names()] if project.cache else []
    )


def present_digest(project: Project, source: Input) -> str | None:
    """Return `source.digest()`, which is computed only once for each `Project`."""
    if source.key not in project.digests:
        project.digests[source.key] = source.digest()
    return project.digests[source.key]


def data_files(project: Project) -> str:
    """List the files of the data set, for a message."""
    return " or ".join(project.require_data().summary.files)


def has_image_files(project: Project, images: str) -> bool:
    """Return whether the data set is there, with the image files of a split."""
    if project.data and not project.data.summary.splits[_split_of(images)].paths:
        project.absent["the image files"] = None
        return False
    return project.data is not None


def scenes_of(dataset: Dataset, images: str) -> list[Scene]:
    """Return the scenes of a split that have a relation, or all training scenes for `DETECTOR_IMAGES`."""
    scenes = dataset.splits[_split_of(images)]
    return scenes if images == DETECTOR_IMAGES else [scene for scene in scenes if len(scene.relations)]


def _summary(project: Project, images: str) -> SplitSummary:
    """Return the summary of a split, or of `DETECTOR_IMAGES`.

    The summary of `DETECTOR_IMAGES` leaves out the relations, because a detector does not learn from them.
    """
    data = project.require_data()
    if images != DETECTOR_IMAGES:
        return data.summary.splits[images]

    def summarise(dataset: Dataset) -> dict:
        scenes = [replace(scene, relations=scene.relations[:0]) for scene in scenes_of(dataset, images)]
        return SplitSummary.of(scenes).model_dump()

    return SplitSummary(**data.remembered("detector summary", summarise))


def _path_of(project: Project, entry: str) -> Path | None:
    settings, (section, name) = project.settings, entry.split(".")
    path: Path | None = getattr(getattr(settings, section), name)
    if entry == "model.checkpoint_config" and path is None and settings.model.checkpoint:
        from sbg.models.checkpoint.config import find_config  # torchvision is slow to import

        return find_config(settings.model.checkpoint)
    return path


def _split_of(images: str) -> str:
    return "train" if images == DETECTOR_IMAGES else images
