"""Finding the outputs of each stage, with their lineages and the commands that make them again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.images import digests_of
from sbg.cache_schema.lineage import generator_key
from sbg.core.errors import UserError
from sbg.core.weight_files import DETECTOR_KEY, MODEL_KEY, are_intact_weights, read_metadata
from sbg.datasets import SPLITS
from sbg.overlap.rule import could_be_fitted_on, count_fitted_on
from sbg.project.generators import edited_entry, wanted_recipe
from sbg.project.inputs import cache_inputs, scenes_of
from sbg.project.output import Output
from sbg.project.project import Project
from sbg.project.records import (
    default_detector_path,
    detector_owner,
    is_own_cache,
    model_name,
    read_cache_lineage,
    read_detector_lineage,
    read_model_lineage,
)
from sbg.train_bgan.saved import file_name, training_command

if TYPE_CHECKING:
    from sbg.evaluate import Results


def detectors(project: Project) -> Iterator[Output]:
    """Yield the detector, if this project trained it or should train it.

    A detector from elsewhere is not an output. It is refused if it was trained on a test image.
    """
    settings, path = project.settings, project.settings.detector.weights
    if settings.data is None or settings.model.checkpoint or settings.detector.kind == "none" or path is None:
        return
    if (lineage := read_detector_lineage(project, path)) is None:
        # A missing detector is trained only under the default name. Any other may have come from elsewhere.
        is_default = path.resolve() == default_detector_path(settings).resolve()
        if is_default and not path.exists() and settings.detector.kind in ("torchvision", "detectron2"):
            yield Output(str(path), ("train-detector",), None)
    elif lineage.owner == detector_owner(project, path):
        iterations = lineage.settings.get("iterations")
        command = "train-detector", "--force", *(("--iterations", iterations) if iterations else ())
        yield Output(
            str(path),
            command,
            lineage,
            flaw=_describe_test_leak(_count_test_images(project, lineage)),
            options=kept_options(project, lineage),
            is_intact=partial(are_intact_weights, DETECTOR_KEY, path),
        )
    elif count := _count_test_images(project, lineage):
        raise UserError(
            f"{path} was trained on {count:,} images of the test split; "
            "use a detector that was not trained on these images, or remove them from the test split"
        )


def models(project: Project) -> Iterator[Output]:
    settings, path = project.settings, project.settings.model.weights
    if settings.data is None or settings.model.checkpoint:
        return
    is_intact = partial(are_intact_weights, MODEL_KEY, path)
    output = partial(Output, str(path), ("train-sgg", "--force"), is_intact=is_intact)
    if (header := read_metadata(path, MODEL_KEY)) is None or (lineage := read_model_lineage(project)) is None:
        yield (
            output(Lineage(), flaw="it is not a complete model from `sbg train-sgg`")
            if path.exists()
            else output(None)
        )
        return
    if count := _count_test_images(project, lineage):
        from sbg.models import starter  # torchvision is slow to import

        if starter.is_starter(path):
            raise UserError(
                f"{path} is the starter model, which was trained on {count:,} images of the test split; "
                "set model.weights to another file, and train a model of your own"
            )
    yield output(
        lineage,
        flaw=_describe_test_leak(count),
        options=kept_options(project, lineage),
        content=header,
        names=frozenset([*header["classes"][1:], *header["predicates"][1:]]),
        owner=path.parent / lineage.owner if lineage.owner else None,
    )


def caches(project: Project) -> Iterator[Output]:
    """Yield an extracted cache as a whole, with the record that all its splits share.

    A missing cache is not yielded, because `splits` yields its splits as missing.
    """
    cache = project.cache
    if project.settings.data and cache and (lineage := read_cache_lineage(cache.header)):
        test = cache.manifest("test").lineage if "test" in cache.splits() else None
        yield Output(
            cache.location,
            ("extract", "--force", *_cache_option(project)),
            lineage,
            options=kept_options(project, lineage, test),
            names=frozenset([*cache.header.classes[1:], *cache.header.predicates[1:]]),
            read_images=lambda: np.concatenate([digests_of([]), *map(cache.images, cache.splits())]),
            owner=_owner_of_cache(cache),
        )


def splits(project: Project) -> Iterator[Output]:
    cache = project.cache
    if project.settings.data is None or (cache and read_cache_lineage(cache.header) is None):
        return
    shared, owner = (cache.header.lineage, _owner_of_cache(cache)) if cache else (None, None)
    for split in SPLITS:
        command = "extract", "--split", split, "--force", *_cache_option(project)
        output = partial(Output, f"{project.settings.cache}/{split}", command, name=split, owner=owner)
        if cache is None or split not in cache.splits():
            yield output(None, options=kept_options(project, shared))
            continue
        manifest = cache.manifest(split)
        yield output(
            manifest.lineage or Lineage(),
            options=kept_options(project, shared, manifest.lineage),
            content=manifest,
            read_images=partial(cache.images, split),
        )


def generators(project: Project) -> Iterator[Output]:
    """Yield the cache's generators, and the missing generators that `[bgan]` asks for.

    The `name` of a missing generator is its seed.
    """
    settings, cache, seeds = project.settings, project.cache, set()
    for generator, change in project.generators:
        assert cache is not None
        recipe = wanted_recipe(generator, settings.bgan)
        yield Output(
            f"{generator.method} with seed {generator.seed}",
            (*training_command(generator, recipe), *_cache_option(project)),
            generator.lineage if is_own_cache(settings, cache) else Lineage(),
            file_name(generator),
            change or edited_entry(generator, settings),
            content=generator,
        )
        if generator.method == settings.bgan.method:
            seeds.add(generator.seed)
    # If the section has no entry `seed`, a generator with any seed is enough.
    if settings.bgan.seed is not None or not seeds:
        for seed in (seed for seed in settings.bgan.seeds if seed not in seeds):
            yield Output(f"{settings.bgan.method} with seed {seed}", ("train-bgan",), None, str(seed))


def results_on_test(project: Project) -> Iterator[Output]:
    """Yield the results on the test split.

    They count as missing unless they cover all the cache's splits and generators, under the model's present
    name.
    """
    from sbg.evaluate.results import TABLE_FILES, Results  # pandas is slow to import
    from sbg.evaluate.stored_rows import Inputs

    settings, cache, folder = project.settings, project.cache, project.settings.results
    results = None
    if all((folder / name).is_file() for name in TABLE_FILES):
        with suppress(UserError):  # The next `sbg eval` reports damaged results.
            results = Results.load(folder)
    is_complete = (
        cache
        and results
        and results.lineage
        and (results.split, results.model) == ("test", model_name(settings, cache))
        and results.lineage.generators.keys() == set(cache.generator_names())
        and results.lineage.splits.keys() >= set(SPLITS).intersection(cache.splits())
    )
    if not (results and results.lineage and is_complete):
        yield Output(str(folder), ("eval",), None)
        return
    output, inputs = results_output(project, folder, results), Inputs(folder, cache, "test")
    changes = [
        inputs.changed_file(results.lineage),
        *(inputs.why_out_of_date(each.lineage) for each in results.records),
    ]
    yield replace(output, flaw=next(filter(None, (output.flaw, *changes)), None))


def results_output(project: Project, folder: Path, results: "Results") -> Output:
    """Return the `Output` for the `results` that are stored in the project's `folder`."""
    from sbg.evaluate.results import split_folder

    settings, cache, lineage = project.settings, project.cache, results.lineage or Lineage()
    command: tuple[object, ...] = ("eval",) if results.split == "test" else ("eval", "--split", results.split)
    if folder.resolve() != split_folder(settings.results, results.split).resolve():
        command += ("--out", folder)
    edits = (edited_entry(generator, settings) for generator, _ in project.generators)
    # Each row is compared with its own generator, so a changed generator does not end the other rows.
    generators = set(map(generator_key, lineage.generators))
    lineage = lineage.model_copy(
        update={"inputs": {key: lineage.inputs[key] for key in lineage.inputs.keys() - generators}}
    )
    if not (cache and is_own_cache(settings, cache)) and (cache or settings.data is None):
        # An imported cache is scored as it is, so only its splits and generators are compared.
        held = {source.key for source in cache_inputs(project)}
        lineage = Lineage(inputs={key: value for key, value in lineage.inputs.items() if key in held})
    return Output(str(folder), command, lineage, flaw=next(filter(None, edits), None), content=results)


