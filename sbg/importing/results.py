"""`sbg import eval_results.pytorch`: a split from what a fork's test script wrote."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import xxhash

from sbg.cache_schema import Cache, CacheError, Manifest
from sbg.cache_schema.bundle import digest
from sbg.cache_schema.checks import FITTED_SPLITS, are_other_annotated_images
from sbg.cache_schema.header import ScoreKind, Task
from sbg.cache_schema.images import annotation_digest
from sbg.cache_schema.part import Annotation
from sbg.cache_schema.split_writer import check_split_name
from sbg.cache_schema.weights import digest_tensors
from sbg.console import note, progress
from sbg.datasets import Dataset, read_dictionary
from sbg.importing.annotations import annotation_of
from sbg.importing.numbering import Vocabulary, numbered, renumbered, renumbering, require_alike
from sbg.importing.predictions import (
    Image,
    ScoreReading,
    count_found,
    given_rows,
    infer_task,
    move_to_true_frame,
    resized,
    sample,
    triplet_scores,
)
from sbg.importing.results_file import VISUAL_INFO, Prediction, read_results_file
from sbg.importing.writer import CacheWriter
from sbg.limits import MAX_CLASSES, MAX_PREDICATES

# Small, because the whole file is in memory beside a part.
_PART_BYTES = 32 << 20


class _Selection(NamedTuple):
    """The positions in the file that become one split, and what the reader of its table should know."""

    rows: Sequence[int]
    notes: list[str]


def import_results(
    file: Path | str,
    cache: Path | str,
    *,
    split: str,
    task: Task | None = None,
    name: str | None = None,
    dictionary: Path | str | None = None,
    dataset: Dataset | None = None,
    hold_out: int = 0,
    drop_shared: bool = False,
    score_kind: ScoreKind | None = None,
    probabilities: bool | None = None,
    **conventions: Any,
) -> dict[str, Manifest]:
    """Write a results file as `split` of `cache`, and return each split that was written.

    Args:
        task, score_kind, probabilities: by default, as the file shows.
        name: what tables call the model.
        dictionary: a file with the names behind the model's numbers.
        dataset: where the ground truth comes from, if the file has none.
        hold_out: this many images from the file's start become split val instead.
        drop_shared: leave out the images that the cache's val or test has, rather than refuse them.
        conventions: `CacheWriter`'s, to overrule one of its checks.
    """
    check_split_name(split)
    path, existing = Path(file), Cache.find(cache)
    given = Vocabulary(*read_dictionary(dictionary)) if dictionary else None
    if hold_out and split in FITTED_SPLITS:
        raise CacheError(f"--hold-out takes a val split out of a test split, and this is {split}")
    results = read_results_file(path)
    try:
        truth = results.ground_truth or _from_annotations(results.predictions, dataset, split, given)
        images, class_names = list(zip(results.predictions, truth, strict=True)), results.class_names
        del results
        names = _vocabulary(images, class_names, given, str(dictionary))
        move_to_true_frame(images)
        task = infer_task(images, task)
        reading = ScoreReading.infer(images, probabilities, score_kind)
        selections = _select(existing, split, truth, hold_out, drop_shared)
        model = name or (existing.header.model if existing else "model")
        facts: dict[str, Any] = {"model": model, "task": task, "score_kind": reading.kind}
        if existing:
            names = _joined(existing, names, truth, is_named=given is not None)
        source = [_file_digest(path), digest_tensors(("", each) for image in truth for each in image[1:])]
        notes = [f"Split {split}: {line}" for line in (*reading.notes, *_differences(images, task))]
        arguments = _Arguments(images, task, reading, len(names.predicates))
        del images
        manifests = {}
        with _all_or_nothing(cache, set(selections), facts, names):
            for each, (rows, own_notes) in selections.items():
                with CacheWriter(
                    cache,
                    split=each,
                    source=digest([source, list(rows), conventions, probabilities]),
                    notes=[*own_notes, *notes] if each == split else (),
                    part_bytes=_PART_BYTES,
                    probabilities=reading.are_probabilities,
                    **names._asdict() | facts | conventions,
                ) as writer:
                    for row in progress(rows, f"Writing {each}"):
                        writer.add(**arguments.pop(row))
                manifests[each] = writer.close()
    except CacheError as error:
        raise CacheError(f"{path}: {error}") from None
    for line in (f"{path} holds {task} results.", *manifests[split].notes):
        note(line)
    return manifests


def _file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


@contextmanager
def _all_or_nothing(
    location: Path | str, splits: set[str], facts: dict[str, Any], names: Vocabulary
) -> Iterator[None]:
    """Complete the cache's header for a block that writes `splits`, and undo all of it if that is refused."""
    before = Cache.find(location)
    kept, amended = before.begun_splits() if before else [], {}
    if before and not before.header.fingerprints:
        # Annotations show neither the model nor the task.
        amended = names._asdict() | (facts if kept == ["train"] and before.has_annotations_as_train() else {})
    try:
        with before.amending(**amended) if before else nullcontext():
            yield
    except CacheError:
        if cache := Cache.find(location):
            for split in splits - set(kept):
                cache.delete_split(split)
            if not before and not cache.begun_splits():
                cache.clear()
        raise


