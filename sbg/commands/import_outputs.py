"""`sbg import`."""

from pathlib import Path
from typing import Any

import click

from sbg.commands.options import TASK, cache_option, config_option, optional_settings


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@cache_option
@click.option("--split", required=True, help="train, val, test or a name of your own.")
@click.option("--task", type=TASK, required=True)
@click.option("--name", help="What tables call the model.")
@click.option("--scores", "score_kind", type=click.Choice(["softmax", "sigmoid"]), help="[default: softmax]")
@click.option("--full-features", is_flag=True, help="Store union features whole, not projected to 256.")
@config_option
def command(file: Path, cache: str | None, full_features: bool, config: Path | None, **options: Any) -> None:
    """Write any model's outputs, saved as one .npz FILE, to the cache."""
    from sbg.cache_schema import import_outputs
    from sbg.console import say
    from sbg.limits import MAX_CLASSES, MAX_PREDICATES

    location = optional_settings(config, cache).cache
    if full_features:
        options["feature_width"] = None
    manifest = import_outputs(file, location, largest_vocabulary=(MAX_CLASSES, MAX_PREDICATES), **options)
    say(f"{location}: {options['split']} holds {manifest}")
