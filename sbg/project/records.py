"""Reading the lineage of a project's weights and cache."""

from pathlib import Path

from sbg.cache_schema import Cache, Header, Lineage
from sbg.core.weight_files import DETECTOR_KEY, MODEL_KEY, read_metadata
from sbg.project import legacy
from sbg.project.project import Project
from sbg.settings import Settings


def default_detector_path(settings: Settings) -> Path:
    """Return the path `detector.safetensors` beside the model's file, with the same prefix as that file."""
    model = settings.model.weights
    prefix = model.stem.removesuffix("model") if model.stem.endswith("model") else f"{model.stem}-"
    return model.with_name(f"{prefix}detector.safetensors")


def detector_owner(project: Project, path: Path) -> str:
    """Return the `owner` that the lineage of a detector at `path` has if this project trained it."""
    return f"{path.name} of {project.owner(path.parent)}"


def read_detector_lineage(project: Project, path: Path) -> Lineage | None:
    """Return a detector's lineage, or None unless `path` is a complete file from `sbg train-detector`."""
    if (header := read_metadata(path, DETECTOR_KEY)) is None:
        return None
    if "lineage" in (training := header.get("training", {})):
        return legacy.upgraded_lineage(project, Lineage.model_validate(training["lineage"]))
    is_own = path.resolve() == default_detector_path(project.settings).resolve()
    return legacy.detector_lineage(training, detector_owner(project, path) if is_own else None)


def read_model_lineage(project: Project, path: Path | None = None) -> Lineage | None:
    """Return a relation model's lineage, or None unless `path` is a complete file from `sbg train-sgg`.

    By default, `path` is the project's `model.weights`.
    """
    path = path or project.settings.model.weights
    if (header := read_metadata(path, MODEL_KEY)) is None:
        return None
    if "lineage" in (training := header.get("training", {})):
        return legacy.upgraded_lineage(project, Lineage.model_validate(training["lineage"]))
    return legacy.model_lineage(project, path, header)


def read_cache_lineage(header: Header) -> Lineage | None:
    """Return a cache's lineage, or None if the cache was imported, and so was not made by a project."""
    return legacy.cache_lineage(header)


def is_own_cache(settings: Settings, cache: Cache) -> bool:
    """Return whether `cache` is the project's own.

    That is so if the settings have a data set, no option replaced their `cache`, and the cache was extracted.
    """
    is_project = settings.data is not None and "cache" not in settings.overridden
    return is_project and read_cache_lineage(cache.header) is not None


def model_name(settings: Settings, cache: Cache) -> str:
    """Return the model's name in tables.

    The project's `model.label` takes precedence over the name in the cache, so a new label needs no new
    extraction.
    """
    header = cache.header
    if not is_own_cache(settings, cache):
        return header.model
    return settings.model.label or header.default_name or header.model
