"""The images of a split, one at a time, with a correction's scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from sbg.cache_schema import Cache, Part
from sbg.cache_schema.part import Array
from sbg.core.devices import pick_device
from sbg.core.errors import UserError
from sbg.core.loops import long_loop
from sbg.corrections import Correction, Uncorrected
from sbg.metrics.scorer import is_built_in
from sbg.metrics.scores import Scores
from sbg.metrics.scoring import ImageBatch, RankLog, batches
from sbg.metrics.tallies import DEFAULT_DEPTH


@dataclass(frozen=True)
class ScoredImage:
    """One image with its scores. Its pairs are ranked as `sbg eval` ranks them.

    Attributes:
        part: the arrays of the image.
        scores: (pairs, P) the corrected scores, with column 0 for predicate 1.
        probabilities: (pairs, P) the same without the correction.
    """

    part: Part
    scores: Array
    probabilities: Array

    @cached_property
    def confidences(self) -> Array:
        """(pairs,) the product of the two objects' scores."""
        return self.part.object_scores[self.part.pairs].prod(axis=1)

    @cached_property
    def order(self) -> Array:
        """(pairs,) the indices of the pairs, best triplet score first. Ties keep their stored order."""
        return np.argsort(-self.scores.max(axis=1) * self.confidences, kind="stable")


@dataclass(frozen=True)
class ScoredSplit:
    """A split of a cache with a fitted correction. Iteration loads one part of the cache at a time.

    If there are `recorded` scores, iteration ends with an error unless the correction gives the same ranks.
    """

    cache: Cache
    split: str
    correction: Correction
    recorded: Scores | None = None

    def __iter__(self) -> Iterator[ScoredImage]:
        header, device = self.cache.header, pick_device()
        rankings, depth = (
            (tuple(self.recorded.ranks), self.recorded.depth) if self.recorded else ((), DEFAULT_DEPTH)
        )
        ours, uncorrected = (
            RankLog(header, self.correction, rankings, False, depth),
            RankLog(header, Uncorrected(), (), False, depth),
        )
        parts = self.cache.parts(self.split, self.correction.feature_arrays)
        for part in long_loop(parts, f"Exporting {self.split}", len(self.cache.manifest(self.split).parts)):
            for images in batches(part, header.logit_width, device, depth):
                batch = ImageBatch(header, images, device, depth)
                with torch.no_grad():
                    scores, probabilities = (log.add(batch).cpu().numpy() for log in (ours, uncorrected))
                for index in range(len(images)):
                    pairs = slice(*images.pair_offsets[index : index + 2])
                    yield ScoredImage(images.slice(index, index + 1), scores[pairs], probabilities[pairs])
        if self.recorded:
            ranks = ours.finish(self.recorded.ground_truth).ranks
            if not all(np.array_equal(ranks[name], self.recorded.ranks[name]) for name in rankings):
                raise UserError(self._describe_difference())

    def _describe_difference(self) -> str:
        advice = (
            "the row was scored with another --dlfe-c, device or release, so run `sbg eval` here again"
            if is_built_in(type(self.correction))
            else "a second fit can differ from the first, so run `sbg eval` with --save-fit FILE, "
            "and then export with --load-fit FILE"
        )
        return (
            f"these predictions of {self.correction.method} are not those of its row in the results; {advice}"
        )
