"""Recording the lineage of a new output, with the settings and inputs that the table of stages lists."""

from collections.abc import Sequence
from pathlib import Path

from sbg.cache_schema import Lineage
from sbg.datasets import image_digests
from sbg.project.inputs import DETECTOR_IMAGES, named_file, present_digest, scenes_of
from sbg.project.project import FILE_ENTRIES, Project
from sbg.project.records import detector_owner, read_detector_lineage, read_model_lineage
from sbg.project.stages import CACHE, DETECTOR, MODEL, Stage


def record(project: Project, stage: Stage, name: str = "", further_entries: Sequence[str] = ()) -> Lineage:
    """Record the present settings and inputs of the output `name` of `stage`."""
    conditional = (entry for entry, applies in stage.settings_if.items() if applies(project, name))
    used = {entry: project.entries[entry] for entry in (*stage.settings, *conditional, *further_entries)}
    in_file = project.settings.overridden
    files = (named_file(project, entry) for entry in further_entries if entry in FILE_ENTRIES)
    digests = {
        source.key: present_digest(project, source) for source in (*stage.inputs(project, name), *files)
    }
    return Lineage(
        settings=used,
        overridden={
            entry: in_file[entry] for entry in used if in_file.get(entry, used[entry]) != used[entry]
        },
        inputs={key: digest for key, digest in digests.items() if digest},
    )


def detector_lineage(project: Project, path: Path, iterations: int | None) -> Lineage:
    """Return the lineage of a detector that is saved at `path`. `iterations` is the option, if given."""
    lineage, dataset = record(project, DETECTOR), project.require_data().dataset
    update = {
        "settings": lineage.settings | {"iterations": iterations},
        "owner": detector_owner(project, path),
    }
    return lineage.model_copy(update=update).with_images(image_digests(scenes_of(dataset, DETECTOR_IMAGES)))


def model_lineage(project: Project, needs_plain: bool) -> Lineage:
    """Return the lineage of a relation model.

    Its images include the images that its detector and its plain model were trained on.
    """
    lineage = record(project, MODEL, further_entries=["train.plain_weights"] if needs_plain else [])
    settings, splits = project.settings, project.require_data().summary.splits
    parents = []
    if "detector.weights" in lineage.inputs and settings.detector.weights:
        parents.append(read_detector_lineage(project, settings.detector.weights))
    if "train.plain_weights" in lineage.inputs:
        parents.append(read_model_lineage(project, settings.train.plain_weights))
    return _owned(lineage, project, settings.model.weights.parent).with_images(
        splits["train"].digests, splits["val"].digests, *(parent.fitted_on for parent in parents if parent)
    )


def cache_lineage(project: Project, model_task: str, is_mixed: bool) -> Lineage:
    """Return the lineage of a cache.

    It includes the lineage of the weights, so that the cache can be checked without the weights.
    """
    lineage = record(project, CACHE, further_entries=["extract.mixed_precision"] if is_mixed else [])
    if "://" not in project.settings.cache:
        lineage = _owned(lineage, project, Path(project.settings.cache))
    is_foreign = project.settings.model.checkpoint is not None
    return lineage.derived_from(
        Lineage(settings={"model.task": model_task}) if is_foreign else read_model_lineage(project)
    )


def _owned(lineage: Lineage, project: Project, folder: Path) -> Lineage:
    """Record the project's settings file, so that no other project replaces the output in `folder`."""
    return lineage.model_copy(update={"owner": project.owner(folder) if project.settings.path else None})
