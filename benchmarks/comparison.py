"""Every debiasing method on four benchmarks: the tables of docs/concepts/results.md.

python -m benchmarks.comparison DATA OUT [--only PATTERN]

DATA holds the folders vrd and gqa200. Each finished step leaves its processor time in OUT, and is not run
again; delete that file to repeat it.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from sbg.cache_schema import Cache, SplitWriter
from sbg.evaluate import Results, paired_difference
from sbg.init.settings_file import save_settings
from sbg.settings import load_settings


class Plan(NamedTuple):
    """A benchmark's folder and split file, and what is trained on it beside three plain models."""

    source: str
    splits: str | None
    has_pixels: bool = False
    has_debiased_models: bool = False
    has_pooled_model: bool = False


BENCHMARKS = {
    "vrd-layout": Plan("vrd", None, has_debiased_models=True, has_pooled_model=True),
    "gqa-layout": Plan("gqa200", "split-all.json"),
    "gqa-mixed": Plan("gqa200", "split-mixed.json", has_debiased_models=True, has_pooled_model=True),
    "gqa-photos": Plan("gqa200", "split-photos.json", has_pixels=True),
}
PLAIN_MODELS = ("base", "seed1", "seed2")
DEBIASING = ("rtpb", "ietrans", "fgpl", "cogtree", "gcl", "cfa")
# The rows of each correction: as it was published, and with its strength chosen on val.
CORRECTIONS = {
    "logit-adjust": ("logit-adjust@1", "logit-adjust"),
    **{name: (name, f"{name}@val") for name in ("dlfe", "reweight", "inf")},
}
DEFAULT, PAPER = "sbg-balanced", "sbg-paper"


