"""A results file as outputs for the writer. Only one image's pairs and scores are in memory at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from sbg.cache_schema.header import Task
from sbg.cache_schema.images import AnnotatedImage
from sbg.datasets import Dataset, read_dictionary
from sbg.errors import CacheError
from sbg.importing.numbering import Vocabulary, numbered
from sbg.importing.outputs import Outputs, check_vocabulary_size
from sbg.importing.results_files.ground_truth import ground_truth_from, names_as_sgg_benchmark_reads
from sbg.importing.results_files.layouts import Prediction, ResultsFile, read_results_file
from sbg.importing.results_files.objects import Image, given_rows, infer_task, move_to_true_frame
from sbg.importing.results_files.scores import ScoreReading
from sbg.importing.results_files.visual_info import VISUAL_INFO, apply_visual_info
from sbg.importing.validation import Conventions


def read_results(
    path: Path, dictionary: Path | None, dataset: Dataset | None, split: str, options: dict[str, Any]
) -> Outputs:
    """Read all but the pairs and their scores.

    Args:
        dataset, split: where the ground truth comes from, if the file has none.
        options: the arguments of `CacheWriter` that the user gave.
    """
    declared = {field.name: options[field.name] for field in fields(Conventions) if field.name in options}
    results = read_results_file(path, declared)
    class_names = apply_visual_info(path.with_name(VISUAL_INFO), results)
    given, lost = _given_names(results, dictionary)
    if stated := results.statement:
        options = stated.model_dump(exclude={"classes", "predicates"}) | options
        given = given or Vocabulary(stated.classes, stated.predicates)
    if not (truth := results.ground_truth):
        if dataset is None or given is None:
            raise CacheError(
                f"it has predictions for {len(results.predictions):,} images and no ground truth to score "
                "them against; name the eval_results.pytorch of a run on annotated images, or add "
                "--annotations DATA with the model's --dictionary"
            )
        truth = ground_truth_from(dataset, split, results.predictions, given)
    images = _named(results.predictions, truth)
    notes = move_to_true_frame(images)
    task = (
        stated.task if stated and stated.task == options["task"] else infer_task(images, options.get("task"))
    )
    columns = _count_columns(results.predictions)
    reading = ScoreReading.infer(images, results.conventions, options.get("score_kind"))
    predicates = columns - reading.first_predicate_column
    # The fork may have no column at all for the predicate that it took for the background.
    predicates += bool(given and "predicate" in lost and predicates == len(given.predicates) - 2)
    names = _vocabulary(images, class_names, predicates, given, str(dictionary or path))
    notes += [*reading.notes, *_differences(images, task), *_lost_names(images, names, lost)]
    if results.is_sgg_benchmark and not results.ground_truth:
        notes += _several_predicates(images)

    # The arrays are in sbg's own conventions now. Naming those keeps the checks from asking about them again.
    converted = {
        "box_format": "xyxy" if "box_format" in declared else None,
        "gt_box_format": "xyxy" if "gt_box_format" in declared else None,
        "background": "first" if declared.get("background") == "last" else declared.get("background"),
        "first_class": 1,
        "first_predicate": 1,
        "probabilities": reading.are_probabilities,
    }
    arguments = _Arguments(images, task, reading, predicates, _cut_rows(results, reading))
    settled = names._asdict() | converted | {"task": task, "score_kind": reading.kind}
    return Outputs(len(images), arguments, options | settled, notes, [truth for _, truth in images])


def _given_names(results: ResultsFile, dictionary: Path | None) -> tuple[Vocabulary | None, dict[str, str]]:
    """The names of `dictionary` in the model's order, and those that the model took for the background."""
    if dictionary is None:
        return None, {}
    names = Vocabulary(*read_dictionary(dictionary))
    if results.ground_truth and not results.is_sgg_benchmark:
        return names, {}
    kinds = [kind for kind in ("class", "predicate") if getattr(results.conventions, f"first_{kind}") == 1]
    return names_as_sgg_benchmark_reads(dictionary, names, kinds)


def _named(predictions: Sequence[Prediction], truth: Sequence[AnnotatedImage]) -> list[Image]:
    """Each image gets the shortest kind of id that tells all of them apart."""
    paths = [prediction.file_name for prediction in predictions]
    kinds = (
        [prediction.image_id for prediction in predictions],
        [PurePosixPath(path).stem for path in paths],
        paths,
        list(map(str, range(len(paths)))),
    )
    ids = next(ids for ids in kinds if len(set(ids) - {""}) == len(ids))
    return [
        (prediction, replace(image, image_id=image_id, file_name=prediction.file_name))
        for prediction, image, image_id in zip(predictions, truth, ids, strict=True)
    ]


def _count_columns(predictions: Sequence[Prediction]) -> int:
    widths = {prediction.stored_scores.shape[1] for prediction in predictions if prediction.pair_count}
    if len(widths) != 1:
        raise CacheError(
            "its images differ in their number of predicates" if widths else "none of its images has a pair"
        )
    if (columns := widths.pop()) < 2:
        raise CacheError("its pairs have fewer than two scores each; give the results of a relation model")
    return columns


