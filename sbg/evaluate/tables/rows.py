"""The rows of a joined table or figure: grouping results into models, naming rows, and choosing them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sbg.cache_schema import Lineage
from sbg.cache_schema.lineage import file_key, generator_key, split_key
from sbg.core.digests import digest
from sbg.core.errors import UserError
from sbg.evaluate.evaluation import Evaluation
from sbg.evaluate.records import RowKey
from sbg.evaluate.text import all_listed, listed
from sbg.evaluate.values import Method
from sbg.metrics.scores import Key, Scores, metric_named

_SEED_ENTRY, _WEIGHTS_ENTRY = "train.seed", "model.weights"

Runs = dict[Path, Evaluation]
"""The results of relation models that differ only in their seed, by folder."""


class TestSet(NamedTuple):
    """The test set of a row.

    Attributes:
        name: the name of the data set if it is known, or else a name such as `set 2`. By default, each test
            set of a table has a different name.
        images: the number of images that have relations.
        is_named: whether the name comes from the data set or from the user.
    """

    name: str
    images: int
    is_named: bool

    def __str__(self) -> str:
        return f"{self.name} ({self.images:,} images)"


@dataclass(frozen=True, eq=False)
class Row:
    """One method on one model, for one task.

    Attributes:
        model, method: the names that the table shows.
        runs: the results of those relation models on which the method was scored.
        methods: the method in each of `runs`.
        aliases: every name by which an option can choose the row.
    """

    model: str
    method: str
    test_set: TestSet
    runs: Runs
    methods: dict[Path, Method]
    aliases: frozenset[str]

    @property
    def results(self) -> Evaluation:
        """The first of `runs`. All of them have the same task, split and ground truth."""
        return next(iter(self.runs.values()))

    @property
    def key(self) -> RowKey:
        """The identity of the row's first seed."""
        return next(iter(self.methods.values())).records[0].key

    @cached_property
    def seeds(self) -> list[Scores]:
        """The scores of every seed. Seeds are repeated as needed to give all relation models equal weight."""
        by_model = [method.seeds for method in self.methods.values()]
        length = math.lcm(*map(len, by_model))
        return [scores for seeds in by_model for scores in seeds * (length // len(seeds))]

    def as_method(self) -> Method:
        return Method(self.model, self.method, self.seeds, [])

    def beside(self, other: "Row") -> "Row":
        """Return this row as it is compared with `other`: on only those relation models that both have.

        If the two rows share no relation model, they are rows of different models, and all runs count.
        """
        if not (shared := [folder for folder in self.runs if folder in other.runs]):
            return self
        return replace(
            self,
            runs={folder: self.runs[folder] for folder in shared},
            methods={folder: self.methods[folder] for folder in shared},
        )

    def can_be_compared_with(self, other: "Row") -> bool:
        is_unmatched = self.model == other.model and self.runs.keys().isdisjoint(other.runs)
        return self is not other and pairing(self.results) == pairing(other.results) and not is_unmatched

    def samples(self, key: Key) -> list[float]:
        """Return the values whose spread is shown.

        There is one value for each relation model. With only one relation model, there is one for each seed.
        """
        if len(self.runs) > 1:
            return [method.mean(key) for method in self.methods.values()]
        return [scores.get(key) for scores in self.seeds]

    def definition(self, name: str) -> str:
        """Return the row's `Metric.definition`. Two rows are comparable on the metric only if it is equal."""
        first, *others = (
            metric_named(name).definition(results.ground_truth) for results in self.runs.values()
        )
        if any(other != first for other in others):
            raise UserError(
                f"the relation models of {self.model!r} have different train splits, "
                f"so their {name} cannot be averaged; give the models different names with --rename"
            )
        return first

    def caveats(self) -> list[str]:
        """Return the method's own caveats. A caveat that only some seeds have names those seeds."""
        seeds_by_caveat = defaultdict(list)
        for folder, method in self.methods.items():
            for record in method.records:
                place = f" in {folder.as_posix()}" if len(self.runs) > 1 else ""
                for caveat in record.caveats:
                    seeds_by_caveat[caveat].append(f"seed {record.key.seed or 0}{place}")
        total = len(set(self.seeds))
        return [
            f"{self.method}: {caveat}"
            if len(seeds) == total
            else f"{self.method} of {self.model}, {' and '.join(seeds)}: {caveat}"
            for caveat, seeds in seeds_by_caveat.items()
        ]


class _Model(NamedTuple):
    name: str
    runs: Runs
    aliases: frozenset[str]

    @property
    def results(self) -> Evaluation:
        return next(iter(self.runs.values()))


def table_rows(
    loaded: Mapping[Path, Evaluation],
    keys: Mapping[Path, Sequence[Key]],
    renames: Sequence[str] | Mapping[str, str] = (),
) -> list[Row]:
    """Return every row of the results.

    Args:
        keys: for each folder, the metrics that are shown.
        renames: texts of the form `OLD=NEW`, or a mapping from old names to new names.
    """
    (first_folder, first), *_ = loaded.items()
    for folder, results in loaded.items():
        if results.split != first.split:
            raise UserError(
                f"{folder} holds results of split {results.split!r}, "
                f"but {first_folder} holds results of split {first.split!r}; "
                "run `sbg eval` on the same split for both"
            )
    test_sets = _test_sets(loaded)
    models = _with_distinct_names(_grouped_by_seed(loaded), keys)
    known = [
        alias for model in models for row in _rows_of(model, test_sets, {}) for alias in sorted(row.aliases)
    ]
    new_names = _read_renames(renames, [*known, *(test_set.name for test_set in test_sets.values())])
    test_sets = {
        folder: test_set._replace(name=new_names[test_set.name], is_named=True)
        if test_set.name in new_names
        else test_set
        for folder, test_set in test_sets.items()
    }
    models = _renamed(models, new_names, test_sets, keys)
    return [row for model in models for row in _rows_of(model, test_sets, new_names)]


def chosen_rows(names: Sequence[str], rows: Sequence[Row]) -> list[Row]:
    """Return the rows that `names` choose, in that order. A name is a method, a model or `MODEL/METHOD`."""
    return [*dict.fromkeys(row for name in names for row in rows_called(name, rows))]


def rows_called(name: str, rows: Sequence[Row]) -> list[Row]:
    """Return the rows that an option means by `name`. Refuse a name that fits no row."""
    if matches := [row for row in rows if name in row.aliases]:
        return matches
    raise UserError(
        f"these results have no row {listed([name])}; give a method "
        f"({all_listed(row.method for row in rows)}), "
        f"a model ({all_listed(row.model for row in rows)}) or MODEL/METHOD"
    )


def baselines_of(rows: Sequence[Row], name: str) -> dict[Row, Row]:
    """Return the baseline of each row, which is one of the rows that are called `name`.

    The baseline is that of the row's own model, if the model has one. Otherwise at most one row called `name`
    may have the same task and ground truth as the row. The result leaves out the baselines themselves, and
    the rows that cannot be paired with any baseline.
    """
    named, baselines = rows_called(name, rows), {}
    for row in rows:
        pairable = [other for other in named if pairing(other.results) == pairing(row.results)]
        candidates = [other for other in pairable if other.model == row.model] or pairable
        if len(candidates) > 1:
            raise UserError(
                f"--baseline {name} fits several rows, "
                f"so sbg cannot choose one for {row.model}/{row.method}; "
                f"name one row, as in --baseline {candidates[0].model}/{candidates[0].method}"
            )
        if candidates and row.can_be_compared_with(candidates[0]):
            baselines[row] = candidates[0]
    return baselines


def _test_sets(loaded: Mapping[Path, Evaluation]) -> dict[Path, TestSet]:
    # Results of format version 1 have only a digest that depends on the order of the images. They take the
    # order-free digest from other results that have the same images in the same order.
    unordered = {
        results.ground_truth_digest: results.test_set for results in loaded.values() if results.test_set
    }
    groups: dict[object, Runs] = defaultdict(dict)
    for folder, results in loaded.items():
        identity = unordered.get(results.ground_truth_digest, results.ground_truth_digest)
        groups[identity, len(results.predicates)][folder] = results
    names = [
        next((results.dataset for results in group.values() if results.dataset), None)
        for group in groups.values()
    ]
    test_sets: dict[Path, TestSet] = {}
    for number, (dataset, group) in enumerate(zip(names, groups.values(), strict=True), start=1):
        name = dataset if dataset and names.count(dataset) == 1 else f"{dataset or ''} set {number}".strip()
        images = len(np.unique(next(iter(group.values())).ground_truth.images))
        test_sets |= dict.fromkeys(group, TestSet(name, images, dataset is not None))
    return test_sets


def _grouped_by_seed(loaded: Mapping[Path, Evaluation]) -> list[_Model]:
    """Group the results into models. Results share a model if only the relation model's seed differs."""
    groups: dict[object, Runs] = defaultdict(dict)
    for folder, results in loaded.items():
        lineage = results.lineage or Lineage()
        identity = results.model, pairing(results), _digest_without_seed(lineage)
        groups[identity if _SEED_ENTRY in lineage.settings else folder][folder] = results
    models = []
    for group in groups.values():
        seeds = {results.lineage and results.lineage.settings.get(_SEED_ENTRY) for results in group.values()}
        # Results are not averaged if a seed repeats, because they would not be a sample of different seeds.
        for runs in [group] if len(seeds) == len(group) else [{folder: group[folder]} for folder in group]:
            name = next(iter(runs.values())).model
            models.append(_Model(name, runs, frozenset({name})))
    return models


def pairing(results: Evaluation) -> object:
    """Return a key that is equal for results that can be paired image by image."""
    return results.task, results.family, results.ground_truth_digest, len(results.predicates)


def _digest_without_seed(lineage: Lineage) -> str:
    """Return a digest of the project's entries and inputs, without the seed and what depends on the seed."""
    seed_dependent = {
        _SEED_ENTRY,
        _WEIGHTS_ENTRY,
        *map(split_key, lineage.splits),
        *map(generator_key, lineage.generators),
        *map(file_key, lineage.files),
    }
    # An entry of sbg.toml has a dot in its name. Where it names a file, the digest replaces the path.
    facts = {name: value for name, value in lineage.settings.items() if "." in name} | lineage.inputs
    return digest(sorted((name, repr(value)) for name, value in facts.items() if name not in seed_dependent))


def _share_cells(first: _Model, second: _Model, keys: Mapping[Path, Sequence[Key]]) -> bool:
    """Return whether two models would fill the same cells: they share a name, a task and a metric."""
    first_keys, second_keys = (
        {key for folder in model.runs for key in keys[folder]} for model in (first, second)
    )
    return (first.name, first.results.task) == (second.name, second.results.task) and bool(
        first_keys & second_keys
    )


def _with_distinct_names(models: Sequence[_Model], keys: Mapping[Path, Sequence[Key]]) -> list[_Model]:
    """Add the folders to the names of models that would otherwise fill the same cells."""
    distinct = []
    for model in models:
        if any(other is not model and _share_cells(model, other, keys) for other in models):
            name = f"{model.name} ({', '.join(folder.as_posix() for folder in model.runs)})"
            distinct.append(_Model(name, model.runs, frozenset({name})))
        else:
            distinct.append(model)
    return distinct


def _read_renames(renames: Sequence[str] | Mapping[str, str], known: Sequence[str]) -> dict[str, str]:
    """Return a mapping from old names to new names.

    Both names may contain `=`, so the old name is the longest known name at the start of the text.
    """
    texts = [f"{old}={new}" for old, new in renames.items()] if isinstance(renames, Mapping) else renames
    new_names: dict[str, str] = {}
    for text in texts:
        old = max((name for name in known if text.startswith(f"{name}=")), key=len, default=None)
        if old is None or not text[len(old) + 1 :].strip():
            choices = all_listed(name for name in known if "/" not in name or name.endswith(")"))
            raise UserError(f"--rename {text}: give OLD=NEW, where OLD is MODEL/METHOD or one of {choices}")
        if old in new_names:
            raise UserError(f"--rename gives {listed([old])} two names; keep one of them")
        new_names[old] = text[len(old) + 1 :]
    return new_names


def _renamed(
    models: Iterable[_Model],
    new_names: Mapping[str, str],
    test_sets: Mapping[Path, TestSet],
    keys: Mapping[Path, Sequence[Key]],
) -> list[_Model]:
    """Rename the models. Models that get the same name become the seeds of one model."""
    joined: list[_Model] = []
    for old in models:
        name = new_names.get(old.name, old.name)
        model = _Model(name, old.runs, old.aliases | {name})
        for index, earlier in enumerate(joined):
            is_same_set = len({test_sets[folder].name for folder in (*earlier.runs, *model.runs)}) == 1
            if is_same_set and _share_cells(earlier, model, keys):
                if pairing(earlier.results) != pairing(model.results):
                    raise UserError(
                        f"--rename gives two models the name {name!r}, "
                        "but their images or annotations differ, so they cannot be averaged; "
                        "give the models different names"
                    )
                joined[index] = _Model(name, earlier.runs | model.runs, earlier.aliases | model.aliases)
                break
        else:
            joined.append(model)
    return joined


def _rows_of(model: _Model, test_sets: Mapping[Path, TestSet], new_names: Mapping[str, str]) -> list[Row]:
    """Return a row for each method. A method that has different settings in two folders gets two rows."""
    variants: dict[object, dict[Path, Method]] = defaultdict(dict)
    for folder, results in model.runs.items():
        for method in results.methods.values():
            variants[method.records[0].key.row][folder] = method
    labels = [next(iter(methods.values())).name for methods in variants.values()]
    rows: list[Row] = []
    for label, methods in zip(labels, variants.values(), strict=True):
        folders = ", ".join(folder.as_posix() for folder in methods)
        old = label if labels.count(label) == 1 else f"{label} ({folders})"
        addresses = [*(f"{alias}/{old}" for alias in sorted(model.aliases)), old]
        new = next((new_names[address] for address in addresses if address in new_names), old)
        if any(row.method == new for row in rows):
            raise UserError(
                f"--rename gives two rows of {model.name!r} the name {new!r}; give each row its own name"
            )
        aliases = model.aliases | {*addresses, new, f"{model.name}/{new}"}
        runs = {folder: model.runs[folder] for folder in methods}
        rows.append(Row(model.name, new, test_sets[next(iter(runs))], runs, methods, aliases))
    return rows
