"""`sbg export`: finding the correction of a row, fitting it if necessary, and writing its predictions."""

from pathlib import Path

from sbg.cache_schema import Cache
from sbg.core.console import note
from sbg.core.devices import explain_out_of_memory
from sbg.core.errors import NO_LOGITS, UserError
from sbg.core.files import replacing, require_replaceable
from sbg.corrections import Correction
from sbg.evaluate.lookup import find_row
from sbg.evaluate.records import Strength
from sbg.evaluate.results import split_folder
from sbg.evaluate.stage import check_lineage
from sbg.evaluate.stored_rows import Inputs
from sbg.evaluate.text import listed
from sbg.export import eval_results, jsonl, sgbench
from sbg.export.images import ScoredSplit
from sbg.train_bgan import load_generators

_FORMATS = {"jsonl": jsonl, "eval_results": eval_results, "sgbench": sgbench}


@explain_out_of_memory()
def export(
    cache: Cache | Path | str,
    method: Correction | str,
    out: Path | str,
    *,
    split: str = "test",
    format: str = "jsonl",
    seed: int | None = None,
    top: int = 100,
    dlfe_frequencies: Path | str | None = None,
    strength: Strength = None,
    results: Path | str = "results",
) -> Correction:
    """Write the predictions of one row of a results table to a file.

    The memory that this needs does not grow with the size of the split.

    Args:
        cache: the cache, or its location.
        method: a correction, or the name of a row. The name is that of a baseline, `inf` or a generator.
            `NAME@STRENGTH` is that row at another strength, and `NAME@val` is that row at the strength that
            is best on val. A correction that is not fitted is fitted first.
        out: the file to write. An existing file is replaced only if it is an unchanged export of this cache.
        split: the split to export.
        format: `jsonl`, `eval_results` or `sgbench`.
        seed: which seed to export if several generators have the name. The default is the lowest seed.
        top: the largest number of relations to write for an image. `eval_results` always holds all pairs.
        dlfe_frequencies: a JSON file with DLFE's `c`, for the row `dlfe`. The default is the file that the
            row was scored with.
        strength: a number or `val`, to export a correction's row at that strength.
        results: the project's folder of results. If it has the row, the predictions must be those of the row.

    Returns:
        The correction that was exported.

    Raises:
        UserError: if the row, the seed or the format does not exist, if `top` is below 1, if the split has no
            logits, if the correction cannot be fitted, if its predictions are not those of its row in
            `results`, or if `out` is a file that sbg must not replace.
        CacheError: if the cache cannot be read or has no such split.
    """
    cache, out = cache if isinstance(cache, Cache) else Cache(cache), Path(out)
    if format not in _FORMATS:
        raise UserError(f"there is no format {format!r}; choose one of {listed([*_FORMATS])}")
    if top < 1:
        raise UserError(f"an export of {top} relations for each image would be empty; give --top 1 or more")
    owner = cache.as_owner(out.parent)
    require_replaceable([out], "choose another file with --out", owner)
    manifest = cache.manifest(split)
    if not manifest.has_logits:
        raise UserError(
            f"{cache.location}: {NO_LOGITS}, so it has no predictions; give --split val or --split test"
        )
    inputs = Inputs(split_folder(Path(results), split), cache, split)
    row, record = find_row(
        cache, method, inputs, lambda: load_generators(cache), seed, strength, dlfe_frequencies
    )
    correction = row.labelled()
    warnings = check_lineage(cache, split, [correction])

    with replacing(out, owner) as scratch, scratch.open("wb") as file:
        _FORMATS[format].write(
            file, ScoredSplit(cache, split, correction, record.scores if record else None), top
        )
    for line in (*warnings, *manifest.notes, *(f"{row.label}: {caveat}" for caveat in row.origin.caveats())):
        note(line)
    if record is None:
        note(f"{inputs.folder} has no current row {row.label}, so the export was not compared with a table.")
    if manifest.coverage in ("sampled", "annotated"):
        note(
            f"Split {split} holds only {manifest.coverage} pairs, which were chosen with the ground truth. "
            "A recall that is computed from this file is too high."
        )
    elif cache.drops_pairs(split):
        note(
            f"For split {split}, the cache holds only the pairs with the highest scores in each image, "
            "so the file has only those pairs. To export all pairs, make the cache without --keep-best."
        )
    return correction
