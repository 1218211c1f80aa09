"""The table of paired differences between rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from sbg.evaluate.evaluation import Evaluation
from sbg.evaluate.values import INTERVAL, Method
from sbg.metrics.intervals import Resampling
from sbg.metrics.scores import METRICS, Family, Key

_DIFFERENCES = ["model", "method", "baseline_model", "baseline", "task", "split", "metric", "k", *INTERVAL]


def compared_keys(family: Family) -> list[Key]:
    """Return the metrics that differences are given for: R, mR, A and F, or Acc, mAcc and F-Acc."""
    ranking = METRICS[family.columns[0]].ranking
    return [
        (name, k)
        for name, metric in METRICS.items()
        if metric.ranking == ranking and not metric.depends_on_training
        for k in metric.ks
    ]


def difference_table(
    pairs: Sequence[tuple[Method, Method]],
    results: Evaluation,
    resampling: Resampling,
    compared: Sequence[Key],
) -> pd.DataFrame:
    """Return the first method of each pair minus the second, in the `compared` metrics and in `headline`.

    `headline` is the mean that methods are chosen by. `results` give the task and the split.
    """
    family = results.family

    def rows() -> Iterator[tuple[Any, ...]]:
        measures: list[tuple[Any, Sequence[Key]]] = [(key, [key]) for key in compared]
        for method, baseline in pairs:
            names = (method.model, method.name, baseline.model, baseline.name, results.task, results.split)
            for label, keys in [*measures, (("headline", None), family.headline)]:
                is_exact = method.is_exact(*keys) and baseline.is_exact(*keys)
                yield *names, *label, *resampling.difference(method.seeds, baseline.seeds, keys), not is_exact

    frame = pd.DataFrame(rows(), columns=[*_DIFFERENCES, "approximate"]).astype({"k": "Int64"})
    dropped_pairs = results.dropped_pairs or frame["approximate"].any()
    return frame if dropped_pairs else frame[_DIFFERENCES]
