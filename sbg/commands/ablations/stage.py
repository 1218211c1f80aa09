"""`sbg ablate`: train and score each variant once for each seed, and keep every finished run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbg.cache_schema import Cache
from sbg.commands.ablations.variants import TABLES, Variant
from sbg.core.console import note
from sbg.core.digests import digest
from sbg.core.files import replacing_together, require_replaceable, scratch_folder
from sbg.corrections import CannotFitError, Correction, Reweight, Uncorrected, fitting_splits
from sbg.evaluate import Results, Scores, paired_difference, score_parts
from sbg.evaluate.records import Record
from sbg.evaluate.rows import new_rows
from sbg.evaluate.stage import new_results
from sbg.evaluate.stored_rows import Inputs
from sbg.evaluate.tallies_file import TALLIES_FILE
from sbg.evaluate.text import with_notes, write_csv
from sbg.overlap.splits import require_unseen
from sbg.settings import Settings
from sbg.train_bgan import PaperRecipe, Recipe, train_generator
from sbg.train_bgan.recipes import resolve_recipe
from sbg.train_bgan.stage import new_generator

_BASELINES: dict[Variant, type[Correction]] = {"none": Uncorrected, "reweight": Reweight}
_MEANS_FILE, _RUNS_FILE = _FILES = "ablations.csv", "ablation_runs.csv"


def ablate(
    settings: Settings,
    out: Path | str,
    tables: Sequence[str] = tuple(TABLES),
    *,
    seeds: int = 3,
    split: str = "val",
    iterations: int | None = None,
) -> pd.DataFrame:
    """Train and score the variants of `tables`, and return their means over the seeds.

    The means are written to `out/ablations.csv`, and the single runs to `out/ablation_runs.csv`. Each run is
    kept under `out/runs`, identified by its cache, recipe and seed. So a second call does only the runs that
    are missing, and both files always list every finished variant. The cache's generators are not changed.
    """
    out, cache = Path(out), Cache(settings.cache)
    owner = cache.as_owner(out)
    require_replaceable((out / name for name in _FILES), "choose another folder with --out", owner)
    study = _Study(settings, cache, split, iterations, out / "runs", require_unseen(cache, split, {}))
    for line in study.warnings:
        note(line)
    wanted = [
        (table, name, variant) for table in dict.fromkeys(tables) for name, variant in TABLES[table].items()
    ]
    study.run("none", 0)
    for position, (table, name, variant) in enumerate(wanted, start=1):
        if reason := study.reason_to_skip(variant):
            note(f"Variant {name!r} of table {table} is left out: {reason}.")
            continue
        for seed in range(seeds):
            if not study.is_done(variant, seed):
                note(f"Variant {position} of {len(wanted)}: table {table}, {name}, seed {seed}")
                study.run(variant, seed)
                _write_tables(study, seeds, out, owner)
    return _write_tables(study, seeds, out, owner)


@dataclass(frozen=True)
class _Study:
    """The runs on one split of one cache."""

    settings: Settings
    cache: Cache
    split: str
    iterations: int | None
    folder: Path
    warnings: Sequence[str]

    def reason_to_skip(self, variant: Variant) -> str | None:
        """Return why `variant` cannot be run with this cache or project, or None if it can."""
        if variant in ("joint", "gradual"):
            model = self.settings.model
            if self.settings.data is None or model.checkpoint or model.name == "frequency":
                return (
                    "this variant trains the relation model again, so it needs an sbg.toml with a data set, "
                    "and with a model that is neither a checkpoint nor `frequency`"
                )
            return None
        if isinstance(variant, str):
            return None
        generator, train = new_generator(variant, 0), fitting_splits(self.cache)[0]
        try:
            generator.initialise(train.header, generator.read_tables(train))
        except CannotFitError as error:
            return str(error)
        arrays = [self.cache.manifest(split).arrays for split in ("train", self.split)]
        if variant.region == "image" and not all("image_features" in names for names in arrays):
            return "the cache has no whole-image features; store them with `sbg extract --image-features`"
        return None

    def is_done(self, variant: Variant, seed: int) -> bool:
        return (self._run_folder(variant, seed) / TALLIES_FILE).is_file()

    def scores(self, variant: Variant, seed: int) -> Sequence[Scores]:
        """Return the scores of the uncorrected model and of the variant."""
        scores = Results.load(self._run_folder(variant, seed)).scores
        return scores[0], scores[-1]

    def run(self, variant: Variant, seed: int) -> None:
        if self.is_done(variant, seed):
            return
        if isinstance(variant, Recipe):
            self._score(variant, seed, self.cache, train_generator(self.cache, self._recipe(variant), seed))
        elif variant in _BASELINES:
            self._score(variant, seed, self.cache, _BASELINES[variant]().fit_on(*fitting_splits(self.cache)))
        else:
            self._run_both_modes(seed)

    def _recipe(self, recipe: Recipe) -> Recipe:
        return resolve_recipe(recipe, {"iterations": self.iterations})

    def _run_both_modes(self, seed: int) -> None:
        # The import is here because every other table runs without stage 1 and its libraries.
        from sbg.commands.ablations.joint import train_both_ways

        recipe = self._recipe(PaperRecipe())
        with scratch_folder(self.folder) as scratch:
            cache, generators = train_both_ways(self.settings, self.cache, recipe, seed, self.split, scratch)
            self._score("joint", seed, cache, generators["joint"])
            self._score("gradual", seed, cache, generators["gradual"])

    def _score(self, variant: Variant, seed: int, cache: Cache, correction: Correction) -> None:
        header, manifest = cache.header, cache.manifest(self.split)
        parts = cache.parts(self.split, correction.feature_arrays)
        corrections = [Uncorrected()] if variant == "none" else [Uncorrected(), correction]
        scores = score_parts(header, parts, corrections, coverage=manifest.coverage, quick=True)
        rows = new_rows(corrections, cache, Inputs(self.folder, cache, self.split))
        records = [
            Record(key=row.key, scores=each, lineage=row.lineage)
            for row, each in zip(rows, scores, strict=True)
        ]
        new_results(cache, self.split, records).save(self._run_folder(variant, seed))

    def _run_folder(self, variant: Variant, seed: int) -> Path:
        identity: Any = variant
        if variant in ("joint", "gradual"):
            identity = [variant, self._recipe(PaperRecipe()).model_dump(), self.settings.train.model_dump()]
        elif not isinstance(variant, str):
            # The default number of iterations depends on the data, and a number that the user gave does not.
            relations = int(fitting_splits(self.cache)[0].counts.sum())
            identity = self._recipe(variant).sized_for(relations).model_dump()
        splits = [split for split in ("train", "val") if split in self.cache.splits()]
        contents = [self.cache.manifest(split).parts for split in (*splits, self.split)]
        return self.folder / digest([contents, identity, None if variant in _BASELINES else seed])


def _write_tables(study: _Study, seeds: int, out: Path, owner: str) -> pd.DataFrame:
    means, runs = [], []
    for table, variants in TABLES.items():
        for name, variant in variants.items():
            candidates = range(1 if variant in _BASELINES else seeds)
            done = {seed: study.scores(variant, seed) for seed in candidates if study.is_done(variant, seed)}
            if not done:
                continue
            uncorrected, corrected = zip(*done.values(), strict=True)
            label = {"table": table, "variant": name, "split": study.split}
            values = pd.DataFrame(map(_values, corrected))
            runs += [
                label | {"seed": seed} | row
                for seed, row in zip(done, values.to_dict("records"), strict=True)
            ]
            gain = paired_difference(corrected, uncorrected) if variant != "none" else (0.0, np.nan, np.nan)
            spread = {"headline_sd": values["headline"].std()} | dict(
                zip(("gain", "gain_low", "gain_high"), gain, strict=True)
            )
            keys = corrected[0].family.keys
            is_exact = all(scores.is_exact(*key) for scores in corrected for key in keys)
            mark = {} if corrected[0].exact_k is None else {"approximate": not is_exact}
            means.append(label | {"seeds": len(done)} | values.mean().to_dict() | spread | mark)
    summary = pd.DataFrame(means)
    with replacing_together(out, _FILES, owner) as scratch:
        write_csv(with_notes(summary, study.warnings), scratch / _MEANS_FILE)
        write_csv(with_notes(pd.DataFrame(runs), study.warnings), scratch / _RUNS_FILE)
    return summary


def _values(scores: Scores) -> dict[str, float]:
    return {f"{name}@{k}": scores[name, k] for name, k in scores.family.keys} | {"headline": scores.headline}
