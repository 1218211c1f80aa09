"""`sbg extract`: run the frozen model once, and keep what stages 2 and 3 need."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch

from sbg.cache_schema import (
    Cache,
    FrequencyTable,
    Header,
    Manifest,
    Part,
    Projection,
    SplitWriter,
    TrainingStatistics,
)
from sbg.cache_schema.bundle import digest
from sbg.cache_schema.part import Array
from sbg.cache_schema.store import Store
from sbg.console import progress
from sbg.datasets import Dataset, Scene, check_pictures, fingerprint, load_dataset
from sbg.devices import World, join_world
from sbg.errors import UserError
from sbg.extract.plan import USUAL_DETECTIONS, SplitPlan
from sbg.extract.probes import choose_precision, fit_projection, spread
from sbg.extract.recorder import Recorder
from sbg.models import SceneGraphModel, load_model
from sbg.settings import ExtractSettings, Settings

PART_IMAGES = 256
# Below this many images, trying both precisions costs more than the faster one saves.
_MIXED_PRECISION_FROM = 5000


def extract(
    settings: Settings,
    splits: Sequence[str] | None = None,
    *,
    part_images: int = PART_IMAGES,
    projection: Projection | None = None,
) -> dict[str, Manifest]:
    """Write `splits` (default: all) of the settings' data set to their cache, and return the manifests.

    Parts that are already committed and whole are kept, so a second call finishes or repairs the first.
    Under torchrun, the processes share the parts that are left.

    Args:
        part_images: the most images in a part, and so the most work that a kill can cost.
        projection: for a new cache, in place of the one that would be fitted.
    """
    dataset = load_dataset(settings.require_data())
    names = list(splits or [name for name, scenes in dataset.splits.items() if scenes])
    for name in names:
        if not dataset.splits.get(name):
            raise UserError(
                f"{settings.require_data().path}: split {name} has no images; choose another --split"
            )
    with (
        join_world() as world,
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        model = load_model(settings, dataset.classes, dataset.predicates).to(world.device)
        header = _describe(model, dataset, settings.extract)
        existing = Cache.find(settings.cache)
        if existing:
            header = header.model_copy(update={"precision": existing.header.precision})
            existing.require_header(header)
        plans = [
            SplitPlan(name, dataset.splits[name], header, settings.extract, part_images) for name in names
        ]
        if world.rank == 0:
            _check_inputs(model, plans, existing, Store(settings.cache))
            if existing is None:
                _create_cache(settings, model, header, dataset, projection)
        world.wait_for_all()
        cache = Cache(settings.cache)
        cache.require_header(header.model_copy(update={"precision": cache.header.precision}))
        recorder = Recorder(model, cache.header, settings.extract, cache.projection())
        return {plan.name: _write_split(cache, recorder, plan, world) for plan in plans}


def _describe(model: SceneGraphModel, dataset: Dataset, options: ExtractSettings) -> Header:
    full_width = model.feature_width(options.features)
    annotations = {name: fingerprint(scenes) for name, scenes in dataset.splits.items()}
    return Header(
        model=model.name,
        task=model.task,
        classes=model.classes,
        predicates=model.predicates,
        feature_width=full_width
        if options.feature_width == "full"
        else min(full_width, options.feature_width),
        feature_source=options.features,
        fingerprints={"model": model.fingerprint, "data": digest(annotations)},
    )


def _check_inputs(model: SceneGraphModel, plans: list[SplitPlan], cache: Cache | None, store: Store) -> None:
    """Refuse bad pictures and a disk that is too small, before anything is written."""
    left: list[tuple[SplitPlan, Scene]] = []
    for plan in plans:
        if model.detector.strides:
            check_pictures(plan.scenes)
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
    if free is not None and needed > free and model.task == "sgdet":
        probe = Recorder(model, plans[0].header, plans[0].options, None).objects(spread(plans[0].scenes, 16))
        needed = size(max(len(objects) for *_, objects in probe))
    if free is not None and needed > free:
        smaller = "--keep-best" if model.task == "sgdet" else "--feature-width"
        raise UserError(
            f"{store.location}: this needs about {needed / 1e9:.3g} GB and {free / 1e9:.3g} GB are free; "
            f"free some space, choose another --cache, or shrink it with {smaller}"
        )


def _create_cache(
    settings: Settings,
    model: SceneGraphModel,
    header: Header,
    dataset: Dataset,
    projection: Projection | None,
) -> None:
    train, val = dataset.splits.get("train", []), dataset.splits.get("val", [])
    tables: dict[str, Array] = {}
    if train:
        statistics = TrainingStatistics(header.num_predicates)
        for scene in train:
            statistics.add(scene.labels, scene.relations)
        tables |= statistics.tables()
    if (frequencies := model.frequency_table()) is not None:
        tables |= FrequencyTable(*(tensor.detach().cpu().numpy() for tensor in frequencies)).tables()
    full_width = model.feature_width(header.feature_source)
    if header.feature_width < full_width:
        if projection is None:
            projection = (
                fit_projection(model, header, train)
                if train
                else Projection.random(full_width, header.feature_width)
            )
        tables |= projection.tables()
    is_long_job = model.detector.strides and sum(map(len, dataset.splits.values())) >= _MIXED_PRECISION_FROM
    if model.device.type == "cuda" and is_long_job and val and settings.extract.mixed_precision:
        header = header.model_copy(update={"precision": choose_precision(model, header, val)})
    Cache.open_or_create(settings.cache, header, tables)


def _write_split(cache: Cache, recorder: Recorder, plan: SplitPlan, world: World) -> Manifest:
    writer = SplitWriter(cache, plan.name, plan.source)
    parts = plan.parts()
    committed = writer.committed_parts()
    # Nobody may write before all have seen the same committed parts.
    world.wait_for_all()
    share = [position for position in range(len(parts)) if position not in committed][
        world.rank :: world.size
    ]

    records = (record for position in share for record in recorder.records(parts[position], plan.coverage))
    records_shown = progress(
        records, f"Extracting {plan.name}", sum(len(parts[position]) for position in share)
    )
    with ThreadPoolExecutor(1) as background:
        written: Future[str] | None = None
        for position in share:
            by_row = dict(islice(records_shown, len(parts[position])))
            if written:
                written.result()
            if writer.is_finished():
                break  # Another command on this split got there first.
            written = background.submit(
                writer.write, position, Part.join([by_row.pop(row) for row in sorted(by_row)])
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
