"""The results of one evaluation: its scores, the tables made from them, and saving and loading them."""

import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from sbg.cache_schema import Lineage
from sbg.core.errors import UserError
from sbg.evaluate.confusions import commonest_confusions, count_confusions
from sbg.evaluate.groups import describe_groups, thirds
from sbg.evaluate.records import Record, labels_of
from sbg.evaluate.relation_ranks import relation_ranks
from sbg.evaluate.tallies_file import TALLIES_FILE, read_tallies, write_tallies
from sbg.evaluate.text import one_line
from sbg.evaluate.values import INTERVAL, Method, value_frame
from sbg.metrics.intervals import Resampling
from sbg.metrics.open_images import OPEN_IMAGES_KS
from sbg.metrics.scores import GROUPED, METRICS, RECALLS, Family, Key, Scores, metric_named
from sbg.metrics.scoring import with_exact_k
from sbg.metrics.tallies import LIST_RANKINGS, GroundTruth, PredicateGroups

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RUN_FILE = "run.json"
TABLE_FILES = ("metrics.csv", "summary.csv", "per_predicate.csv", "differences.csv", TALLIES_FILE)
FURTHER_FILES = ("means.csv", "groups.csv", "confusions.csv")
"""Results are complete without these files: older releases wrote none, and not every cache has groups."""

_DIFFERENCES = ["model", "method", "baseline_model", "baseline", "task", "split", "metric", "k", *INTERVAL]
_BY_PREDICATE = {"mR": "R", "ng-mR": "ng-R", "mAcc": "Acc", "triplet-mAcc": "triplet-Acc", "IMR": "IMR"}


def split_folder(results: Path, split: str) -> Path:
    """Return the usual folder for the results on `split`.

    Every split but test has a subfolder, so that scoring it does not replace the results on test.
    """
    return results if split == "test" else results / split


