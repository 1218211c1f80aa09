"""Committing an import to a cache. Every check that can refuse the import runs before any commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sbg.cache_schema import Cache, Lineage, Manifest, Part, SplitWriter
from sbg.cache_schema.part import Array
from sbg.cache_schema.split_writer import PART_IMAGES
from sbg.cache_schema.tables import training_tables
from sbg.core.console import progress
from sbg.core.digests import digest, digest_tensors
from sbg.core.errors import CacheError
from sbg.importing.annotations import ImportedAnnotations, record_without_logits
from sbg.importing.plan import Plan, StagedSplit, plan_import


def commit(
    location: Path | str, staged: Sequence[StagedSplit], given: ImportedAnnotations | None
) -> dict[str, Manifest]:
    """Commit the `staged` splits and the `given` annotations. Return the manifest of each written split."""
    cache = Cache.find(location)
    plan = plan_import(cache, staged, given)
    cache = cache or Cache.open_or_create(location, plan.header, {})
    parts = {split.name: _without_dropped(cache, split, plan.dropped[split.name]) for split in staged}
    train = (
        _stage_train(cache, plan, plan.annotations, is_given=given is not None) if plan.annotations else None
    )

    # Train is made unfinished first. Otherwise a killed process could leave train with its old numbers, under
    # a header whose names are in a new order.
    if train:
        cache.withdraw_split("train")
    cache.replace_header(plan.header, staged[0].cache_tables if staged else {})
    manifests = {"train": train.writer.finish(train.parts, "annotated", train.tables)} if train else {}
    return manifests | {split.name: _finish(cache, split, parts[split.name], plan) for split in staged}


@dataclass(frozen=True)
class _StagedTrain:
    writer: SplitWriter
    parts: Sequence[str]
    tables: dict[str, Array]


def _stage_train(
    cache: Cache, plan: Plan, annotations: ImportedAnnotations, is_given: bool
) -> _StagedTrain | None:
    """Store the training images of the annotations, without deleting the parts of an earlier train split.

    Return None if nothing has changed.
    """
    tables = training_tables(plan.header.num_predicates, plan.train) | annotations.tables()
    source = digest(
        [[(image.image_id, image.digest) for image in plan.train], digest_tensors(sorted(tables.items()))]
    )
    lineage = _with_notes(
        Lineage(settings=annotations.settings(), inputs={"annotations": source}), plan, "train"
    )
    writer = SplitWriter(cache, "train", source, lineage)
    # Annotations that are given again are written again, which repairs any damage.
    if not is_given and (stored := cache.manifest("train")).source == source:
        return None if stored.lineage == lineage else _StagedTrain(writer, stored.parts, tables)
    parts: list[str] = []
    for start in progress(range(0, len(plan.train), PART_IMAGES), "Writing train"):
        records = [
            record_without_logits(plan.header, image) for image in plan.train[start : start + PART_IMAGES]
        ]
        parts.append(writer.write(len(parts), Part.join(records)))
    return _StagedTrain(writer, parts, tables)


def _without_dropped(cache: Cache, staged: StagedSplit, dropped: set[int]) -> list[str]:
    """Rewrite the parts that hold a `dropped` image without that image, and return the names of all parts."""
    writer = SplitWriter(cache, staged.name, staged.source)
    parts, start = [], 0
    for position, (name, count) in enumerate(staged.parts.items()):
        kept = [row for row in range(count) if start + row not in dropped]
        if len(kept) == count:
            parts.append(name)
        elif kept:
            parts.append(writer.write(position, cache.read_part(staged.name, name).select(kept)))
        start += count
    return parts


def _finish(cache: Cache, staged: StagedSplit, parts: list[str], plan: Plan) -> Manifest:
    name, tables = staged.name, {}
    if name == "train":
        kept = [image for row, image in enumerate(staged.images) if row not in plan.dropped[name]]
        tables = training_tables(plan.header.num_predicates, kept)
    if staged.seen_triplets is not None:
        tables["seen_triplets"] = staged.seen_triplets
    writer = SplitWriter(cache, name, staged.source, _with_notes(staged.lineage, plan, name))
    manifest = writer.finish(parts, staged.coverage, tables)
    if not staged.source and list(manifest.parts) != parts:
        raise CacheError(
            f"{cache.location}: another writer finished split {name} first, "
            "so these outputs were not stored; run only one writer for each split"
        )
    return manifest


def _with_notes(lineage: Lineage, plan: Plan, split: str) -> Lineage:
    added = {"notes": plan.notes[split], "warnings": plan.warnings[split]}
    lines = {kind: [*planned, *lineage.settings.get(kind, ())] for kind, planned in added.items()}
    return lineage.model_copy(update={"settings": lineage.settings | lines})
