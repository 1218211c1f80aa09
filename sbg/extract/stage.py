"""`sbg extract`: run the frozen model once, and keep what stages 2 and 3 need."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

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
    TrainingStatistics,
)
from sbg.cache_schema.part import Array
from sbg.cache_schema.store import Store
from sbg.console import note, progress
from sbg.datasets import SPLITS, Dataset, Scene, check_images, fingerprint, load_dataset
from sbg.devices import World, exact_convolutions, join_world, naming_a_full_gpu
from sbg.errors import UserError
from sbg.extract.plan import USUAL_DETECTIONS, SplitPlan
from sbg.extract.probes import choose_precision, fit_projection, spread
from sbg.extract.recorder import Recorder
from sbg.models import SceneGraphModel, load_model
from sbg.models.detectors.matched import MatchedDetector
from sbg.project import Project, require_current
from sbg.project.check import outdated_cache, refusal
from sbg.project.legacy import has_sampled_digests
from sbg.project.records import cache_lineage, read_cache_lineage, split_lineage
from sbg.settings import Settings

PART_IMAGES = 256
# Below this many images, trying both precisions costs more than the faster one saves.
_MIXED_PRECISION_FROM = 5000


@naming_a_full_gpu("lower extract.batch_size")
def extract(
    settings: Settings,
    splits: Sequence[str] | None = None,
    *,
    part_images: int = PART_IMAGES,
    projection: Projection | None = None,
    force: bool = False,
) -> dict[str, Manifest]:
    """Write `splits` (default: all) of the settings' data set to their cache, and return the manifests.

    Parts that are already committed and whole are kept, so a second call finishes or repairs the first.
    Under torchrun, the processes share the parts that are left.

    Args:
        part_images: the most images in a part, and so the most work that a kill can cost.
        projection: for a new cache, in place of the one that would be fitted.
        force: delete what the cache holds of other weights, data or settings, rather than refuse.
    """
    dataset = load_dataset(settings.require_data())
    names = list(splits or [name for name, scenes in dataset.splits.items() if scenes])
    for name in names:
        if not dataset.splits.get(name):
            raise UserError(
                f"{settings.require_data().path}: split {name} has no images; choose another --split"
            )
    project = Project(settings, dataset)
    require_current(project, "model")
    with join_world() as world, exact_convolutions():
        unlabelled = settings.model_copy(update={"model": settings.model.model_copy(update={"label": None})})
        model = load_model(unlabelled, dataset.classes, dataset.predicates).to(world.device)
        model.detector.store_outputs(settings.frozen_outputs)
        if settings.has_hub_detector and settings.model.task == "sgdet":
            model.hub_detector = MatchedDetector.from_settings(settings.detector, model.classes)
        wanted = _describe(model, dataset, settings)
        reads_pixels = bool(model.detector.strides or model.hub_detector)

        def plan_for(header: Header) -> list[SplitPlan]:
            return [
                SplitPlan(
                    name,
                    dataset.splits[name],
                    header,
                    settings.extract,
                    part_images,
                    _as_recorded(project, name, split_lineage(project, name, reads_pixels)),
                )
                for name in names
            ]

        existing = project.cache
        plans = plan_for(_as_begun(wanted, existing))
        in_the_way = _in_the_way(project, existing, plans, force) if existing else set()
        world.wait_for_all()
        if world.rank == 0:
            if reads_pixels:
                check_images(scene for plan in plans for scene in plan.scenes)
            if existing and None in in_the_way:
                note(f"Replacing {existing.location}.")
                existing.clear()
                existing, plans = None, plan_for(wanted)
            elif existing:
                for split in sorted(filter(None, in_the_way)):
                    note(f"Deleting split {split} of {existing.location}.")
                    existing.delete_split(split)
            _check_room(model, plans, existing, Store(settings.cache))
            if existing is None:
                _create_cache(project, model, wanted, dataset, projection)
        world.wait_for_all()
        cache = Cache(settings.cache)
        cache.require_header(_as_begun(wanted, cache))
        plans = plan_for(cache.header)
        recorder = Recorder(model, cache.header, settings.extract, cache.projection())
        manifests = {plan.name: _write_split(cache, recorder, plan, world) for plan in plans}
        if recorder.overflows:
            note(f"{recorder.overflows:,} batches overflowed in mixed precision, and were done in float32.")
        return manifests


def _describe(model: SceneGraphModel, dataset: Dataset, settings: Settings) -> Header:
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
        fingerprints={"model": model.fingerprint, "data": fingerprint(dataset.splits.get("train", []))}
        | ({"detector": model.hub_detector.fingerprint} if model.hub_detector else {}),
    )


def _as_begun(header: Header, cache: Cache | None) -> Header:
    """`header` with what the making of `cache` has settled."""
    if cache is None:
        return header
    begun = cache.header
    # Version 1 has another digest of the data, which the project's check compares.
    data = {"data": begun.fingerprints.get("data", "")} if begun.format_version == 1 else {}
    settled = {"precision": begun.precision, "format_version": begun.format_version}
    return header.model_copy(update=settled | {"fingerprints": header.fingerprints | data})


def _as_recorded(project: Project, split: str, lineage: Lineage) -> Lineage:
    """The lineage that an earlier release stored for `split`, if nothing has changed; else `lineage`."""
    cache = project.cache
    recorded = cache.manifest(split).lineage if cache and split in cache.splits() else None
    if recorded is None or recorded.settings != lineage.settings or not has_sampled_digests(recorded):
        return lineage
    return lineage if any(recorded.changed_inputs(project.digest)) else recorded


def _in_the_way(project: Project, cache: Cache, plans: list[SplitPlan], force: bool) -> set[str | None]:
    """The splits that must go before `plans` are written, None standing for the whole cache."""
    if read_cache_lineage(cache.header) is None:
        raise UserError(
            f"{cache.location} was imported, and extraction never replaces that; choose another --cache"
        )
    fix = f"choose another --cache, or replace it with {project.command('extract --force')}"
    refusals = {output.split: refusal(project, output) for output in outdated_cache(project, cache)}
    if difference := cache.header.difference(plans[0].header):
        refusals.setdefault(None, UserError(f"{cache.location} was made with {difference}; {fix}"))
    for plan in plans:
        if SplitWriter(cache, plan.name, plan.source).has_other_source():
            made = f"{cache.location}: split {plan.name} was made from other data or settings"
            refusals.setdefault(plan.name, UserError(f"{made}; {fix}"))
    if refusals and not force:
        raise next(iter(refusals.values()))
    if None in refusals and (foreign := set(cache.begun_splits()) - set(SPLITS)):
        raise UserError(
            f"{cache.location}/{min(foreign)} is not sbg's; move it away to let the cache be replaced"
        )
    return set(refusals)


def _check_room(model: SceneGraphModel, plans: list[SplitPlan], cache: Cache | None, store: Store) -> None:
    """Withdraw damaged parts, and refuse a disk that is too small for what is left to write."""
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
        probe = Recorder(model, plans[0].header, plans[0].options, None).objects(spread(plans[0].scenes, 16))
        needed = size(max(len(objects) for *_, objects in probe))
    if free is not None and needed > free:
        smaller = "--keep-best" if model.scored_task == "sgdet" else "--feature-width"
        raise UserError(
            f"{store.location}: this needs about {needed / 1e9:.3g} GB and {free / 1e9:.3g} GB are free; "
            f"free some space, choose another --cache, or shrink it with {smaller}"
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
    tables: dict[str, Array] = {}
    if train:
        statistics = TrainingStatistics(header.num_predicates)
        for scene in train:
            statistics.add(scene.labels, scene.relations)
        tables |= statistics.tables()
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


def _write_split(cache: Cache, recorder: Recorder, plan: SplitPlan, world: World) -> Manifest:
    writer = SplitWriter(cache, plan.name, plan.source, plan.lineage)
    parts = plan.parts()
    committed = writer.committed_parts()
    # Nobody may write before all have seen the same committed parts.
    world.wait_for_all()
    left = [position for position in range(len(parts)) if position not in committed]
    own = left[world.rank :: world.size]

    records = (record for position in own for record in recorder.records(parts[position], plan.coverage))
    records_shown = progress(
        records, f"Extracting {plan.name}", sum(len(parts[position]) for position in own)
    )
    with ThreadPoolExecutor(1) as background:
        written: Future[str] | None = None
        for position in own:
            by_row = dict(islice(records_shown, len(parts[position])))
            if written:
                written.result()
            if writer.is_finished():
                break  # Another command on this split got there first.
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
    return cache.manifest(plan.name)
