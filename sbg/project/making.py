"""The functions with which `sbg run` makes the outputs of each stage.

An output that is made again keeps the options that it was first given. Each stage's module is imported only
when the stage runs, because the import takes seconds, and because that module imports the checks in turn.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sbg.cache_schema import Cache
from sbg.core.console import say
from sbg.corrections import Correction
from sbg.project import outputs
from sbg.project.generators import train_and_save, train_generators, wanted_recipe
from sbg.project.outputs import Output
from sbg.project.project import Project
from sbg.settings import Settings

if TYPE_CHECKING:
    from sbg.evaluate import Results


@dataclass(frozen=True)
class Request:
    """What a stage is asked to make.

    Attributes:
        outputs: The outputs that are missing or out of date.
        options: The entries of the settings that are also options of the stage's command.
        force: Whether the stage may replace weights and extracted splits.
        command: The command line, for run.json.
        methods: The user's corrections, which are scored too.
    """

    project: Project
    outputs: Sequence[Output]
    options: Sequence[str]
    force: bool
    command: str | None
    methods: Sequence[Correction] = ()

    def settings_for(self, output: Output) -> Settings:
        return _with_options(
            self.project.settings,
            {entry: value for entry, value in output.options.items() if entry in self.options},
        )


def make_detector(request: Request) -> None:
    from sbg.project.check import is_current
    from sbg.project.stages import MODEL

    (output,) = request.outputs
    if output.lineage is None and is_current(request.project, MODEL):
        return  # A model's file holds its detector, so an up-to-date model needs no detector file.
    from sbg.train_detector import describe_detector, train_detector

    iterations = output.lineage.settings.get("iterations") if output.lineage else None
    trained = train_detector(request.settings_for(output), iterations=iterations, force=request.force)
    say(describe_detector(trained))


def make_model(request: Request) -> None:
    from sbg.train_sgg import train_sgg

    train_sgg(request.settings_for(request.outputs[0]), force=request.force)


def make_cache(request: Request) -> None:
    """Replace the cache, with all its splits."""
    make_splits(replace(request, outputs=list(outputs.splits(request.project))))


def make_splits(request: Request) -> None:
    from sbg.extract import extract

    wanted = {output.name: request.settings_for(output) for output in request.outputs}
    for options in dict.fromkeys(settings.extract for settings in wanted.values()):
        splits = [split for split, settings in wanted.items() if settings.extract == options]
        for split, manifest in extract(wanted[splits[0]], splits, force=request.force).items():
            say(f"{request.project.settings.cache}: {split} holds {manifest}")


def make_generators(request: Request) -> None:
    """Train the requested generators. Without a train split, the cache is scored without generators."""
    section, cache = request.project.settings.bgan, Cache(request.project.settings.cache)
    for output in request.outputs if "train" in cache.splits() else ():
        if (generator := output.content) is None:
            train_generators(cache, section, seeds=[int(output.name)])
        else:
            train_and_save(
                cache, section, wanted_recipe(generator, section), generator.seed, generator.method
            )


def make_results(request: Request) -> "Results":
    from sbg.project.scoring import evaluate_project

    return evaluate_project(
        request.project, "test", request.project.settings.results, request.methods, command=request.command
    )


def _with_options(settings: Settings, options: Mapping[str, Any]) -> Settings:
    for entry, value in options.items():
        section, name = entry.split(".")
        settings = settings.override(section, **{name: value})
    return settings
