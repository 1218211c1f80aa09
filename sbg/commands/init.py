"""`sbg init`."""

import shlex
from pathlib import Path
from typing import Any

import click

from sbg.commands.options import (
    BOX_FORMAT,
    DEFAULT_CONFIG,
    FILE,
    FIRST_NUMBER,
    FOLDER,
    TASK,
    cache_option,
    config_option,
    synonyms_option,
)


def _check_model(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    if name is not None:
        from sbg.models.registry import model_class

        model_class(name, "--model", for_training=True)
    return name


@click.command()
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--splits", type=FILE, help="JSON with the file names of train, val and test.")
@click.option("--images", type=FOLDER, help="The images, if they are not with the annotations.")
@click.option(
    "--detector",
    metavar="KIND|NAME",
    help="torchvision, detectron2, maskrcnn-benchmark, or `none` for labels and boxes alone; or the hub name "
    "or folder of a transformers detector.  [default: torchvision]",
)
@synonyms_option
@click.option("--backbone", metavar="NAME", help="A timm model, or `tiny`.  [default: by preset and task]")
@click.option(
    "--model",
    metavar="NAME",
    callback=_check_model,
    help="A relation model, such as motif; any wrong name lists them all.  [default: transformer]",
)
@click.option("--task", type=TASK, help="[default: the checkpoint's, or predcls]")
@click.option("--preset", type=click.Choice(["small", "paper"]), help="[default: small]")
@click.option("--checkpoint", type=FILE, help="A Scene-Graph-Benchmark checkpoint, or --detector's weights.")
@click.option("--model-config", type=FILE, help="The YAML config of the checkpoint, or of detectron2.")
@click.option("--dictionary", type=FILE, help="The checkpoint's names, checked against the data set's.")
@click.option(
    "--exif",
    type=click.Choice(["raw", "upright"]),
    help="Whether boxes fit the stored pixels or the rotated image.  [default: as the sizes show]",
)
@click.option(
    "--box-format", type=BOX_FORMAT, metavar="FORMAT", help="Such as xyxy.  [default: the format's]"
)
@click.option(
    "--first-class", type=FIRST_NUMBER, help="The first real class's number.  [default: the format's]"
)
@click.option("--first-predicate", type=FIRST_NUMBER, help="The same for predicates.")
@click.option("--format", metavar="NAME", help="For a folder that holds several.  [default: by content]")
@click.option(
    "--top-classes",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many of the most frequent classes of format vg to keep.  [default: 150]",
)
@click.option(
    "--top-predicates",
    type=click.IntRange(min=1),
    metavar="N",
    help="The same for predicates.  [default: 50]",
)
@click.option("--class-aliases", type=FILE, help="For format vg: lines of NAME,ALIAS,ALIAS.")
@click.option("--predicate-aliases", type=FILE, help="The same for predicates.")
@click.option(
    "--allow-overlap",
    is_flag=True,
    help="Insist that the images which seem to be in two splits differ. Every table then says so.",
)
@config_option
@cache_option
@click.option("--force", is_flag=True, help="Replace the settings file. Known images keep their splits.")
def command(data: Path, config: Path | None, **options: Any) -> None:
    """Check a data set, show its long tail and write sbg.toml.

    DATA is a folder or an annotation file, in one of these formats:

    \b
      coco         COCO with rel_annotations and rel_categories
      reltr        RelTR's and EGTR's COCO files with rel.json
      vg-h5        VG150's h5 layout
      vg1800       VG-1800, in that layout
      vg           Visual Genome's own scene_graphs.json or relationships.json
      gqa          GQA's own scene graphs
      gqa200       GQA-200
      open-images  Open Images V6 as PySGG keeps it
      psg          PSG's boxes
      vrd          Stanford VRD
    """
    from sbg.console import say
    from sbg.init import hints, init_project, list_inputs, next_commands, summarise

    settings, dataset = init_project(data, config or DEFAULT_CONFIG, **options)
    say("\n".join(list_inputs(settings, dataset)))
    if options["dictionary"]:
        say(f"Read {options['dictionary']}")
    say(f"\n{data} ({settings.require_data().format}): " + "\n".join(summarise(dataset)))
    named = f" --config {shlex.quote(str(config))}" if config else ""
    say(f"\nWrote {config or DEFAULT_CONFIG}: {settings.model.name}, {settings.model.task}.")
    say(f"Next: sbg run{named}, which stands for")
    for name in next_commands(settings):
        say(f"  sbg {name}{named}")
    for line in hints(settings, dataset):
        say(line)