@dataclass(frozen=True, eq=False)
class Results:
    """The scores of every correction on one split of one cache.

    `evaluate` returns the results, and `Results.load` reads them from a folder. A notebook shows them as a
    table. All metrics are in percent.

    Attributes:
        model: the name of the model in tables.
        task: `predcls`, `sgcls` or `sgdet`.
        split: the name of the split that was scored.
        ground_truth_digest: the digest of the split's annotations, from `Manifest.ground_truth`.
        predicates: the names of the P predicates, without the background.
        train_counts: the number of training relations of each predicate, or None if the cache has no counts.
        ground_truth: the annotated relations of the split.
        records: the record of each method and seed, in the order of the table.
        notes: all notes on the table.
        scores: the `Scores` of each method and seed, in the same order. The uncorrected model comes first.
        test_set: a digest of the scored images and their annotations that does not depend on their order. It
            is None in results of format version 1.
        lineage: the settings and the digests of the cache that was scored. It is None in results of
            format version 1.
        warnings: the reasons why the values may be wrong. Every table shows them, in every format.
        caveats: those of the notes on the whole table that limit a comparison. `sbg table` repeats them.
        classes: the names of the object classes, without the background. It is empty in the results of older
            releases.
        dataset: the name of the data set, or None if it is unknown.
        further_ks: the values of K that were asked for beside the usual ones.
        curves: the points of the trade-off figure, by method and strength. They are scored for the report.
        left_out: the records of rows that are out of date. They are kept, but no table shows them.
        omissions: a note on each row that is left out.
        cache: the path from the folder of the results to the cache that was scored, or its `s3://` address.
        folder_name: the name of the folder that the results were written to.
    """

    model: str
    task: str
    split: str
    ground_truth_digest: str
    predicates: Sequence[str]
    train_counts: Sequence[int] | None
    ground_truth: GroundTruth
    records: Sequence[Record]
    notes: Sequence[str] = ()
    test_set: str | None = None
    lineage: Lineage | None = None
    warnings: Sequence[str] = ()
    caveats: Sequence[str] = ()
    classes: Sequence[str] = ()
    dataset: str | None = None
    further_ks: Sequence[int] = ()
    left_out: Sequence[Record] = ()
    omissions: Sequence[str] = ()
    cache: str | None = None
    folder_name: str | None = None

    def __repr__(self) -> str:
        table = self._shown().to_string(float_format="{:.1f}".format)
        return "\n".join([self.title, table, *self.warnings, *self.caveats, *self.omissions])

    def _repr_html_(self) -> str:
        lines = self.title, *self.warnings, *self.caveats, *self.omissions
        title, *notes = (f"<p>{html.escape(line)}</p>" for line in lines)
        return "".join([title, self._shown().to_html(float_format="{:.1f}".format), *notes])

    def _shown(self) -> pd.DataFrame:
        return self.summary().drop(columns=["model", "task", "split"]).set_index("method").rename_axis(None)

    @property
    def title(self) -> str:
        return (
            f"{one_line(self.model)}, {self.task}, {self.split}: {len(self.ground_truth.image_ids):,} images"
        )

    @cached_property
    def scores(self) -> list[Scores]:
        shared: dict[str, Any] = {"ground_truth": self.ground_truth}
        if self.records[0].scores.open_images is None:
            shared["open_images"] = None  # An earlier run may have scored its rows with these metrics.
        labelled = zip(self.records, labels_of([record.key for record in self.records]), strict=True)
        return with_exact_k([replace(record.scores, method=label, **shared) for record, label in labelled])

    @property
    def curves(self) -> dict[str, Mapping[float, Scores]]:
        labelled = reversed(list(zip(self.scores, self.records, strict=True)))
        return {scores.method: record.curve for scores, record in labelled if record.curve}

    @property
    def family(self) -> Family:
        return self.scores[0].family

    @property
    def keys(self) -> list[Key]:
        """The `(name, k)` of every metric in metrics.csv."""
        return self.with_further_ks(self.scores[0].keys())

    @property
    def summary_keys(self) -> list[Key]:
        """The `(name, k)` of the metrics in summary.csv, apart from those of Open Images."""
        return self.with_further_ks(self.family.keys)

    def with_further_ks(self, keys: Sequence[Key]) -> list[Key]:
        """Return `keys` with `further_ks` added to each recall, or to each accuracy if there is no recall."""
        widened = []
        for name in dict.fromkeys(name for name, _ in keys):
            ks = {k for other, k in keys if other == name}
            if name not in OPEN_IMAGES_KS and (
                self.family != RECALLS or metric_named(name).ranking in LIST_RANKINGS
            ):
                ks.update(self.further_ks)
            widened += [(name, k) for k in sorted(ks)]
        return widened

    @property
    def open_images_keys(self) -> list[Key]:
        return self.scores[0].open_images_keys

    @property
    def group_keys(self) -> list[Key]:
        """The `(name, k)` of each group's mR, or of its mAcc if the pairs cannot be ranked."""
        name = self.family.columns[1]
        groups = self.ground_truth.predicate_groups
        return self.with_further_ks([(f"{group}-{name}", k) for group in groups for k in METRICS[name].ks])

    @property
    def metric_names(self) -> list[str]:
        """The names of all metrics that can be read from these results, those of the groups included."""
        names = [*dict.fromkeys(name for name, _ in self.keys)]
        groups = self.ground_truth.predicate_groups
        return names + [f"{group}-{name}" for name in GROUPED if name in names for group in groups]

    @property
    def group_rule(self) -> str:
        """A sentence that says how the predicates are grouped."""
        return describe_groups(self.ground_truth.predicate_groups, self.train_counts, len(self.predicates))

    def with_groups(self, groups: PredicateGroups | None = None) -> Self:
        """Return a copy with these groups of predicates, or by default with head, body and tail."""
        groups = groups or thirds(self.train_counts)
        return replace(self, ground_truth=replace(self.ground_truth, predicate_groups=groups))

    @property
    def dropped_pairs(self) -> bool:
        """Whether a value may be approximate because a split of the cache keeps only its best pairs."""
        return self.scores[0].exact_k is not None

    @cached_property
    def methods(self) -> dict[str, Method]:
        """The rows of the table by name, in the order in which they were scored.

        Each is a `Method`, whose `seeds` are the `Scores` of its seeds. For example,
        `results.methods["reweight"].mean(("mR", 50))` is the mean mR@50 of that row.
        """
        methods = {scores.method: Method(self.model, scores.method, [], []) for scores in self.scores}
        for scores, record in zip(self.scores, self.records, strict=True):
            methods[scores.method].seeds.append(scores)
            methods[scores.method].records.append(record)
        return methods

    @property
    def best_baseline(self) -> Method:
        """The baseline with the best headline, which may be the uncorrected model."""
        baselines = (method for method in self.methods.values() if method.is_baseline)
        return max(baselines, key=lambda method: method.headline)

    @cached_property
    def resampling(self) -> Resampling:
        return Resampling(self.scores, [*self.keys, *self.group_keys])

    @cached_property
    def headline_resampling(self) -> Resampling:
        """The same draws as `resampling`, for only the headline. A printed table needs no other intervals."""
        return vars(self).get("resampling") or Resampling(self.scores, self.family.headline)

    def metrics(self) -> pd.DataFrame:
        """Return the table of metrics.csv, with every metric of every seed.

        Returns:
            A DataFrame with a row for each method, seed, metric and K. Its columns are `model`, `method`,
                `seed`, `task`, `split`, `metric`, `k`, `value`, and the 95% interval `ci_low` and `ci_high`.
                If pairs were dropped, there is also a column `approximate`.
        """
        seeds = [Method(self.model, scores.method, [scores], []) for scores in self.scores]
        frame = self._values(seeds, self.keys).drop(columns=["seed_std", "seed_min", "seed_max"])
        frame["seeds"] = pd.array([scores.seed for scores in self.scores], "Int64").repeat(len(self.keys))
        return frame.rename(columns={"seeds": "seed"})

    def summary(self) -> pd.DataFrame:
        """Return the table of summary.csv, with the main metrics of each method as a mean over its seeds.

        Returns:
            A DataFrame with a row for each method. Its columns are `model`, `method`, the number of `seeds`,
                `task`, `split`, and one for each metric and K, such as `mR@50`. The metrics are R, mR and A,
                or Acc, mAcc and F-Acc if the pairs cannot be ranked, and those of Open Images if they were
                computed. If pairs were dropped, there is also a column `approximate`.
        """
        keys = [*self.summary_keys, *self.open_images_keys]
        frame = value_frame(self.methods.values(), keys)
        values = frame["value"].to_numpy().reshape(-1, len(keys))
        return pd.DataFrame(
            self._method_identity(method)
            | {f"{name}@{k}": value for (name, k), value in zip(keys, row, strict=True)}
            | self._mark(method.is_exact(*keys))
            for method, row in zip(self.methods.values(), values, strict=True)
        )

    def means(self) -> pd.DataFrame:
        """Return the table of means.csv, with each metric's mean over seeds, its interval and its spread."""
        return self._values(self.methods.values(), self.keys)

    def groups(self) -> pd.DataFrame:
        """Return the table of groups.csv, with the mR of each group of predicates.

        If the pairs cannot be ranked, the table holds mAcc in place of mR.

        Returns:
            A DataFrame with a row for each method, group and K, which is empty if there are no groups.
                `predicates` and `count` are the group's numbers of predicates and of annotated relations.
                `value` is the mean over the seeds, `ci_low` and `ci_high` are its 95% interval, and
                `seed_std`, `seed_min` and `seed_max` are the spread over the seeds.
        """
        if not self.group_keys:
            return pd.DataFrame()
        name, counts = self.family.columns[1], self.ground_truth.predicate_counts()
        frame = self._values(self.methods.values(), self.group_keys)
        sizes = {
            f"{group}-{name}": (group, len(members), counts[np.asarray(members) - 1].sum())
            for group, members in self.ground_truth.predicate_groups.items()
        }
        lines = [sizes[metric] for metric in frame["metric"]]
        described = pd.DataFrame(lines, columns=["group", "predicates", "count"])
        values = frame.loc[:, "metric":].assign(metric=name)
        return pd.concat([frame.loc[:, :"split"], described, values], axis=1)

    def confusions(self, limit: int = 20) -> pd.DataFrame:
        """Return the table of confusions.csv, with the predicates that are most often mistaken for others.

        Args:
            limit: how many confusions to take. Each method gets the `limit` commonest confusions of the
                uncorrected model, and the `limit` commonest after the correction.

        Returns:
            A DataFrame with a row for each method, `true_predicate` and `predicted_predicate`. `true_count`
                is the number of distinct relations with the true predicate. `count_before` is how many of
                them the uncorrected model confuses in this way, and `count_after` is the same for the method,
                as a mean over its seeds.

        Raises:
            UserError: if an older release wrote the results without the predicted predicates.
        """
        counts = {
            name: count_confusions(method.seeds)
            for name, method in self.methods.items()
            if all(scores.predictions is not None for scores in method.seeds)
        }
        if (before := counts.get(self.scores[0].method)) is None:
            raise UserError(
                "an older sbg wrote these results, and did not save the predicted predicates; "
                "run `sbg eval` again"
            )
        names = np.array(["", *self.predicates], dtype=object)
        totals = np.bincount(self.ground_truth.predicates[self.ground_truth.is_distinct])
        frames = []
        for name, after in counts.items():
            method, found = self.methods[name], commonest_confusions(before, after, limit)
            true, predicted = (found.pop(column).to_numpy(dtype=int) for column in ("true", "predicted"))
            labels = {"true_predicate": names[true], "predicted_predicate": names[predicted]}
            # In SGDet, no bound says whether a dropped pair would have matched a relation.
            is_exact = self.task != "sgdet" and method.is_exact(("Acc", 1))
            columns = labels | {"true_count": totals[true]} | dict(found) | self._mark(is_exact)
            frames.append(pd.DataFrame(self._method_identity(method) | columns))
        return pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)

    def per_predicate(self) -> pd.DataFrame:
        """Return the table of per_predicate.csv, with a row for each method, seed and predicate."""
        counts = {"train_count": self.train_counts, "count": self.ground_truth.predicate_counts()}
        keys = [(name, k) for name, k in self.keys if name in _BY_PREDICATE]
        groups = {
            predicate: name
            for name, members in self.ground_truth.predicate_groups.items()
            for predicate in members
        }
        frames = [
            pd.DataFrame(
                self._identity(scores)
                | {"predicate": self.predicates, **counts}
                | {f"{_BY_PREDICATE[name]}@{k}": scores.by_predicate(name, k) for name, k in keys}
                | (scores.open_images.by_predicate() if scores.open_images else {})
                | self._mark(all(scores.is_exact(*key) for key in keys))
                | {"group": [groups.get(index + 1) for index in range(len(self.predicates))]}
            ).astype({"seed": "Int64", "train_count": "Int64"})
            for scores in self.scores
        ]
        return pd.concat(frames, ignore_index=True)

    def differences(self) -> pd.DataFrame:
        """Return the table of differences.csv, with each method minus each earlier method."""
        compared = [*self.with_further_ks(compared_keys(self.family)), *self.open_images_keys]
        pairs = [(method, baseline) for baseline, method in combinations(self.methods.values(), 2)]
        return difference_table(pairs, self, self.resampling, compared)

    def ranks(self) -> pd.DataFrame:
        """Return the ranks of every annotated relation, from which you can compute your own metrics.

        Ranks count from 1, so a relation is a hit at K if its rank is K or less. The rank is infinite if the
        relation is not among the first `depth` entries of the list.

        Returns:
            A DataFrame with a row for each method, seed and annotated relation. docs/reference/outputs.md
                describes the columns.

        Raises:
            UserError: if an older release wrote the results without the objects of each relation.
        """
        return relation_ranks(self.scores, self.classes, self.predicates)

    def plot(self, figure: str = "tradeoff", **options: Any) -> "Figure":
        """Draw a figure of `sbg plot`.

        Args:
            figure: `tradeoff`, `per-predicate` or `examples`. The first has curves only if `evaluate` wrote a
                report for these results.
            **options: the options of `sbg plot`, which are `rows`, `rename`, `baseline`, `k` and `width`. The
                examples also need the `cache` that was scored. They take the ids of some `images`, and a
                function `find_image` that returns the picture for an id.

        Returns:
            A matplotlib `Figure`, which a notebook shows, and which you can edit and save with `savefig`.

        Raises:
            UserError: if there is no such figure, or if an option names something that the results lack.
        """
        from sbg.evaluate.figures.plot import figure_of  # matplotlib is slow to import

        return figure_of(self, figure, **options)

    def save(self, folder: Path | str) -> None:
        """Write tallies.npz to `folder`. `load` restores the results from that file."""
        write_tallies(Path(folder), {name: getattr(self, name) for name in self.__dataclass_fields__})

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        """Load the results that `sbg eval` or `evaluate` wrote. The cache is not needed.

        Args:
            folder: the folder of the results. Only its tallies.npz is read.

        Returns:
            The `Results`.

        Raises:
            UserError: if tallies.npz is missing, is damaged, or comes from a newer sbg.
        """
        results = cls(**read_tallies(Path(folder)))
        return results.with_groups(results.ground_truth.predicate_groups)

    def _identity(self, scores: Scores) -> dict[str, Any]:
        names = {"model": self.model, "method": scores.method, "seed": scores.seed}
        return names | {"task": self.task, "split": self.split}

    def _method_identity(self, method: Method) -> dict[str, Any]:
        names = {"model": self.model, "method": method.name, "seeds": len(method.seeds)}
        return names | {"task": self.task, "split": self.split}

    def _values(self, methods: Iterable[Method], keys: Sequence[Key]) -> pd.DataFrame:
        frame = value_frame(methods, keys, self.resampling)
        frame.insert(3, "task", self.task)
        frame.insert(4, "split", self.split)
        return frame if self.dropped_pairs else frame.drop(columns="approximate")

    def _mark(self, is_exact: bool) -> dict[str, bool]:
        return {"approximate": not is_exact} if self.dropped_pairs else {}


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
    pairs: Sequence[tuple[Method, Method]], results: Results, resampling: Resampling, compared: Sequence[Key]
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
