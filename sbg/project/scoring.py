"""`sbg eval`, `table` and `plot` in a project: where the results go, and whether they are up to date."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache as computed_once
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from sbg.cache_schema import Cache
from sbg.cache_schema.bundle import METADATA_KEY
from sbg.cache_schema.images import AnnotatedImage
from sbg.core.errors import UserError
from sbg.corrections import Correction
from sbg.datasets import Scene, read_image
from sbg.evaluate import Results, evaluate
from sbg.evaluate.folder import replaceable_records
from sbg.evaluate.results import split_folder
from sbg.evaluate.stored_rows import Inputs, with_current_rows, with_edits_as_warnings
from sbg.project.check import current_cache, outdated_in, require_current, why_out_of_date
from sbg.project.finding import results_output
from sbg.project.lineages import record
from sbg.project.project import Project
from sbg.project.records import is_own_cache, model_name, read_cache_lineage
from sbg.project.stages import GENERATOR, RESULTS
from sbg.settings import DEFAULT_CONFIG, Settings, load_settings
from sbg.train_bgan.saved import current_generators

if TYPE_CHECKING:
    from sbg.evaluate.figures.plot import Drawing, Plot


def cache_with_current_generators(project: Project) -> Cache:
    """Return the settings' cache, and refuse it if the cache or one of its generators is out of date."""
    cache = current_cache(project)
    for finding in outdated_in(project, GENERATOR):
        raise finding.refusal()
    return cache


def evaluate_project(
    project: Project, split: str, out: Path, methods: Sequence[Correction] = (), **options: Any
) -> Results:
    """Score the settings' cache with all its generators and with `methods`. `options` go to `evaluate`."""
    settings, cache = project.settings, cache_with_current_generators(project)
    corrections, lineage = (
        [*current_generators(cache, project.generators), *methods],
        record(project, RESULTS),
    )
    if "cache" not in settings.overridden:
        made_from = read_cache_lineage(cache.header) if is_own_cache(settings, cache) else None
        lineage = lineage.derived_from(made_from).model_copy(update={"owner": project.owner(out)})
    # The images of any other cache are not the project's.
    if is_own_cache(settings, cache):
        options["find_image"] = _image_finder(project, cache, split)
        options["dataset"] = settings.require_data().name
    model = model_name(settings, cache)
    return evaluate(cache, corrections, split, out, model=model, lineage=lineage, **options)


def require_replaceable_results(project: Project) -> None:
    """Refuse now if the results on test could not be written after the stages that come before them."""
    settings, cache = project.settings, project.cache
    model = model_name(settings, cache) if cache else None
    owner = project.owner(settings.results) if settings.data else None
    replaceable_records(settings.results, "test", True, cache or settings.cache, model, owner)


def plot_examples(project: Project, plot: "Plot", images: Sequence[str]) -> "Drawing":
    """Draw the examples on the project's images, with the boxes from the settings' cache."""
    cache, split = current_cache(project), next(iter(plot.loaded.values())).split
    is_own = is_own_cache(project.settings, cache)
    return plot.examples(cache, images, _image_finder(project, cache, split) if is_own else None)


def _image_finder(project: Project, cache: Cache, split: str) -> Callable[[str], Image.Image | None]:
    """Return a function that loads the image file for an image id of the cache.

    An image is found by its digest, because the data set's ids and file names may have changed since
    extraction.
    """

    @computed_once
    def cached_images() -> dict[str, AnnotatedImage]:
        return {image.image_id: image for image in cache.annotations(split)}

    def find(image_id: str) -> Image.Image | None:
        """Return None for a missing or unusable file, which a project that reads no pixels may have."""
        summary = project.data and project.data.summary
        if not summary or split not in summary.splits or not (paths := summary.splits[split].paths):
            return None
        image, digests = cached_images()[image_id], summary.splits[split].digests
        rows = (digests[:, 0] == image.digest).nonzero()[0].tolist()
        if len(rows) > 1:
            rows = [row for row in rows if digests[row, 1] == image.pixel_digest]
        with suppress(UserError):
            annotation = image.boxes, image.labels, image.relations
            scene = Scene(image_id, image.file_name, *image.size, *annotation, exif=summary.exif)
            return read_image(replace(scene, image_path=Path(paths[rows[0]]))) if rows else None
        return None

    return find


def load_current_results(folders: Sequence[Path]) -> dict[Path, Results]:
    """Load the results in each folder once. The path of a file stands for the file's folder.

    Results that lie where they were written are checked. Rows that are out of date are left out, and the
    results are refused if all their rows are. Results that were moved or copied are a record of an earlier
    state, and are not refused.
    """
    unique = {
        path.resolve(): path for path in (given.parent if given.is_file() else given for given in folders)
    }
    return {folder: _checked(folder, Results.load(folder)) for folder in unique.values()}


def _checked(folder: Path, results: Results) -> Results:
    project, location = _owner(folder, results), (folder.resolve() / (results.cache or "")).resolve()
    is_in_place = (
        results.cache and results.folder_name == folder.resolve().name and (location / METADATA_KEY).is_file()
    )
    cache = Cache(location) if is_in_place else None
    is_usual = project and split_folder(project.settings.results, results.split).resolve() == folder.resolve()
    if not (cache or is_usual):
        return with_edits_as_warnings(results, Inputs(folder, None, results.split))
    if project:
        cache = cache or project.cache
        if project.cache and is_own_cache(project.settings, project.cache):
            require_current(project)
            results = replace(results, model=model_name(project.settings, project.cache))
    results = with_current_rows(results, Inputs(folder, cache, results.split))
    if project:
        output = RESULTS.upgraded(project, results_output(project, folder, results))
        if finding := why_out_of_date(project, RESULTS, output):
            raise finding.refusal()
    return results


def _owner(folder: Path, results: Results) -> Project | None:
    """Return the project that made the results, if it is still there. A project may have no settings file."""
    if results.lineage is None or results.lineage.owner is None:
        return None
    config, defaults = (folder / results.lineage.owner).resolve(), Settings()
    if config.is_file():
        return Project(load_settings(config))
    if config.name != DEFAULT_CONFIG.name:
        return None
    return Project(
        Settings(cache=str(config.with_name(defaults.cache)), results=config.parent / defaults.results)
    )
