"""The ground truth of a results file that has none, from a data set's annotations."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sbg.cache_schema.images import AnnotatedImage
from sbg.datasets import Dataset, Scene
from sbg.datasets.dictionary import read_names_with_id_0
from sbg.datasets.splits import index_by_path
from sbg.errors import CacheError
from sbg.importing.numbering import Vocabulary, renumbered, renumbering
from sbg.importing.results_files.layouts import Prediction
from sbg.importing.results_files.objects import count_found


def names_as_sgg_benchmark_reads(
    dictionary: Path, names: Vocabulary, kinds: Sequence[str]
) -> tuple[Vocabulary, dict[str, str]]:
    """SGG-Benchmark takes id 0 of a COCO-style file for the background, whatever the file calls it.

    Args:
        kinds: `class`, `predicate` or both.

    Returns:
        `names` with each such name moved to the end, where the model has no use for it; and those names by
        their kind.
    """
    lost = {kind: name for kind, name in read_names_with_id_0(dictionary).items() if kind in kinds}
    moved = (
        (*(name for name in own if name != lost[kind]), lost[kind]) if kind in lost else own
        for kind, own in zip(("class", "predicate"), names, strict=True)
    )
    return Vocabulary(*moved), lost


def ground_truth_from(
    dataset: Dataset, split: str, predictions: Sequence[Prediction], names: Vocabulary
) -> list[AnnotatedImage]:
    """Find each image by its path, or else by its position in `split`, and put it in the model's numbers."""
    is_named = all(prediction.file_name for prediction in predictions)
    scenes = _by_path(dataset, predictions) if is_named else dataset.related().splits.get(split, [])
    if len(scenes) != len(predictions):
        raise CacheError(
            f"it names none of its {len(predictions):,} images, and split {split} of the annotations has "
            f"{len(scenes):,}; list them in their order with --splits"
        )
    truth = [scene.annotated_image(with_pixels=False) for scene in scenes]
    classes = renumbering("class", names.classes, dataset.classes)
    predicates = renumbering("predicate", names.predicates, dataset.predicates)
    classes.require(np.concatenate([image.labels for image in truth]))
    predicates.require(np.concatenate([image.relations[:, 2] for image in truth]))
    truth = [renumbered(image, classes, predicates) for image in truth]
    if not is_named:
        in_order, shifted = (
            count_found(list(zip(predictions[shift:], truth, strict=False))) for shift in (0, 1)
        )
        if in_order <= 2 * shifted:
            raise CacheError(
                f"its boxes do not fit split {split} of the annotations image by image; list its images in "
                "their order with --splits"
            )
    for prediction, scene in zip(predictions, scenes, strict=True):
        prediction.file_name = scene.file_name
    return truth


def _by_path(dataset: Dataset, predictions: Sequence[Prediction]) -> list[Scene]:
    scenes = [scene for own in dataset.splits.values() for scene in own]
    index = index_by_path(scenes)
    found = {prediction.file_name: index.find(prediction.file_name) for prediction in predictions}
    if lacking := [path for path, rows in found.items() if not rows]:
        raise CacheError(
            f"the annotations have no relations for {lacking[0]} ({len(lacking):,} in all); give the data "
            "set that the model was tested on"
        )
    uses = Counter(rows[0] for rows in found.values())
    for path, rows in found.items():
        if len(rows) > 1:
            first, second = (scenes[row].file_name for row in rows[:2])
            raise CacheError(
                f"the name {path!r} fits several images of the annotations, such as {first!r} and "
                f"{second!r}; save each prediction with its whole path, or name only the tested images with "
                "--splits"
            )
        if uses[rows[0]] > 1:
            raise CacheError(
                f"the name {scenes[rows[0]].file_name!r} of the annotations fits several of its images, "
                f"such as {path!r}; give the annotations the images' folders too"
            )
    return [scenes[found[prediction.file_name][0]] for prediction in predictions]
