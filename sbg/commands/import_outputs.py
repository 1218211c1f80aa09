"""`sbg import`."""

from pathlib import Path
from typing import Any

import click

from sbg.commands.options import (
    BOX_FORMAT,
    FILE,
    FIRST_NUMBER,
    TASK,
    cache_option,
    config_option,
    optional_settings,
)

_RESULTS_OPTIONS = {"hold_out", "drop_shared"}
_DATA_OPTIONS = {"box_format", "first_class", "first_predicate"}
# What a results file's writers fix. Naming it overrules a check.
_FIXED = {
    "background": "first",
    "box_format": "xyxy",
    "gt_box_format": "xyxy",
    "first_class": 1,
    "first_predicate": 1,
}


@click.command("import")
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@cache_option
@click.option("--split", help="What FILE holds: train, val, test or a name of your own.")
@click.option("--task", type=TASK, help="Needed for an .npz.  [default: as a results file shows]")
@click.option("--name", help="What tables call the model.")
@click.option(
    "--annotations",
    metavar="DATA",
    type=click.Path(exists=True, path_type=Path),
    help="A data set, or an sbg.toml that names one. Its training images become split train.",
)
@click.option("--splits", type=FILE, help="For DATA: JSON with the file names of train, val and test.")
@click.option("--dictionary", type=FILE, help="The names behind the model's numbers.  [default: DATA's]")
@click.option(
    "--hold-out",
    metavar="N",
    type=click.IntRange(min=1),
    help="Make the first N images of a results file split val, and test on the rest.",
)
@click.option(
    "--drop-shared",
    is_flag=True,
    help="Leave out a results file's images that are in the cache's val or test.",
)
@click.option(
    "--scores",
    "score_kind",
    type=click.Choice(["softmax", "sigmoid"]),
    help="[default: softmax, or as a results file shows]",
)
@click.option("--full-features", is_flag=True, help="Store union features whole, not projected to 256.")
@click.option(
    "--probabilities/--logits",
    default=None,
    help="What the scores are.  [default: logits, checked; or as a results file shows]",
)
@click.option("--background", type=click.Choice(["first", "last", "none"]), help="The column of no relation.")
@click.option("--box-format", type=BOX_FORMAT, metavar="FORMAT", help="Of pred_boxes.  [default: xyxy]")
@click.option("--gt-box-format", type=BOX_FORMAT, metavar="FORMAT", help="Of gt_boxes.  [default: xyxy]")
@click.option("--first-class", type=FIRST_NUMBER, help="The number of the first real class.  [default: 1]")
@click.option("--first-predicate", type=FIRST_NUMBER, help="The same for predicates.  [default: 1]")
@click.option(
    "--coverage",
    type=click.Choice(["all", "annotated", "sampled"]),
    help="`all` if the model chose its pairs without the ground truth.  [default: as the pairs show]",
)
@config_option
def command(
    file: Path | None,
    cache: str | None,
    annotations: Path | None,
    splits: Path | None,
    dictionary: Path | None,
    full_features: bool,
    drop_shared: bool,
    config: Path | None,
    **options: Any,
) -> None:
    """Write a model's outputs, or a data set's training annotations, to the cache.

    FILE is the eval_results.pytorch of Scene-Graph-Benchmark or a fork, or any model's outputs as one .npz.
    """
    options = {name: value for name, value in options.items() if value is not None}
    options |= {"drop_shared": True} if drop_shared else {}
    if not file and not annotations:
        raise click.UsageError("give a FILE of outputs, --annotations DATA, or both")
    if file and "split" not in options:
        raise click.UsageError("say which split FILE holds, as in --split test")
    if splits and not annotations:
        raise click.UsageError("--splits is for --annotations")

    from sbg.console import say
    from sbg.importing import import_annotations, import_results, is_torch_file, read_annotations
    from sbg.importing.npz import import_outputs
    from sbg.limits import MAX_CLASSES, MAX_PREDICATES

    location = optional_settings(config, cache).cache
    is_results = file is not None and is_torch_file(file)
    entries = {"splits": splits} if splits else {}
    if is_results:
        _refuse({name for name, value in _FIXED.items() if options.get(name, value) != value}, "an .npz")
    elif file:
        _refuse(options.keys() & _RESULTS_OPTIONS, "a results file")
        _refuse(
            {"dictionary"} if dictionary and not annotations else set(), "a results file or --annotations"
        )
        if "task" not in options:
            raise click.UsageError("an .npz does not show its task; say --task predcls, sgcls or sgdet")
    else:
        if options.pop("split", "train") != "train":
            raise click.UsageError("--annotations gives split train; for another, give a FILE of outputs")
        _refuse(options.keys() - _DATA_OPTIONS, "a FILE of outputs")
        entries |= options
    # Read first, so that a flaw in it leaves the cache as it was.
    dataset = read_annotations(annotations, **entries) if annotations else None

    def report(split: str, manifest: object) -> None:
        say(f"{location}: {split} holds {manifest}")

    if file and is_results:
        for written in import_results(
            file, location, dictionary=dictionary, dataset=dataset, **options
        ).items():
            report(*written)
    elif file:
        options |= {"feature_width": None} if full_features else {}
        limits = MAX_CLASSES, MAX_PREDICATES
        report(options["split"], import_outputs(file, location, largest_vocabulary=limits, **options))
    if dataset:
        report("train", import_annotations(dataset, location, dictionary=dictionary))


def _refuse(names: set[str], purpose: str) -> None:
    if names:
        (flags,) = (each.opts for each in command.params if each.name == min(names))
        raise click.UsageError(f"{flags[0]} is for {purpose}")
