"""The images that a generator is trained on and checked on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from sbg.cache_schema import Cache, Coverage, Part
from sbg.cache_schema.part import Array

_HELD_OUT_SHARE = 10


@dataclass(frozen=True)
class Source:
    """`count` parts, of which `read` streams those at the given positions."""

    count: int
    read: Callable[[Iterable[int]], Iterator[Part]]
    coverage: Coverage

    @classmethod
    def from_split(cls, cache: Cache, split: str, features: frozenset[str]) -> Self:
        manifest = cache.manifest(split)
        return cls(len(manifest.parts), partial(cache.parts, split, features), manifest.coverage)

    def __iter__(self) -> Iterator[Part]:
        return self.read(range(self.count))

    def hold_out(self) -> tuple[Self, Self]:
        """This source without the last tenth of each part, and those tenths."""

        def pieces(positions: Iterable[int], is_tail: bool) -> Iterator[Part]:
            for part in self.read(positions):
                cut = len(part) - len(part) // _HELD_OUT_SHARE
                if len(piece := part.slice(cut, len(part)) if is_tail else part.slice(0, cut)):
                    yield piece

        return replace(self, read=partial(pieces, is_tail=False)), replace(
            self, read=partial(pieces, is_tail=True)
        )


def foreground_rows(part: Part) -> tuple[Array, Array]:
    """The pair and predicate of each distinct foreground example, sorted by pair.

    A pair's training label is one of its predicates; where boxes were given, the others count as well.
    """
    labelled = np.flatnonzero(part.pair_labels)
    examples = [np.column_stack([labelled, part.pair_labels[labelled]])]
    if len(part.pairs) and (part.object_sources >= 0).any():
        first_boxes = part.gt_box_offsets[:-1, None]
        pair_images = part.images_of("pair")
        sources = part.object_sources[part.pairs + part.object_offsets[pair_images, None]]
        place_values = np.array([len(part.gt_boxes), 1])
        keys = np.where((sources >= 0).all(axis=1), (sources + first_boxes[pair_images]) @ place_values, -1)
        wanted = (part.gt_relations[:, :2] + first_boxes[part.images_of("gt_relation")]) @ place_values
        order = keys.argsort()
        rows = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        is_example = (keys[rows] == wanted) & (part.pair_labels[rows] > 0)
        examples.append(np.column_stack([rows, part.gt_relations[:, 2]])[is_example])
    pairs, predicates = np.unique(np.concatenate(examples), axis=0).T
    return pairs, predicates
