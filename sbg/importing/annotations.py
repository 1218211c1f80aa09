"""`sbg import --annotations`: a train split, with its counts and seen triplets, from a data set alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sbg.cache_schema import Cache, CacheError, Header, Lineage, Manifest, Part, SplitWriter, make_record
from sbg.cache_schema.bundle import digest
from sbg.cache_schema.header import FORMAT_VERSION
from sbg.cache_schema.images import annotation_digest
from sbg.cache_schema.likeness import Match, closest, find_images, has_same_classes
from sbg.cache_schema.part import Annotation, ImageRecord
from sbg.cache_schema.split_writer import PART_IMAGES
from sbg.cache_schema.tables import TrainingStatistics
from sbg.cache_schema.weights import digest_tensors
from sbg.console import note, progress
from sbg.datasets import Dataset, Scene, fingerprint, load_dataset, read_dictionary
from sbg.importing.numbering import Vocabulary, count_votes, numbered, renumbered, renumbering, require_alike
from sbg.settings import DataSettings, load_settings


def read_annotations(data: Path | str, **entries: Any) -> Dataset:
    """The data set at `data`, or that of a settings file. `entries` are those of its section [data]."""
    path = Path(data)
    settings = load_settings(path).require_data() if path.suffix == ".toml" else DataSettings(path=path)
    return load_dataset(DataSettings(**settings.model_dump() | entries))


def annotation_of(scene: Scene) -> Annotation:
    return Annotation((scene.width, scene.height), scene.boxes, scene.labels, scene.relations)


def import_annotations(
    data: Dataset | Path | str, cache: Path | str, *, dictionary: Path | str | None = None
) -> Manifest:
    """Write the training images of `data`, without logits, as split train of `cache`, and name its numbers.

    It replaces a train split that was made so before. No image of the cache's other splits is in it.

    Args:
        dictionary: the names behind the model's numbers, if the cache does not know them.
    """
    dataset = data if isinstance(data, Dataset) else read_annotations(data)
    existing = Cache.find(cache)
    if (
        existing
        and (existing.header.fingerprints or "train" in existing.splits())
        and (not existing.has_annotations_as_train())
    ):
        raise CacheError(
            f"{cache}: its train split comes from the model, which is more than annotations give; keep that, "
            "or choose another --cache"
        )
    splits = [split for split in existing.splits() if split != "train"] if existing else []
    imported = {split: existing.annotations(split) for split in splits if existing}
    theirs = Vocabulary(dataset.classes, dataset.predicates)
    ours = Vocabulary(*read_dictionary(dictionary)) if dictionary else theirs
    if existing and imported:
        held = Vocabulary(existing.header.classes, existing.header.predicates)
        ours = held.merged(ours, (str(cache), str(dictionary))) if dictionary else held

    # What sbg would cut from train for want of a val or a test, the model was trained on.
    places = [
        ("train" if split in dataset.seeded_splits else split, scene)
        for split, scenes in dataset.splits.items()
        for scene in scenes
    ]
    known = [annotation_of(scene) for _, scene in places]
    everything = iter(find_images([image for own in imported.values() for image in own], known))
    matches = {split: [next(everything) for _ in own] for split, own in imported.items()}
    homes = [split for split, _ in places]
    names, known = _in_model_numbers(ours, theirs, imported, matches, known, homes)
    left_out = _imported_rows(dataset, imported, matches, known, homes)
    rows = [row for row, split in enumerate(homes) if split == "train" and row not in left_out]
    if not rows:
        raise CacheError(
            f"{cache}: every training image of the annotations is in {' or '.join(imported)}; give the data "
            "set with its train split"
        )

    facts: dict[str, Any] = names._asdict() | {"format_version": FORMAT_VERSION}
    # The task stands in until results arrive, which annotations alone do not show.
    target = existing or Cache.open_or_create(cache, Header(model="model", task="predcls", **facts), {})
    with target.amending(**facts):
        others = [known[row] for row in sorted(set(range(len(known))) - set(rows))]
        return _write_train(target, [(places[row][1], known[row]) for row in rows], others)


def _in_model_numbers(
    ours: Vocabulary,
    theirs: Vocabulary,
    imported: dict[str, list[Annotation]],
    matches: dict[str, list[list[Match]]],
    known: list[Annotation],
    splits: Sequence[str],
) -> tuple[Vocabulary, list[Annotation]]:
    """The model's names, completed, and the images of the annotations as the model numbers them."""
    if ours.predicates == numbered(len(ours.predicates) - 1) and len(ours.predicates) != len(
        theirs.predicates
    ):
        raise CacheError(
            f"the results have {len(ours.predicates) - 1} predicates and the annotations have "
            f"{len(theirs.predicates) - 1}; give the data set that the model was trained on"
        )
    twins = [
        (image, known[best[0].row], best[0])
        for split, images in imported.items()
        # A few matches in a split that the annotations lack would be chance.
        if 2 * sum(map(bool, matches[split])) >= len(images)
        for image, best in zip(images, map(closest, matches[split]), strict=True)
        if len(best) == 1
    ]
    class_votes, predicate_votes = count_votes(twins)
    classes = renumbering("class", ours.classes, theirs.classes, class_votes)
    predicates = renumbering("predicate", ours.predicates, theirs.predicates, predicate_votes)
    train = [image for image, split in zip(known, splits, strict=True) if split == "train"]
    classes.require("class", theirs.classes, np.unique(np.concatenate([each.labels for each in train])))
    predicates.require(
        "predicate", theirs.predicates, np.unique(np.concatenate([each.relations[:, 2] for each in train]))
    )
    names = Vocabulary(classes.names, predicates.names)
    known = [renumbered(image, classes.numbers, predicates.numbers) for image in known]
    if twins:
        note(f"The numbers of classes and predicates were matched on {len(twins):,} images that both have.")
    elif classes.assumed or predicates.assumed:
        train = [image for image, split in zip(known, splits, strict=True) if split == "train"]
        require_alike([image for own in imported.values() for image in own], train, names)
        note(
            "The annotations lack the imported images. Their triplets fit the annotations' numbering, which "
            "cannot tell two rare names apart; --dictionary can."
        )
    return names, known


