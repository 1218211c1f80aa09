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
    allow_overlap_option,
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
@click.option(
    "--splits",
    type=FILE,
    help="A split file, which lists the images of train, val and test. It replaces the data set's own split.",
)
@click.option(
    "--images",
    type=FOLDER,
    help="The folder of the images, if they are not beside the annotations or in images/.",
)
@click.option(
    "--detector",
    metavar="KIND|NAME",
    help="The kind of detector: torchvision, detectron2, maskrcnn-benchmark, "
    "or `none` for a data set without image files. "
    "Or give a pretrained detector of the transformers library, by its hub name or its folder.  "
    "[default: torchvision]",
)
@synonyms_option
@click.option(
    "--backbone",
    metavar="NAME",
    help="A timm model, or `tiny`, which needs no download.  [default: depends on the preset and the task]",
)
@click.option(
    "--model",
    metavar="NAME",
    callback=_check_model,
    help="The relation model, such as motif or vctree. A wrong name lists them all.  [default: transformer]",
)
@click.option(
    "--task",
    type=TASK,
    help="What the model is given: boxes and labels (predcls), "
    "boxes (sgcls) or only the image (sgdet).  [default: the checkpoint's task, "
    "sgdet with a pretrained detector, or else predcls]",
)
@click.option(
    "--preset",
    type=click.Choice(["small", "paper"]),
    help="The size of the model and its training: `small` for a CPU, `paper` for a GPU.  [default: small]",
)
@click.option(
    "--checkpoint",
    type=click.Path(path_type=Path),
    help="A Scene-Graph-Benchmark checkpoint, or the folder of its run. "
    "With --detector torchvision or detectron2, the weights of that detector.",
)
@click.option(
    "--model-config",
    type=FILE,
    help="The YAML config of the checkpoint if it is not beside it, or a config of detectron2.",
)
@click.option(
    "--dictionary",
    type=FILE,
    help="A file with the checkpoint's names of classes and predicates. "
    "They must agree with the data set's.  [default: the data set's names, "
    "which are saved as sbg-names.json]",
)
@click.option(
    "--exif",
    type=click.Choice(["raw", "upright"]),
    help="Whether the boxes were drawn on the stored pixels (raw) or after the EXIF rotation "
    "(upright).  [default: what the annotated sizes show]",
)
@click.option(
    "--box-format",
    type=BOX_FORMAT,
    metavar="FORMAT",
    help="The format of the boxes, if it is not the usual one for these files. It is xyxy, "
    "xywh or cxcywh, with `normalized-` in front for fractions of the image.",
)
@click.option(
    "--box-scale",
    metavar="N|pixels",
    help="The longer side of the image in which the boxes were measured, "
    "or `pixels` for each image's own size.  [default: N for an h5 file's `boxes_N`, and otherwise pixels]",
)
@click.option(
    "--first-class",
    type=FIRST_NUMBER,
    help="The number of the first class that is not the background, "
    "if it is not the usual one for these files.",
)
@click.option(
    "--first-predicate",
    type=FIRST_NUMBER,
    help="The number of the first predicate that is not the background, "
    "if it is not the usual one for these files.",
)
@click.option(
    "--format",
    metavar="NAME",
    help="Which format to read, in a folder that holds several.  [default: what the files hold]",
)
@click.option(
    "--top-classes",
    type=click.IntRange(min=1),
    metavar="N",
    help="For the format vg: how many of the most frequent classes to keep.  [default: 150]",
)
@click.option(
    "--top-predicates",
    type=click.IntRange(min=1),
    metavar="N",
    help="For the format vg: how many of the most frequent predicates to keep.  [default: 50]",
)
@click.option(
    "--class-aliases",
    type=FILE,
    help="For the format vg: a text file of class names that count as one, with lines of NAME,ALIAS,ALIAS.",
)
@click.option(
    "--predicate-aliases",
    type=FILE,
    help="For the format vg: a text file of predicate names that count as one, "
    "with lines of NAME,ALIAS,ALIAS.",
)
@allow_overlap_option
@config_option
@click.option(
    "--cache",
    metavar="PATH",
    help="Where the cache will be, as a folder or an s3:// address.  "
    "[default: cache.zarr, or NAME-cache.zarr for --config NAME.toml]",
)
@click.option(
    "--force",
    is_flag=True,
    help="Update an existing settings file. Only the entries that you give are changed, "
    "and an image that is in train, val or test stays in that split.",
)
def command(data: Path, config: Path | None, **options: Any) -> None:
    """Check a data set, count its predicates, and write sbg.toml.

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
    from sbg.core.console import say
    from sbg.init import init_project
    from sbg.init.summary import hints, list_inputs, next_commands, summarise

    settings, dataset = init_project(data, config or DEFAULT_CONFIG, **options)
    say("\n".join(list_inputs(settings, dataset)))
    if options["dictionary"]:
        say(f"Read {options['dictionary']}")
    say(f"\n{data} ({settings.require_data().format}): " + "\n".join(summarise(dataset)))
    named = f" --config {shlex.quote(str(config))}" if config else ""
    say(
        f"\nWrote {config or DEFAULT_CONFIG}. "
        f"The relation model is {settings.model.name}, and the task is {settings.model.task}."
    )
    say(f"Next: sbg run{named}, which runs these commands:")
    for name in next_commands(settings):
        say(f"  sbg {name}{named}")
    for line in hints(settings, dataset):
        say(line)
