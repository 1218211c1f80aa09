"""The rows that a folder of results holds: which are still current, and which a new run replaces.

A row that is out of date stays in the folder, and only leaves the tables. Its code is never run here, because
sbg runs only code that the command line names.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache as computed_once
from functools import cached_property
from pathlib import Path

import xxhash

from sbg.cache_schema import Cache, Lineage
from sbg.cache_schema.header import FITTED_SPLITS
from sbg.cache_schema.lineage import file_key, generator_key, relative_path, split_key
from sbg.core.digests import digest_bytes, digest_tensors
from sbg.core.errors import UserError
from sbg.corrections.user_code import digest_file
from sbg.evaluate.records import Record
from sbg.evaluate.results import Results

_GONE = "gone"


class Inputs:
    """The present state of all that the rows in `folder` may depend on. Without a `cache`, only files count.

    Attributes:
        splits: the name and the digest of the scored split, and the digests of train and val, by their keys.
        generators: the digest of each generator file of the cache, by its key.
    """

    def __init__(self, folder: Path, cache: Cache | None, split: str) -> None:
        self.folder, self.cache, self.split = folder, cache, split
        self.splits, self.generators = {"scored": split}, {}
        self._digest = computed_once(_present_digest)
        if cache:
            for name in (name for name in cache.splits() if name in (*FITTED_SPLITS, split)):
                self.splits[split_key(name)] = cache.manifest(name).digest
            for name in cache.generator_names():
                self.generators[generator_key(name)] = xxhash.xxh3_64_hexdigest(cache.read_generator(name))

    @cached_property
    def of_built_in_rows(self) -> dict[str, str]:
        """The digests of the cache's tables, and of sbg's own code, which a user may edit in a clone."""
        assert self.cache is not None
        tables = self.cache.predicate_counts(), self.cache.seen_triplets(), self.cache.label_frequencies()
        named = ((str(index), table) for index, table in enumerate(tables) if table is not None)
        code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
        return {
            "tables": digest_tensors(named, self.cache.header.model_dump_json()),
            "sbg": xxhash.xxh3_64_hexdigest(code),
        }

    def of_files(self, digests: Mapping[Path, str]) -> dict[str, str]:
        return {file_key(relative_path(path, self.folder)): digests[path] for path in sorted(digests)}

    def paths(self, lineage: Lineage) -> dict[str, Path]:
        """Return the path of each of the user's files in `lineage`, by its key."""
        return {file_key(name): (self.folder.resolve() / name).resolve() for name in lineage.files}

    def why_out_of_date(self, lineage: Lineage) -> str | None:
        """Say which input of a row has changed or is gone. Return None if the row is current."""
        # A split that was deleted to save space is no change, but a new val split is one.
        splits = {split_key(name): name for name in (*FITTED_SPLITS, self.split)}
        if key := lineage.changed_input(self.splits, self.splits.get):
            return f"split {splits[key]} has changed" if key in splits else "it is of another split"
        if added := sorted(self.splits.keys() - lineage.inputs.keys()):
            return f"split {splits[added[0]]} is new"
        names = {generator_key(name): name for name in lineage.generators if self.cache}
        if key := lineage.changed_input(names, lambda key: self.generators.get(key, _GONE)):
            return f"generator {names[key]} was {'replaced' if key in self.generators else 'deleted'}"
        return self.changed_file(lineage)

    def changed_file(self, lineage: Lineage, may_be_gone: bool = False) -> str | None:
        """Say which of the user's files in `lineage` has changed or is gone, or return None."""
        paths = {key: path for key, path in self.paths(lineage).items() if path.exists() or not may_be_gone}
        key = lineage.changed_input(paths, lambda key: self._digest(paths[key], lineage.inputs[key]))
        return key and f"{paths[key]} {'has changed' if paths[key].exists() else 'is gone'}"

    def dlfe_file(self, stored: Sequence[Record]) -> Path | None:
        """Return the file of `--dlfe-c` that the stored row `dlfe` was scored with, if it still exists."""
        lineages = (record.lineage for record in stored if record.key.name == "dlfe")
        return next((path for each in lineages for path in self.paths(each).values() if path.is_file()), None)


