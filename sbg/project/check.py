"""Why an output of a project is out of date. Every command asks here before it uses one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sbg.cache_schema import Cache, Lineage
from sbg.console import note
from sbg.errors import UserError
from sbg.legacy import projects as legacy
from sbg.project.inputs import DataInput, Input, cache_inputs, data_inputs, file_inputs, present_digest
from sbg.project.outputs import Output
from sbg.project.project import Project, recorded_entries
from sbg.project.records import is_own_cache
from sbg.project.stages import CACHE, DETECTOR, SPLIT, STAGES, Stage
from sbg.settings import DEFAULT_CONFIG, DataSettings, Settings

_DEFAULTS = recorded_entries(Settings(data=DataSettings(path=Path())))


@dataclass(frozen=True)
class Outdated:
    """An output that its project would no longer make.

    Attributes:
        cause: what has changed, in words.
        advice: what to do about it, with the whole command.
        is_foreign: whether it was made from another data set, so that it may be worth keeping.
    """

    stage: Stage
    output: Output
    cause: str
    advice: str
    is_foreign: bool = False

    def __str__(self) -> str:
        state = "does not belong here" if self.is_foreign else "is out of date"
        return f"{self.output.place} {state}: {self.cause}"

    def refusal(self) -> UserError:
        return UserError(f"{self}; {self.advice}")


def why_out_of_date(
    project: Project, stage: Stage, output: Output, *, is_asked_for: bool = False
) -> Outdated | None:
    """None if `output` is current or missing.

    Args:
        is_asked_for: whether the stage's own command asks for this output now. Its options must then be
            those of the output too. To every other command, an option does not make its output out of date.
    """
    if (lineage := output.lineage) is None:
        return None
    cached = cache_inputs(project) if lineage.splits or lineage.generators else []
    inputs = [*cached, *data_inputs(), *file_inputs(), *legacy.recorded_inputs(lineage)]
    changed = _changed_input(project, lineage, inputs)
    if isinstance(changed, DataInput) and stage.place_entry and _is_foreign(project, output):
        made = "extracted from" if stage is CACHE else "trained on"
        advice = f"set `{stage.place_entry}` in {_config_name(project)} to another place, or move it away"
        return Outdated(stage, output, f"it was {made} another data set", advice, is_foreign=True)
    cause = _changed_setting(project, stage, output, is_asked_for) or output.flaw
    if changed and not cause:
        cause = changed.describe_change(project, output.images())
    return out_of_date(project, stage, output, cause, is_asked_for) if cause else None


def out_of_date(project: Project, stage: Stage, output: Output, cause: str, is_asked_for: bool) -> Outdated:
    """`output` as out of date for this `cause`, with the command that renews it."""
    given = {entry: project.entries[entry] for entry in project.settings.overridden if entry in stage.options}
    options = (
        given
        if is_asked_for
        else {entry: value for entry, value in output.options.items() if entry in stage.options}
    )
    advice = f"renew it with {project.command(*output.command, *_as_words(options))}"
    if stage.is_costly and not is_asked_for:
        advice += f", or all that follows from it with {project.command('run', '--force')}"
    return Outdated(stage, output, cause, advice)


def outdated(project: Project, through: Stage = SPLIT) -> Iterator[Outdated]:
    """What is out of date, from the detector to the stage `through`."""
    for stage in STAGES[: STAGES.index(through) + 1]:
        yield from outdated_in(project, stage)


def outdated_in(project: Project, stage: Stage, *, is_asked_for: bool = False) -> Iterator[Outdated]:
    """The outputs of this one stage that are out of date."""
    found = (
        why_out_of_date(project, stage, output, is_asked_for=is_asked_for)
        for output in stage.outputs(project)
    )
    return filter(None, found)


def is_current(project: Project, stage: Stage) -> bool:
    """Whether no output of `stage` is missing or out of date."""
    return all(
        output.lineage and not why_out_of_date(project, stage, output) for output in stage.outputs(project)
    )


def require_current(project: Project, through: Stage = SPLIT) -> None:
    """Refuse the first output that is out of date, with what changed and the command that renews it."""
    for stale in outdated(project, through):
        raise stale.refusal()


def current_cache(project: Project) -> Cache:
    """The cache of the settings, checked if it is the project's. Any other is taken as it is."""
    cache = project.cache or Cache(project.settings.cache)
    if is_own_cache(project.settings, cache):
        require_current(project)
        if project.absent:
            note(
                f"{cache.location} was not checked against what is missing here: {', '.join(project.absent)}."
            )
    return cache


def changed_data(project: Project, lineage: Lineage) -> str | None:
    """What has changed in the data set since the output with `lineage` was made."""
    inputs = [
        source
        for source in (*data_inputs(), *legacy.recorded_inputs(lineage))
        if isinstance(source, DataInput)
    ]
    changed = _changed_input(project, lineage, inputs)
    return changed.describe_change(project, lineage.fitted_on) if changed else None


def _changed_input(project: Project, lineage: Lineage, inputs: Iterable[Input]) -> Input | None:
    recorded = (source for source in inputs if source.key in lineage.inputs)
    return next(
        (
            source
            for source in recorded
            if present_digest(project, source) not in (None, lineage.inputs[source.key])
        ),
        None,
    )


def _changed_setting(project: Project, stage: Stage, output: Output, is_asked_for: bool) -> str | None:
    settings, lineage = project.settings, output.lineage or Lineage()
    defaults = {entry: _DEFAULTS[entry] for entry in stage.settings if legacy.lists_every_setting(lineage)}
    used = defaults | lineage.settings | dict(output.unattributed if is_asked_for else {})
    # An option of `extract` concerns only the splits that are asked for, and one of `train-sgg` no detector.
    in_file = {
        entry: value
        for entry, value in settings.overridden.items()
        if not is_asked_for and (stage is DETECTOR or not entry.startswith("train."))
    }
    present = project.entries | in_file
    if settings.model.checkpoint and "task" not in settings.model.model_fields_set:
        del present["model.task"]  # The checkpoint's config decides.
    for entry, value in used.items():
        allowed = (value,) if is_asked_for else (value, lineage.overridden.get(entry, value))
        if entry in present and present[entry] not in allowed:
            was, now = ("unset" if each is None else each for each in (value, present[entry]))
            is_option = entry in (settings.overridden.keys() - in_file) or (
                is_asked_for and entry in lineage.overridden
            )
            return f"{entry}{'' if is_option else f' in {_config_name(project)}'} changed from {was} to {now}"
    return None


def _is_foreign(project: Project, output: Output) -> bool:
    """Whether the data set has none of the output's images; or, if it recorded none, few of its names."""
    summary, images = project.require_data().summary, output.images()
    if not len(images):
        return 2 * len(output.names.intersection([*summary.classes, *summary.predicates])) < len(output.names)
    present = np.concatenate([split.digests for split in summary.splits.values()])
    return not np.isin(images[images > 0], present).any()


def _as_words(options: dict[str, Any]) -> Iterator[object]:
    """Entries as the options of a command."""
    for entry, value in options.items():
        flag = f"--{entry.partition('.')[2].replace('_', '-')}"
        if value is not None and value is not False:
            yield from (flag,) if value is True else (flag, value)


def _config_name(project: Project) -> str:
    return (project.settings.path or DEFAULT_CONFIG).name