def _from_annotations(
    predictions: list[Prediction], dataset: Dataset | None, split: str, names: Vocabulary | None
) -> list[Annotation]:
    """The ground truth of a file that has none: by file name, or else by position in the data set's split."""
    if dataset is None or names is None:
        raise CacheError(
            f"it has predictions for {len(predictions):,} images and no ground truth to score them against; "
            "name the eval_results.pytorch of a run on annotated images, or add --annotations DATA with the "
            "model's --dictionary"
        )
    is_named = all(prediction.file_name for prediction in predictions)
    scenes = dataset.splits.get(split, [])
    if is_named:
        # Folders may number their images alike, so the split's own come last and win.
        listed = [*(scene for own in dataset.splits.values() for scene in own), *scenes]
        by_name = {PurePosixPath(scene.file_name).name: scene for scene in listed}
        if lacking := [each.file_name for each in predictions if each.file_name not in by_name]:
            raise CacheError(
                f"the annotations have no relations for {lacking[0]} ({len(lacking):,} in all); give the "
                "data set that the model was tested on"
            )
        scenes = [by_name[prediction.file_name] for prediction in predictions]
    elif len(scenes) != len(predictions):
        raise CacheError(
            f"it names none of its {len(predictions):,} images, and split {split} of the annotations has "
            f"{len(scenes):,}; list them in their order with --splits"
        )
    numbers = []
    for kind, ours, theirs in zip(
        ("class", "predicate"), names, (dataset.classes, dataset.predicates), strict=True
    ):
        used = [scene.labels if kind == "class" else scene.relations[:, 2] for scene in scenes]
        way = renumbering(kind, ours, theirs)
        way.require(kind, theirs, np.unique(np.concatenate(used)))
        numbers.append(way.numbers)
    truth = [renumbered(annotation_of(scene), *numbers) for scene in scenes]
    if not is_named and _found(predictions, truth) <= 2 * _found(predictions[1:], truth[:-1]):
        raise CacheError(
            f"its boxes do not fit split {split} of the annotations image by image; list its images in their "
            "order with --splits"
        )
    for prediction, scene in zip(predictions, scenes, strict=True):
        prediction.file_name = scene.file_name
    return truth


def _found(predictions: Sequence[Prediction], truth: Sequence[Annotation]) -> int:
    return sum(
        max(count_found(boxes, each.labels, own) for boxes in (each.boxes, resized(each, own)))
        for each, own in sample(list(zip(predictions, truth, strict=True)))
    )


def _vocabulary(
    images: Sequence[Image], class_names: dict[int, str], given: Vocabulary | None, dictionary: str
) -> Vocabulary:
    """The file's numbers, with all the names that came with it."""
    widths = {np.shape(prediction.predicate_scores)[1] for prediction, _ in images if len(prediction.pairs)}
    if len(widths) != 1:
        raise CacheError(
            "its images differ in their number of predicates" if widths else "none of its images has a pair"
        )
    classes = max(int(each.labels.max(initial=1)) for image in images for each in image)
    predicates = widths.pop() - 1
    if classes > MAX_CLASSES or not 1 <= predicates <= MAX_PREDICATES:
        raise CacheError(
            f"{classes:,} classes and {predicates:,} predicates are outside the supported 1 to "
            f"{MAX_CLASSES:,} and 1 to {MAX_PREDICATES:,}"
        )
    if (last := max(truth.relations[:, 2].max(initial=0) for _, truth in images)) > predicates:
        raise CacheError(
            f"its ground truth has predicate {last}, but it scores only {predicates} and a background"
        )
    own = Vocabulary(numbered(classes, class_names), numbered(predicates))
    if given is None:
        return own
    names = given.merged(own, (dictionary, f"the results or their {VISUAL_INFO}"))
    if classes >= len(given.classes):
        raise CacheError(f"it has class {classes}, but {dictionary} names {len(given.classes) - 1}")
    return names


def _joined(cache: Cache, names: Vocabulary, truth: list[Annotation], is_named: bool) -> Vocabulary:
    """The names of `cache` and of the file together, once they are seen to number alike."""
    held = Vocabulary(cache.header.classes, cache.header.predicates)
    joined = held.merged(names, (cache.location, "the results"))
    if "train" in cache.splits() and len(joined.classes) > len(held.classes):
        raise CacheError(
            f"it has class {len(joined.classes) - 1}, but {cache.location} has {len(held.classes) - 1}"
        )
    if (
        cache.has_annotations_as_train()
        and not is_named
        and not are_other_annotated_images(cache, truth).all()
    ):
        try:
            require_alike(truth, cache.annotations("train"), joined)
        except CacheError as error:
            raise CacheError(
                f"{error}, or import the results into a new cache before the annotations"
            ) from None
    return joined


