"""`SceneGraphRecall` against the scoring of one row in `sbg eval`, and against sgbench, at VG150's sizes.

python -m benchmarks.metric
"""

import tempfile
from functools import partial
from pathlib import Path

import click
import torch
from sgbench.file import evaluate as sgbench_evaluate

from benchmarks.evaluate import TIMED_PARTS, generate, milliseconds_an_image, time_sbg
from sbg import SceneGraphRecall
from sbg.export import export
from support.outputs import as_dictionaries

BATCH_SIZES = (8, 64)


def score_in_batches(header, predictions, targets, size):
    metric = SceneGraphRecall(header.task, header.num_predicates)
    for start in range(0, len(targets), size):
        metric.update(predictions[start : start + size], targets[start : start + size])
    return metric.compute()


@click.command(help=__doc__)
def main():
    torch.set_num_threads(1)
    for task in ("predcls", "sgdet"):
        header, records = generate(task)
        with tempfile.TemporaryDirectory() as name:
            folder, records = Path(name), [each for each in records if len(each.gt_relations)]
            _, row = time_sbg(folder, header, records)
            export(folder / f"{task}.zarr", "none", file := folder / "ranked.json", format="sgbench")
            images = TIMED_PARTS * len(records)
            _, theirs = milliseconds_an_image(partial(sgbench_evaluate, file, file), images, runs=3)
        print(f"{task}: sbg eval {row:.3f} ms an image for one row, sgbench {theirs:.3f} ms")
        predictions, targets = (each * TIMED_PARTS for each in as_dictionaries(task, records))
        for size in BATCH_SIZES:
            work = partial(score_in_batches, header, predictions, targets, size)
            _, ours = milliseconds_an_image(work, images, runs=5)
            print(
                f"  batches of {size}: {ours:.3f} ms, {ours / row:.2f} times the time of sbg eval, "
                f"{theirs / ours:.1f} times as fast as sgbench"
            )


if __name__ == "__main__":
    main()
