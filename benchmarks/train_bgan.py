"""Stage 2 against Algorithm 1 written plainly, and against the same with the frozen model in the loop.

python -m benchmarks.train_bgan [--iterations N]

sbg's time includes reading the cache. The plain algorithm gets the same batches from memory.
"""

import tempfile
import time
from itertools import islice
from pathlib import Path

import click
import torch

from benchmarks.extract import draw_scene, random_model, time_plain_loop
from benchmarks.generated_cache import write_cache
from sbg.core.devices import pick_device
from sbg.train_bgan import PaperRecipe, train_generator
from support.plain_algorithm import PlainAlgorithm, default_batches, untrained

IMAGES_PER_BATCH = 16


def seconds(work):
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def time_plain_algorithm(cache, recipe, device):
    generator = untrained(cache, recipe).to(device)
    plain = PlainAlgorithm(generator, generator.start_bgan().critic)
    batches = list(islice(default_batches(generator, cache), recipe.iterations))

    def train():
        for batch in batches:
            plain.step(batch["logits"], batch["features"].float(), batch["labels"])

    return seconds(train)


@click.command()
@click.option("--iterations", default=4000, show_default=True)
@click.option("--images", default=5000, show_default=True, help="Training images in the generated cache.")
def main(iterations, images):
    device, recipe = pick_device(), PaperRecipe(iterations=iterations)
    with tempfile.TemporaryDirectory() as scratch:
        cache = write_cache(Path(scratch) / "cache.zarr", {"train": images})
        train_generator(cache, PaperRecipe(iterations=1), 0)  # Loads libraries that both sides use.
        ours = seconds(lambda: train_generator(cache, recipe, 0))
        plain = time_plain_algorithm(cache, recipe, device)
        scenes = [draw_scene(Path(scratch), number) for number in range(IMAGES_PER_BATCH)]
        _, frozen = time_plain_loop(random_model("predcls").to(device), scenes)
    print(f"{iterations} iterations of recipe paper on {device}, {torch.get_num_threads()} threads")
    print(f"sbg: {ours:.1f} s")
    print(f"plain Algorithm 1: {plain:.1f} s, {plain / ours:.2f} times as long")
    in_loop = (ours + frozen * iterations) / ours
    print(f"the frozen model: {frozen:.1f} s for one batch; in the loop, {in_loop:.0f} times as long")


if __name__ == "__main__":
    main()
