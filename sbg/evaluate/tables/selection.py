"""Which rows and columns a joined table has, and how its values are shown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sbg.core.errors import UserError
from sbg.evaluate.results import Results
from sbg.evaluate.text import all_listed, listed
from sbg.metrics.open_images import OPEN_IMAGES_KS
from sbg.metrics.scores import RECALL_KS, RECALLS, Key, metric_named


@dataclass(frozen=True)
class Selection:
    """The options of `sbg table`, for `join_results`.

    The defaults give every row with R, mR and A, or with Acc, mAcc and F-Acc if the pairs cannot be ranked.

    Attributes:
        rows: the rows to show, in order. Each is a method, a model or `MODEL/METHOD`.
        metrics: the metrics to show, in order. Each is a name such as `mR`, or `NAME@K`.
        ks: the values of K for the metrics that are given without `@K`.
        groups: a JSON file with groups of predicates, to use in place of the groups in the results.
        intervals: whether to show each value's 95% interval over images.
        spread: whether to show each value's standard deviation over seeds.
        bold: which values are bold. `column` marks the best of each column on each test set, `model` marks
            the best among each model's rows, and `none` marks nothing.
        decimals: the number of decimals that are shown. The CSV files always have four.
        rename: texts of the form `OLD=NEW`, or a mapping from old names to new names. An old name is a
            method, a model, `MODEL/METHOD` or a test set. Models that get the same name are averaged as the
            seeds of one model.
        baseline: the name of a row. Each value of another row is shown with its difference from this row.
        published: a CSV file with rows that are quoted from papers.
        zero_shot: a file with the triplets that zR, ng-zR and zmR count, such as Scene-Graph-Benchmark's
            zeroshot_triplet.pytorch. By default, they count the triplets that the train split lacks.
    """

    rows: Sequence[str] = ()
    metrics: Sequence[str] = ()
    ks: Sequence[int] = ()
    groups: Path | str | None = None
    intervals: bool = False
    spread: bool = False
    bold: Literal["column", "model", "none"] = "column"
    decimals: int = 1
    rename: Sequence[str] | Mapping[str, str] = ()
    baseline: str | None = None
    published: Path | str | None = None
    zero_shot: Path | str | None = None

    def keys(self, all_results: Iterable[Results]) -> list[Key]:
        """Return the metrics that the table shows.

        Args:
            all_results: the results that are joined.

        Returns:
            A `(name, k)` tuple for each metric and K, in the order of the columns.

        Raises:
            UserError: if the results lack a chosen metric or K.
        """
        all_results = list(all_results)
        known = [*dict.fromkeys(name for results in all_results for name in results.metric_names)]
        families = sorted({results.family for results in all_results})
        keys: list[Key] = []
        for given in self.metrics or [name for family in families for name in family.columns]:
            name, at, k = (given, "", "") if given in known or "@" not in given else given.rpartition("@")
            if name not in known:
                raise UserError(
                    f"these results have no metric {listed([name])}; they have {all_listed(known)}"
                )
            if fixed_k := OPEN_IMAGES_KS.get(name):
                if at and k != str(fixed_k):
                    raise UserError(f"{name} is defined only at K = {fixed_k}; leave out @{k}")
                keys.append((name, fixed_k))
                continue
            ks = metric_named(name).ks
            usual = RECALLS.ks if ks == RECALL_KS else ks
            having = [results for results in all_results if name in results.metric_names]
            depth = min(results.scores[0].depth for results in having)
            keys += [(name, _checked_k(wanted, depth)) for wanted in ([k] if at else self.ks or usual)]
        names = [name for name, _ in keys]
        return sorted(dict.fromkeys(keys), key=lambda key: names.index(key[0]))

    def keys_of(self, results: Results, keys: Sequence[Key]) -> list[Key]:
        """Return the metrics that the table shows for one of the results.

        Args:
            results: one of the results that are joined.
            keys: the metrics of the whole table, from `keys`.

        Returns:
            Those of `keys` that apply to `results`, in the same order.
        """
        names = results.metric_names if self.metrics else results.family.columns
        return [key for key in keys if key[0] in names]


def _checked_k(k: int | str, depth: int) -> int:
    if not str(k).isdecimal() or not 1 <= int(k) <= depth:
        raise UserError(
            f"these results were scored only for K from 1 to {depth}, so K cannot be {listed([str(k)])}; "
            "to score a larger K, use `sbg eval --k`"
        )
    return int(k)
