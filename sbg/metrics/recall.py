"""`SceneGraphRecall`: the metrics of `sbg eval` inside a training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from sbg.cache_schema.header import Task
from sbg.cache_schema.record import as_numpy
from sbg.core.conventions import require_choice
from sbg.core.errors import UserError
from sbg.core.limits import MAX_CLASSES, MAX_K, MAX_PREDICATES
from sbg.metrics.given import Images, joined_part, predicate_scores
from sbg.metrics.matching import relation_rows
from sbg.metrics.ranking import Ranker
from sbg.metrics.scores import GROUPED, METRICS, RECALL_KS, Scores
from sbg.metrics.scoring import batches
from sbg.metrics.tallies import LIST_RANKINGS, GroundTruth

_USUAL_METRICS = ("R", "mR", "A", "F", "ng-R", "ng-mR")
_ZERO_SHOT_METRICS = ("zR", "ng-zR", "zmR")
_RELATION_COLUMNS = 6


class SceneGraphRecall(Metric):
    """The recalls of a scene graph model, in percent, as `sbg eval` and Scene-Graph-Benchmark compute them.

    The triplets of an image are ranked by `subject score × object score × predicate score`. R@K is the share
    of an image's relations that its first K triplets recall, averaged over images. mR@K is that recall for
    each predicate, averaged over all predicates. An image without relations is skipped, and an image without
    pairs has a recall of 0. The metric keeps only a few integers for each annotated relation.

    Examples:
        >>> metric = SceneGraphRecall(task="predcls", num_predicates=2, ks=[1], metrics=["R", "mR"])
        >>> target = {"boxes": [[0, 0, 9, 9], [5, 5, 30, 30]], "labels": [1, 2], "relations": [[0, 1, 2]]}
        >>> prediction = {"pairs": [[0, 1], [1, 0]], "logits": [[0.0, 1, 3], [2, 0, 0]]}
        >>> metric.update([prediction], [target])
        >>> metric.compute()
        {'R@1': tensor(100.), 'mR@1': tensor(50.)}

    Args:
        task: `predcls`, `sgcls` or `sgdet`.
        num_predicates: P, the number of predicates without the background.
        ks: The values of K.
        metrics: The names of the metrics, such as `["R", "mR", "IMR"]`. Every metric of `sbg eval` is
            allowed, except those of Open Images. The default is R, mR, A, F, ng-R and ng-mR.
        seen_triplets: (n, 3) the subject class, object class and predicate of the training relations. zR,
            ng-zR, zmR and wIMR need them, and the first three then join the default metrics.
        groups: The predicates of each group, such as `{"tail": [7, 9]}`, which adds `tail-mR`.
        per_predicate: Whether to add the (P,) recall of each predicate, as `per-predicate-R@50`. Entry 0
            belongs to predicate 1, and a predicate without relations has NaN.
        **kwargs: The arguments of every `torchmetrics.Metric`.

    Raises:
        UserError: If an argument is not valid.
    """

    relations: list[Tensor]
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound, plot_upper_bound = 0.0, 100.0

    def __init__(
        self,
        task: Task,
        num_predicates: int,
        ks: Sequence[int] = RECALL_KS,
        *,
        metrics: Sequence[str] | None = None,
        seen_triplets: Any = None,
        groups: Mapping[str, Sequence[int]] | None = None,
        per_predicate: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_choice("task", str(task), get_args(Task))
        self.task, self.per_predicate = task, per_predicate
        (self.num_predicates,) = _whole_numbers("num_predicates", [num_predicates], MAX_PREDICATES)
        self.ks = _whole_numbers("ks", ks, MAX_K)
        self.groups = {
            name: sorted(_whole_numbers(f"the group {name!r}", members, self.num_predicates))
            for name, members in (groups or {}).items()
        }
        self.seen_triplets = None if seen_triplets is None else self._checked_triplets(seen_triplets)
        usual = _USUAL_METRICS + _ZERO_SHOT_METRICS * (seen_triplets is not None)
        self.metrics = self._checked_metrics(usual if metrics is None else metrics)
        rankings = [METRICS[name].ranking for name in self.metrics] + ["graph"] * (
            per_predicate or bool(groups)
        )
        # A `MetricCollection` lets metrics share their states if the names and the first values are equal.
        # So each name says all that the state depends on.
        self._rank_states = {ranking: f"{ranking}_ranks_to_{max(self.ks)}" for ranking in rankings}
        for name in ("relations", *self._rank_states.values()):
            self.add_state(name, [], dist_reduce_fx="cat")
        self.reset()

    def reset(self) -> None:
        """Forget all images."""
        super().reset()
        # torchmetrics would send an empty list as floats, which the other processes cannot gather.
        for name in ("relations", *self._rank_states.values()):
            getattr(self, name).append(torch.zeros(0, dtype=torch.int32, device=self.device))

    def update(self, predictions: Images, targets: Images) -> None:
        """Add a batch of images. Values may be tensors on any device, arrays or lists.

        Boxes are x1, y1, x2, y2 in pixels. Predicates count from 1, and indices count from 0 in each image.

        Args:
            predictions: One dictionary for each image. It has `pairs`, the (n, 2) subject and object of each
                pair. It also has either `logits`, of shape (n, P + 1) with the background first, or
                `predicate_scores`, of shape (n, P), such as a generator returns. In SGCls, add the (N,)
                `labels` and `scores` of the objects. In SGDet, add their (N, 4) `boxes` too. `pairs` indexes
                `boxes`, or the target's boxes if there are none.
            targets: One dictionary for each image, with the (G, 4) `boxes`, their (G,) `labels`, and the
                (R, 3) `relations`, whose rows are subject, object and predicate.

        Raises:
            UserError: If an entry is missing, has a wrong shape, or holds an index or a value that cannot be
                right. The message names the image and the entry, and the batch is not added.
        """
        are_lists = all(isinstance(each, Sequence) for each in (predictions, targets))
        if not are_lists or not all(isinstance(image, Mapping) for image in (*predictions, *targets)):
            raise UserError(
                "give the predictions and the targets as lists, with one dictionary for each image"
            )
        if len(predictions) != len(targets):
            raise UserError(
                f"there are {len(predictions)} predictions but {len(targets)} targets; "
                "give one of each for each image"
            )
        if not targets:
            return
        needs_sources = not self._rank_states.keys() <= set(LIST_RANKINGS)
        part = joined_part(predictions, targets, self.task, self.num_predicates, needs_sources)
        scores, highest = predicate_scores(predictions, part, self.num_predicates)
        depth, first = max(self.ks), 0
        for images in batches(part, self.num_predicates, scores.device, depth):
            pairs = slice(first, first := first + len(images.pairs))
            ranked = Ranker(images, scores.device, depth).rank(
                scores[pairs], highest[pairs], self._rank_states
            )
            for ranking, name in self._rank_states.items():
                getattr(self, name).append(ranked[ranking].ranks.to(self.device, torch.int32))
        rows = relation_rows(part)
        # A flag for each image's first relation stays right when batches and processes are joined.
        rows[:, 0] = np.diff(rows[:, 0], prepend=-1) > 0
        self.relations.append(torch.from_numpy(rows.ravel()).to(self.device))

    def compute(self) -> dict[str, Tensor]:
        """Return each metric at each K, under names such as `mR@50`. Without any relation, they are NaN."""
        rows = self._joined("relations").reshape(-1, _RELATION_COLUMNS).copy()
        rows[:, 0] = rows[:, 0].cumsum() - 1
        image_ids = [""] * (rows[:, 0].max(initial=-1) + 1)
        truth = GroundTruth.from_rows(rows, image_ids, self.num_predicates, self.seen_triplets)
        ranks = {ranking: self._joined(name) for ranking, name in self._rank_states.items()}
        scores = Scores("", None, replace(truth, predicate_groups=self.groups), ranks, depth=max(self.ks))
        grouped = [name for name in GROUPED if METRICS[name].ranking in ranks]
        names = [*self.metrics, *(f"{group}-{name}" for name in grouped for group in self.groups)]
        values: dict[str, Any] = {f"{name}@{k}": scores.get((name, k)) for name in names for k in self.ks}
        if self.per_predicate:
            values |= {f"per-predicate-R@{k}": scores.by_predicate("mR", k) for k in self.ks}
        return {
            key: torch.tensor(value, dtype=torch.float32, device=self.device) for key, value in values.items()
        }

    def _joined(self, state: str) -> np.ndarray:
        return dim_zero_cat(getattr(self, state)).cpu().numpy()

    def _checked_metrics(self, names: Sequence[str]) -> list[str]:
        names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        for name in names or [""]:
            require_choice("a metric", name, list(METRICS))
            if METRICS[name].depends_on_training and self.seen_triplets is None:
                raise UserError(f"{name} depends on the triplets of the training set; give `seen_triplets`")
            if self.task == "sgdet" and METRICS[name].ranking not in LIST_RANKINGS:
                raise UserError(f"{name} needs given boxes, so SGDet does not have it; leave it out")
        return names

    def _checked_triplets(self, given: Any) -> np.ndarray:
        triplets = as_numpy(given)
        highest = [MAX_CLASSES, MAX_CLASSES, self.num_predicates]
        if triplets.shape[1:] != (3,) or (triplets < [0, 0, 1]).any() or (triplets > highest).any():
            raise UserError(
                "`seen_triplets` must have rows of subject class, object class and predicate, in this order, "
                f"with predicates from 1 to {self.num_predicates}"
            )
        return triplets.astype(np.int32)


def _whole_numbers(name: str, values: Any, highest: int) -> list[int]:
    numbers = np.ravel(as_numpy(values))
    if not len(numbers) or numbers.dtype.kind not in "iu" or numbers.min() < 1 or numbers.max() > highest:
        raise UserError(f"{name} is {numbers.tolist()}; give whole numbers from 1 to {highest:,}")
    return list(dict.fromkeys(numbers.tolist()))