class Benchmark:
    def __init__(self, name, data, out, patterns):
        self.name, self.folder, self.patterns, self.plan = name, out / name, patterns, BENCHMARKS[name]
        self.debiasing = DEBIASING if self.plan.has_debiased_models else ()
        self.data = [
            data / self.plan.source,
            *([] if self.plan.has_pixels else ["--detector=none"]),
            *(["--splits", data / self.plan.source / self.plan.splits] if self.plan.splits else []),
        ]
        (self.folder / "seconds").mkdir(parents=True, exist_ok=True)

    def step(self, name, work):
        """`work` is a function, or the arguments of an sbg command."""
        record = self.folder / "seconds" / name
        if record.exists() or not any(fnmatch(f"{self.name}/{name}", each) for each in self.patterns):
            return
        print(f"{self.name}/{name}", flush=True)
        before = sum(os.times()[:4])
        if callable(work):
            work()
        else:
            subprocess.run([sys.executable, "-m", "sbg", *map(str, work)], cwd=self.folder, check=True)
        record.write_text(f"{sum(os.times()[:4]) - before:.1f}\n")

    def model(self, name, *options):
        """Train and extract a relation model, under the settings file `<name>.toml`."""
        config = f"--config={name}.toml"
        self.step(f"{name}.init", ["init", *self.data, config, "--force"])
        self.step(f"{name}.train-sgg", ["train-sgg", config, *options])
        self.step(f"{name}.extract", ["extract", config])

    def debiased_model(self, method):
        """As `model`, from the one plain model. No correction reads its unrelated training pairs."""
        config, path = f"--config={method}.toml", self.folder / f"{method}.toml"

        def configure():
            settings = load_settings(path)
            plain = self.folder / "base-model.safetensors"
            save_settings(settings.override("train", debias=method, plain_weights=plain), path)

        self.step(f"{method}.init", ["init", *self.data, config, "--force"])
        self.step(f"{method}.configure", configure)
        self.step(f"{method}.train-sgg", ["train-sgg", config])
        self.step(f"{method}.extract-train", ["extract", config, "--split=train", "--pairs=annotated"])
        for split in ("val", "test"):
            self.step(f"{method}.extract-{split}", ["extract", config, f"--split={split}"])

    def correct(self, name, seed, recipes, *options):
        # The pooled cache belongs to no project.
        place = [f"--cache={name}-cache.zarr"] if name == "pooled" else [f"--config={name}.toml"]
        for recipe in recipes:
            self.step(
                f"{name}.train-{recipe}", ["train-bgan", *place, f"--recipe={recipe}", f"--seed={seed}"]
            )
        scoring = [f"--out={name}-results", "--no-report", "--method=inf", *options]
        self.step(f"{name}.eval", ["eval", *place, *scoring])

    def pool(self, names):
        """A cache with the mean of the models' logits, and the features of the first."""
        first, *others = (Cache(self.folder / f"{name}-cache.zarr") for name in names)
        header = first.header.model_copy(
            update={"model": "three pooled", "fingerprints": {}, "lineage": None, "tables": None}
        )
        tables = {"seen_triplets": first.seen_triplets(), "predicate_counts": first.predicate_counts()}
        pooled = Cache.open_or_create(self.folder / "pooled-cache.zarr", header, tables)
        for split in first.splits():
            writer, written = SplitWriter(pooled, split, source="pooled"), []
            parts = zip(
                first.parts(split, {"union_features"}), *(each.parts(split) for each in others), strict=True
            )
            for position, same in enumerate(parts):
                assert all(np.array_equal(part.pairs, same[0].pairs) for part in same)
                logits = np.mean([part.logits for part in same], axis=0)
                written.append(writer.write(position, replace(same[0], logits=logits)))
            writer.finish(written, first.manifest(split).coverage)

    def run(self):
        for seed, name in enumerate(PLAIN_MODELS):
            self.model(name, f"--seed={seed}")
            self.correct(name, seed, ["balanced", "paper"], "--strength=0")
        if self.plan.has_pooled_model:
            self.step("pooled.pool", lambda: self.pool(PLAIN_MODELS))
            self.correct("pooled", 0, ["balanced"])
        for method in self.debiasing:
            self.debiased_model(method)
            self.correct(method, 0, ["balanced"])

    def methods(self, *models):
        """By row, the scores of each of these relation models."""
        loaded = [Results.load(self.folder / f"{model}-results").methods for model in models]
        return {name: [scores for methods in loaded for scores in methods[name].seeds] for name in loaded[0]}

    def rivals(self):
        """By method, its scores as published and with one strength chosen on val.

        The strength of a debiased model is the τ of logit adjustment on top of it, which may be negative.
        """
        plain = self.methods(*PLAIN_MODELS)
        rivals = {name: (plain[published], plain[tuned]) for name, (published, tuned) in CORRECTIONS.items()}
        for name in self.debiasing:
            rows = self.methods(name)
            rivals[name] = rows["none"], rows["logit-adjust"]
        return rivals

    def best_rival(self):
        """The name and the scores of the best of all other rows, whether published or tuned."""
        rows = {"none": self.methods(*PLAIN_MODELS)["none"]}
        for name, (published, tuned) in self.rivals().items():
            rows |= {name: published, f"{name}, tuned": tuned}
        return max(rows.items(), key=lambda row: headline(row[1]))

    def record(self, model, row):
        """What run.json says of a row."""
        records = json.loads((self.folder / f"{model}-results/run.json").read_bytes())["rows"]
        return next(record for record in records if record["method"] == row)

    def print_tables(self):
        plain, rivals = self.methods(*PLAIN_MODELS), self.rivals()
        default = plain[DEFAULT]
        print(f"\n{self.name}\n")
        print_line(
            "Method",
            "A, as published",
            "A, tuned",
            "Strength",
            "R@50 / 100",
            "mR@50 / 100",
            "The default's lead in A",
        )

        def print_method(name, published, tuned=None, strengths=()):
            shown = tuned or published
            recalls = (
                f"{mean(shown, metric, 50):.1f} / {mean(shown, metric, 100):.1f}" for metric in ("R", "mR")
            )
            chosen = ", ".join(f"{strength:g}" for strength in strengths).replace("-", "−")
            print_line(
                f"`{name}`", spread(published), spread(tuned), chosen, *recalls, difference(default, shown)
            )

        print_method("none", plain["none"])
        for name, (published, tuned) in rivals.items():
            models, row = (
                (PLAIN_MODELS, CORRECTIONS[name][1]) if name in CORRECTIONS else ([name], "logit-adjust")
            )
            print_method(
                name, published, tuned, [self.record(model, row)["settings"]["strength"] for model in models]
            )
        print_method(PAPER, plain[PAPER])
        print_method(DEFAULT, None, default)

        name, best = self.best_rival()
        print(
            f"\nBest other row: {name}, {spread(best)}. The default leads it by {difference(default, best)}."
        )
        print(
            "R@100 added at strength 0: "
            f"{mean(plain[f'{DEFAULT}@0'], 'R', 100) - mean(plain['none'], 'R', 100):+.1f}\n"
        )
        print_line("Method", "IMR@10 / 20 / 50", "wIMR@10", "Gain in IMR@10")
        for name in ("none", "reweight@val", "logit-adjust", "inf@val", PAPER, DEFAULT):
            values = " / ".join(f"{mean(plain[name], 'IMR', k):.1f}" for k in (10, 20, 50))
            gain = difference(plain[name], plain["none"], [("IMR", 10)])
            print_line(f"`{name}`", values, f"{mean(plain[name], 'wIMR', 10):.1f}", gain)

        print()
        print_line(
            "Model", "A, uncorrected", "A of the best other correction", "A of the default", "Its lead in A"
        )
        for model in (*["pooled"] * self.plan.has_pooled_model, *self.debiasing):
            rows = self.methods(model)
            others = {name: seeds for name, seeds in rows.items() if name != DEFAULT}
            name = max(others, key=lambda name: headline(others[name]))
            cells = spread(rows["none"]), f"{spread(others[name])}, `{name}`", spread(rows[DEFAULT])
            print_line(f"`{model}`", *cells, difference(rows[DEFAULT], others[name]))

        steps = [f"{model}.train-sgg" for model in ("base", *self.debiasing)]
        steps += ["base.train-paper", "base.train-balanced", "base.eval"]
        print(
            "\nSeconds:",
            ", ".join(f"{step} {float((self.folder / 'seconds' / step).read_text()):.0f}" for step in steps),
        )


def print_line(*cells):
    print(f"| {' | '.join(cells)} |")


def spread(seeds):
    """The mean headline, and its standard deviation over the relation models if there are several."""
    if not seeds:
        return ""
    deviation = f" ±{np.std([scores.headline for scores in seeds], ddof=1):.1f}" if len(seeds) > 1 else ""
    return f"{headline(seeds):.1f}{deviation}"


def mean(seeds, metric, k):
    return np.mean([scores[metric, k] for scores in seeds])


def headline(seeds):
    return np.mean([scores.headline for scores in seeds])


def difference(first, second, keys=None):
    if first is second:
        return ""
    return "{:+z.1f} [{:+z.1f}, {:+z.1f}]".format(*paired_difference(first, second, keys)).replace("-", "−")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("out", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--only", "patterns", multiple=True, default=["*"], help="Steps such as 'vrd-layout/base.*'.")
def main(data, out, patterns):
    for name in BENCHMARKS:
        benchmark = Benchmark(name, data, out, patterns)
        benchmark.run()
        if patterns == ("*",):
            benchmark.print_tables()


if __name__ == "__main__":
    main()
