"""Taking the ground truth from a data set's annotations, for a results file that has none."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sbg.cache_schema.header import Vocabulary
from sbg.cache_schema.images import AnnotatedImage
from sbg.core.errors import CacheError
from sbg.datasets import Dataset, Scene
from sbg.datasets.dictionary import read_ids
from sbg.datasets.splits import index_by_path
from sbg.importing.numbering import renumbered, renumbering
from sbg.importing.results_files.layouts import Prediction
from sbg.importing.results_files.objects import count_found


def names_as_sgg_benchmark_reads(
    dictionary: Path, names: Vocabulary, kinds: Sequence[str]
) -> tuple[Vocabulary, dict[str, str]]:
    """Reorder `names` to match the way in which SGG-Benchmark reads a COCO-style dictionary.

    SGG-Benchmark treats id 0 as the background, whatever name the file gives that id.

    Args:
        kinds: the kinds of name to reorder: `class`, `predicate` or both.

    Returns:
        The names, with each name of id 0 moved to the end, where the model does not use it. The second value
            holds the moved names, by their kind.
    """
    id_0_names = {
        kind: ids[0]
        for kind, ids in zip(("class", "predicate"), read_ids(dictionary), strict=True)
        if kind in kinds and 0 in ids
    }
    moved = (
        (*(name for name in listed if name != id_0_names[kind]), id_0_names[kind])
        if kind in id_0_names
        else listed
        for kind, listed in zip(("class", "predicate"), names, strict=True)
    )
    return Vocabulary(*moved), id_0_names


def ground_truth_from(
    dataset: Dataset, split: str, predictions: Sequence[Prediction], names: Vocabulary
) -> list[AnnotatedImage]:
    """Return the ground truth of each prediction, in the model's numbers.

    Images are found by their paths if every prediction has one, and otherwise by their positions in `split`.
    """
    is_named = all(prediction.file_name for prediction in predictions)
    scenes = _by_path(dataset, predictions) if is_named else dataset.related().splits.get(split, [])
    if len(scenes) != len(predictions):
        raise CacheError(
            "the file does not give the path of every image, so sbg must match the images by their order. "
            f"The file has {len(predictions):,} images, "
            f"but split {split} of the annotations has {len(scenes):,} images; "
            "give --splits a file that lists the tested images in the order of the predictions"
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
                f"the predicted boxes do not fit split {split} of the annotations image by image, "
                "so the file seems to hold other images, or the same images in another order; "
                "give --splits a file that lists the tested images in the order of the predictions"
            )
    for prediction, scene in zip(predictions, scenes, strict=True):
        prediction.file_name = scene.file_name
    return truth


def _by_path(dataset: Dataset, predictions: Sequence[Prediction]) -> list[Scene]:
    scenes = [scene for split_scenes in dataset.splits.values() for scene in split_scenes]
    index = index_by_path(scenes)
    found = {prediction.file_name: index.find(prediction.file_name) for prediction in predictions}
    if lacking := [path for path, rows in found.items() if not rows]:
        raise CacheError(
            f"the annotations have no relations for {len(lacking):,} of the file's images, "
            f"such as {lacking[0]}; use --annotations to give the data set that the model was tested on"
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
                f"the name {scenes[rows[0]].file_name!r} of the annotations fits several images of the file, "
                f"such as {path!r}; include each image's folder in the file names of the annotations"
            )
    return [scenes[found[prediction.file_name][0]] for prediction in predictions]
