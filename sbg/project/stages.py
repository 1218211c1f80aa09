"""The table of stages: the settings and inputs that affect each output."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sbg.project import finding, legacy
from sbg.project.inputs import (
    DETECTOR_IMAGES,
    Input,
    generator_inputs,
    ground_truth,
    image_files,
    named_file,
    names,
)
from sbg.project.output import Output
from sbg.project.project import Project

Condition = Callable[[Project, str], bool]
"""A test of whether a setting or an input affects the project's output with the given name."""


@dataclass(frozen=True, eq=False)
class Stage:
    """One step on the way from the data set to the table.

    Attributes:
        find: A function that finds the stage's outputs in a project, including those that are missing.
        settings: The entries of `sbg.toml` that affect the outputs. An output that was made before an entry
            existed counts as made with the entry's default.
        settings_if: The entries that affect the outputs only under a condition, each with its condition.
        inputs: A function that lists the inputs of the output with a given name.
        options: The entries that are also options of the stage's command.
        is_costly: Whether the outputs are replaced only with `--force`.
        place_entry: The entry that gives the path of the output. To keep an output of another data set, the
            user sets this entry to another path.
    """

    find: Callable[[Project], Iterable[Output]]
    settings: Sequence[str] = ()
    settings_if: Mapping[str, Condition] = field(default_factory=dict)
    inputs: Callable[[Project, str], Iterable[Input]] = lambda project, name: ()
    options: Sequence[str] = ()
    is_costly: bool = True
    place_entry: str | None = None

    def outputs(self, project: Project) -> Iterator[Output]:
        """Yield the stage's outputs in `project`, each in the form that this release records."""
        return (self.upgraded(project, output) for output in self.find(project))

    def upgraded(self, project: Project, output: Output) -> Output:
        return legacy.upgraded_output(project, output, self.settings)


def _has_detector(project: Project, _: str = "") -> bool:
    """Return whether the relation model contains a detector.

    A detector of the transformers library runs before the relation model, and is not part of it.
    """
    return project.settings.detector.kind not in ("none", "transformers")


def _has_bare_backbone(project: Project, _: str) -> bool:
    return _has_detector(project) and project.settings.detector.weights is None


def _has_hub_detector(project: Project, _: str = "") -> bool:
    return project.settings.has_hub_detector


def _can_read_pixels(project: Project, _: str = "") -> bool:
    return _has_detector(project) and project.settings.model.name != "frequency"


def _model_reads_pixels(project: Project) -> bool:
    model = project.settings.model
    return _has_detector(project) and (
        model.task != "predcls" or (model.pixels and _can_read_pixels(project))
    )


def _extraction_reads_pixels(project: Project) -> bool:
    model = project.settings.model
    return bool(
        _has_detector(project) or model.checkpoint or (_has_hub_detector(project) and model.task == "sgdet")
    )


def _states_rotation(reads_pixels: Callable[[Project], bool]) -> Condition:
    """Return the condition under which `data.exif` affects an output.

    If the image sizes alone decided how every image is read, setting `exif` later changes no image.
    """
    return lambda project, _: reads_pixels(project) and project.require_data().summary.exif is not None


def _split_inputs(project: Project, images: str, with_files: bool) -> list[Input]:
    return [ground_truth(project, images), *([image_files(project, images)] if with_files else [])]


def _detector_inputs(project: Project, _: str) -> Iterable[Input]:
    yield names(project, "classes")
    yield from _split_inputs(project, DETECTOR_IMAGES, with_files=True)
    yield named_file(project, "detector.config")


def _model_inputs(project: Project, _: str) -> Iterable[Input]:
    yield from (names(project, kind) for kind in ("classes", "predicates"))
    yield named_file(project, "model.word_vectors")
    for split in ("train", "val"):
        yield from _split_inputs(project, split, _model_reads_pixels(project))
    if _has_detector(project):
        yield from (named_file(project, "detector.weights"), named_file(project, "detector.config"))


def _cache_inputs(project: Project, _: str) -> Iterable[Input]:
    """Yield the inputs of a cache. Its tables are counted on train, so that split is an input."""
    yield from (names(project, "classes"), names(project, "predicates"), ground_truth(project, "train"))
    if project.settings.model.checkpoint:
        yield from (named_file(project, "model.checkpoint"), named_file(project, "model.checkpoint_config"))
    else:
        yield named_file(project, "model.weights")
    if _has_hub_detector(project):
        yield named_file(project, "detector.weights")


_EXTRACT_OPTIONS = (
    *("extract.features", "extract.feature_width"),
    *("extract.pairs", "extract.image_features", "extract.keep_best"),
)

DETECTOR = Stage(
    finding.detectors,
    settings=(
        "detector.kind",
        "detector.backbone",
        "detector.config",
        "model.preset",
        "train.seed",
        "data.flip",
    ),
    settings_if={"data.exif": _states_rotation(lambda project: True)},
    inputs=_detector_inputs,
    options=("train.seed",),
    place_entry="detector.weights",
)
# `train.plain_weights` counts too if the debiasing method reads it, which only the training knows.
MODEL = Stage(
    finding.models,
    settings=(
        *("model.name", "model.task", "model.preset", "model.frequency_term", "model.word_vectors"),
        *("train.seed", "train.iterations", "train.batch_size", "train.learning_rate", "train.debias"),
        *("data.flip", "detector.kind"),
    ),
    settings_if={
        "model.pixels": _can_read_pixels,
        "detector.weights": _has_detector,
        "detector.config": _has_detector,
        "detector.backbone": _has_bare_backbone,
        "data.exif": _states_rotation(_model_reads_pixels),
    },
    inputs=_model_inputs,
    options=("train.seed", "train.iterations", "train.debias"),
    place_entry="model.weights",
)
CACHE = Stage(
    finding.caches,
    settings=("model.checkpoint", "model.effect", "extract.features", "extract.feature_width"),
    settings_if=dict.fromkeys(
        ["detector.name", "detector.weights", "detector.synonyms", "detector.min_score"], _has_hub_detector
    ),
    inputs=_cache_inputs,
    options=_EXTRACT_OPTIONS,
    place_entry="cache",
)
SPLIT = Stage(
    finding.splits,
    settings=("extract.pairs", "extract.image_features"),
    settings_if={
        "extract.keep_best": lambda project, split: split != "train",
        "data.exif": _states_rotation(_extraction_reads_pixels),
        "data.allow_overlap": lambda project, _: bool(project.entries["data.allow_overlap"]),
    },
    inputs=lambda project, split: _split_inputs(project, split, _extraction_reads_pixels(project)),
    options=_EXTRACT_OPTIONS,
)
# A generator and the results record the splits that they used, with the inputs of those splits. They do so
# themselves, because stages 2 and 3 also run without a project. [bgan] is compared in `generators.py`.
GENERATOR = Stage(finding.generators, is_costly=False)
RESULTS = Stage(finding.results_on_test, inputs=lambda project, _: generator_inputs(project), is_costly=False)

STAGES = (DETECTOR, MODEL, CACHE, SPLIT, GENERATOR, RESULTS)
