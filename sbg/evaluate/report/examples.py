"""Finding annotated relations whose best predicate a correction made right, or made wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sbg.cache_schema.images import AnnotatedImage
from sbg.evaluate.results import Results
from sbg.metrics.scores import METRICS, Scores

_EXAMPLES = 6


class Example(NamedTuple):
    """One annotated relation of `image`.

    Attributes:
        pair_indices: the subject and the object, as indices into the image's boxes and labels.
        before: the best predicate of the relation's pair without the correction.
        after: the best predicate with the correction.
    """

    image: AnnotatedImage
    pair_indices: list[int]
    predicate: str
    before: str
    after: str


class Changes(NamedTuple):
    """How many relations a correction changed in one way, with examples. `verb` is "fixed" or "broke"."""

    scores: Scores
    verb: str
    num_relations: int
    examples: list[Example]


def find_changes(results: Results, images: Sequence[AnnotatedImage], after: Scores) -> list[Changes]:
    """Return the relations that the correction with the scores `after` fixed, and those that it broke.

    In each of the two lists, no two examples share an image or a change of predicate.
    """
    before, ground_truth, names = results.scores[0], results.ground_truth, ["", *results.predicates]
    assert ground_truth.boxes is not None
    assert before.predictions is not None
    assert after.predictions is not None
    ranking, k = METRICS[before.family.columns[0]].ranking, before.family.focus
    true = ground_truth.predicates
    predicates, changes = np.column_stack([true, before.predictions, after.predictions]), []
    for verb, right, wrong in (("fixed", after, before), ("broke", before, after)):
        is_changed = (right.ranks[ranking] < k) & (wrong.ranks[ranking] >= k)
        shows_it = (right.predictions == true) & (wrong.predictions != true)
        examples: list[Example] = []
        for relation in np.flatnonzero(is_changed & shows_it):
            image, pair = images[ground_truth.images[relation]], ground_truth.boxes[relation].tolist()
            new = Example(image, pair, *(names[index] for index in predicates[relation]))
            shown_changes = {(old.before, old.after) for old in examples}
            if (new.before, new.after) not in shown_changes and all(
                old.image is not image for old in examples
            ):
                examples.append(new)
            if len(examples) == _EXAMPLES:
                break
        changes.append(Changes(after, verb, int(is_changed.sum()), examples))
    return changes
