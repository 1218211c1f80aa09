"""`sbg run`, which makes every output that is missing or out of date, from the detector to the table.

`train_detector`, `train_sgg` and `extract` are imported only when they run, because that takes seconds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sbg.cache_schema import Cache
from sbg.core.console import note, say
from sbg.core.errors import UserError
from sbg.corrections import Correction
from sbg.evaluate import Results
from sbg.init.settings_file import set_detector_weights
from sbg.project.check import Outdated, current_cache, is_current, outdated, why_out_of_date
from sbg.project.generators import configured_recipe, train_and_save, train_generators, wanted_recipe
from sbg.project.output import Output
from sbg.project.project import Project
from sbg.project.records import default_detector_path, is_own_cache
from sbg.project.scoring import evaluate_project, require_replaceable_results
from sbg.project.stages import CACHE, DETECTOR, GENERATOR, MODEL, RESULTS, SPLIT, STAGES, Stage
from sbg.settings import Settings


@dataclass(frozen=True)
class Request:
    """What a stage is asked to make.

    Attributes:
        outputs: The outputs that are missing or out of date.
        force: Whether the stage may replace weights and extracted splits.
        command: The command line, for run.json.
        methods: The user's corrections, which are scored too.
    """

    project: Project
    stage: Stage
    outputs: Sequence[Output]
    force: bool
    command: str | None
    methods: Sequence[Correction]

    def settings_for(self, output: Output) -> Settings:
        """Return the project's settings, with the options that `output` was first given."""
        settings = self.project.settings
        for entry, value in output.options.items():
            if entry in self.stage.options:
                section, name = entry.split(".")
                settings = settings.override(section, **{name: value})
        return settings


def run(
    settings: Settings, *, force: bool = False, methods: Sequence[Correction] = (), command: str | None = None
) -> Results:
    """Bring a project up to date, and return its results on the test split.

    The stages run in order, and each makes only the outputs that are missing or out of date. An output that
    is made again keeps the command-line options that it was first given, unless their entries in the settings
    file have been edited since.

    Args:
        settings: The project's settings, as `sbg.load_settings` returns them.
        force: Whether to replace trained weights and extracted splits that are out of date. Without it, they
            are refused. Generators and results are made again in either case.
        methods: Your own corrections, which are fitted and scored beside the others.
        command: The command line to record in `run.json`.

    Returns:
        The results on the test split. If everything is up to date, they are loaded from the results folder.

    Raises:
        UserError: If weights or extracted splits are out of date and `force` is False, if an output would
            replace a file that is not this project's own, if a project with a data set has an imported
            cache, or if a stage refuses its settings or inputs.
        CacheError: If the cache is damaged or cannot be used.
    """
    configured_recipe(settings.bgan)  # This refuses wrong entries before the long work.
    # The detector's file may exist although the settings do not name it, as after `train_detector`.
    detector = default_detector_path(settings) if settings.data and settings.needs_detector else None
    project = Project(settings.override("detector", weights=detector))
    _check_start(project)
    announced = _announce_or_refuse(project, list(outdated(project)), force)

    made: dict[Stage, object] = {}
    for stage in STAGES:
        outputs = list(stage.outputs(project))
        findings = [finding for output in outputs if (finding := why_out_of_date(project, stage, output))]
        # If missing weights were trained again, they may differ from the weights that made the cache.
        _announce_or_refuse(
            project, [finding for finding in findings if finding.output.place not in announced], force
        )
        wanted = [
            *(finding.output for finding in findings),
            *(output for output in outputs if output.lineage is None),
        ]
        if wanted or (stage is RESULTS and methods):
            if not made:
                require_replaceable_results(project)
            made[stage] = MAKERS[stage](Request(project, stage, wanted, force, command, methods))
            project = project.refreshed()
        if detector and detector.exists() and settings.path:
            set_detector_weights(settings.path, detector)
            detector = None
    if isinstance(results := made.get(RESULTS), Results):
        return results
    current_cache(project)  # This prints a note about the inputs that could not be checked.
    note("Everything is up to date.")
    (current,) = RESULTS.outputs(project)
    return current.content


def _check_start(project: Project) -> None:
    settings = project.settings
    if settings.data is None:
        return
    if project.cache and not is_own_cache(settings, project.cache):
        raise UserError(
            f"{settings.cache} was imported, not extracted from this project; "
            f"score it with {project.command('eval')}, or set `cache` in the settings file to another path"
        )
    if project.data and (unplaced := project.data.summary.unplaced):
        note(
            f"{unplaced:,} annotated images are not used, "
            f"because {settings.data.splits} puts them in no split."
        )


def _announce_or_refuse(project: Project, findings: list[Outdated], force: bool) -> set[str]:
    """Say what is out of date before anything is replaced, and return the places that were named.

    Raise a `UserError` if an output is not the project's own, or if one is costly and `force` is False.
    """
    refused = [] if force else [finding for finding in findings if finding.stage.is_costly]
    refused = [finding for finding in findings if finding.is_foreign][:1] or refused[:1]
    for finding in findings:
        if not any(finding is first for first in refused):
            note(f"{finding}.")
    for first in refused:
        advice = f"replace it and all the outputs that depend on it with {project.command('run', '--force')}"
        raise UserError(f"{first}; {first.advice if first.is_foreign else advice}")
    return {finding.output.place for finding in findings}


def _make_detector(request: Request) -> None:
    (output,) = request.outputs
    if output.lineage is None and is_current(request.project, MODEL):
        return  # A model's file holds its detector, so an up-to-date model needs no detector file.
    from sbg.train_detector import describe_detector, train_detector

    iterations = output.lineage.settings.get("iterations") if output.lineage else None
    trained = train_detector(request.settings_for(output), iterations=iterations, force=request.force)
    say(describe_detector(trained))


def _make_model(request: Request) -> None:
    from sbg.train_sgg import train_sgg

    train_sgg(request.settings_for(request.outputs[0]), force=request.force)


def _make_cache(request: Request) -> None:
    """Replace the cache, with all its splits."""
    _make_splits(replace(request, outputs=list(SPLIT.outputs(request.project))))


def _make_splits(request: Request) -> None:
    from sbg.extract import extract

    wanted = {output.name: request.settings_for(output) for output in request.outputs}
    for options in dict.fromkeys(settings.extract for settings in wanted.values()):
        splits = [split for split, settings in wanted.items() if settings.extract == options]
        for split, manifest in extract(wanted[splits[0]], splits, force=request.force).items():
            say(f"{request.project.settings.cache}: {split} holds {manifest}")


def _make_generators(request: Request) -> None:
    """Train the requested generators. Without a train split, the cache is scored without generators."""
    section, cache = request.project.settings.bgan, Cache(request.project.settings.cache)
    for output in request.outputs if "train" in cache.splits() else ():
        if (generator := output.content) is None:
            train_generators(cache, section, seeds=[int(output.name)])
        else:
            train_and_save(
                cache, section, wanted_recipe(generator, section), generator.seed, generator.method
            )


def _make_results(request: Request) -> Results:
    return evaluate_project(
        request.project, "test", request.project.settings.results, request.methods, command=request.command
    )


MAKERS: dict[Stage, Callable[[Request], object]] = {
    DETECTOR: _make_detector,
    MODEL: _make_model,
    CACHE: _make_cache,
    SPLIT: _make_splits,
    GENERATOR: _make_generators,
    RESULTS: _make_results,
}
"""The function that makes the outputs of each stage."""