def _select(
    cache: Cache | None, split: str, truth: list[Annotation], hold_out: int, drop_shared: bool
) -> dict[str, _Selection]:
    """Which images go to which split, so that none is both tuned on and tested."""
    total, rows = len(truth), list(range(len(truth)))
    if hold_out >= total:
        raise CacheError(f"it has {total:,} images, so --hold-out {hold_out} leaves none to test")
    unpublished = (
        "so it is not the published test set, and its figures compare only with those of these images."
    )
    if hold_out:
        line = f"Split {split} lacks the first {hold_out:,} of its {total:,} images, which are val"
        # An image may be listed twice.
        tested = {annotation_digest(*image) for image in truth[hold_out:]}
        val = [row for row in rows[:hold_out] if annotation_digest(*truth[row]) not in tested]
        return {"val": _Selection(val, []), split: _Selection(rows[hold_out:], [f"{line}, {unpublished}"])}
    others = [
        other
        for other in (cache.splits() if cache else ())
        if "val" in (split, other) and "train" not in (split, other) and other != split
    ]
    held = {key for other in others if cache for key in cache.images(other)[:, 0].tolist()}
    kept = [row for row in rows if not held or annotation_digest(*truth[row]) not in held]
    shared, where = total - len(kept), " or ".join(others)
    if not shared:
        return {split: _Selection(rows, [])}
    if drop_shared and kept:
        line = f"Split {split} lacks the {shared:,} of its {total:,} images that are in {where}"
        return {split: _Selection(kept, [f"{line}." if split == "val" else f"{line}, {unpublished}"])}
    fix = "leave them out with --drop-shared, or " if kept else ""
    raise CacheError(
        f"the splits overlap: {shared:,} of its {total:,} images are also in {where}, as GQA-200's val is in "
        f"its test; {fix}import the test file alone into a new cache, with --hold-out N"
    )


def _differences(images: Sequence[Image], task: Task) -> Iterator[str]:
    """Where Scene-Graph-Benchmark's evaluator is known to give another figure for these images."""
    related = [(prediction, truth) for prediction, truth in images if len(truth.relations)]
    if empty := sum(not len(prediction.pairs) for prediction, _ in related):
        yield (
            f"there is no pair in {empty:,} of its images. They count as 0, while the fork leaves them out "
            "of its means."
        )
    if task == "predcls" and (fewer := sum(len(each.boxes) < len(truth.boxes) for each, truth in related)):
        yield (
            f"in {fewer:,} of its images the model was not given every box. sbg finds the right ones, while "
            "the fork's evaluator takes them by position, so their figures may differ a little."
        )


class _Arguments:
    """Those of `CacheWriter.add` for each image, which is given up once they are taken. `width` is P + 1."""

    def __init__(self, images: Sequence[Image], task: Task, reading: ScoreReading, width: int) -> None:
        self._images, self._task, self._reading, self._width = dict(enumerate(images)), task, reading, width
        most = max(len(prediction.pairs) for prediction, _ in images)
        self._cut_rows = {
            row
            for row, (each, _) in enumerate(images)
            if each.may_be_cut and reading.are_probabilities
            if len(each.pairs) == most < len(each.boxes) * (len(each.boxes) - 1)
        }

    def pop(self, row: int) -> dict[str, Any]:
        (prediction, truth), predicates = self._images.pop(row), self._width - 1
        scores = self._reading.scores(prediction) if len(prediction.pairs) else np.empty((0, self._width))
        arrays = {"boxes": prediction.boxes, "labels": prediction.labels, "scores": prediction.scores}
        if self._task != "sgdet" and (sources := given_rows(prediction, truth)) is not None:
            arrays["object_sources"] = sources
            if self._task == "predcls":  # As the evaluators do, since resizing has moved the boxes a little.
                arrays |= {"boxes": truth.boxes[sources], "scores": np.ones(len(sources))}
        if self._cut_rows:
            # No pair that was dropped scored above the last one that was kept.
            bound = triplet_scores(prediction, scores[:, -predicates:]).min() if row in self._cut_rows else 0
            arrays["dropped_bounds"] = np.full(predicates, bound)
        return arrays | {
            "image_id": PurePosixPath(prediction.file_name).stem or row,
            "file_name": prediction.file_name,
            "size": truth.size,
            "gt_boxes": truth.boxes,
            "gt_labels": truth.labels,
            "gt_relations": truth.relations,
            "pairs": prediction.pairs,
            "logits": scores,
        }
