"""Stage 1 at the paper's size (Motif on ResNeXt-101-FPN, random weights) against a plain loop.

python -m benchmarks.extract [--task sgdet|predcls] [--images N]

Both sides start from JPEG files and a model in memory. The CPU run needs about 6 GB.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click
import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.extract_plain import PlainLoop
from sbg.cache_schema import Cache, Projection, SplitWriter
from sbg.cache_schema.header import BACKGROUND
from sbg.core.devices import describe_device, exact_convolutions, pick_device
from sbg.datasets import Dataset, Scene
from sbg.extract import stage
from sbg.models import SceneGraphModel
from sbg.models.config import RelationConfig
from sbg.models.detectors.config import Selection
from sbg.models.detectors.maskrcnn_benchmark import Architecture, BenchmarkDetector
from sbg.settings import DataSettings, Settings

CLASSES, PREDICATES = ((BACKGROUND, *map(str, range(1, count))) for count in (151, 51))
WIDTH, HEIGHT, BOXES = 500, 375, 12
TARGETS = {"cpu": 1.3, "cuda": 4}
# As a share of the largest logit.
TOLERANCES = {"float32": 1e-3, "mixed": 5e-2}
SMALL_DETECTOR = Architecture(
    framing=replace(Architecture().framing, short_side=64),
    blocks=(1, 1, 1, 1),
    **dict.fromkeys(["stem_channels", "inner_channels", "stage_channels", "fpn_channels", "rpn_channels"], 8),
    groups=2,
    proposals=20,
    mlp_width=32,
    selection=Selection(min_score=0, max_detections=5),
)


class Figures(NamedTuple):
    """`gaps` are those of `logit_gaps`."""

    seconds: float
    plain_seconds: float
    writing: float
    pairs: float
    precision: str
    gaps: list[float]

    @property
    def ratio(self):
        return self.plain_seconds / self.seconds

    @property
    def largest_gap(self):
        return max(self.gaps, default=None)

    @property
    def agrees(self):
        return bool(self.gaps) and self.largest_gap <= TOLERANCES[self.precision]


@torch.no_grad()
def random_model(task, is_small=False):
    """Weights scaled so that activations neither vanish nor explode, and an image has 80 detections."""
    torch.manual_seed(0)
    detector = BenchmarkDetector(SMALL_DETECTOR if is_small else Architecture())
    for name, layer in detector.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight *= (
                0.02 if name.endswith("stem") else 0.2 if name.endswith(("conv3", "deltas")) else 2.4
            )
    halves = torch.tensor([[2.0, 0.5], [1.25, 0.8], [0.9, 1.1], [0.55, 1.8]]) * 16
    detector.rpn.cell_anchors.copy_(torch.cat([-halves, halves], dim=1) * 2 ** torch.arange(5)[:, None, None])
    config = RelationConfig(name="motif", num_classes=151, num_predicates=51, frequency_keys=151**2)
    config = replace(config, feature_width=32, pooling_width=32, hidden_width=16) if is_small else config
    return SceneGraphModel(detector, config, task, CLASSES, PREDICATES).eval().requires_grad_(False)


def draw_scene(folder, number):
    """An image of Visual Genome's usual size, with its usual number of boxes."""
    chance, path = np.random.default_rng(number), folder / f"{number}.jpg"
    blotches = Image.fromarray(chance.integers(0, 256, (12, 16, 3), dtype=np.uint8))
    blotches.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC).save(path)
    corners = np.sort(chance.uniform(0, 0.95, (BOXES, 2, 2)), axis=1) + np.array([[0], [0.04]])
    boxes = (corners * [WIDTH, HEIGHT]).reshape(BOXES, 4).astype(np.float32)
    labels, relations = chance.integers(1, len(CLASSES), BOXES), np.array([[0, 1, 1]])
    return Scene(str(number), path.name, WIDTH, HEIGHT, boxes, labels, relations, path)


