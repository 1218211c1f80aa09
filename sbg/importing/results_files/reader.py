"""Turning a results file into `Outputs`. Only one image's pairs and scores are in memory at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from sbg.cache_schema.header import Task, Vocabulary
from sbg.cache_schema.images import AnnotatedImage
from sbg.core.errors import CacheError
from sbg.datasets import Dataset, read_dictionary
from sbg.importing.id_gaps import in_model_order
from sbg.importing.numbering import merged_names, numbered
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
    """Read a results file, except for the pairs and their scores, which are read later image by image.

    Args:
        dataset, split: where the ground truth comes from, if the file has none.
        options: the arguments of `CacheWriter` that the user gave.
    """
    declared = {field.name: options[field.name] for field in fields(Conventions) if field.name in options}
    results = read_results_file(path, declared)
    class_names = apply_visual_info(path.with_name(VISUAL_INFO), results)
    given, id_0_names = _given_names(results, dictionary)
    if given and dictionary:
        given = _with_gaps(given, dictionary, results, dataset)
    if exported := results.export_metadata:
        options = exported.model_dump(exclude={"classes", "predicates"}) | options
        given = given or Vocabulary(exported.classes, exported.predicates)
    if not (truth := results.ground_truth):
        if dataset is None or given is None:
            raise CacheError(
                f"the file has predictions for {len(results.predictions):,} images and no ground truth; "
                "give the eval_results.pytorch of a run on annotated images, "
                "or add --annotations DATA and the model's --dictionary (a file of class and predicate names)"
            )
        truth = ground_truth_from(dataset, split, results.predictions, given)
    images = _with_ids(results.predictions, truth)
    notes = move_to_true_frame(images)
    task = (
        exported.task
        if exported and exported.task == options["task"]
        else infer_task(images, options.get("task"))
    )
    columns = _count_columns(results.predictions)
    reading = ScoreReading.infer(images, results.conventions, options.get("score_kind"))
    predicates = columns - reading.first_predicate_column
    # The fork may have no column at all for the predicate that it took for the background.
    predicates += bool(given and "predicate" in id_0_names and predicates == len(given.predicates) - 2)
    names = _vocabulary(images, class_names, predicates, given, str(dictionary or path))
    notes += [*reading.notes, *_evaluator_notes(images, task), *_id_0_notes(images, names, id_0_names)]
    if dataset and split == "test" and not results.ground_truth:
        notes += dataset.test_notes
    if results.is_sgg_benchmark and not results.ground_truth:
        notes += _shared_pair_notes(images)

    # The arrays have been converted to sbg's conventions. Declaring those conventions stops the writer's
    # checks from asking for options that the user has already given.
    converted = {
        "box_format": "xyxy" if "box_format" in declared else None,
        "gt_box_format": "xyxy" if "gt_box_format" in declared else None,
        "background": "first" if declared.get("background") == "last" else declared.get("background"),
        "first_class": 1,
        "first_predicate": 1,
        "probabilities": reading.are_probabilities,
    }
    arguments = _Arguments(images, task, reading, predicates, _truncated_images(results, reading))
    settled = names._asdict() | converted | {"task": task, "score_kind": reading.kind}
    return Outputs(len(images), arguments, options | settled, notes, [truth for _, truth in images])


def _given_names(results: ResultsFile, dictionary: Path | None) -> tuple[Vocabulary | None, dict[str, str]]:
    """Return the names of `dictionary` in the model's order, and any that the model took for background."""
    if dictionary is None:
        return None, {}
    names = read_dictionary(dictionary)
    if results.ground_truth and not results.is_sgg_benchmark:
        return names, {}
    kinds = [kind for kind in ("class", "predicate") if getattr(results.conventions, f"first_{kind}") == 1]
    return names_as_sgg_benchmark_reads(dictionary, names, kinds)


def _with_gaps(
    names: Vocabulary, dictionary: Path, results: ResultsFile, dataset: Dataset | None
) -> Vocabulary:
    labels = np.concatenate([each.labels for each in (*results.predictions, *(results.ground_truth or ()))])
    predicates = _count_columns(results.predictions) - (results.conventions.background != "none")
    firsts = results.conventions.first_class, results.conventions.first_predicate
    return in_model_order(dictionary, names, set(labels.tolist()) - {0}, predicates, firsts, dataset)


def _with_ids(predictions: Sequence[Prediction], truth: Sequence[AnnotatedImage]) -> list[Image]:
    """Pair each prediction with its ground truth, and use the shortest kind of id that is unique."""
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
            "the images of the file differ in their number of predicate scores for each pair; "
            "give the results file of one relation model"
            if widths
            else "no image of the file has a pair; give the results file of a relation model"
        )
    if (columns := widths.pop()) < 2:
        raise CacheError(
            "each pair in the file has fewer than two scores, but sbg needs one score for each predicate; "
            "give the results file of a relation model"
        )
    return columns


