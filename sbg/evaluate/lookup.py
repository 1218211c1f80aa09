"""Finding the row that `sbg export` or `sbg predict` is asked for, with its record in the results."""

from collections.abc import Callable, Sequence
from pathlib import Path

from sbg.cache_schema import Cache
from sbg.core.errors import UserError
from sbg.corrections import Correction, Inf
from sbg.corrections.baselines import new_baselines
from sbg.corrections.names import check_name
from sbg.evaluate.folder import stored_results
from sbg.evaluate.records import Record, Strength, labels_of, split_strength
from sbg.evaluate.rows import Row, new_rows, require_correction, require_working_strength
from sbg.evaluate.stored_rows import Inputs
from sbg.evaluate.text import all_listed


def find_row(
    cache: Cache,
    method: Correction | str,
    inputs: Inputs,
    generators: Callable[[], Sequence[Correction]],
    seed: int | None = None,
    strength: Strength = None,
    dlfe_file: Path | str | None = None,
) -> tuple[Row, Record | None]:
    """Return a fitted row as `sbg eval` makes it, and its current record if the results have one.

    Args:
        method: a correction, or the label of a row that sbg defines.
        inputs: the folder of the results, and the split.
        generators: a function that loads the cache's generators.
        seed: which seed of the labelled row to take. The default is the first.
        strength: the strength of the row, if the label gives none.
    """
    stored = results.records if (results := stored_results(inputs.folder)) else ()
    records = [each for each in stored if not inputs.why_out_of_date(each.lineage)]
    if isinstance(method, str):
        baselines = new_baselines(cache.header, dlfe_file or inputs.dlfe_file(records))
        row = _labelled(new_rows([*baselines, Inf(), *generators()], cache, inputs), method, seed)
    else:
        check_name(require_correction(method))
        (row,) = new_rows([method], cache, inputs)
    row = row if strength is None else row.at(strength)
    row.fitted()
    if inputs.split in cache.splits():
        require_working_strength(row, inputs.split)
    by_key = {(each.key.request, each.key.strength, each.key.seed or 0): each for each in records}
    return row, by_key.get((row.key.request, row.key.strength, row.key.seed or 0))


def _labelled(rows: Sequence[Row], label: str, seed: int | None) -> Row:
    """Return the row that the user calls `label`. That is the label of one of `rows`, or LABEL@STRENGTH."""
    labels = labels_of([row.key for row in rows])
    wanted, strength = split_strength(label)
    if not (namesakes := [row for row, each in zip(rows, labels, strict=True) if each == wanted]):
        raise UserError(
            f"{rows[0].cache.location} has no row {wanted!r}; choose one of {all_listed(labels)}, "
            "or give your own correction as FILE.py:CLASS, with the same options as in `sbg eval`"
        )
    if not (chosen := [row for row in namesakes if seed in (None, row.key.seed)]):
        seeds = ", ".join(str(row.key.seed) for row in namesakes if row.key.seed is not None)
        raise UserError(
            f"{wanted} has no seed {seed}; " + (f"choose one of {seeds}" if seeds else "leave out --seed")
        )
    return chosen[0].at(strength)
