"""Every command on the GPU, its metrics against the CPU's, its peak memory, and three ratios of speed.

make gpu-check, or python -m benchmarks.gpu_check

It downloads nothing. A fault or a metric that differs gives exit status 1; a missed speed is only reported.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np
import pandas as pd
import torch

from benchmarks import detector_memory, extract
from benchmarks.generated_cache import write_cache
from benchmarks.train_bgan import seconds, time_plain_algorithm
from sbg import Cache, SceneGraphRecall, cli, fitting_splits
from sbg.core.devices import describe_device, pick_device
from sbg.corrections import Inf, Reweight
from sbg.datasets import load_dataset
from sbg.datasets.synthetic import write_scenes
from sbg.evaluate import evaluate
from sbg.init.settings_file import save_settings
from sbg.settings import load_settings
from sbg.train_bgan import BalancedRecipe, PaperRecipe, train_bgan, train_generator
from sbg.train_sgg.method import method_names
from support.outputs import as_dictionaries
from support.toy_outputs import save_npz, toy_image, write_toy_cache

MODELS = {"predcls": "transformer", "sgcls": "motif", "sgdet": "vctree"}
# In points of the mean over all metrics. One rare relation that flips in a tie moves some by a point.
SAME_WORK, OTHER_RANDOM_NUMBERS = 0.3, 5

on_the_cpu = partial(patch.object, torch.cuda, "is_available", lambda: False)


def moved(values, device):
    return {name: torch.as_tensor(value).to(device) for name, value in values.items()}


class Check:
    def __init__(self, is_small):
        self.is_small, self.rows, self.log = is_small, [], io.StringIO()

    def size(self, full, small):
        return small if self.is_small else full

    def add(self, what, value, unit, target="", verdict="ok"):
        self.rows.append({"what": what, "value": value, "unit": unit, "target": target, "verdict": verdict})

    def at_most(self, what, value, unit, limit, verdict="failed"):
        self.add(what, value, unit, f"at most {limit}", "ok" if value <= limit else verdict)

    def ratio(self, what, value, target):
        self.add(what, value, "times", f"at least {target}", "ok" if value >= target else "missed")

    @contextmanager
    def part(self, name):
        """In a folder of its own. A fault ends this part alone."""
        print(f"Checking {name}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            try:
                with redirect_stdout(self.log), redirect_stderr(self.log):
                    yield
            except Exception:
                self.add(name, None, "", verdict="failed")
                self.rows[-1]["error"] = traceback.format_exc()

    def sbg(self, *arguments):
        """Runs a command, and keeps its time and peak memory if that was on the GPU."""
        run = partial(cli.main, list(map(str, arguments)), standalone_mode=False)
        if pick_device().type != "cuda":
            run()
            return
        torch.cuda.reset_peak_memory_stats()
        self.add(" ".join(map(str, ["sbg", *arguments])), seconds(run), "s")
        self.rows[-1]["peak GB"] = torch.cuda.max_memory_allocated() / 1e9

    def compare(self, what, folder, methods, limit):
        tables = (pd.read_csv(f"{each}/summary.csv", index_col="method") for each in ("results", folder))
        ours, theirs = (table.loc[methods].filter(like="@") for table in tables)
        gap = float((ours - theirs).abs().mean(axis=1).max())
        self.at_most(f"{what} against the CPU's", gap, "points", limit)

    def pipeline(self, task):
        data = write_scenes(Path("scenes"), *self.size((200, 60, 150), (12, 6, 6)))
        self.sbg("init", data, "--backbone=tiny", f"--task={task}", f"--model={MODELS[task]}")
        save_settings(load_settings().override("train", iterations=self.size(60, 3)), "sbg.toml")
        if task == "sgdet":
            self.sbg("train-detector", f"--iterations={self.size(200, 60)}")
        self.sbg("train-sgg")
        self.sbg("extract", "--features=backbone")
        for recipe in ("balanced", "paper"):
            self.sbg("train-bgan", f"--recipe={recipe}", f"--iterations={self.size(200, 7)}")
        self.sbg("eval", "--method=inf", *["--no-report"] * (task != "predcls"))
        scenes = list(islice(load_dataset(load_settings().data).splits["test"], 3))
        given = {
            each.file_name: {"boxes": each.boxes.tolist(), "labels": each.labels.tolist()} for each in scenes
        }
        Path("boxes.json").write_text(json.dumps(given))
        self.sbg(
            "predict",
            *(os.path.relpath(scene.image_path) for scene in scenes),
            "--boxes=boxes.json",
            f"--task={task}",
            "--strength=1",
        )
        with on_the_cpu():
            self.sbg("eval", "--method=inf", "--out=scored", "--no-report")
            self.sbg("extract", "--split=test", "--features=backbone", "--cache=cpu.zarr")
            self.sbg("eval", "--cache=cpu.zarr", "--out=extracted", "--no-report")
        self.compare(f"{task}: eval", "scored", slice(None), SAME_WORK)
        self.compare(f"{task}: extract", "extracted", ["none"], SAME_WORK)
        if task == "predcls":
            self.further_commands()

    def further_commands(self):
        self.sbg("run")
        self.sbg("table", "results", "--out=table")
        self.sbg("plot", "examples", "results", "--out=examples.png")
        self.sbg("export", "--method=sbg-balanced", "--out=graphs.jsonl")
        self.sbg("cache", "verify")
        self.sbg("ablate", "--table=12", "--seeds=1", f"--iterations={self.size(20, 2)}")
        with on_the_cpu():
            self.sbg("train-bgan", f"--iterations={self.size(200, 7)}")
            self.sbg("eval", "--out=trained", "--no-report")
        self.compare("train-bgan", "trained", ["sbg-balanced"], OTHER_RANDOM_NUMBERS)
        if (gpus := torch.cuda.device_count()) == 1:
            self.add("extract under torchrun, which needs two GPUs", None, "", verdict="skipped")
            return
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
        options = ["--split=test", "--features=backbone", "--part-images=8", "--cache=shared.zarr"]
        subprocess.run([*launch, "-m", "sbg", "extract", *options], check=True, timeout=120)
        self.sbg("eval", "--cache=shared.zarr", "--out=shared", "--no-report")
        self.compare(f"extract on {gpus} GPUs with NCCL", "shared", ["none"], SAME_WORK)

    def imported(self):
        rng = np.random.default_rng(0)
        self.sbg(
            "import",
            save_npz(Path("test.npz"), [toy_image(rng, row) for row in range(20)]),
            "--split=test",
            "--task=predcls",
        )
        self.sbg("eval", "--no-report")

    def debiasing(self):
        self.sbg(
            "init", write_scenes(Path("scenes"), *self.size((100, 20, 20), (12, 3, 3))), "--backbone=tiny"
        )
        for method in method_names():
            self.sbg("train-sgg", f"--debias={method}", f"--iterations={self.size(20, 2)}", "--force")

    def in_a_training_loop(self):
        """The metric and the corrections, on tensors that a user's loop has on the GPU."""
        cache, device = Cache(write_toy_cache(Path("cache.zarr"))), pick_device()
        records = [part.slice(row, row + 1) for part in cache.parts("test") for row in range(len(part))]
        values = []
        for place in ("cpu", device):
            metric = SceneGraphRecall("predcls", cache.header.num_predicates).to(place)
            metric.update(
                *([moved(each, place) for each in side] for side in as_dictionaries("predcls", records))
            )
            values.append(torch.stack(list(metric.compute().values())).cpu())
        self.at_most(
            "SceneGraphRecall against the CPU's",
            float((values[0] - values[1]).abs().max()),
            "points",
            SAME_WORK,
        )

        toy = toy_image(np.random.default_rng(0), 0, objects=12)
        names = {"features": "union_features", "boxes": "gt_boxes", "labels": "gt_labels"}
        given = {
            name: torch.tensor(toy[names.get(name, name)]) for name in (*names, "logits", "pairs", "size")
        }
        recipes = BalancedRecipe(iterations=self.size(50, 2)), PaperRecipe(iterations=self.size(50, 2))
        generators = [train_generator(cache, recipe, 0) for recipe in recipes]
        for correction in (*generators, *(kind().fit_on(*fitting_splits(cache)) for kind in (Reweight, Inf))):
            with on_the_cpu(), torch.no_grad():
                expected = correction(**given)
            calls = {correction.method: correction}
            if correction in generators and not self.is_small:
                calls[f"compiled {correction.method}"] = torch.compile(correction.to(device), fullgraph=True)
            for name, call in calls.items():
                with torch.autocast(device.type), torch.no_grad():
                    gap = (call(**moved(given, device)).cpu() - expected).abs().max() / expected.max()
                self.at_most(
                    f"{name} in mixed precision against the CPU's", float(gap), "of the largest", 1e-3
                )

    def demo(self):
        if not self.is_small:
            self.sbg("demo")
            return
        few = {
            "write_scenes": partial(write_scenes, train=12, val=6, test=4),
            "train_bgan": partial(train_bgan, iterations=2),
        }
        with patch.multiple("sbg.commands.demo_project", _SGG_ITERATIONS=2, **few):
            self.sbg("demo")

    def stages_2_and_3(self):
        images = self.size({"train": 5000, "val": 256, "test": 2048}, {"train": 16, "val": 8, "test": 8})
        cache, recipe = write_cache(Path("cache.zarr"), images), PaperRecipe(iterations=self.size(4000, 7))
        generator = train_generator(cache, BalancedRecipe(iterations=self.size(50, 2)), 0)  # Also warms up.
        ours = seconds(lambda: train_generator(cache, recipe, 0))
        self.at_most("train-bgan --recipe paper", ours, "s", 10, "missed")
        self.ratio(
            "train-bgan over the plain algorithm",
            time_plain_algorithm(cache, recipe, pick_device()) / ours,
            8,
        )
        ours = seconds(lambda: evaluate(cache, [generator]))
        with on_the_cpu():
            self.ratio("eval over the CPU", seconds(lambda: evaluate(cache, [generator])) / ours, 1)

    def paper_size(self):
        figures = extract.compare("sgdet", self.size(64, 2), self.is_small)
        self.ratio(f"extract at the paper's size ({figures.precision}) over plain float32", figures.ratio, 4)
        # In SGDet, half precision flips one of the many close decisions of nearly every image.
        figures = extract.compare("predcls", self.size(16, 2), self.is_small)
        self.add(
            f"its logits on true boxes ({figures.precision}) against plain float32",
            figures.largest_gap,
            "of the largest",
            verdict="ok" if figures.agrees else "failed",
        )
        torch.cuda.reset_peak_memory_stats()
        detector_memory.saved_bytes(images_at_once=1, is_small=self.is_small)
        self.at_most("train-detector --preset paper", torch.cuda.max_memory_allocated() / 1e9, "GB", 10)


