"""`sbg run`: every stage that is missing or out of date, from the detector to the table."""

from collections.abc import Sequence

from sbg.console import note
from sbg.corrections import Correction
from sbg.errors import UserError
from sbg.evaluate import Results
from sbg.project.check import Outdated, current_cache, outdated, why_out_of_date
from sbg.project.generators import configured_recipe
from sbg.project.making import Request
from sbg.project.project import Project
from sbg.project.records import default_detector_path, is_own_cache
from sbg.project.stages import RESULTS, STAGES, Stage
from sbg.settings import Settings, set_detector_weights


def run(
    settings: Settings, *, force: bool = False, methods: Sequence[Correction] = (), command: str | None = None
) -> Results:
    """Bring the project of `settings` up to date, and return its results on the test split.

    What is made again keeps the options that it was given, unless their entries have been edited since.

    Args:
        force: replace trained weights and extracted splits that are out of date, rather than refuse.
        methods: corrections of your own, which are fitted and scored beside the others.
        command: the command line, for run.json.
    """
    configured_recipe(settings.bgan)  # Refuses wrong entries before the long work.
    # The file may be there all the same, since `sbg init --force` writes settings that do not name it.
    detector = default_detector_path(settings) if settings.data and settings.needs_detector else None
    project = Project(settings.override("detector", weights=detector))
    _check_start(project)
    announced = _announce(project, list(outdated(project)), force)

    made: dict[Stage, object] = {}
    for stage in STAGES:
        outputs = list(stage.outputs(project))
        stale = [each for output in outputs if (each := why_out_of_date(project, stage, output))]
        # Weights that were missing may have come out otherwise than those that the cache was made from.
        _announce(project, [each for each in stale if each.output.place not in announced], force)
        wanted = [*(each.output for each in stale), *(output for output in outputs if output.lineage is None)]
        if wanted or (stage is RESULTS and methods):
            made[stage] = stage.make(Request(project, wanted, stage.options, force, command, methods))
            project = project.refreshed()
        if detector and detector.exists() and settings.path:
            set_detector_weights(settings.path, detector)
            detector = None
    if isinstance(results := made.get(RESULTS), Results):
        return results
    current_cache(project)  # Says what could not be checked.
    note("Everything is up to date.")
    (current,) = RESULTS.outputs(project)
    return current.content


def _check_start(project: Project) -> None:
    settings = project.settings
    if settings.data is None:
        return
    if project.cache and not is_own_cache(settings, project.cache):
        raise UserError(
            f"{settings.cache} was imported, not extracted from this project; score it with "
            f"{project.command('eval')}, or set `cache` to another place"
        )
    if project.data and (unplaced := project.data.summary.unplaced):
        note(f"{settings.data.splits} leaves out {unplaced:,} annotated images.")


def _announce(project: Project, stale: list[Outdated], force: bool) -> set[str]:
    """Say what changed before anything is replaced, and return the places that were named."""
    refused = [] if force else [each for each in stale if each.stage.is_costly]
    refused = [each for each in refused if each.is_foreign][:1] or refused[:1]
    for each in stale:
        if not any(each is first for first in refused):
            note(f"{each}.")
    for first in refused:
        advice = f"{project.command('run', '--force')} replaces it, and all that follows from it"
        raise UserError(f"{first}; {first.advice if first.is_foreign else advice}")
    return {each.output.place for each in stale}
