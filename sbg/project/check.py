"""Finding out why an output of a project is out of date. Every command checks before it uses an output."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sbg.cache_schema import Cache, Lineage
from sbg.core.console import note
from sbg.core.errors import UserError
from sbg.project.inputs import Input, cache_inputs, present_digest, project_inputs
from sbg.project.output import Output
from sbg.project.project import Project
from sbg.project.records import is_own_cache
from sbg.project.stages import CACHE, DETECTOR, MODEL, SPLIT, STAGES, Stage
from sbg.settings import DEFAULT_CONFIG


@dataclass(frozen=True)
class Outdated:
    """The finding that an output was made from other inputs or settings than the project has today.

    Attributes:
        cause: What has changed, in words.
        advice: What to do about it, with the whole command.
        is_foreign: Whether the output is not this project's own, so that even `--force` must not replace it.
    """

    stage: Stage
    output: Output
    cause: str
    advice: str
    is_foreign: bool = False

    def __str__(self) -> str:
        state = "does not belong to this project" if self.is_foreign else "is out of date"
        return f"{self.output.place} {state}: {self.cause}"

    def refusal(self) -> UserError:
        return UserError(f"{self}; {self.advice}")


def why_out_of_date(
    project: Project, stage: Stage, output: Output, *, is_asked_for: bool = False
) -> Outdated | None:
    """Return why `output` is out of date, or None if it is up to date or missing.

    Args:
        is_asked_for: Whether the stage's own command is asking for this output. The options of that command
            must then match the output too. For every other command, an option does not make its own output
            out of date.
    """
    if (lineage := output.lineage) is None:
        return None
    cached = cache_inputs(project) if lineage.splits or lineage.generators else []
    changed = _changed_input(project, lineage, [*cached, *project_inputs(project), *output.further_inputs])
    if changed and changed.is_data and stage.place_entry and _is_of_other_data(project, output):
        made = "extracted from" if stage is CACHE else "trained on"
        return _foreign(project, stage, output, f"it was {made} another data set")
    cause = _changed_setting(project, stage, output, is_asked_for) or output.flaw
    if changed and not cause:
        cause = changed.describe_change(output.images())
    return out_of_date(project, stage, output, cause, is_asked_for) if cause else None


def out_of_date(project: Project, stage: Stage, output: Output, cause: str, is_asked_for: bool) -> Outdated:
    """Return the finding that `output` is out of date for `cause`, with the command that renews it."""
    if finding := why_foreign(project, stage, output):
        return finding
    given = {entry: project.entries[entry] for entry in project.settings.overridden if entry in stage.options}
    options = (
        given
        if is_asked_for
        else {entry: value for entry, value in output.options.items() if entry in stage.options}
    )
    advice = f"renew it with {project.command(*output.command, *_as_command_options(options))}"
    if stage.is_costly and not is_asked_for:
        advice += (
            f", or renew it and all the outputs that depend on it with {project.command('run', '--force')}"
        )
    return Outdated(stage, output, cause, advice)


def why_foreign(project: Project, stage: Stage, output: Output) -> Outdated | None:
    """Return the finding that an existing `output` is another project's or is not as sbg wrote it, if so."""
    own = (project.settings.path or DEFAULT_CONFIG).resolve()
    # If the recorded settings file is gone, the user has renamed it, or has copied the output here.
    if output.owner and output.owner.is_file() and output.owner.resolve() != own:
        return _foreign(project, stage, output, f"it was made for {output.owner.resolve()}")
    if not output.is_intact():
        return _foreign(project, stage, output, "sbg did not write this file, or the file was changed since")
    return None


def _foreign(project: Project, stage: Stage, output: Output, cause: str) -> Outdated:
    entry = stage.place_entry or CACHE.place_entry
    advice = f"set `{entry}` in {_config_name(project)} to another path, or move {output.place} elsewhere"
    return Outdated(stage, output, cause, advice, is_foreign=True)


def outdated(project: Project, through: Stage = SPLIT) -> Iterator[Outdated]:
    """Yield the outputs that are out of date, from the first stage up to and including `through`."""
    for stage in STAGES[: STAGES.index(through) + 1]:
        yield from outdated_in(project, stage)


