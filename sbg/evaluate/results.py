"""The results of one evaluation: the tables of its CSV files, its figures, and saving and loading it."""

import html
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from sbg.core.errors import UserError
from sbg.evaluate.differences import compared_keys, difference_table
from sbg.evaluate.evaluation import Evaluation
from sbg.evaluate.tallies_file import TALLIES_FILE, read_tallies, write_tallies
from sbg.evaluate.values import Method, value_frame
from sbg.metrics.scores import Key, Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RUN_FILE = "run.json"
TABLE_FILES = ("metrics.csv", "summary.csv", "per_predicate.csv", "differences.csv", TALLIES_FILE)
FURTHER_FILES = ("means.csv", "groups.csv", "confusions.csv")
"""Results are complete without these files: older releases wrote none, and not every cache has groups."""

_BY_PREDICATE = {"mR": "R", "ng-mR": "ng-R", "mAcc": "Acc", "triplet-mAcc": "triplet-Acc", "IMR": "IMR"}
_RANK_COLUMNS = {
    "graph": "rank",
    "ng": "ng_rank",
    "pair": "pair_rank",
    "independent": "independent_rank",
    "predicate": "predicate_rank",
    "triplet": "triplet_rank",
}


def _count_confusions(seeds: Sequence[Scores]) -> pd.Series:
    """Count the distinct relations by true and wrongly predicted predicate, as a mean over `seeds`."""
    ground_truth, confused = seeds[0].ground_truth, []
    for scores in seeds:
        assert scores.predictions is not None
        is_wrong = (scores.predictions > 0) & (scores.predictions != ground_truth.predicates)
        predicate_pairs = np.column_stack([ground_truth.predicates, scores.predictions])
        confused.append(predicate_pairs[is_wrong & ground_truth.is_distinct])
    frame = pd.DataFrame(np.concatenate(confused), columns=["true", "predicted"])
    return frame.value_counts(sort=False).sort_index() / len(seeds)


def split_folder(results: Path, split: str) -> Path:
    """Return the usual folder for the results on `split`.

    Every split but test has a subfolder, so that scoring it does not replace the results on test.
    """
    return results if split == "test" else results / split


class Results(Evaluation):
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

    def __repr__(self) -> str:
        table = self._shown().to_string(float_format="{:.1f}".format)
        return "\n".join([self.title, table, *self.warnings, *self.caveats, *self.omissions])

    def _repr_html_(self) -> str:
        lines = self.title, *self.warnings, *self.caveats, *self.omissions
        title, *notes = (f"<p>{html.escape(line)}</p>" for line in lines)
        return "".join([title, self._shown().to_html(float_format="{:.1f}".format), *notes])

    def _shown(self) -> pd.DataFrame:
        return self.summary().drop(columns=["model", "task", "split"]).set_index("method").rename_axis(None)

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
            name: _count_confusions(method.seeds)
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
            method, found = self.methods[name], _commonest_confusions(before, after, limit)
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


def _commonest_confusions(before: pd.Series, after: pd.Series, limit: int) -> pd.DataFrame:
    """Return the `limit` commonest confusions of `before` and of `after`, each with both of its counts.

    Both arguments come from `_count_confusions`. The result is sorted by the count in `before`, largest
    first. Among equal counts, the lower true predicate comes first, and then the lower predicted predicate.
    """
    chosen = before.nlargest(limit).index.union(after.nlargest(limit).index).sort_values()
    counts = {"count_before": before, "count_after": after}
    frame = pd.DataFrame({name: series.reindex(chosen, fill_value=0) for name, series in counts.items()})
    return frame.sort_values("count_before", ascending=False, kind="stable").reset_index()


def relation_ranks(rows: Sequence[Scores], classes: Sequence[str], predicates: Sequence[str]) -> pd.DataFrame:
    """Return the DataFrame of `Results.ranks`. `classes` and `predicates` do not include the background."""
    ground_truth = rows[0].ground_truth
    if ground_truth.boxes is None or ground_truth.labels is None:
        raise UserError(
            "an older sbg wrote these results, and did not save each relation's subject and object; "
            "run `sbg eval` again"
        )
    class_names, predicate_names = (np.array([None, *names], dtype=object) for names in (classes, predicates))
    relations = {
        "image_id": np.array(ground_truth.image_ids, dtype=object)[ground_truth.images],
        "subject_box": ground_truth.boxes[:, 0],
        "object_box": ground_truth.boxes[:, 1],
        "subject": class_names[ground_truth.labels[:, 0]],
        "predicate": predicate_names[ground_truth.predicates],
        "object": class_names[ground_truth.labels[:, 1]],
        "is_repeat": ~ground_truth.is_distinct,
    }
    if ground_truth.is_unseen is not None:
        relations["is_zero_shot"] = ground_truth.is_unseen
    frames = []
    for scores in rows:
        # A miss has an infinite rank and not NaN, so that `rank <= k` is false and a mean counts the miss.
        ranks = {
            _RANK_COLUMNS[ranking]: np.where(positions < scores.depth, positions + 1.0, np.inf)
            for ranking, positions in scores.ranks.items()
        }
        predicted = None if scores.predictions is None else predicate_names[scores.predictions]
        identity = {"method": scores.method, "seed": scores.seed, "depth": scores.depth}
        frames.append(
            pd.DataFrame(identity | relations | {"predicted": predicted} | ranks).astype({"seed": "Int64"})
        )
    return pd.concat(frames, ignore_index=True)
