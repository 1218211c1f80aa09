"""The kinds of input that an output can depend on. A lineage holds each input's digest under its `key`."""

from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from sbg.cache_schema.images import ImageDigests
from sbg.cache_schema.lineage import generator_key, split_key
from sbg.core.digests import digest, digest_bytes
from sbg.datasets import SPLITS, Dataset, Scene
from sbg.project.data import SplitSummary
from sbg.project.project import FILE_ENTRIES, Project

DETECTOR_IMAGES = "detector"
"""A name that is used like a split's name, and means all training images, with or without relations."""


class Input:
    """Something that an output was made from."""

    @property
    def key(self) -> str:
        raise NotImplementedError

    def digest(self, project: Project) -> str | None:
        """Return the digest of the input's present contents, or None if the input is not available."""
        raise NotImplementedError

    def describe_change(self, project: Project, known: ImageDigests) -> str:
        """Say in words that the input has changed. `known` holds the images that the output was made from."""
        raise NotImplementedError


class DataInput(Input):
    """An input that is part of the data set."""


@dataclass(frozen=True)
class Names(DataInput):
    """The names of the data set's `classes`, or of its `predicates`."""

    kind: str

    @property
    def key(self) -> str:
        return self.kind

    def digest(self, project: Project) -> str | None:
        return digest(getattr(project.data.summary, self.kind)) if project.data else None

    def describe_change(self, project: Project, known: ImageDigests) -> str:
        files = " or ".join(project.require_data().summary.files)
        return f"the names of the {self.kind} in {files} have changed"


@dataclass(frozen=True)
class GroundTruth(DataInput):
    """Which images a split has, and their annotations."""

    images: str

    @property
    def key(self) -> str:
        return f"{self.images} ground truth"

    def digest(self, project: Project) -> str | None:
        return summary_of(project, self.images).ground_truth if project.data else None

    def describe_change(self, project: Project, known: ImageDigests) -> str:
        split_file, split = project.settings.require_data().splits, _split_of(self.images)
        files = " or ".join(project.require_data().summary.splits[split].origins)
        return f"the annotations of split {split} have changed in {files}" + (
            f", or {split_file} assigns other images to the split" if split_file else ""
        )


@dataclass(frozen=True)
class ImageFiles(DataInput):
    """The bytes of a split's image files."""

    images: str

    @property
    def key(self) -> str:
        return f"{self.images} files"

    def are_here(self, project: Project) -> bool:
        if not project.require_data().summary.splits[_split_of(self.images)].paths:
            project.absent["the image files"] = None
            return False
        return True

    def digest(self, project: Project) -> str | None:
        return (
            summary_of(project, self.images).image_files if project.data and self.are_here(project) else None
        )

    def describe_change(self, project: Project, known: ImageDigests) -> str:
        summary, pixels = summary_of(project, self.images), set(known[:, 1].tolist())
        files = zip(summary.paths, summary.digests[:, 1].tolist(), strict=False)
        new = next((path for path, digest in files if pixels and digest not in pixels), None)
        return f"the image files of split {_split_of(self.images)} have changed" + (
            f", including {new}" if new else ""
        )


@dataclass(frozen=True)
class NamedFile(Input):
    """The file that an entry of the settings names, or the files in the folder that it names."""

    entry: str

    @property
    def key(self) -> str:
        return self.entry

    def digest(self, project: Project) -> str | None:
        path = self._path(project)
        if path is None or not project.is_here(path):
            return None
        if path.is_dir():
            files = (file for file in sorted(path.glob("[!.]*")) if file.is_file())
            return digest([[file.name, digest_bytes(file, xxhash.xxh3_128)] for file in files])
        return digest_bytes(path, xxhash.xxh3_128)

    def describe_change(self, project: Project, known: ImageDigests) -> str:
        return f"{self._path(project)} has changed"

    def _path(self, project: Project) -> Path | None:
        settings, (section, name) = project.settings, self.entry.split(".")
        path: Path | None = getattr(getattr(settings, section), name)
        if self.entry == "model.checkpoint_config" and path is None and settings.model.checkpoint:
            from sbg.models.checkpoint.config import find_config  # torchvision is slow to import

            return find_config(settings.model.checkpoint)
        return path


@dataclass(frozen=True)
class CachedSplit(Input):
    """A finished split of the cache."""

    split: str

    @property
    def key(self) -> str:
        return split_key(self.split)

    def digest(self, project: Project) -> str | None:
        return project.cache.manifest(self.split).digest if project.cache else None

    def describe_change(self, project: Project, known: ImageDigests) -> str:
        return f"split {self.split} of {project.settings.cache} was replaced"


@dataclass(frozen=True)
class CachedGenerator(Input):
    """A generator's file in the cache."""

    name: str

    @property
    def key(self) -> str:
        return generator_key(self.name)

    def digest(self, project: Project) -> str | None:
        return xxhash.xxh3_64_hexdigest(project.cache.read_generator(self.name)) if project.cache else None

    def describe_change(self, project: Project, known: ImageDigests) -> str:
        return f"generator {self.name} of {project.settings.cache} was replaced"


def data_inputs() -> list[Input]:
    """Return every input that is part of the data set."""
    splits = (kind(images) for images in (DETECTOR_IMAGES, *SPLITS) for kind in (GroundTruth, ImageFiles))
    return [Names("classes"), Names("predicates"), *splits]


def file_inputs() -> list[Input]:
    return list(map(NamedFile, FILE_ENTRIES))


def cache_inputs(project: Project) -> list[Input]:
    """Return the cache's finished splits and its generators. Deleted ones cannot be compared."""
    cache = project.cache
    return (
        [*map(CachedSplit, cache.splits()), *map(CachedGenerator, cache.generator_names())] if cache else []
    )


def present_digest(project: Project, source: Input) -> str | None:
    """Return `source.digest(project)`, which is computed only once for each `Project`."""
    if source.key not in project.digests:
        project.digests[source.key] = source.digest(project)
    return project.digests[source.key]


def scenes_of(dataset: Dataset, images: str) -> list[Scene]:
    """Return the scenes of a split that have a relation, or all training scenes for `DETECTOR_IMAGES`."""
    scenes = dataset.splits[_split_of(images)]
    return scenes if images == DETECTOR_IMAGES else [scene for scene in scenes if len(scene.relations)]


def summary_of(project: Project, images: str) -> SplitSummary:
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


def _split_of(images: str) -> str:
    return "train" if images == DETECTOR_IMAGES else images
