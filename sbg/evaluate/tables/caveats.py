"""The notes that limit a comparison. They stand under a joined table in every format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from sbg.core.errors import UserError
from sbg.evaluate.evaluation import Evaluation
from sbg.evaluate.tables.rows import Row, pairing
from sbg.metrics.scores import Key, metric_named


def warnings_of(rows: Sequence[Row]) -> list[str]:
    """Return the reasons why the values may be wrong, each with its model and task in front."""
    lines = (
        f"{row.model}, {results.task}: {line}"
        for row in rows
        for results in row.runs.values()
        for line in results.warnings
    )
    return [*dict.fromkeys(lines)]


def omissions_of(loaded: Mapping[Path, Evaluation]) -> list[str]:
    """Return the notes on the rows that are left out, each with its folder in front."""
    return [f"{folder}: {line}" for folder, results in loaded.items() for line in results.omissions]


def caveats_of(keys: Mapping[Row, Sequence[Key]]) -> list[str]:
    """Return the notes that limit a comparison of the rows with each other or with a paper.

    `keys` maps each row to the metrics that it shows.
    """
    rows = list(keys)
    lines = [
        *_about_the_test_sets(rows),
        *_about_the_results(rows),
        *(line for row in rows for line in row.caveats()),
        *_about_the_seeds(rows),
        *_about_the_metrics(keys),
        *_about_the_groups(keys),
    ]
    return [*dict.fromkeys(lines)]


def _models(groups: Iterable[Sequence[Row]]) -> str:
    """List the models of each group, with a bar between the groups."""
    return " | ".join(", ".join(dict.fromkeys(row.model for row in group)) for group in groups)


def _about_the_test_sets(rows: Sequence[Row]) -> Iterator[str]:
    split, (test_set, *others) = rows[0].results.split, dict.fromkeys(row.test_set for row in rows)
    if split != "test":
        yield f"These are results of the {split} split, and not of the test split."
    if others:
        yield (
            "The results come from different test sets. Each test set has its own rows, "
            "and the rows of different test sets cannot be compared."
        )
    elif test_set.is_named:
        yield f"The methods were scored on the {split} split of {test_set}."
    paired: dict[object, dict[object, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        paired[row.results.task, row.results.family][pairing(row.results)].append(row)
    for groups in paired.values():
        if len(groups) > 1:
            yield (
                "These groups of models cannot be compared with each other, "
                "because their images or annotations differ: "
                f"{_models(groups.values())}."
            )


def _about_the_results(rows: Sequence[Row]) -> Iterator[str]:
    """Yield the caveats of the results. A caveat that only some of the results have names their models."""
    folders = {folder: (row.model, results) for row in rows for folder, results in row.runs.items()}
    models_by_caveat = defaultdict(list)
    for model, results in folders.values():
        for caveat in dict.fromkeys(results.caveats):
            models_by_caveat[caveat].append(f"{model}, {results.task}")
    for caveat, names in models_by_caveat.items():
        yield caveat if len(names) == len(folders) else f"{'; '.join(dict.fromkeys(names))}: {caveat}"


def _about_the_seeds(rows: Sequence[Row]) -> Iterator[str]:
    blocks = defaultdict(list)
    for row in rows:
        blocks[row.model, row.test_set, row.results.task].append(row)
    for (model, _, _), block in blocks.items():
        count = len({folder for row in block for folder in row.runs})
        if count > 1:
            yield (
                f"The rows of {model} are means over {count} relation models, "
                "and ± is the standard deviation among those models."
            )
        for row in block:
            if len(row.runs) < count:
                yield (
                    f"{row.method} was scored on only {len(row.runs)} "
                    f"of the {count} relation models of {model}. "
                    "So its values are never bold, and its differences use only those models."
                )


def _about_the_metrics(keys: Mapping[Row, Sequence[Key]]) -> Iterator[str]:
    definitions: dict[tuple[object, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row, shown in keys.items():
        for name in dict.fromkeys(name for name, _ in shown):
            definitions[(row.test_set, row.results.task), name][row.definition(name)].append(row)
    for (_, name), groups in definitions.items():
        if len(groups) > 1:
            yield (
                f"{name} depends on the triplets that were seen in training, "
                "and these models are not known to have seen the same triplets. "
                f"So {name} is compared only within each group: {_models(groups.values())}."
            )


def _about_the_groups(keys: Mapping[Row, Sequence[Key]]) -> Iterator[str]:
    """Describe the groups of predicates that are shown. Refuse a group that differs within one test set."""
    has_several_sets = len({row.test_set for row in keys}) > 1
    first_uses: dict[object, tuple[object, Sequence[int]]] = {}
    for row, shown in keys.items():
        for group in filter(None, (metric_named(name).group for name, _ in shown)):
            for folder, results in row.runs.items():
                members = results.ground_truth.predicate_groups[group]
                first, first_members = first_uses.setdefault((row.test_set, group), (folder, members))
                if members != first_members:
                    raise UserError(
                        f'{first} and {folder} have different predicates in group "{group}"; '
                        "give both the same groups with --groups"
                    )
                if folder == first:
                    yield f"{row.test_set}: {results.group_rule}" if has_several_sets else results.group_rule