PARTS = {task: partial(Check.pipeline, task=task) for task in MODELS} | {
    "debias": Check.debiasing,
    "import": Check.imported,
    "loop": Check.in_a_training_loop,
    "demo": Check.demo,
    "cache": Check.stages_2_and_3,
    "paper": Check.paper_size,
}


@click.command(help=__doc__)
@click.option(
    "--out",
    type=click.Path(resolve_path=True, path_type=Path),
    default="runs/gpu-check.json",
    show_default=True,
)
@click.option("--only", "names", type=click.Choice(list(PARTS)), multiple=True, help="[default: all]")
@click.option("--small", "is_small", is_flag=True, help="Sizes at which only this script is tested.")
def main(out, names, is_small):
    if pick_device().type != "cuda":
        print(f"No GPU to check. {describe_device()}")
        return
    check, started = Check(is_small), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        for name in names or PARTS:
            with check.part(name):
                PARTS[name](check)
    fallbacks = [line for line in check.log.getvalue().splitlines() if line.startswith("The CUDA graph")]
    check.at_most("trainings that gave up their CUDA graph", len(fallbacks), "", 0)
    check.at_most("this check", time.perf_counter() - started, "s", 480, "missed")
    report = {
        "device": describe_device(),
        "torch": torch.__version__,
        "small": is_small,
        "rows": check.rows,
        "warnings": sorted({*fallbacks, *(str(each.message) for each in caught)}),
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(report, indent=1) + "\n")
    table = pd.DataFrame(check.rows).drop(columns="error", errors="ignore")
    text = table.to_string(index=False, na_rep="", float_format="{:.3g}".format, max_colwidth=70)
    print(report["device"], text, sep="\n")
    print(*(f"Warning: {line}" for line in report["warnings"]), f"Wrote {out}", sep="\n")
    sys.exit(any(row["verdict"] == "failed" for row in check.rows))


if __name__ == "__main__":
    main()