def outdated_in(project: Project, stage: Stage, *, is_asked_for: bool = False) -> Iterator[Outdated]:
    """Yield the outputs of `stage` that are out of date."""
    found = (
        why_out_of_date(project, stage, output, is_asked_for=is_asked_for)
        for output in stage.outputs(project)
    )
    return filter(None, found)


def is_current(project: Project, stage: Stage) -> bool:
    """Return whether every output of `stage` exists and is up to date."""
    return all(
        output.lineage and not why_out_of_date(project, stage, output) for output in stage.outputs(project)
    )


def require_current(project: Project, through: Stage = SPLIT) -> None:
    """Refuse the first output that is out of date, with what changed and the command that renews it."""
    for finding in outdated(project, through):
        raise finding.refusal()


def current_cache(project: Project) -> Cache:
    """Return the cache that the settings name, and refuse it if it is out of date.

    Only the project's own cache is checked. Any other cache is returned as it is.
    """
    cache = project.cache or Cache(project.settings.cache)
    if is_own_cache(project.settings, cache):
        require_current(project)
        if project.absent:
            note(
                f"{cache.location} was not checked against these inputs, because they are missing: "
                f"{', '.join(project.absent)}."
            )
    return cache


def changed_data(project: Project, lineage: Lineage) -> str | None:
    """Describe what has changed in the data set since `lineage` was recorded, or return None."""
    output = MODEL.upgraded(project, Output("", (), lineage))
    inputs = [source for source in (*project_inputs(project), *output.further_inputs) if source.is_data]
    changed = _changed_input(project, lineage, inputs)
    return changed.describe_change(lineage.fitted_on) if changed else None


def _changed_input(project: Project, lineage: Lineage, inputs: Iterable[Input]) -> Input | None:
    sources = {source.key: source for source in inputs}
    return sources.get(
        lineage.changed_input(sources, lambda key: present_digest(project, sources[key])) or ""
    )


def _changed_setting(project: Project, stage: Stage, output: Output, is_asked_for: bool) -> str | None:
    settings, lineage = project.settings, output.lineage or Lineage()
    used = lineage.settings | dict(output.unattributed if is_asked_for else {})
    # An option of `extract` applies only to the splits that are asked for, and an option of `train-sgg` does
    # not apply to the detector. Other outputs are compared with the value in the settings file.
    in_file = {
        entry: value
        for entry, value in settings.overridden.items()
        if not is_asked_for and (stage is DETECTOR or not entry.startswith("train."))
    }
    present = project.entries | in_file
    if settings.model.checkpoint and "task" not in settings.model.model_fields_set:
        del present["model.task"]  # The checkpoint's config decides the task.
    for entry, value in used.items():
        allowed = (value,) if is_asked_for else (value, lineage.overridden.get(entry, value))
        if entry in present and present[entry] not in allowed:
            old, new = ("unset" if setting is None else setting for setting in (value, present[entry]))
            is_option = entry in (settings.overridden.keys() - in_file) or (
                is_asked_for and entry in lineage.overridden
            )
            return f"{entry}{'' if is_option else f' in {_config_name(project)}'} changed from {old} to {new}"
    return None


def _is_of_other_data(project: Project, output: Output) -> bool:
    """Return whether `output` was made from another data set.

    That is so if the data set has none of the output's images. For an output that recorded no images, it is
    so if the data set has fewer than half of the output's class and predicate names.
    """
    summary, images = project.require_data().summary, output.images()
    if not len(images):
        return 2 * len(output.names.intersection([*summary.classes, *summary.predicates])) < len(output.names)
    present = np.concatenate([split.digests for split in summary.splits.values()])
    return not np.isin(images[images > 0], present).any()


def _as_command_options(options: dict[str, Any]) -> Iterator[object]:
    """Convert entries of the settings into the words of command-line options."""
    for entry, value in options.items():
        flag = f"--{entry.partition('.')[2].replace('_', '-')}"
        if value is not None and value is not False:
            yield from (flag,) if value is True else (flag, value)


def _config_name(project: Project) -> str:
    return (project.settings.path or DEFAULT_CONFIG).name
