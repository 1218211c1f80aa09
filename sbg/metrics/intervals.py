"""95% intervals for metrics and for paired differences, from random positive weights on the images.

Every image keeps some weight, so no draw loses a rare predicate. But weights alone show no spread for a
predicate that has one image or no hit, so the intervals would be too narrow. The residuals are therefore
scaled to an unbiased variance, and each side of a comparison gets a small pseudo-count of hits and misses.

Positive weights never change the sign of an image's difference, so they are too sure of that sign if few
images differ. The interval of a difference therefore excludes zero only if a permutation test agrees.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sbg.cache_schema.part import Array
from sbg.core.errors import UserError
from sbg.metrics.open_images import OPEN_IMAGES_KS
from sbg.metrics.scores import Key, Scores, metric_named
from sbg.metrics.tallies import Average, GroundTruth

DRAWS = 2000
_LEVEL = 0.05
_QUANTILES = (_LEVEL / 2, 1 - _LEVEL / 2)
_PSEUDO_COUNT = 0.25
_FULL_DISAGREEMENT = 0.25
_IMAGES_AT_ONCE = 1024


class Interval(NamedTuple):
    """An estimate and its 95% interval, in percent or points."""

    value: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        """Whether the interval of a difference excludes zero."""
        return self.low > 0 or self.high < 0


_MISSING = Interval(np.nan, np.nan, np.nan)


class Resampling:
    """Seeded draws of image weights, which several `Scores` on the same ground truth share."""

    def __init__(self, results: Sequence[Scores], keys: Sequence[Key]) -> None:
        ground_truth = results[0].ground_truth
        if not all(ground_truth.has_same_relations(scores.ground_truth) for scores in results):
            raise UserError(
                "these results have different images or annotations, so they cannot be compared; "
                "score both on the same split"
            )
        self._cells: dict[tuple[GroundTruth, str, str | None], _Cells] = {}
        self._columns: dict[tuple[Scores, str, str, str | None, int], int] = {}
        self._values: list[float] = []
        influences: list[Array] = []
        for scores in dict.fromkeys(results):
            for name, k in (key for key in dict.fromkeys(keys) if scores.has(*key)):
                metric = metric_named(name)
                if name in OPEN_IMAGES_KS and scores.open_images:
                    self._columns[scores, metric.ranking, name, None, k] = len(influences)
                    self._values.append(scores[name, k])
                    influences.append(scores.open_images.influence(name))
                for average in metric.averages:
                    if (column := (scores, metric.ranking, average, metric.group, k)) not in self._columns:
                        self._columns[column] = len(influences)
                        cells = self._cells_of(scores.ground_truth, average, metric.group)
                        hits = scores.ranks[metric.ranking] < k
                        self._values.append(cells.average(hits))
                        influences.append(cells.influence(hits))

        random = np.random.default_rng(0)
        self._pseudo_counts = np.subtract(*random.gamma(_PSEUDO_COUNT, size=(2, 2, DRAWS)))
        self._shifts = np.zeros((len(influences), DRAWS))
        for start in range(0, len(ground_truth.image_ids) if influences else 0, _IMAGES_AT_ONCE):
            block = np.stack([influence[start : start + _IMAGES_AT_ONCE] for influence in influences])
            self._shifts += block @ (random.standard_exponential((block.shape[1], DRAWS)) - 1)

    def interval(self, seeds: Sequence[Scores], keys: Sequence[Key]) -> Interval:
        """Return the mean over one method's `seeds` and over `keys`, with its interval.

        The result is NaN if a seed lacks one of the metrics.
        """
        if not _have_metrics(keys, seeds):
            return _MISSING
        return _summarised(self._draws(seeds, keys, self._pseudo_counts[0]))

    def difference(self, first: Sequence[Scores], second: Sequence[Scores], keys: Sequence[Key]) -> Interval:
        """Return the mean of `first` minus the mean of `second`, with its paired interval.

        Each mean is over the method's seeds and over `keys`. The result is NaN if a seed lacks one of the
        metrics, or if the two methods are not comparable on one of them.
        """
        if not _have_metrics(keys, [*first, *second]) or _incomparable_metric(keys, [*first, *second]):
            return _MISSING
        # The two methods should disagree on a pseudo-count about as often as on a real relation.
        disagreement = _disagreement(first, second, keys)
        pseudo_counts = self._pseudo_counts * np.sqrt(min(1, disagreement / _FULL_DISAGREEMENT))
        interval = _summarised(
            self._draws(first, keys, pseudo_counts[0]) - self._draws(second, keys, pseudo_counts[1])
        )
        return _tested(interval, _image_gains(first, second, keys)) if interval.is_significant else interval

    def _draws(self, seeds: Sequence[Scores], keys: Sequence[Key], pseudo_counts: Array) -> Array:
        """Return the estimate and then its draws, as (1 + DRAWS,). `pseudo_counts` are hits minus misses."""

        def drawn(scores: Scores, name: str, k: int) -> Array:
            metric, draws = metric_named(name), []
            for average in metric.averages or [name]:
                column = self._columns[scores, metric.ranking, average, metric.group, k]
                # The metrics of Open Images pool the relations of all images, as accuracy does.
                step_average = average if metric.averages else "accuracy"
                step = self._cells_of(scores.ground_truth, step_average, metric.group).typical_step
                shifts = self._shifts[column] + step * pseudo_counts
                draws.append((self._values[column] + np.append(0, shifts)).clip(0, 100))
            return metric.blend(*draws)

        return np.mean([drawn(scores, *key) for scores in seeds for key in keys], axis=0)

    def _cells_of(self, ground_truth: GroundTruth, average: str, group: str | None) -> "_Cells":
        if (key := (ground_truth, average, group)) not in self._cells:
            self._cells[key] = _Cells(ground_truth, ground_truth.average(average, group))
        return self._cells[key]


def paired_difference(
    first: Sequence[Scores], second: Sequence[Scores], keys: Sequence[Key] | None = None
) -> Interval:
    """Return the difference between two methods, with its paired 95% interval over images.

    Each method is averaged over its seeds and over `keys`. The interval shows how the difference of these
    very seeds would vary on other images. It does not cover other seeds. It excludes zero only if a paired
    permutation test finds the difference significant at the 5% level.

    Args:
        first: the scores of each seed of one method, such as `results.methods["sbg-balanced"].seeds`.
        second: the scores of each seed of the method that is subtracted.
        keys: the metrics to average, each as `(name, k)`. The default is A@50 and A@100, or F-Acc@1 if the
            scores have no recalls.

    Returns:
        An `Interval` whose `value` is `first` minus `second` in percentage points, and whose `low` and `high`
            are the ends of the interval. All three are NaN if a seed lacks one of the metrics.

    Raises:
        UserError: if the scores are of different images or annotations, or if a metric such as zR depends on
            the train split and the two methods have different train splits.
    """
    keys = keys or first[0].family.headline
    resampling = Resampling([*first, *second], keys)
    if _have_metrics(keys, [*first, *second]) and (name := _incomparable_metric(keys, [*first, *second])):
        raise UserError(
            f"{name} depends on the train split, and these results have different train splits; "
            "compare them on another metric"
        )
    return resampling.difference(first, second, keys)


def relation_gains(first: Sequence[Scores], second: Sequence[Scores], keys: Sequence[Key]) -> Array:
    """Return the (relations,) points that each relation adds to the mean of `first` minus that of `second`.

    A harmonic mean is not a sum over relations, so it is replaced by its tangent between the two methods.
    """
    gains = []
    for key in keys:
        metric, ours, theirs = metric_named(key[0]), _mean_hits(first, [key]), _mean_hits(second, [key])
        averages = metric.averages_of(first[0].ground_truth)
        middle = np.array([average((ours + theirs) / 2) for average in averages])
        slopes = (
            metric.blend(*(middle[:, None] + 1e-6 * np.eye(len(middle)))) - metric.blend(*middle)
        ) / 1e-6
        gains.append((ours - theirs) * (slopes @ np.array([average.steps() for average in averages])))
    return np.mean(gains, axis=0)


def _image_gains(first: Sequence[Scores], second: Sequence[Scores], keys: Sequence[Key]) -> Array:
    """Return the (images,) points that each image adds to the mean of `first` minus that of `second`."""
    images, count = first[0].ground_truth.images, len(first[0].ground_truth.image_ids)

    def of_open_images(seeds: Sequence[Scores], name: str) -> Array:
        pooled = filter(None, (scores.open_images for scores in seeds))
        return np.mean([each.influence(name) + each.value(name) / count for each in pooled], axis=0)

    gains = [
        of_open_images(first, name) - of_open_images(second, name)
        if name in OPEN_IMAGES_KS
        else np.bincount(images, relation_gains(first, second, [(name, k)]), count)
        for name, k in keys
    ]
    return np.mean(gains, axis=0)


def _tested(interval: Interval, gains: Array) -> Interval:
    """Widen `interval` until it holds zero, unless the images' `gains` pass a paired permutation test.

    If two methods are equally good, they can swap their results on any image, which flips the sign of that
    image's gain. The test asks how often random signs give a sum as large as the real one.
    """
    gains, total = gains[gains != 0], abs(gains.sum())
    if total**2 > 2 * np.log(2 / _LEVEL) * (gains**2).sum():
        return interval  # By Hoeffding's inequality the test passes, so no signs need to be drawn.
    random, sums = np.random.default_rng(0), np.zeros(DRAWS)
    for start in range(0, len(gains), _IMAGES_AT_ONCE):
        block = gains[start : start + _IMAGES_AT_ONCE]
        sums += block @ random.choice((-1.0, 1.0), (len(block), DRAWS))
    if (1 + np.count_nonzero(abs(sums) >= total * (1 - 1e-6))) / (1 + DRAWS) <= _LEVEL:
        return interval
    (value, low, high), chance = interval, float(np.quantile(abs(sums), 1 - _LEVEL))
    if low > 0:
        return Interval(value, min(value - chance, 0.0), high)
    return Interval(value, low, max(value + chance, 0.0))


def _have_metrics(keys: Sequence[Key], seeds: Sequence[Scores]) -> bool:
    return all(scores.has(*key) for scores in seeds for key in keys)


def _incomparable_metric(keys: Sequence[Key], seeds: Sequence[Scores]) -> str | None:
    ground_truths = {scores.ground_truth for scores in seeds}
    for name, _ in keys:
        if len({metric_named(name).definition(ground_truth) for ground_truth in ground_truths}) > 1:
            return name
    return None


def _mean_hits(seeds: Sequence[Scores], keys: Sequence[Key]) -> Array:
    hits = [scores.ranks[metric_named(name).ranking] < k for scores in seeds for name, k in keys]
    return np.array(hits).mean(axis=0)


def _disagreement(first: Sequence[Scores], second: Sequence[Scores], keys: Sequence[Key]) -> float:
    """Return the fraction of relations on which two methods differ, among those that `keys` cover."""
    gaps = np.abs(_mean_hits(first, keys) - _mean_hits(second, keys))
    ground_truth, groups = first[0].ground_truth, [metric_named(name).group for name, _ in keys]
    if None in groups or not gaps.any():
        return gaps.mean()
    members = np.concatenate([ground_truth.predicate_groups[group] for group in filter(None, groups)])
    group_gaps = gaps[np.isin(ground_truth.predicates, members)]
    # A tail group has so few relations that two methods often agree on all of them by chance.
    return (group_gaps.sum() + 1) / (len(group_gaps) + 1)


def _summarised(draws: Array) -> Interval:
    return Interval(float(draws[0]), *np.quantile(draws[1:], _QUANTILES).tolist())


class _Cells:
    """An average, split into cells. A cell holds the relations that one image has in one group.

    Attributes:
        typical_step: the typical number of points that one cell adds to the average, among the cells that
            cause most of the spread.
    """

    def __init__(self, ground_truth: GroundTruth, average: Average) -> None:
        self.average = average
        self._ground_truth = ground_truth
        counted, steps = average.weights > 0, average.steps()
        keys = ground_truth.images.astype(np.int64) * average.size + average.groups
        cells, cell_of_relation = np.unique(keys[counted], return_inverse=True)
        self._sizes = np.bincount(cells % average.size, minlength=average.size)
        self._scaled_steps = steps * np.sqrt(self._sizes / np.maximum(self._sizes - 1, 1))[average.groups]
        cell_steps = np.bincount(cell_of_relation, steps[counted])
        self.typical_step = (
            np.sqrt((cell_steps**4).sum() / (cell_steps**2).sum()) if cell_steps.any() else 0.0
        )

    def influence(self, hits: Array) -> Array:
        """Return for each image how far the average moves when the image's weight rises by 1."""
        # A group with one image has no residual from its mean. Measuring from 0 errs towards a wide interval.
        centres = np.where(self._sizes > 1, self.average.by_group(hits) / 100, 0)
        residuals = self._scaled_steps * (hits - centres[self.average.groups])
        return np.bincount(self._ground_truth.images, residuals, len(self._ground_truth.image_ids)).astype(
            np.float32
        )
