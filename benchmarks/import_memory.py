"""The memory that `sbg import` takes for SGDet results files of several sizes, in both formats.

python -m benchmarks.import_memory PREDICTIONS FOLDER

PREDICTIONS is a file of real SGDet predictions of Scene-Graph-Benchmark. They are repeated, each time with
other boxes and with a ground truth that is drawn from them, until the file has the size that was asked for.
FOLDER needs room for twice the largest file. This runs on Linux only.
"""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np

from sbg.core.torch_file import load_torch_file

TRUE_BOXES, TRUE_RELATIONS = 12, 7


def write_file(source, path, gigabytes, zipped):
    from support.forks import BoxList, save

    rng, true, predicted, size = np.random.default_rng(0), [], [], 0
    originals = load_torch_file(source)
    while size < gigabytes * 1e9:
        original = originals[len(true) % len(originals)]
        fields = {name: np.array(values) for name, values in original.extra_fields.items()}
        boxes = np.array(original.bbox) * rng.uniform(0.9, 1) + np.tile(rng.uniform(0, 40, (80, 2)), 2)
        pairs = fields["rel_pair_idxs"]
        rows = rng.choice(np.flatnonzero((pairs < TRUE_BOXES).all(axis=1)), TRUE_RELATIONS, replace=False)
        relations = np.column_stack([pairs[rows], fields["pred_rel_labels"][rows]])
        labels = fields["pred_labels"][:TRUE_BOXES]
        true.append(BoxList(boxes[:TRUE_BOXES] + 2, original.size, labels=labels, relation_tuple=relations))
        predicted.append(BoxList(boxes, original.size, **fields))
        size += sum(values.nbytes for values in fields.values())
    save({"groundtruths": true, "predictions": predicted}, path, zipped=zipped)
    return len(true)


def peak_anonymous_memory(command):
    """In bytes, sampled a hundred times a second. The pages of the file's cache do not count."""
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
        time.sleep(0.01)
    if process.returncode:
        raise click.ClickException(f"{' '.join(map(str, command))} failed")
    return peak


@click.command()
@click.argument("predictions", type=click.Path(exists=True, path_type=Path))
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--gigabytes", "sizes", type=float, multiple=True, default=(1, 8), show_default=True)
def main(predictions, folder, sizes):
    file, cache = folder / "eval_results.pytorch", folder / "benchmark.zarr"
    for gigabytes in sizes:
        for name, zipped in (("old", False), ("zip", True)):
            with ProcessPoolExecutor(1) as pool:  # Writing the file takes as much memory as it has bytes.
                images = pool.submit(write_file, predictions, file, gigabytes, zipped).result()
            started = time.monotonic()
            peak = peak_anonymous_memory(
                [sys.executable, "-m", "sbg", "import", file, "--split", "test", "--cache", cache]
            )
            print(
                f"{name} format, {images:,} images, {file.stat().st_size / 1e9:.1f} GB: {peak / 1e9:.2f} GB "
                f"of memory ({peak / file.stat().st_size:.3f} of the file), "
                f"{time.monotonic() - started:.0f} s",
                flush=True,
            )
            file.unlink()
            shutil.rmtree(cache)


if __name__ == "__main__":
    main()