def _imported_rows(
    dataset: Dataset,
    imported: dict[str, list[Annotation]],
    matches: dict[str, list[list[Match]]],
    known: list[Annotation],
    splits: Sequence[str],
) -> set[int]:
    """The rows of `known` that are imported images. Refuses an overlap that outlasts leaving them out."""
    rows: dict[str, list[set[int]]] = {}
    for split, images in imported.items():
        rows[split] = [
            {each.row for each in closest([m for m in found if has_same_classes(image, known[m.row], m)])}
            for image, found in zip(images, matches[split], strict=True)
        ]
    tuned = set().union(*rows.get("val", ()))
    for split, own in rows.items():
        in_train = sum({splits[row] for row in found} == {"train"} for found in own)
        if split != "val" and in_train and "test" not in dataset.seeded_splits:
            raise CacheError(
                f"the splits overlap: {in_train:,} of the {len(own):,} images of {split} are training images "
                "of the annotations; if the model was trained on others, list them with --splits"
            )
        if split != "val" and (in_val := sum(bool(found) and found <= tuned for found in own)):
            raise CacheError(
                f"the splits overlap: {in_val:,} of the {len(own):,} images of {split} are also in val, with "
                "the same boxes; keep each image in one split, and delete a split's folder to write it again"
            )
    train = {row for row, split in enumerate(splits) if split == "train"}
    shared = Counter({split: len(train & set().union(*own)) for split, own in rows.items()})
    if +shared:
        listed = " and ".join(f"{count:,} of {split}" for split, count in (+shared).items())
        note(f"Left out of train, as they were imported: {listed}.")
    return set().union(*(found for own in rows.values() for found in own))


def _write_train(cache: Cache, train: list[tuple[Scene, Annotation]], others: list[Annotation]) -> Manifest:
    header = cache.header.model_copy(update={"task": "predcls"})
    statistics = TrainingStatistics(header.num_predicates)
    for _, image in train:
        statistics.add(image.labels, image.relations)
    digests = np.unique(np.array([annotation_digest(*image) for image in others], dtype=np.uint64))
    tables = statistics.tables() | {"other_images": digests}
    source = digest([fingerprint(scene for scene, _ in train), digest_tensors(sorted(tables.items()))])
    writer = SplitWriter(cache, "train", source, Lineage(inputs={"annotations": source}))
    if writer.has_other_source():
        cache.delete_split("train")
    writer.reopen_if_damaged()
    parts: list[str] = []
    for start in progress(range(0, len(train), PART_IMAGES), "Writing train"):
        records = [_record(header, *each) for each in train[start : start + PART_IMAGES]]
        parts.append(writer.write(len(parts), Part.join(records)))
    return writer.finish(parts, "annotated", tables)


def _record(header: Header, scene: Scene, image: Annotation) -> ImageRecord:
    """The related pairs of the boxes that have an area, as `sbg extract --pairs annotated` would keep."""
    visible = scene.visible_rows
    objects = np.full(len(image.boxes), -1)
    objects[visible] = np.arange(len(visible))
    pairs = np.unique(objects[image.relations[:, :2]], axis=0)
    pairs = pairs[(pairs >= 0).all(axis=1) & (pairs[:, 0] != pairs[:, 1])]
    return make_record(
        header,
        **replace(scene, labels=image.labels, relations=image.relations).record_fields(),
        boxes=image.boxes[visible],
        labels=image.labels[visible],
        object_sources=visible,
        pairs=pairs,
        logits=None,
    )
