"""`sbg extract`: run the frozen model once, and keep what stages 2 and 3 need."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np

from sbg.cache_schema import (
    Cache,
    FrequencyTable,
    Header,
    Lineage,
    Manifest,
    Part,
    Projection,
    SplitWriter,
)
from sbg.cache_schema.header import DATASET_KEY
from sbg.cache_schema.store import Store
from sbg.cache_schema.tables import training_tables
from sbg.core.console import note
from sbg.core.devices import World, exact_convolutions, explain_out_of_memory, join_world
from sbg.core.errors import UserError
from sbg.core.loops import long_loop
from sbg.datasets import SPLITS, Dataset, Scene, check_images
from sbg.extract.plan import USUAL_DETECTIONS, SplitPlan
from sbg.extract.probes import choose_precision, evenly_spaced, fit_projection
from sbg.extract.recorder import Recorder
from sbg.models import SceneGraphModel, load_model
from sbg.models.detectors.matched import MatchedDetector
from sbg.project.check import require_current
from sbg.project.data import DataSummary
from sbg.project.decisions import kept_cache, splits_to_delete
from sbg.project.lineages import cache_lineage, record
from sbg.project.project import Project
from sbg.project.stages import MODEL, SPLIT
from sbg.settings import Settings

PART_IMAGES = 256
# Below this many images, mixed precision saves too little time to be worth its rounding.
_MIXED_PRECISION_FROM = 5000


@explain_out_of_memory("lower extract.batch_size")
def extract(
    settings: Settings,
    splits: Sequence[str] | None = None,
    *,
    part_images: int = PART_IMAGES,
    projection: Projection | None = None,
    force: bool = False,
) -> dict[str, Manifest]:
    """Run the frozen model on splits of the data set, and write its outputs to the cache.

    This is the function behind `sbg extract`. Parts that are already committed and undamaged are kept, so a
    second call finishes or repairs the work of the first. Under torchrun, the processes share the remaining
    parts.

    Args:
        settings: the project's settings, as `sbg.load_settings` returns them. They name the data set, the
            model and the cache, and their section `[extract]` holds the options of the extraction.
        splits: the names of the splits to extract. The default is train, val and test.
        part_images: the largest number of images in a part. If the process is killed, only the work on parts
            that are not yet committed is lost.
        projection: the projection of the union features for a new cache. By default, a projection is fitted
            on training images.
        force: whether to delete the splits, or the whole cache, that were made from other weights, data or
            settings. Without it, such a cache is refused. The cache of another project or data set is never
            deleted.

    Returns:
        The manifest of each requested split, by the name of the split.

    Raises:
        UserError: if a split has no images, the model is out of date, the cache was imported, the cache is
            out of date and `force` is False, the disk has too little space, or the GPU runs out of memory.
        CacheError: if the cache cannot be read or written, or the model's outputs hold a NaN or a value that
            is too large to store.
    """
    project, names = Project(settings), list(splits or SPLITS)
    data = project.require_data()
    if unknown := [name for name in names if name not in data.summary.splits]:
        raise UserError(
            f"{settings.require_data().path}: split {unknown[0]} has no images; choose another --split"
        )
    require_current(project, MODEL)
    with join_world() as world, exact_convolutions():
        model = _load_model(settings, data.summary, world)
        new_header = header = _make_header(model, data.summary, settings)
        difference = None
        if project.cache:
            header = _with_cache_settings(new_header, project.cache)
            difference = project.cache.header.difference(header)
        kept = kept_cache(project, names, difference, force)
        if kept.cache and kept.whole == names and not kept.outdated:
            return {name: kept.cache.manifest(name) for name in names}
        is_replaced = project.cache is not None and kept.cache is None
        dataset, project = data.dataset.related(), project.refreshed()
        plans = [
            SplitPlan(
                name,
                dataset.splits[name],
                header if kept.cache else new_header,
                settings.extract,
                part_images,
                record(project, SPLIT, name).derived_from(
                    Lineage(settings={DATASET_KEY: settings.require_data().name} | _notes(dataset, name))
                ),
            )
            for name in names
            if name not in kept.whole
        ]
        deleted = splits_to_delete(project, kept, {plan.name: plan.source for plan in plans}, force)
        world.wait_for_all()
        if world.rank == 0:
            if model.detector.strides or model.hub_detector:
                check_images(scene for plan in plans for scene in plan.scenes)
            found = Cache.find(settings.cache)
            if found and (is_replaced or found.is_unfinished_import()):
                _clear(found)
            for split in deleted:
                note(f"Deleting split {split} of {settings.cache}.")
                Cache(settings.cache).delete_split(split)
            _check_room(model, plans, kept.cache, Store(settings.cache))
            if kept.cache is None:
                _create_cache(project, model, new_header, dataset, projection)
        world.wait_for_all()
        cache = Cache(settings.cache)
        cache.require_header(_with_cache_settings(new_header, cache))
        recorder = Recorder(model, cache.header, settings.extract, cache.projection())
        for plan in plans:
            _write_split(cache, recorder, plan, world)
        if recorder.overflows:
            note(
                f"{recorder.overflows:,} batches overflowed in mixed precision and were run again in float32."
            )
        return {name: cache.manifest(name) for name in names}


def _notes(dataset: Dataset, split: str) -> dict[str, Any]:
    return {"notes": list(dataset.test_notes)} if split == "test" and dataset.test_notes else {}


def _load_model(settings: Settings, data: DataSummary, world: World) -> SceneGraphModel:
    unlabelled = settings.model_copy(update={"model": settings.model.model_copy(update={"label": None})})
    model = load_model(unlabelled, data.classes, data.predicates).to(world.device)
    model.detector.store_outputs(settings.frozen_outputs)
    if settings.has_hub_detector and settings.model.task == "sgdet":
        model.hub_detector = MatchedDetector.from_settings(settings.detector, model.classes)
    return model


def _make_header(model: SceneGraphModel, data: DataSummary, settings: Settings) -> Header:
    options = settings.extract
    full_width = model.feature_width(options.features)
    return Header(
        model=settings.model.label or model.name,
        default_name=model.name,
        task=model.scored_task,
        classes=model.classes,
        predicates=model.predicates,
        feature_width=full_width
        if options.feature_width == "full"
        else min(full_width, options.feature_width),
        feature_source=options.features,
        fingerprints={"model": model.fingerprint, "data": data.splits["train"].ground_truth}
        | ({"detector": model.hub_detector.fingerprint} if model.hub_detector else {}),
    )


def _with_cache_settings(header: Header, cache: Cache) -> Header:
    """Copy the precision, the format version and the digest of the data from the existing cache.

    Releases of sbg have computed the digest of the data in different ways. So the data is compared through
    the cache's lineage, and not through the header.
    """
    cached = cache.header
    fingerprints = header.fingerprints | {"data": cached.fingerprints.get("data", "")}
    return header.model_copy(
        update={
            "precision": cached.precision,
            "format_version": cached.format_version,
            "fingerprints": fingerprints,
        }
    )


def _clear(cache: Cache) -> None:
    if foreign := cache.other_files(cache.begun_splits() if cache.is_unfinished_import() else SPLITS):
        raise UserError(
            f"{cache.location}/{min(foreign)} is not sbg's own output; "
            "move it out of the cache, so that the cache can be replaced"
        )
    note(f"Replacing {cache.location}.")
    cache.clear()


def _check_room(model: SceneGraphModel, plans: list[SplitPlan], cache: Cache | None, store: Store) -> None:
    """Mark damaged parts as uncommitted, and refuse a disk that is too small for the remaining parts."""
    left: list[tuple[SplitPlan, Scene]] = []
    for plan in plans:
        committed: dict[int, str] = {}
        if cache:
            writer = SplitWriter(cache, plan.name, plan.source)
            writer.reopen_if_damaged()
            committed = writer.committed_parts()
        left += [
            (plan, scene)
            for position, part in enumerate(plan.parts())
            if position not in committed
            for scene in part
        ]

    def size(detections: int) -> int:
        return sum(plan.image_bytes(scene, detections) for plan, scene in left)

    free, needed = store.free_bytes(), size(USUAL_DETECTIONS)
    if free is not None and needed > free and model.scored_task == "sgdet":
        probe = Recorder(model, plans[0].header, plans[0].options, None).objects(
            evenly_spaced(plans[0].scenes, 16)
        )
        needed = size(max(len(objects) for *_, objects in probe))
    if free is not None and needed > free:
        smaller = "--keep-best" if model.scored_task == "sgdet" else "--feature-width"
        raise UserError(
            f"{store.location}: the extraction needs about {needed / 1e9:.3g} GB, "
            f"but only {free / 1e9:.3g} GB are free; "
            f"free some space, choose another --cache, or make the cache smaller with {smaller}"
        )


def _create_cache(
    project: Project,
    model: SceneGraphModel,
    header: Header,
    dataset: Dataset,
    projection: Projection | None,
) -> None:
    settings = project.settings
    train, val = dataset.splits.get("train", []), dataset.splits.get("val", [])
    annotated = (scene.annotated_image() for scene in train)
    tables = training_tables(header.num_predicates, annotated) if train else {}
    if (frequencies := model.frequency_table()) is not None:
        tables |= FrequencyTable(*(tensor.detach().cpu().numpy() for tensor in frequencies)).tables()
    if model.label_frequencies is not None:
        tables["label_frequencies"] = np.array(model.label_frequencies, dtype=np.float32)
    full_width = model.feature_width(header.feature_source)
    if header.feature_width < full_width:
        if projection is None:
            projection = (
                fit_projection(model, header, settings.extract, train)
                if train
                else Projection.random(full_width, header.feature_width)
            )
        tables |= projection.tables()
    is_long_job = model.detector.strides and sum(map(len, dataset.splits.values())) >= _MIXED_PRECISION_FROM
    if model.device.type == "cuda" and is_long_job and val and settings.extract.mixed_precision:
        header = header.model_copy(
            update={"precision": choose_precision(model, header, settings.extract, val)}
        )
    lineage = cache_lineage(project, model.task, header.precision == "mixed")
    Cache.open_or_create(settings.cache, header.model_copy(update={"lineage": lineage}), tables)


def _write_split(cache: Cache, recorder: Recorder, plan: SplitPlan, world: World) -> None:
    writer = SplitWriter(cache, plan.name, plan.source, plan.lineage)
    parts = plan.parts()
    committed = writer.committed_parts()
    # No process may write before all processes have seen the same committed parts.
    world.wait_for_all()
    remaining = [position for position in range(len(parts)) if position not in committed]
    assigned = remaining[world.rank :: world.size]

    records = (
        indexed_record
        for position in assigned
        for indexed_record in recorder.records(parts[position], plan.coverage)
    )
    records_shown = long_loop(
        records, f"Extracting {plan.name}", sum(len(parts[position]) for position in assigned)
    )
    with ThreadPoolExecutor(1) as background:
        written: Future[str] | None = None
        for position in assigned:
            by_row = dict(islice(records_shown, len(parts[position])))
            if written:
                written.result()
            if writer.is_finished():
                break  # Another command has finished this split.
            pixel_digests = [scene.pixel_digest for scene in parts[position]]
            written = background.submit(
                writer.write, position, Part.join([by_row.pop(row) for row in sorted(by_row)]), pixel_digests
            )
        if written:
            written.result()
    records_shown.close()
    world.wait_for_all()
    if world.rank == 0:
        committed = writer.committed_parts()
        writer.finish([committed[position] for position in range(len(parts))], plan.coverage)
    world.wait_for_all()
