"""`train-bgan` and `eval` against the first release, on one cache which that release wrote.

python -m benchmarks.against_release OUT [--gqa DATA]

With DATA, the folder gqa200, the cache is gqa-layout's. Without, it is generated at VG150's size (11 GB), and
has a generator of recipe paper for `eval` too. The cache is kept in OUT. It needs a git clone, and Linux.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import click
import pandas as pd

from benchmarks.scale import REPORTING_PEAK, VG150

RELEASE = "2e0f82a"
ROOT = Path(__file__).parents[1]


def python(code, folder, program, *arguments):
    """Processor seconds and output of `program`, with the sbg that lies in `code`."""
    before = sum(os.times()[2:4])
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(code)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return sum(os.times()[2:4]) - before, done.stdout


def sbg(code, folder, *arguments):
    """Processor seconds and peak gigabytes."""
    seconds, output = python(code, folder, REPORTING_PEAK, *arguments)
    return seconds, float(re.search(r"peak: (\S+)", output)[1])


def write_cache(release, folder, gqa):
    folder.mkdir()
    if gqa:
        sbg(release, folder, "init", gqa, "--splits", gqa / "split-all.json", "--detector=none")
        sbg(release, folder, "train-sgg")
        sbg(release, folder, "extract", "--split=all")
    else:
        program = f"from benchmarks.generated_cache import write_cache; write_cache('cache.zarr', {VG150})"
        python(release, folder, program)
        sbg(release, folder, "train-bgan", "--recipe=paper", "--iterations=50")


def measure(code, cache, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(cache, folder / "cache.zarr", copy_function=os.link)
    costs = {command: sbg(code, folder, command) for command in ("train-bgan", "eval")}
    table = pd.read_csv(folder / "results/summary.csv", index_col="method")
    return costs, table.loc["sbg-balanced", ["A@50", "A@100"]].mean()


@click.command(help=__doc__)
@click.argument("out", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--gqa", type=click.Path(exists=True, resolve_path=True, path_type=Path))
def main(out, gqa):
    release, source = out / RELEASE, out / ("gqa-layout" if gqa else "generated")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(release, filter="data")
    if not source.exists():
        write_cache(release, source, gqa)
    (before, old_score), (now, score) = (
        measure(code, source / "cache.zarr", out / f"{source.name}-{name}")
        for name, code in (("release", release), ("now", ROOT))
    )
    for command, (seconds, peak) in now.items():
        old_seconds, old_peak = before[command]
        print(
            f"{command}: {old_seconds:.0f} s and {old_peak} GB, now {seconds:.0f} s and {peak} GB: "
            f"{old_seconds / seconds:.2f} times as fast"
        )
    print(f"mean of A@50 and A@100 on test: {old_score:.2f}, now {score:.2f}")


if __name__ == "__main__":
    main()
