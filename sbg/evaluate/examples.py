"""Ground-truth relations whose best predicate a correction made right, or wrong."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from sbg.cache_schema import Cache, Header, Part
from sbg.devices import pick_device
from sbg.evaluate.corrections import Uncorrected
from sbg.evaluate.matching import match_by_index, match_by_overlap, pair_ends
from sbg.evaluate.metrics import METRICS, Scores
from sbg.evaluate.scoring import Batch
from sbg.pairs import Correction

_EXAMPLES = 6
_PARTS_SEARCHED = 4


class Example(NamedTuple):
    """One relation, with the boxes of its image's ground truth.

    Attributes:
        ends: subject and object, as rows of `boxes` and `labels`.
        before, after: the best predicate of its pair, without and with the correction.
    """

    image: str
    size: list[int]
    boxes: list[list[float]]
    labels: list[str]
    ends: list[int]
    predicate: str
    before: str
    after: str


class Changes(NamedTuple):
    """How many rows a correction `fixed` or `broke`, and some of them."""

    verb: str
    rows: int
    examples: list[Example]


def find_changes(
    cache: Cache, split: str, correction: Correction, before: Scores, after: Scores
) -> list[Changes]:
    """The first changed rows of the split, at most one for each image and predicate."""
    ranking, k = METRICS[before.family.columns[0]].ranking, before.family.focus
    was_hit, is_hit = before.ranks[ranking] < k, after.ranks[ranking] < k
    changed = {"fixed": is_hit & ~was_hit, "broke": was_hit & ~is_hit}
    examples: dict[str, dict[str, Example]] = {verb: {} for verb in changed}
    first_row = 0
    for part in islice(cache.parts(split, features=correction.feature_arrays), _PARTS_SEARCHED):
        for verb, chosen in examples.items():
            rows = np.flatnonzero(changed[verb][first_row : first_row + len(part.gt_relations)])
            found = _examples(cache.header, part, rows, correction, chosen, by_index=ranking != "graph")
            for example in islice(found, _EXAMPLES - len(chosen)):
                chosen[example.predicate] = example
        first_row += len(part.gt_relations)
        if all(len(chosen) == _EXAMPLES for chosen in examples.values()):
            break
    return [
        Changes(verb, int(changed[verb].sum()), list(chosen.values())) for verb, chosen in examples.items()
    ]


@torch.no_grad()
def _examples(
    header: Header,
    part: Part,
    rows: np.ndarray,
    correction: Correction,
    taken: dict[str, Example],
    by_index: bool,
) -> Iterator[Example]:
    """Of `rows`, those whose predicate is not yet `taken` and whose pair's best predicate changed."""
    last_image = None
    for row, index in zip(rows, part.images_of("gt_relation")[rows], strict=True):
        *ends, predicate = part.gt_relations[row].tolist()
        if header.predicates[predicate] in taken or index == last_image:
            continue
        image = part.slice(index, index + 1)
        matches = (match_by_index if by_index else match_by_overlap)(image, pair_ends(image))
        pairs = matches.pairs[matches.rows == row - part.gt_relation_offsets[index]].tolist()
        batch = Batch(header, image, pick_device())
        old, new = (batch.score(each)[pairs].argmax(dim=1) + 1 for each in (Uncorrected(header), correction))
        for was, now in zip(old.tolist(), new.tolist(), strict=True):
            if was != now and predicate in (was, now):
                last_image = index
                yield Example(
                    image.file_names[0] or f"image {image.image_ids[0]}",
                    image.image_sizes[0].tolist(),
                    image.gt_boxes.tolist(),
                    [header.classes[label] for label in image.gt_labels],
                    ends,
                    *(header.predicates[each] for each in (predicate, was, now)),
                )
                break