def _vocabulary(
    images: Sequence[Image],
    class_names: dict[int, str],
    predicates: int,
    given: Vocabulary | None,
    dictionary: str,
) -> Vocabulary:
    """Return the file's classes and predicates, with the names that are known and numbers for the rest."""
    classes = max(int(objects.labels.max(initial=1)) for image in images for objects in image)
    check_vocabulary_size(classes, predicates)
    if (last := max(truth.relations[:, 2].max(initial=0) for _, truth in images)) > predicates:
        raise CacheError(
            f"the ground truth has predicate {last}, "
            f"but the file has scores for only {predicates} predicates and a background; "
            "if the scores have no background column, say --background none"
        )
    from_file = Vocabulary(numbered(classes, class_names), numbered(predicates))
    if given is None:
        return from_file
    names = merged_names(given, from_file, (dictionary, f"the results file or its {VISUAL_INFO}"))
    if classes >= len(given.classes):
        raise CacheError(
            f"the file uses class number {classes}, "
            f"but {dictionary} names only {len(given.classes) - 1} classes; "
            "use --dictionary FILE to give the class and predicate names that the model was trained with"
        )
    return names


def _evaluator_notes(images: Sequence[Image], task: Task) -> Iterator[str]:
    """Yield a note for each known reason why Scene-Graph-Benchmark's evaluator gives other figures."""
    related = [(prediction, truth) for prediction, truth in images if len(truth.relations)]
    if empty := sum(not prediction.pair_count for prediction, _ in related):
        yield (
            f"the model gave no pair in {empty:,} of the images. These images have a recall of 0 in sbg, "
            "while Scene-Graph-Benchmark leaves them out of its means."
        )
    if task == "predcls" and (
        fewer := sum(len(prediction.boxes) < len(truth.boxes) for prediction, truth in related)
    ):
        yield (
            f"in {fewer:,} of the images, the model was not given every box. "
            "sbg matches each object to the right box, while Scene-Graph-Benchmark matches them by position, "
            "so the figures may differ a little."
        )


def _id_0_notes(images: Sequence[Image], names: Vocabulary, id_0_names: dict[str, str]) -> Iterator[str]:
    for kind, name in id_0_names.items():
        number = (names.classes if kind == "class" else names.predicates).index(name)
        columns = (truth.labels if kind == "class" else truth.relations[:, 2] for _, truth in images)
        if count := sum(int((column == number).sum()) for column in columns):
            yield (
                f"the {kind} {name!r} has id 0, which the model took for the background, "
                f"so the model has not learned this {kind}. "
                f"Its {count:,} annotations stay in the ground truth. "
                "To fix this, number the ids from 1 and train the model again."
            )


def _shared_pair_notes(images: Sequence[Image]) -> Iterator[str]:
    distinct = ({tuple(row) for row in truth.relations.tolist()} for _, truth in images)
    if count := sum(len(rows) - len({row[:2] for row in rows}) for rows in distinct):
        yield (
            f"{count:,} annotated relations share their pair with a relation of another predicate. "
            "sbg counts all relations, while SGG-Benchmark keeps a random one for each pair, even in test. "
            "So SGG-Benchmark prints a higher recall."
        )


def _truncated_images(results: ResultsFile, reading: ScoreReading) -> set[int]:
    """Return the indices of the images that kept only their best pairs.

    All such images have the same number of pairs, which is the largest number in the file.
    """
    most = max(prediction.pair_count for prediction in results.predictions)
    return {
        row
        for row, prediction in enumerate(results.predictions)
        if results.is_sgg_benchmark and reading.are_probabilities
        if prediction.pair_count == most < len(prediction.boxes) * (len(prediction.boxes) - 1)
    }


@dataclass(frozen=True)
class _Arguments:
    """A function that returns the arguments of `CacheWriter.add` for the image at an index of the file."""

    images: Sequence[Image]
    task: Task
    reading: ScoreReading
    predicates: int
    truncated_images: set[int]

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
            # Resizing has moved the boxes a little, so the forks' evaluators use the ground truth too.
            if self.task == "predcls":
                arrays |= {"boxes": truth.boxes[sources], "scores": np.ones(len(sources))}
        if self.truncated_images:
            # No pair that was dropped scored above the last one that was kept.
            bound = reading.triplet_scores(prediction, scores).min() if row in self.truncated_images else 0
            arrays["dropped_bounds"] = np.full(self.predicates, bound)
        pairs = prediction.read_pairs()
        # A user may have removed pairs from an exported file.
        if (rows := np.asarray(prediction.cache_rows)).shape == (len(pairs),):
            pairs, scores = pairs[rows.argsort()], scores[rows.argsort()]
        return arrays | truth.record_fields() | {"pairs": pairs, "logits": scores}