def _vocabulary(
    images: Sequence[Image],
    class_names: dict[int, str],
    predicates: int,
    given: Vocabulary | None,
    dictionary: str,
) -> Vocabulary:
    """The file's numbers, with all the names that came with it."""
    classes = max(int(each.labels.max(initial=1)) for image in images for each in image)
    check_vocabulary_size(classes, predicates)
    if (last := max(truth.relations[:, 2].max(initial=0) for _, truth in images)) > predicates:
        raise CacheError(
            f"its ground truth has predicate {last}, but it scores only {predicates} and a background; if "
            "it has no column for the background, say --background none"
        )
    own = Vocabulary(numbered(classes, class_names), numbered(predicates))
    if given is None:
        return own
    names = given.merged(own, (dictionary, f"the results or their {VISUAL_INFO}"))
    if classes >= len(given.classes):
        raise CacheError(f"it has class {classes}, but {dictionary} names {len(given.classes) - 1}")
    return names


def _differences(images: Sequence[Image], task: Task) -> Iterator[str]:
    """Where Scene-Graph-Benchmark's evaluator is known to give another figure for these images."""
    related = [(prediction, truth) for prediction, truth in images if len(truth.relations)]
    if empty := sum(not prediction.pair_count for prediction, _ in related):
        yield (
            f"there is no pair in {empty:,} of its images. They count as 0, while the fork leaves them out "
            "of its means."
        )
    if task == "predcls" and (fewer := sum(len(each.boxes) < len(truth.boxes) for each, truth in related)):
        yield (
            f"in {fewer:,} of its images the model was not given every box. sbg finds the right ones, while "
            "the fork's evaluator takes them by position, so their figures may differ a little."
        )


def _lost_names(images: Sequence[Image], names: Vocabulary, lost: dict[str, str]) -> Iterator[str]:
    for kind, name in lost.items():
        number = (names.classes if kind == "class" else names.predicates).index(name)
        columns = (truth.labels if kind == "class" else truth.relations[:, 2] for _, truth in images)
        if count := sum(int((column == number).sum()) for column in columns):
            yield (
                f"the {kind} {name!r} has id 0, which the model took for the background, so the model has "
                f"not learned it. Its {count:,} annotations stay in the ground truth. Number them from 1 "
                "and train again."
            )


def _several_predicates(images: Sequence[Image]) -> Iterator[str]:
    distinct = ({tuple(row) for row in truth.relations.tolist()} for _, truth in images)
    if count := sum(len(rows) - len({row[:2] for row in rows}) for rows in distinct):
        yield (
            f"{count:,} of its relations share their pair with another predicate. sbg counts all of them, "
            "while SGG-Benchmark keeps a random one of each pair, in test too, so the fork prints a higher "
            "recall."
        )


def _cut_rows(results: ResultsFile, reading: ScoreReading) -> set[int]:
    """The images that kept only their best pairs. All of those have the same, largest number of pairs."""
    most = max(prediction.pair_count for prediction in results.predictions)
    return {
        row
        for row, each in enumerate(results.predictions)
        if results.is_sgg_benchmark and reading.are_probabilities
        if each.pair_count == most < len(each.boxes) * (len(each.boxes) - 1)
    }


@dataclass(frozen=True)
class _Arguments:
    """Gives the arguments of `CacheWriter.add` for a row of the file."""

    images: Sequence[Image]
    task: Task
    reading: ScoreReading
    predicates: int
    cut_rows: set[int]

    def __call__(self, row: int) -> dict[str, Any]:
        (prediction, truth), reading = self.images[row], self.reading
        width = self.predicates + reading.first_predicate_column
        scores = reading.scores(prediction) if prediction.pair_count else np.empty((0, width))
        if missing := width - scores.shape[1]:
            scores = np.pad(
                scores, ((0, 0), (0, missing)), constant_values=0 if reading.are_probabilities else -np.inf
            )
        arrays = {"boxes": prediction.boxes, "labels": prediction.labels, "scores": prediction.scores}
        if self.task != "sgdet" and (sources := given_rows(prediction, truth)) is not None:
            arrays["object_sources"] = sources
            if self.task == "predcls":  # As the evaluators do, since resizing has moved the boxes a little.
                arrays |= {"boxes": truth.boxes[sources], "scores": np.ones(len(sources))}
        if self.cut_rows:
            # No pair that was dropped scored above the last one that was kept.
            bound = reading.triplet_scores(prediction, scores).min() if row in self.cut_rows else 0
            arrays["dropped_bounds"] = np.full(self.predicates, bound)
        pairs = prediction.read_pairs()
        # A user may have removed pairs from an exported file.
        if (rows := np.asarray(prediction.cache_rows)).shape == (len(pairs),):
            pairs, scores = pairs[rows.argsort()], scores[rows.argsort()]
        return arrays | truth.record_fields() | {"pairs": pairs, "logits": scores}
