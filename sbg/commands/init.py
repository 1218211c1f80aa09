"""`sbg init`."""

import shlex
from pathlib import Path
from typing import Any

import click

from sbg.commands.options import DEFAULT_CONFIG, FILE, FOLDER, TASK, cache_option, config_option


@click.command()
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--splits", type=FILE, help="JSON with the file names of train, val and test.")
@click.option("--images", type=FOLDER, help="The pictures, if they are not with the annotations.")
@click.option(
    "--detector",
    type=click.Choice(["torchvision", "detectron2", "maskrcnn-benchmark", "none"]),
    help="`none` works from labels and boxes alone.  [default: torchvision]",
)
@click.option("--backbone", metavar="NAME", help="A timm model, or `tiny`.  [default: the preset's]")
@click.option(
    "--model",
    type=click.Choice(["transformer", "motif", "vctree", "frequency"]),
    help="[default: transformer]",
)
@click.option("--task", type=TASK, help="[default: the checkpoint's, or predcls]")
@click.option("--preset", type=click.Choice(["small", "paper"]), help="[default: small]")
@click.option("--checkpoint", type=FILE, help="A Scene-Graph-Benchmark checkpoint, or --detector's weights.")
@click.option("--model-config", type=FILE, help="The YAML config of the checkpoint, or of detectron2.")
@click.option("--dictionary", type=FILE, help="The checkpoint's names, checked against the data set's.")
@config_option
@cache_option
@click.option("--force", is_flag=True, help="Replace the settings file and its saved split.")
def command(data: Path, config: Path | None, **options: Any) -> None:
    """Check a data set, show its long tail and write sbg.toml.

    DATA is a folder or an annotation file: COCO-style, VG h5, VG-1800, GQA, GQA-200, PSG or VRD.
    """
    from sbg.console import say
    from sbg.init import init_project, next_commands, summarise

    settings, dataset = init_project(data, config or DEFAULT_CONFIG, **options)
    say(f"{data} ({settings.require_data().format}): " + "\n".join(summarise(dataset)))
    say(f"\nWrote {config or DEFAULT_CONFIG}: {settings.model.name}, {settings.model.task}. Next:")
    for name in next_commands(settings):
        say(f"  sbg {name}" + (f" --config {shlex.quote(str(config))}" if config else ""))
