"""One pass over a split that scores any number of corrections."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbg.cache_schema import Coverage, Header, Part
from sbg.cache_schema.part import Array
from sbg.core.devices import pick_device
from sbg.core.errors import UserError
from sbg.metrics.matching import relation_rows
from sbg.metrics.open_images import PREDICATES_PER_PAIR, TripletLog
from sbg.metrics.ranking import Ranker
from sbg.metrics.scorer import Scorer, is_built_in, score_pairs
from sbg.metrics.scores import Scores
from sbg.metrics.tallies import DEFAULT_DEPTH, LIST_RANKINGS, GroundTruth, Ranking
from sbg.pairs import Pairs

# A batch has this many scores. That hides the overhead of a call, and takes little memory beside a part.
_BATCH_SCORES = {"cpu": 1 << 21, "cuda": 1 << 25}
# Float32 rounding can make a bound differ slightly from the score that it stands for.
_BOUND_MARGIN = 1 + 1e-5


def allowed_rankings(header: Header, coverage: Coverage, quick: bool = False) -> tuple[Ranking, ...]:
    """Return the rankings that are valid on a split, or with `quick` only the one that `headline` needs."""
    rankings = LIST_RANKINGS if coverage in ("all", "best") else ()
    if header.task != "sgdet":
        rankings += ("predicate", "triplet")
    if not rankings:
        raise UserError(
            f"this SGDet split cannot be scored, because it holds only {coverage} pairs, "
            "which were chosen with the ground truth; "
            "score a split that holds all pairs, such as the test split of `sbg extract --pairs all`"
        )
    return rankings[:1] if quick else rankings


@torch.no_grad()
def score_rankings(
    header: Header,
    parts: Iterable[Part],
    jobs: Sequence[tuple[Scorer, tuple[Ranking, ...]]],
    seen_triplets: Array | None = None,
    device: torch.device | None = None,
    *,
    wmap: bool = False,
    depth: int = DEFAULT_DEPTH,
) -> list[Scores]:
    """Score several corrections on at least one part, and read each part only once.

    Args:
        jobs: each correction, with the rankings to compute for it.
        seen_triplets: (n, 3) the subject class, object class and predicate of each training triplet.
        wmap: whether to add the metrics of Open Images for the jobs that have the ranking `ng`.
        depth: the largest K that can be read from the scores afterwards.
    """
    device = device or pick_device()
    image_ids: list[str] = []
    relations = []
    logs = [RankLog(header, *job, wmap, depth) for job in jobs]
    for part in parts:
        image_ids += part.image_ids
        relations.append(relation_rows(part, len(image_ids) - len(part)))
        for images in batches(part, header.logit_width, device, depth):
            batch = ImageBatch(header, images, device, depth)
            for log in logs:
                log.add(batch)
    whole = GroundTruth.from_rows(np.concatenate(relations), image_ids, header.num_predicates, seen_triplets)
    return with_exact_k([log.finish(whole) for log in logs])


def with_exact_k(scores: list[Scores]) -> list[Scores]:
    """Give all scores an `exact_k` if any has one, so that every row has the column `approximate`."""
    if all(row.exact_k is None for row in scores):
        return scores
    return [replace(row, exact_k=row.exact_k or dict.fromkeys(row.ranks, row.depth)) for row in scores]


def batches(part: Part, logit_width: int, device: torch.device, depth: int = DEFAULT_DEPTH) -> Iterator[Part]:
    """Yield runs of whole images whose number of scores, padding included, stays near `_BATCH_SCORES`."""
    budget = _BATCH_SCORES.get(device.type, _BATCH_SCORES["cpu"])
    # A generator's hidden layers need memory even if there are very few predicates.
    width = max(logit_width, 64)
    start = pairs = longest = 0
    for image, count in enumerate(np.diff(part.pair_offsets).tolist()):
        pairs, longest = pairs + count, max(longest, count)
        size = image + 1 - start
        padded = size * max(longest, min(longest, depth) * width)
        if size > 1 and max(pairs * width, padded) > budget:
            yield part.slice(start, image)
            start, pairs, longest = image, count, count
    yield part.slice(start, len(part))


class ImageBatch:
    """Whole images on a device, with the tensors and matches that all corrections share."""

    def __init__(self, header: Header, part: Part, device: torch.device, depth: int = DEFAULT_DEPTH) -> None:
        self.part = part
        self.ranker = Ranker(part, device, depth)
        self.header = header
        self._device = device
        self._memos: dict[int, dict[object, Any]] = {}

    def score(self, correction: Scorer) -> tuple[Tensor, Tensor]:
        """Return the correction's checked (pairs, P) float32 scores, and the highest score of each pair."""
        pairs = self._pairs
        if not is_built_in(type(correction)):  # A user's correction may edit its pairs.
            memo = self._memos.setdefault(id(correction.memo_owner), {})
            pairs = pairs._copy(correction.feature_arrays, memo)
        shape = (len(self.part.pairs), self.header.num_predicates)
        return score_pairs(correction, pairs, shape, self._device, self._image_of)

    def _image_of(self, pair: int) -> str:
        return f"image {self.part.image_ids[self.part.images_of('pair')[pair]]}"

    @cached_property
    def _pairs(self) -> Pairs:
        return Pairs.from_part(self.part, self.header, self._device)


