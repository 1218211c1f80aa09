"""Deciding whether the command of a costly stage must do its work, and what that work may replace."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sbg.cache_schema import Cache, SplitWriter
from sbg.core.errors import UserError
from sbg.project.check import Outdated, out_of_date, outdated_in, why_foreign, why_out_of_date
from sbg.project.project import Project
from sbg.project.stages import CACHE, DETECTOR, MODEL, SPLIT


def require_replaceable_detector(project: Project, path: Path, force: bool) -> None:
    """Refuse to train a detector into an existing file, unless it is this project's and `force` is given."""
    if not path.exists():
        return
    project = project.refreshed(project.settings.override("detector", weights=path))
    output = next(DETECTOR.outputs(project), None)
    finding = output and why_out_of_date(project, DETECTOR, output)
    if not (output and output.is_intact()) or (finding and finding.is_foreign):
        raise UserError(
            f"{path} is not an unchanged detector that this project trained on this data set, "
            "so sbg does not replace it; name another file with --out"
        )
    if not force:
        raise UserError(
            f"{path}: this file already exists; add --force to replace it, or name another file with --out"
        )


def is_model_trained(project: Project) -> bool:
    """Return whether the weights of the relation model exist. Refuse them if they are out of date."""
    if not project.settings.model.weights.exists():
        return False
    _ = project.require_data().summary  # Here a missing data set must be an error, and not a note.
    for finding in outdated_in(project, MODEL, is_asked_for=True):
        raise _refusal(finding, "set model.weights to another file")
    return True


def require_replaceable_model(project: Project) -> None:
    """Refuse to replace weights that are not this project's own."""
    for output in MODEL.outputs(project):
        finding = why_out_of_date(project, MODEL, output) or why_foreign(project, MODEL, output)
        if output.lineage and finding and finding.is_foreign:
            raise finding.refusal()


class KeptCache(NamedTuple):
    """What an extraction keeps of the project's cache.

    Attributes:
        cache: The existing cache, or None if there is none or the whole cache must be replaced.
        whole: The requested splits that are finished, up to date and undamaged.
        outdated: The splits that must be deleted.
    """

    cache: Cache | None = None
    whole: Sequence[str] = ()
    outdated: Sequence[str] = ()


def kept_cache(project: Project, splits: Sequence[str], difference: str | None, force: bool) -> KeptCache:
    """Decide what an extraction of `splits` keeps. Without `force`, refuse a cache that is out of date.

    Args:
        difference: How the cache's header differs from the header of the present model, if it does.
    """
    if (cache := project.cache) is None:
        return KeptCache()
    if (output := next(CACHE.outputs(project), None)) is None:
        raise UserError(
            f"{cache.location} was imported, and `sbg extract` never replaces an imported cache; "
            "choose another --cache"
        )
    finding = why_out_of_date(project, CACHE, output)
    if difference and not finding:
        finding = out_of_date(project, CACHE, output, f"the cache was made with {difference}", True)
    if finding:
        _require_deletable(finding, force)
        return KeptCache()
    outdated = []
    for output in SPLIT.outputs(project):
        if finding := why_out_of_date(project, SPLIT, output, is_asked_for=output.name in splits):
            _require_deletable(finding, force)
            outdated.append(output.name)
    current = set(cache.splits()).difference(outdated)
    return KeptCache(cache, [name for name in splits if name in current and cache.is_whole(name)], outdated)


def splits_to_delete(project: Project, kept: KeptCache, sources: Mapping[str, str], force: bool) -> list[str]:
    """Return the outdated splits, and the splits whose stored parts do not come from their new `sources`."""
    if (cache := kept.cache) is None:
        return []
    deleted, outputs = list(kept.outdated), {output.name: output for output in SPLIT.outputs(project)}
    for name, source in sources.items():
        if name not in deleted and SplitWriter(cache, name, source).has_other_source():
            # A finished split that gets here is up to date. It is only damaged, and the order of the data
            # set's images has changed since it was written. So it may be deleted without --force.
            cause = "the split was started with other data or settings"
            finding = out_of_date(project, SPLIT, outputs[name], cause, is_asked_for=True)
            _require_deletable(finding, force or name in cache.splits())
            deleted.append(name)
    return deleted


def _require_deletable(finding: Outdated, force: bool) -> None:
    if finding.is_foreign or not force:
        raise _refusal(finding, "choose another --cache")


def _refusal(finding: Outdated, way_out: str) -> UserError:
    return (
        finding.refusal() if finding.is_foreign else UserError(f"{finding}; {way_out}, or {finding.advice}")
    )
