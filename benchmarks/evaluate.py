"""Stage 3 on generated caches of VG150's shape: speed against a plain loop, and peak memory.

python -m benchmarks.evaluate [speed|memory]
"""

import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np

from sbg.cache_schema import Cache, Part, SplitWriter
from sbg.corrections import Uncorrected
from sbg.evaluate import evaluate, score_parts
from support.outputs import as_records, draw_image, make_header, probabilities
from support.plain_loop import plain_metrics

# As many images as fill one part of a cache.
PART_IMAGES = {"predcls": 1024, "sgdet": 96}
TIMED_PARTS = 4
LOOP_IMAGES = {"predcls": 200, "sgdet": 10}
SEEN_TRIPLETS = np.random.default_rng(0).integers(1, [151, 151, 51], (30_000, 3), dtype=np.int32)


def generate(task):
    """A header and one part's records: 12 boxes an image on average, and 80 detections for SGDet."""
    header = make_header(task, classes=150, predicates=50)
    boxes = 2 + np.random.default_rng(0).negative_binomial(4, 4 / 14, PART_IMAGES[task])
    images = [draw_image(header, index, int(count), detections=80) for index, count in enumerate(boxes)]
    return header, as_records(header, images)


def write_repeated(path, header, records, repeats):
    """A cache with `repeats[split]` copies of one part in each split."""
    counts = np.bincount(np.concatenate([each.gt_relations[:, 2] for each in records]), minlength=51)[1:]
    cache = Cache.open_or_create(path, header, {"seen_triplets": SEEN_TRIPLETS, "predicate_counts": counts})
    for number, (split, count) in enumerate(repeats.items()):
        # Another size makes them other images, as those of different splits must be.
        part = Part.join([replace(each, image_sizes=each.image_sizes + number) for each in records])
        writer = SplitWriter(cache, split, source="generated")
        copies = (
            replace(part, image_ids=[f"{copy}-{name}" for name in part.image_ids]) for copy in range(count)
        )
        writer.finish([writer.write(position, copy) for position, copy in enumerate(copies)], "all")
    return Cache(path)


def score_uncorrected(path):
    """Every metric of method `none`, from opening the cache on."""
    cache = Cache(path)
    corrections = [Uncorrected()]
    return dict(
        score_parts(cache.header, cache.parts("test"), corrections, seen_triplets=cache.seen_triplets())[0]
    )


def loop_uncorrected(header, records):
    return plain_metrics(header, ((each, probabilities(header, each)) for each in records), SEEN_TRIPLETS)


def milliseconds_an_image(work, images, runs):
    """The median wall time and processor time."""
    times = []
    for _ in range(runs):
        wall, processor = time.perf_counter(), time.process_time()
        work()
        times.append((time.perf_counter() - wall, time.process_time() - processor))
    return [1000 * statistics.median(column) / images for column in zip(*times, strict=True)]


def report_ratio(task, name, baseline, ours):
    print(
        f"{task}: {name} {baseline[0]:.1f} ms an image, sbg {ours[0]:.3f} ms:"
        f" {baseline[0] / ours[0]:.0f} times faster"
        f" (processor time: {baseline[1]:.1f} and {ours[1]:.3f} ms, {baseline[1] / ours[1]:.0f} times)"
    )


def time_sbg(folder, header, records):
    path = folder / f"{header.task}.zarr"
    write_repeated(path, header, records, {"test": TIMED_PARTS})
    return milliseconds_an_image(partial(score_uncorrected, path), TIMED_PARTS * len(records), runs=5)


def measure_speed(folder):
    for task, count in LOOP_IMAGES.items():
        header, records = generate(task)
        loop = milliseconds_an_image(partial(loop_uncorrected, header, records[:count]), count, runs=1)
        report_ratio(task, "plain loop", loop, time_sbg(folder, header, records))


def peak_of_evaluation(path):
    """Seconds and peak resident megabytes of a whole evaluation, its report included. Linux only."""
    started = time.perf_counter()
    evaluate(path, out=path.with_suffix(".results"))
    # Unlike getrusage, this does not inherit the parent's peak.
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return time.perf_counter() - started, int(kibibytes) * 1024 / 1e6


def measure_memory(folder):
    for task in PART_IMAGES:
        header, records = generate(task)
        peaks = []
        for parts in (3, 30):
            path = folder / f"{task}-{parts}.zarr"
            write_repeated(path, header, records, {"train": 1, "test": parts})
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(peak_of_evaluation, path).result()
            peaks.append(peak)
            print(f"{task}, {parts * len(records):,} images: {peak:,.0f} MB at the peak, {seconds:.1f} s")
        print(f"{task}: {peaks[1] / peaks[0] - 1:+.0%} at ten times the images")


@click.command(help=__doc__)
@click.argument("only", type=click.Choice(["speed", "memory"]), required=False)
def main(only):
    for name, measure in {"speed": measure_speed, "memory": measure_memory}.items():
        if only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                measure(Path(folder))


if __name__ == "__main__":
    main()