def kept_options(project: Project, *lineages: Lineage | None) -> dict[str, Any]:
    """Return the options that earlier outputs were given, except where their entries were edited since."""
    return {
        entry: lineage.settings[entry]
        for lineage in filter(None, lineages)
        for entry, in_file in lineage.overridden.items()
        if entry in lineage.settings and project.entries.get(entry) == in_file
    }


def _owner_of_cache(cache: Cache) -> Path | None:
    owner = (cache.header.lineage or Lineage()).owner
    return Path(cache.location, owner) if owner else None


def _cache_option(project: Project) -> tuple[str, ...]:
    return ("--cache", project.settings.cache) if "cache" in project.settings.overridden else ()


def _describe_test_leak(count: int) -> str | None:
    return (
        f"this model, or a model that it started from, was trained on {count:,} images of the test split"
        if count
        else None
    )


def _count_test_images(project: Project, lineage: Lineage) -> int:
    """Count the test images that an output was fitted on, outside the present train and val splits."""
    if not (lineage.images and project.data):
        return 0
    summaries = project.data.summary.splits
    compared = np.concatenate([summaries[split].digests for split in ("train", "val")])
    if not could_be_fitted_on(summaries["test"].digests, lineage.fitted_on, compared):
        return 0
    images = [scene.annotated_image() for scene in scenes_of(project.data.dataset, "test")]
    return count_fitted_on(images, lineage.fitted_on, compared)
