"""The check that runs before any command uses a project's detector, weights or cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sbg import starter
from sbg.cache_schema import Cache, Lineage
from sbg.console import note
from sbg.datasets import image_digests
from sbg.errors import UserError
from sbg.overlap import count_fitted_on
from sbg.project.inputs import Project
from sbg.project.legacy import has_sampled_digests, sampled_file_digest
from sbg.project.records import owns_detector, read_cache_lineage, read_detector_lineage, read_model_lineage
from sbg.settings import Settings

Stage = Literal["detector", "model", "cache"]

_COMMANDS = {"detector": "train-detector --force", "model": "train-sgg --force", "cache": "extract --force"}


@dataclass(frozen=True)
class Outdated:
    """An output that its project would no longer make.

    Attributes:
        split: for a cache, the one split that is out of date; None for all of it.
    """

    stage: Stage
    place: str
    change: str
    split: str | None = None

    def __str__(self) -> str:
        return f"{self.place} is out of date: {self.change}"


def outdated(project: Project, through: Stage = "cache") -> Iterator[Outdated]:
    """What is out of date, from the detector to `through`. What is missing is not.

    A detector that the project was given is refused if it has met an image of the test split.
    """
    settings = project.settings
    if settings.model.checkpoint is None:
        if settings.detector.kind != "none" and settings.detector.weights:
            yield from _outdated_detector(project, settings.detector.weights)
        if through != "detector":
            yield from _outdated_model(project)
    if through == "cache" and project.cache:
        yield from outdated_cache(project, project.cache)


def require_current(project: Project, through: Stage = "cache") -> None:
    """Refuse the first output that is out of date, with what changed and the command that renews it."""
    for output in outdated(project, through):
        raise refusal(project, output)


def refusal(project: Project, output: Outdated) -> UserError:
    return UserError(
        f"{output}; renew it with {project.command(_COMMANDS[output.stage])}, or all that follows from it "
        f"with {project.command('run --force')}"
    )


def current_cache(project: Project) -> Cache:
    """The cache of the settings, checked if it is the project's. Any other is taken as it is."""
    cache = Cache(project.settings.cache)
    if is_own_cache(project.settings, cache):
        require_current(project)
        if project.absent:
            note(
                f"{cache.location} was not checked against what is missing here: {', '.join(project.absent)}."
            )
    return cache


def is_own_cache(settings: Settings, cache: Cache) -> bool:
    """Whether `cache` was extracted, and lies where the settings of a data set put theirs."""
    is_project = settings.data is not None and "cache" not in settings.overridden
    return is_project and read_cache_lineage(cache.header) is not None


def _outdated_detector(project: Project, path: Path) -> Iterator[Outdated]:
    lineage = read_detector_lineage(project, path)
    if lineage is None:
        return
    if owns_detector(project, path, lineage) and (change := project.change(lineage, options="detector.")):
        yield Outdated("detector", str(path), change)
    elif count := _count_test_images(project, lineage):
        raise UserError(
            f"{path} was trained on {count:,} images of the test split; use a detector that has not met "
            "them, or take them out of test"
        )


def outdated_cache(project: Project, cache: Cache) -> Iterator[Outdated]:
    lineage = read_cache_lineage(cache.header)
    if lineage is None:
        return
    if change := project.change(lineage) or _misreading(project, cache):
        yield Outdated("cache", cache.location, change)
        return
    for split in cache.splits():
        own = cache.manifest(split).lineage
        if own and (change := project.change(own, images=cache.images(split))):
            yield Outdated("cache", f"{cache.location}/{split}", change, split)


def _misreading(project: Project, cache: Cache) -> str | None:
    if project.settings.model.checkpoint is None:
        return None
    from sbg.models.checkpoint import is_misread  # torchvision is slow to import

    if is_misread(project.settings, cache.header):
        return f"an earlier sbg ran {project.settings.model.checkpoint} otherwise than its own code does"
    return None


def _outdated_model(project: Project) -> Iterator[Outdated]:
    path, lineage = project.settings.model.weights, read_model_lineage(project)
    if lineage is None:
        if path.exists():
            yield Outdated("model", str(path), "it is not a whole model from `sbg train-sgg`")
    elif starter.is_starter(path) and (count := _count_test_images(project, lineage)):
        raise UserError(
            f"{path} is the starter model, which was trained on {count:,} images of the test split; "
            "set model.weights to another file, and train a model of your own"
        )
    elif change := project.change(lineage):
        yield Outdated("model", str(path), change)
    elif count := _count_test_images(project, lineage):
        yield Outdated("model", str(path), f"it or its detector was trained on {count:,} images of test")


def _count_test_images(project: Project, lineage: Lineage) -> int:
    """How many test images an output was fitted on, outside the present train and val splits."""
    if not lineage.images:
        return 0
    images = [scene.annotated_image() for scene in project.scenes("test")]
    if has_sampled_digests(lineage):
        for image, scene in zip(images, project.scenes("test"), strict=True):
            image.pixel_digest = sampled_file_digest(scene.image_path)
    compared = image_digests([*project.scenes("train"), *project.scenes("val")])
    return count_fitted_on(images, lineage.fitted_on, compared)