def _present_digest(path: Path, recorded: str) -> str:
    # The earliest results hold the digest of a Python file's bytes, and not of its statements.
    if path.suffix == ".py" and path.is_file() and digest_bytes(path) == recorded:
        return recorded
    return digest_file(path) if path.exists() else _GONE


def is_replaced(old: Record, new: Sequence[Record], inputs: Inputs) -> bool:
    """Return whether a run with the `new` records deletes an `old` one.

    A new record replaces those with its name and seed. But a row of the user's stays if it is current and has
    other settings or another class. The user also asks for a row to go by deleting its generator's file.
    """
    keys = (record.key for record in new)
    rivals = [key.request for key in keys if (key.name, key.seed or 0) == (old.key.name, old.key.seed or 0)]
    if rivals and old.key.source.kind == "own" and not inputs.why_out_of_date(old.lineage):
        return old.key.request in rivals
    return bool(rivals) or any(
        generator_key(name) not in inputs.generators for name in old.lineage.generators
    )


def with_stored_rows(results: Results, stored: Sequence[Record], inputs: Inputs) -> Results:
    """Add the `stored` records, newest first, to the rows of `results` or to those that are left out."""
    shown, causes = list(results.records), []
    codes = {record.key.request: record.key.source.code for record in shown}
    for record in stored:
        key, cause = record.key, inputs.why_out_of_date(record.lineage)
        if not cause and codes.setdefault(key.request, key.source.code) != key.source.code:
            cause = "sbg cannot tell whether it ran the same code as the newer seeds of that row"
        if cause:
            causes.append((record, cause))
        else:
            shown.append(record)
    lines, names = list(results.omissions), {record.key.name for record in shown}
    for record, cause in causes:
        seed = f" with seed {record.key.seed or 0}" if record.key.name in names else ""
        lines.append(f"{record.key.name}{seed} is left out, because {cause}; {_renewal(record)}.")
    left_out = [record for record, _ in causes]
    return replace(results, records=shown, left_out=left_out, omissions=list(dict.fromkeys(lines)))


def _renewal(record: Record) -> str:
    """Return the advice with the command that scores a row again. `--fresh` would delete the other rows."""
    words = [word for word in shlex.split(record.command or "sbg.evaluate.evaluate") if word != "--fresh"]
    return f"score it again with `{shlex.join(words)}`"


def with_current_rows(results: Results, inputs: Inputs) -> Results:
    """Return `results` without the rows that are out of date. Refuse them if the whole table is."""
    first, *others = stored = [*results.records, *results.left_out]
    if cause := inputs.why_out_of_date(first.lineage) or inputs.changed_file(results.lineage or Lineage()):
        raise UserError(
            f"{inputs.folder} is out of date: {cause}; {_renewal(first)}, "
            "or rename the folder to keep these results as a record of the earlier state"
        )
    scored, caveats = {name for record in stored for name in record.lineage.generators}, list(results.caveats)
    for file_name in sorted(Lineage(inputs=inputs.generators).generators.keys() - scored):
        name, _, seed = file_name.rpartition("-seed")
        if any(record.key.name == name for record in others):
            caveats.append(
                f"{name} with seed {seed} is in the cache but not in this table; {_renewal(first)}."
            )
    return with_stored_rows(replace(results, records=[first], omissions=(), caveats=caveats), others, inputs)


def with_edits_as_warnings(results: Results, inputs: Inputs) -> Results:
    """Return a copy of results that were moved. They are a record of an earlier state, so every row stays."""
    lineages = [
        ("The table", results.lineage or Lineage()),
        *((each.key.name, each.lineage) for each in results.records),
    ]
    warnings = [
        f"{name} may be out of date, because {Path(change).name} since it was scored."
        for name, lineage in lineages
        if (change := inputs.changed_file(lineage, may_be_gone=True))
    ]
    return replace(results, warnings=[*results.warnings, *dict.fromkeys(warnings)])
