"""`sbg extract`."""

from pathlib import Path
from typing import Any

import click

from sbg.commands.options import cache_option, config_option, project_settings, show_device


@click.command("extract")
@click.option(
    "--split",
    type=click.Choice(["train", "val", "test", "all"]),
    default="all",
    show_default=True,
    help="The split to extract.",
)
@cache_option
@click.option(
    "--features",
    type=click.Choice(["model", "backbone"]),
    help="Which union feature to store: the relation model's own, "
    "or one that is pooled from the backbone.  [default: model]",
)
@click.option(
    "--feature-width",
    metavar="N|full",
    help="The width to which each stored feature is reduced, or `full` to store it whole.  [default: 256]",
)
@click.option(
    "--image-features",
    is_flag=True,
    default=None,
    help="Also store a feature of each whole image, for Table 7 of the paper.",
)
@click.option(
    "--pairs",
    type=click.Choice(["all", "annotated"]),
    help="Which pairs to store. With only the annotated pairs, "
    "`sbg eval` can report accuracies but no recalls.  [default: all]",
)
@click.option(
    "--keep-best",
    type=int,
    metavar="N",
    help="In SGDet, store only the N pairs with the highest scores in each image. "
    "This makes the cache smaller, but can make the results approximate.",
)
@click.option(
    "--part-images",
    type=click.IntRange(min=1),
    default=256,
    show_default=True,
    help="The largest number of images in one part of the cache. "
    "A stopped run loses only the parts that were not yet written.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Replace the splits, or the whole cache, if they were made from other weights, data or settings.",
)
@config_option
def command(
    split: str, cache: str | None, part_images: int, force: bool, config: Path | None, **options: Any
) -> None:
    """Stage 1: run the frozen model once, and write its outputs to the cache.

    Run the command again to continue a stopped run, or to repair a damaged cache.
    """
    settings = project_settings(config, cache).override("extract", **options)

    from sbg.core.console import say
    from sbg.extract import extract

    show_device()
    for name, manifest in extract(
        settings, None if split == "all" else [split], part_images=part_images, force=force
    ).items():
        say(f"{settings.cache}: {name} holds {manifest}")
