"""`Evaluation`: the scores of one evaluation, from which every table and figure is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from sbg.cache_schema import Lineage
from sbg.evaluate.groups import describe_groups, thirds
from sbg.evaluate.records import Record, labels_of
from sbg.evaluate.text import one_line
from sbg.evaluate.values import Method
from sbg.metrics.intervals import Resampling
from sbg.metrics.open_images import OPEN_IMAGES_KS
from sbg.metrics.scores import GROUPED, METRICS, RECALLS, Family, Key, Scores, metric_named
from sbg.metrics.scoring import with_exact_k
from sbg.metrics.tallies import LIST_RANKINGS, GroundTruth, PredicateGroups


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The scores of every correction on one split of one cache. `Results` describes the attributes."""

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
