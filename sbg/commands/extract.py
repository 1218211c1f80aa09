"""`sbg extract`."""

from pathlib import Path
from typing import Any

import click

from sbg.commands.options import cache_option, config_option, project_settings, show_device


@click.command("extract")
@click.option("--split", type=click.Choice(["train", "val", "test", "all"]), default="all", show_default=True)
@cache_option
@click.option(
    "--features",
    type=click.Choice(["model", "backbone"]),
    help="The relation model's own union feature, or one pooled from the backbone.  [default: model]",
)
@click.option("--feature-width", metavar="N|full", help="Entries of a stored feature.  [default: 256]")
@click.option(
    "--image-features", is_flag=True, default=None, help="Also store a feature of each whole image."
)
@click.option(
    "--pairs", type=click.Choice(["all", "annotated"]), help="Annotated pairs give only Acc metrics."
)
@click.option("--keep-best", type=int, metavar="N", help="In SGDet, keep each image's N best pairs.")
@click.option(
    "--part-images", type=click.IntRange(min=1), default=256, show_default=True, help="Images a commit."
)
@click.option(
    "--force", is_flag=True, help="Replace what the cache holds of other weights, data or settings."
)
@config_option
def command(
    split: str, cache: str | None, part_images: int, force: bool, config: Path | None, **options: Any
) -> None:
    """Run the frozen model once and write its outputs to the cache. Run it again to resume or repair."""
    settings = project_settings(config, cache).override("extract", **options)

    from sbg.console import say
    from sbg.extract import extract

    show_device()
    for name, manifest in extract(
        settings, None if split == "all" else [split], part_images=part_images, force=force
    ).items():
        say(f"{settings.cache}: {name} holds {manifest}")
