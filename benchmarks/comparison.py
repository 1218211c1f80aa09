"""Every debiasing method on vrd-layout and gqa-layout: the tables of docs/results.md.

python -m benchmarks.comparison DATA OUT [--only PATTERN]

DATA holds the folders vrd and gqa200. Each finished step leaves its processor time in OUT, and is not run
again; delete that file to repeat it.
"""

import os
import subprocess
import sys
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import click
import numpy as np

from sbg.cache_schema import Cache, SplitWriter
from sbg.corrections import Dlfe, Inf, LogitAdjust, Reweight, fitting_splits
from sbg.evaluate import Results, paired_difference
from sbg.settings import load_settings, save_settings

BENCHMARKS = {"vrd-layout": ("vrd", None), "gqa-layout": ("gqa200", "split-all.json")}
DEBIASING = ("rtpb", "ietrans", "fgpl", "cogtree", "gcl", "cfa")
DEFAULT, METRICS = "sbg-balanced", ("R", "mR", "A", "F")
SEEDS = ("--seed=0", "--seed=1", "--seed=2")


class Benchmark:
    def __init__(self, name, data, out, patterns):
        self.name, self.folder, self.patterns = name, out / name, patterns
        source, splits = BENCHMARKS[name]
        self.data = [
            data / source,
            "--detector=none",
            *(["--splits", data / source / splits] if splits else []),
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

    def correct(self, name, seeds, recipes, *options):
        # The pooled cache belongs to no project.
        place = [f"--cache={name}-cache.zarr"] if name == "pooled" else [f"--config={name}.toml"]
        for recipe in recipes:
            self.step(f"{name}.train-{recipe}", ["train-bgan", *place, f"--recipe={recipe}", *seeds])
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
        self.model("base")
        for seed in (1, 2):
            self.model(f"seed{seed}", f"--seed={seed}")
        self.step("pooled.pool", lambda: self.pool(["base", "seed1", "seed2"]))
        for method in DEBIASING:
            self.debiased_model(method)
        self.correct("base", SEEDS, ["balanced", "paper"], "--strength=0")
        self.correct("pooled", SEEDS, ["balanced"])
        for method in DEBIASING:
            self.correct(method, SEEDS[:1], ["balanced"])
        for kind in (LogitAdjust, Dlfe, Reweight, Inf):
            cache = self.folder / "base-cache.zarr"
            self.step(
                f"base.fit-{kind.method}",
                lambda kind=kind, cache=cache: kind().fit_on(*fitting_splits(cache)),
            )

    def seconds(self, step):
        return float((self.folder / "seconds" / step).read_text())

    def methods(self, name):
        return {
            key: each.seeds for key, each in Results.load(self.folder / f"{name}-results").methods.items()
        }

    def every_method(self):
        """For each row: its seeds' scores, and the seconds that it takes beyond the plain model."""
        base = self.methods("base")
        rows = {"none": (base["none"], self.seconds("base.train-sgg"))}
        for name in ("logit-adjust", "dlfe", "reweight", "inf"):
            rows[name] = base[name], self.seconds(f"base.fit-{name}")
        for name in DEBIASING:
            rows[name] = self.methods(name)["none"], self.seconds(f"{name}.train-sgg")
        for recipe in ("paper", "balanced"):
            rows[f"sbg-{recipe}"] = base[f"sbg-{recipe}"], self.seconds(f"base.train-{recipe}") / len(SEEDS)
        return rows

    def print_tables(self):
        rows = self.every_method()
        plain, default = rows["none"][0], rows[DEFAULT][0]
        print(f"\n{self.name}\n\n| Method | R | mR | A | F | Gain | The default's lead | Seconds |")
        for name, (seeds, seconds) in rows.items():
            values = [f"{mean(seeds, each, 50):.1f} / {mean(seeds, each, 100):.1f}" for each in METRICS]
            cells = [
                f"`{name}`",
                *values,
                difference(seeds, plain),
                difference(default, seeds),
                f"{seconds:.0f}",
            ]
            print(f"| {' | '.join(cells)} |")
        weakest = self.methods("base")[f"{DEFAULT}@0"]
        print(f"R@100 added at strength 0: {mean(weakest, 'R', 100) - mean(plain, 'R', 100):+.1f}")
        print(
            "Each seed's lead over reweight:", *(difference([each], rows["reweight"][0]) for each in default)
        )
        print("\n| Base | Uncorrected | Best other correction | The default | Its lead |")
        for name in ("base", "pooled", *DEBIASING):
            methods = self.methods(name)
            others = {key: seeds for key, seeds in methods.items() if not key.startswith("sbg-")}
            best = max(others, key=lambda key: headline(others[key]))
            cells = [name, f"{headline(methods['none']):.1f}", f"{headline(others[best]):.1f}, `{best}`"]
            cells += [f"{headline(methods[DEFAULT]):.1f}", difference(methods[DEFAULT], others[best])]
            print(f"| {' | '.join(cells)} |")


def mean(seeds, metric, k):
    return np.mean([scores[metric, k] for scores in seeds])


def headline(seeds):
    return np.mean([scores.headline for scores in seeds])


def difference(first, second):
    text = (
        "" if first is second else "{:+z.1f} [{:+z.1f}, {:+z.1f}]".format(*paired_difference(first, second))
    )
    return text.replace("-", "−")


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
