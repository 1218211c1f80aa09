"""Reading the lineage of a project's weights and cache."""

from pathlib import Path

from sbg.cache_schema import Cache, Header, Lineage
from sbg.legacy import projects as legacy
from sbg.project.project import Project
from sbg.settings import Settings
from sbg.weight_files import DETECTOR_KEY, MODEL_KEY, read_metadata


def default_detector_path(settings: Settings) -> Path:
    """`detector.safetensors` beside the model, with the prefix that the model's file has."""
    model = settings.model.weights
    prefix = model.stem.removesuffix("model") if model.stem.endswith("model") else f"{model.stem}-"
    return model.with_name(f"{prefix}detector.safetensors")


def detector_owner(project: Project, path: Path) -> str:
    """What the lineage of a detector at `path` holds if this project trained it."""
    return f"{path.name} of {project.owner(path.parent)}"


def read_detector_lineage(project: Project, path: Path) -> Lineage | None:
    """None unless `path` is a whole file from `sbg train-detector`."""
    if (header := read_metadata(path, DETECTOR_KEY)) is None:
        return None
    if "lineage" in (training := header.get("training", {})):
        return Lineage.model_validate(training["lineage"])
    is_own = path.resolve() == default_detector_path(project.settings).resolve()
    return legacy.detector_lineage(training, detector_owner(project, path) if is_own else None)


def read_model_lineage(project: Project, path: Path | None = None) -> Lineage | None:
    """None unless `path`, by default the project's weights, is a whole file from `sbg train-sgg`."""
    path = path or project.settings.model.weights
    if (header := read_metadata(path, MODEL_KEY)) is None:
        return None
    if "lineage" in (training := header.get("training", {})):
        return legacy.upgraded(Lineage.model_validate(training["lineage"]))
    return legacy.model_lineage(project, path, header)


def read_cache_lineage(header: Header) -> Lineage | None:
    """None for a cache that was imported, which no project made."""
    return legacy.upgraded(header.lineage) if header.lineage else legacy.cache_lineage(header)


def is_own_cache(settings: Settings, cache: Cache) -> bool:
    """Whether `cache` was extracted, and lies where the settings of a data set put theirs."""
    is_project = settings.data is not None and "cache" not in settings.overridden
    return is_project and read_cache_lineage(cache.header) is not None


def model_name(settings: Settings, cache: Cache) -> str:
    """What tables call the model. The project's label outranks the cache's, so changing it is free."""
    header = cache.header
    if not is_own_cache(settings, cache):
        return header.model
    return settings.model.label or header.default_name or header.model
