"""How the time of the rule for the same image grows, for photographs and for the frames of a fixed camera.

python -m benchmarks.overlap

Each time is also given as a ratio to the time of digesting the same annotations, which is linear.
"""

import time
from dataclasses import replace

import click

from sbg.overlap.groups import group_look_alikes
from sbg.overlap.rule import find_same_images
from support.annotations import frames, photographs

KINDS = {
    "photographs": lambda count: photographs(count, boxes=12),
    "a fixed camera": lambda count: frames(count, jitter=1),
    "a camera that shakes": lambda count: frames(count, jitter=10),
}


def seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def measure(images):
    cut = len(images) * 3 // 10
    return (
        seconds(lambda: [image.digest for image in images]),
        seconds(lambda: find_same_images(images[:cut], images[cut:])),
        seconds(lambda: group_look_alikes(images, [None] * len(images))),
    )


@click.command()
@click.option("--images", "counts", multiple=True, default=(300, 1_500, 15_000, 108_000), show_default=True)
def main(counts):
    measure(frames(20, 1))  # Imports scipy.
    for kind, make in KINDS.items():
        for count in counts:
            images = [replace(image, file_name=f"{row}.jpg") for row, image in enumerate(make(count))]
            digesting, strict, generous = measure(images)
            print(
                f"{kind}, {count:,} images: comparing {strict:.2f} s ({strict / digesting:.1f} times), "
                f"grouping {generous:.2f} s ({generous / digesting:.1f} times)"
            )


if __name__ == "__main__":
    main()
