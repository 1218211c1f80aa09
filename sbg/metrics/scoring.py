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
from sbg.devices import pick_device
from sbg.errors import UserError
from sbg.metrics.matching import relation_indices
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
    ground_truth = _GroundTruthLog(header, seen_triplets)
    logs = [RankLog(header, *job, wmap, depth) for job in jobs]
    for part in parts:
        ground_truth.add(part)
        for images in batches(part, header, device, depth):
            batch = ImageBatch(header, images, device, depth)
            for log in logs:
                log.add(batch)
    whole = ground_truth.finish()
    return with_exact_k([log.finish(whole) for log in logs])


def with_exact_k(scores: list[Scores]) -> list[Scores]:
    """Give all scores an `exact_k` if any has one, so that every row has the column `approximate`."""
    if all(row.exact_k is None for row in scores):
        return scores
    return [replace(row, exact_k=row.exact_k or dict.fromkeys(row.ranks, row.depth)) for row in scores]


def batches(part: Part, header: Header, device: torch.device, depth: int = DEFAULT_DEPTH) -> Iterator[Part]:
    """Yield runs of whole images whose number of scores, padding included, stays near `_BATCH_SCORES`."""
    budget = _BATCH_SCORES.get(device.type, _BATCH_SCORES["cpu"])
    # A generator's hidden layers need memory even if there are very few predicates.
    width = max(header.logit_width, 64)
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
        scores = torch.empty(0, batch.header.num_predicates)
        ranks: dict[Ranking, Tensor] = {}
        heads: dict[Ranking, Tensor] = {}
        predictions = np.zeros(len(batch.part.gt_relations), dtype=self._predicate_type)
        if len(batch.part.pairs):
            scores, highest = batch.score(self._correction)
            if "graph" in self._ranks:
                best = batch.ranker.best_pairs(highest)
                ranks["graph"], heads["graph"] = batch.ranker.constrained(scores, *best)
                if "ng" in self._ranks:
                    ranks["ng"], heads["ng"] = batch.ranker.unconstrained(scores, *best)
                if "pair" in self._ranks:
                    ranks["pair"], heads["pair"] = batch.ranker.pairs_alone(*best)
                if "independent" in self._ranks:
                    ranks["independent"], heads["independent"] = batch.ranker.independent(scores)
                if self._triplets:
                    listed = batch.ranker.best_triplets(scores, *best, PREDICATES_PER_PAIR)
                    self._triplets.add(batch.part, self._images, *(tensor.cpu().numpy() for tensor in listed))
            if "predicate" in self._ranks:
                ranks["predicate"], ranks["triplet"] = batch.ranker.within_pairs(scores)
            if self._predictions is not None:
                predictions[:] = batch.ranker.predictions(scores, by_index="predicate" in self._ranks)
        if self._predictions is not None:
            self._predictions += predictions.tobytes()
        missed = torch.full((len(batch.part.gt_relations),), self._depth)
        for ranking, log in self._ranks.items():
            log += ranks.get(ranking, missed).cpu().numpy().astype(self._rank_type).tobytes()
        if batch.part.dropped_bounds is not None:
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


class _GroundTruthLog:
    """Collects the `GroundTruth` of a split, part by part."""

    def __init__(self, header: Header, seen_triplets: Array | None) -> None:
        self._header = header
        self._seen = None if seen_triplets is None else np.sort(self._keys(*seen_triplets.T))
        self._diversity = None
        if seen_triplets is not None:
            predicates = np.unique(seen_triplets, axis=0)[:, 2]
            self._diversity = np.bincount(predicates, minlength=len(header.predicates))[1:]
        self._image_ids: list[str] = []
        self._columns: list[tuple[Array, ...]] = []

    def add(self, part: Part) -> None:
        indices, predicates = relation_indices(part), part.gt_relations[:, 2].copy()
        is_distinct = np.zeros(len(indices), dtype=bool)
        pairs = indices[:, 0] * len(part.gt_labels) + indices[:, 1]
        relation_keys = pairs * len(self._header.predicates) + predicates
        is_distinct[np.unique(relation_keys, return_index=True)[1]] = True
        is_unseen = np.zeros(len(indices), dtype=bool)
        if self._seen is not None:
            keys = self._keys(part.gt_labels[indices[:, 0]], part.gt_labels[indices[:, 1]], predicates)
            is_unseen = np.searchsorted(self._seen, keys) == np.searchsorted(self._seen, keys, side="right")
        images = (part.images_of("gt_relation") + len(self._image_ids)).astype(np.int32)
        boxes, labels = part.gt_relations[:, :2].copy(), part.gt_labels[indices]
        self._columns.append((images, predicates, is_distinct, is_unseen, boxes, labels))
        self._image_ids += part.image_ids

    def finish(self) -> GroundTruth:
        columns = map(np.concatenate, zip(*self._columns, strict=True))
        images, predicates, is_distinct, is_unseen, boxes, labels = columns
        return GroundTruth(
            image_ids=tuple(self._image_ids),
            num_predicates=self._header.num_predicates,
            images=images,
            predicates=predicates,
            is_distinct=is_distinct,
            is_unseen=None if self._seen is None else is_unseen,
            boxes=boxes,
            labels=labels,
            diversity=self._diversity,
        )

    def _keys(self, subjects: Array, objects: Array, predicates: Array) -> Array:
        class_pairs = subjects.astype(np.int64) * len(self._header.classes) + objects
        return class_pairs * len(self._header.predicates) + predicates
