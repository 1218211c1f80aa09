"""`sbg predict`."""

from pathlib import Path
from typing import Any

import click

from sbg.commands.options import (
    BOX_FORMAT,
    FILE,
    FIRST_NUMBER,
    FOLDER,
    TASK,
    Methods,
    cache_option,
    config_option,
    method_options,
    optional_settings,
    show_device,
    synonyms_option,
)

_SCORE = click.FloatRange(0, 1)


@click.command()
@click.argument("images", metavar="[IMAGE]...", nargs=-1, type=click.Path(readable=False, path_type=Path))
@click.option(
    "--out",
    type=FOLDER,
    default="graphs",
    show_default=True,
    help="The folder for the graphs and their drawings.",
)
@click.option(
    "--checkpoint",
    type=click.Path(path_type=Path),
    help="Weights from `sbg train-sgg`, a Scene-Graph-Benchmark checkpoint or the folder of its run, "
    "or `starter`.  [default: "
    "the project's model, or else the starter model]",
)
@click.option(
    "--model-config",
    type=FILE,
    help="The YAML config of the checkpoint.  [default: the one beside the checkpoint]",
)
@click.option(
    "--dictionary",
    type=FILE,
    help="A file with the checkpoint's names of classes and predicates.  [default: "
    "the names of the data set or of the generator, or else numbers]",
)
@click.option(
    "--task",
    type=TASK,
    help="With sgcls, given labels are ignored. With sgdet, given boxes are ignored too.  [default: "
    "what the checkpoint's config says, or else what --boxes holds]",
)
@click.option(
    "--detector",
    metavar="NAME",
    help="A pretrained detector of the transformers library, by its hub name or its folder. "
    "It gives any model its boxes and labels.  [default: the model's own detector, "
    "or DETR for the starter model]",
)
@synonyms_option
@click.option(
    "--detector-score",
    type=_SCORE,
    help="Objects that --detector finds with a lower score are left out.  [default: "
    "depends on the detector, 0.8 for DETR]",
)
@click.option(
    "--boxes",
    type=FILE,
    help="A JSON file with your own boxes for each image, and optionally their labels and scores.",
)
@click.option(
    "--box-format",
    type=BOX_FORMAT,
    metavar="FORMAT",
    help="The format of the boxes in --boxes. It is xyxy, xywh or cxcywh, "
    "with `normalized-` in front for fractions of the image.  [default: xyxy]",
)
@click.option(
    "--first-class",
    type=FIRST_NUMBER,
    default=1,
    show_default=True,
    help="The number of the first class, if --boxes gives labels as numbers.",
)
@click.option(
    "--top",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="How many relations the JSON file of an image holds.",
)
@click.option(
    "--min-score",
    type=_SCORE,
    help="Draw the objects and relations that reach this score.  [default: draw what is likely to be true]",
)
@click.option("--no-draw", is_flag=True, help="Write no drawings.")
@click.option(
    "--force",
    is_flag=True,
    help="Predict every image again, also those whose graph an earlier run has written.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    help="How many images are computed at once.  [default: 8 on a GPU, 1 on a CPU]",
)
@click.option("--graphml", is_flag=True, help="Also write each graph as a GraphML file.")
@click.option(
    "--generator",
    type=FILE,
    help="The file of a generator that was trained for this model.  [default: the project's generator]",
)
@method_options(
    "Use a row of the table, such as reweight@val, or a correction of your own, in place of the generator.",
    metavar="ROW|FILE.py:CLASS",
    multiple=False,
)
@click.option(
    "--strength",
    type=float,
    help="Apply the generator at this strength. `sbg eval` scores it at 1.  [default: chosen on val]",
)
@click.option("--no-generator", is_flag=True, help="Give the graph of the uncorrected model.")
@click.option(
    "--pair",
    type=(int, int),
    metavar="SUBJECT OBJECT",
    help="Also plot the predicate scores of this pair, before and after the correction. "
    "Give the numbers of its two objects.",
)
@config_option
@cache_option
def command(
    images: tuple[Path, ...],
    out: Path,
    boxes: Path | None,
    box_format: Any,
    first_class: int,
    top: int,
    min_score: float | None,
    graphml: bool,
    no_draw: bool,
    force: bool,
    no_generator: bool,
    methods: Methods,
    pair: tuple[int, int] | None,
    config: Path | None,
    cache: str | None,
    **model: Any,
) -> None:
    """Write and draw the scene graph of each image. An IMAGE may be a folder.

    Outside a project it uses the starter model, and a detector that is downloaded once. Folders are searched
    at any depth. A model that reads no pixels needs no IMAGE if --boxes gives each width and height.
    """
    from sbg.core.console import note, say
    from sbg.core.errors import UserError
    from sbg.predict import BoxesFile, load_predictor, predict_files
    from sbg.predict.files import list_images

    if not images and (not boxes or model["task"] == "sgdet"):
        raise click.UsageError("Missing argument 'IMAGE...'.")
    if model["task"] in ("predcls", "sgcls") and not boxes:
        raise UserError(f"--task {model['task']} works on given boxes; name their file with --boxes")
    given = BoxesFile.read(boxes, box_format, first_class) if boxes and model["task"] != "sgdet" else None
    if given and model["detector"]:
        raise UserError("--boxes and --detector both give the objects; leave out one of them")
    if given and model["task"] == "predcls" and not given.has_labels:
        raise UserError(
            f"{boxes}: an image in this file has no `labels`, but --task predcls needs them; "
            "add `labels` for every image, or give --task sgcls"
        )
    files = list_images(images)
    row = methods.one_row() if methods.addresses else {}
    if None not in (row.get("strength"), model["strength"]):
        raise UserError(f"--method {methods.addresses[0]} gives a strength already; leave out --strength")
    show_device()
    predictor = load_predictor(
        optional_settings(config, cache),
        boxes=given,
        corrected=not no_generator,
        **model | {key: value for key, value in row.items() if value is not None},
    )
    for remark in predictor.remarks:
        note(remark)
    if boxes and not given:
        note(f"{boxes} is not used, because in sgdet the model detects the boxes.")
    elif given and given.has_labels and not predictor.takes_labels:
        note(f"The labels of {boxes} are not used, because in sgcls the model predicts the labels.")

    problems, skipped = [], 0
    for outcome in predict_files(
        predictor, files, out, given, top, pair, min_score, graphml, draw=not no_draw, skip_done=not force
    ):
        if graph := outcome.graph:
            say(f"{outcome.image}: {graph.headline(min_score)} ({', '.join(map(str, outcome.written))})")
        for remark in outcome.remarks:
            note(f"{outcome.image}: {remark}")
        if outcome.problem:
            problems.append(outcome.problem)
        skipped += not (graph or outcome.problem)
    if skipped:
        images_are = "1 image is" if skipped == 1 else f"{skipped:,} images are"
        say(f"{images_are} already done in {out}. Give --force to predict every image again.")
    # The errors come last, where a long run does not scroll them away.
    for problem in problems[:-1]:
        note(f"Error: {problem}")
    if problems:
        raise UserError(problems[-1])
