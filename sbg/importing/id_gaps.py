"""Placing the names of a COCO-style dictionary whose ids have gaps.

Some programs give a model the ids themselves as labels. Others number the ids by their rank. The labels that
the model uses show which of the two it did.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from sbg.cache_schema.header import BACKGROUND, Names, Vocabulary
from sbg.core.errors import CacheError
from sbg.core.limits import MAX_CLASSES
from sbg.datasets import Dataset
from sbg.datasets.dictionary import read_ids


def in_model_order(
    dictionary: Path,
    by_rank: Vocabulary,
    labels: Collection[int],
    predicates: int,
    firsts: tuple[int | None, int | None],
    dataset: Dataset | None = None,
) -> Vocabulary:
    """Return the names with each at the number that the model gives it.

    Args:
        labels: the classes that the model's file uses, counted from 1.
        predicates: how many predicates the model scores.
        firsts: the numbers of the first class and the first predicate in the model's file, if declared.
        dataset: the annotations, which decide if `labels` fit both the ids and their ranks.
    """
    classes, named_predicates = (
        _at_their_ids(names, ids, 1 if first is None else first)
        for names, ids, first in zip(by_rank, read_ids(dictionary), firsts, strict=True)
    )
    if len(by_rank.predicates) > predicates:
        named_predicates = by_rank.predicates
    if classes == by_rank.classes:
        return Vocabulary(classes, named_predicates)
    # A reading is possible if it has a name for every label. Readings with the same names are one.
    readings = {
        tuple(names[label] for label in sorted(labels)): names
        for names in (classes, by_rank.classes)
        if all(label < len(names) and names[label] in by_rank.classes for label in labels)
    } or {(): classes}
    counts: Counter[str] = Counter()
    if dataset:
        scenes = (scene for split in dataset.splits.values() for scene in split)
        counts.update(dataset.classes[label] for scene in scenes for label in scene.labels.tolist())
    boxes = {used: sum(counts[name] for name in used) for used in readings}
    if len(set(boxes.values())) < len(readings):
        raise CacheError(
            f"the class ids of {dictionary} have gaps, and sbg cannot tell whether the model's labels are "
            "these ids or their ranks; give --dictionary a file whose ids are the model's labels, "
            "with a name for each id"
        )
    return Vocabulary(readings[max(boxes, key=boxes.__getitem__)], named_predicates)


def _at_their_ids(by_rank: Names, ids: Mapping[int, str], first: int) -> Names:
    """Put each name at its id. A name whose id the model took for the background comes last."""
    numbered = {key + 1 - first: name for key, name in ids.items() if key >= first}
    if not numbered or max(numbered) == len(numbered) or max(numbered) > MAX_CLASSES:
        return by_rank
    placed = [numbered.get(number, f"(no id {number - 1 + first})") for number in range(1, max(numbered) + 1)]
    return (BACKGROUND, *placed, *(name for name in by_rank[1:] if name not in placed))