class RankLog:
    """Collects one correction's ranks. Where pairs were dropped, it also finds the largest exact K."""

    def __init__(
        self, header: Header, correction: Scorer, rankings: tuple[Ranking, ...], wmap: bool, depth: int
    ) -> None:
        self._correction = correction
        self._depth, self._rank_type = depth, np.min_scalar_type(depth)
        self._ranks = {ranking: bytearray() for ranking in rankings}
        self._exact_k: dict[Ranking, int] | None = None
        # A single ranking is for a curve or for validation. Neither shows confusions.
        self._predictions = bytearray() if len(rankings) > 1 else None
        self._predicate_type = np.min_scalar_type(header.num_predicates)
        self._triplets = TripletLog(header.num_predicates) if wmap and "ng" in rankings else None
        self._images = 0

    def add(self, batch: ImageBatch) -> Tensor:
        """Rank the next batch, and return the correction's (pairs, P) scores for it."""
        scores, highest = torch.empty(0, batch.header.num_predicates), torch.empty(0)
        predictions = np.zeros(len(batch.part.gt_relations), dtype=self._predicate_type)
        if len(batch.part.pairs):
            scores, highest = batch.score(self._correction)
            if self._triplets:
                best = batch.ranker.best_pairs(highest)
                listed = batch.ranker.best_triplets(scores, *best, PREDICATES_PER_PAIR)
                self._triplets.add(batch.part, self._images, *(tensor.cpu().numpy() for tensor in listed))
            if self._predictions is not None:
                predictions[:] = batch.ranker.predictions(scores, by_index="predicate" in self._ranks)
        if self._predictions is not None:
            self._predictions += predictions.tobytes()
        ranked = batch.ranker.rank(scores, highest, self._ranks)
        for ranking, log in self._ranks.items():
            log += ranked[ranking].ranks.cpu().numpy().astype(self._rank_type).tobytes()
        if batch.part.dropped_bounds is not None:
            heads = {name: ranked[name].scores for name in ranked if name in LIST_RANKINGS and len(scores)}
            self._prove(batch, torch.from_numpy(batch.part.dropped_bounds), heads)
        self._images += len(batch.part)
        return scores

    def finish(self, ground_truth: GroundTruth) -> Scores:
        ranks = {ranking: np.frombuffer(log, self._rank_type) for ranking, log in self._ranks.items()}
        lineage = self._correction.lineage
        # A correction that was fitted on only the best pairs might differ from one fitted on all pairs.
        exact_k = dict.fromkeys(ranks, 0) if lineage and lineage.approximate else self._exact_k
        predictions = (
            None if self._predictions is None else np.frombuffer(self._predictions, self._predicate_type)
        )
        open_images = self._triplets.finish(ground_truth) if self._triplets else None
        method, seed = self._correction.method, self._correction.seed
        return Scores(method, seed, ground_truth, ranks, exact_k, predictions, open_images, self._depth)

    def _prove(self, batch: ImageBatch, bounds: Tensor, heads: dict[Ranking, Tensor]) -> None:
        """Lower `_exact_k` to the number of entries that score higher than any dropped pair could."""
        self._exact_k = self._exact_k or dict.fromkeys(self._ranks, self._depth)
        has_relations = torch.from_numpy(np.diff(batch.part.gt_relation_offsets) > 0)
        at_risk = has_relations & (bounds.amax(dim=1) > 0)
        if not at_risk.any():
            return
        factors = self._correction.upper_bounds
        factors = torch.as_tensor(torch.inf if factors is None else factors).cpu()
        limits = (bounds * factors).amax(dim=1, keepdim=True) * _BOUND_MARGIN
        for ranking, exact_k in self._exact_k.items():
            if ranking in heads:
                exact_k = min(exact_k, int((heads[ranking].cpu() > limits)[at_risk].sum(dim=1).min()))
            elif batch.ranker.lacks_annotated_pairs()[at_risk.numpy()].any():
                exact_k = 0
            self._exact_k[ranking] = exact_k