def time_extract(model, scenes, folder):
    """The cache, the seconds that `extract` took for `scenes`, and those that it spent writing."""
    on_gpu = model.device.type == "cuda"
    dataset = Dataset(
        CLASSES, PREDICATES, {"train": [], "val": scenes[:16] if on_gpu else [], "test": scenes}
    )
    settings = Settings(cache=str(folder / "cache.zarr"), data=DataSettings(path=folder))
    projection, writing = Projection.random(model.feature_width(), settings.extract.feature_width), []

    def timed_write(*arguments, write=SplitWriter.write):
        started = time.perf_counter()
        result = write(*arguments)
        writing.append(time.perf_counter() - started)
        return result

    assert model.fingerprint  # Hashed once, like loading, however many images follow.
    with (
        patch.multiple(stage, _MIXED_PRECISION_FROM=0, load_model=lambda *_: model),
        patch("sbg.project.data.load_dataset", return_value=dataset),
    ):
        if on_gpu:  # Warms the GPU up and settles the precision, as for a data set of full size.
            stage.extract(settings, ["val"], projection=projection)
        with patch.object(SplitWriter, "write", timed_write):
            started = time.perf_counter()
            stage.extract(settings, ["test"], projection=projection)
            return Cache(settings.cache), time.perf_counter() - started, sum(writing)


def time_plain_loop(model, scenes):
    loop = PlainLoop(model)
    with exact_convolutions():
        if model.device.type == "cuda":
            loop(scenes[0])
        started = time.perf_counter()
        return [loop(scene) for scene in scenes], time.perf_counter() - started


def logit_gaps(cache, outputs):
    """For each image on whose objects both sides agree, their largest gap as a share of its largest logit."""
    images = (part.slice(row, row + 1) for part in cache.parts("test") for row in range(len(part)))
    return [
        float(np.abs(image.logits - logits.numpy()).max() / logits.abs().max())
        for image, (boxes, logits) in zip(images, outputs, strict=True)
        if image.object_boxes.shape == boxes.shape and np.allclose(image.object_boxes, boxes, atol=0.5)
    ]


def compare(task, images, is_small=False):
    model = random_model(task, is_small).to(pick_device())
    with tempfile.TemporaryDirectory() as folder:
        scenes = [draw_scene(Path(folder), number) for number in range(images)]
        cache, seconds, writing = time_extract(model, scenes, Path(folder))
        outputs, plain_seconds = time_plain_loop(model, scenes)
        pairs = sum(len(logits) for _, logits in outputs) / images
        return Figures(
            seconds, plain_seconds, writing, pairs, cache.header.precision, logit_gaps(cache, outputs)
        )


@click.command()
@click.option("--task", type=click.Choice(["sgdet", "predcls"]), default="sgdet", show_default=True)
@click.option("--images", type=click.IntRange(min=1), help="[default: 1 on a CPU, 256 on a GPU]")
def main(task, images):
    device = pick_device()
    images = images or (256 if device.type == "cuda" else 1)
    figures = compare(task, images)
    print(f"{task}, {images} image(s) of {figures.pairs:,.0f} pairs. {describe_device()}")
    print(f"plain loop: {figures.plain_seconds / images:.3f} s an image")
    print(f"extract:    {figures.seconds / images:.3f} s an image ({figures.precision})")
    print(f"ratio:      {figures.ratio:.2f} (target {TARGETS[device.type]})")
    print(f"writing:    {figures.writing / figures.seconds:.1%} of extract's time (target: under 10%)")
    if not figures.gaps and figures.precision == "mixed":
        print("agreement:  not measured, as rounding changed the objects of every image; use --task predcls")
        return
    print(f"agreement:  same objects in {len(figures.gaps)} image(s), logits within {figures.largest_gap}")
    if not figures.agrees:
        raise click.ClickException("extract and the plain loop disagree")


if __name__ == "__main__":
    main()
