"""`sbg import`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from sbg.errors import UserError

if TYPE_CHECKING:
    from sbg.datasets import Dataset

_DATA_OPTIONS = {"box_format", "first_class", "first_predicate"}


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
    help="Make the first N images of FILE split val, and test on the rest.",
)
@click.option("--drop-shared", is_flag=True, help="Leave out the images that train, val or test has already.")
@click.option(
    "--allow-overlap",
    is_flag=True,
    help="Insist that the images which seem to be in two splits differ. Every table then says so.",
)
@click.option(
    "--allow-low-scores",
    is_flag=True,
    help="Insist that outputs which hardly ever meet their ground truth are right. Every table then says so.",
)
@click.option(
    "--scores",
    "score_kind",
    type=click.Choice(["softmax", "sigmoid"]),
    help="Needed for logits without a background.  [default: softmax, or as a results file shows]",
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
    allow_overlap: bool,
    allow_low_scores: bool,
    config: Path | None,
    **options: Any,
) -> None:
    """Write a model's outputs, or a data set's training annotations, to the cache.

    FILE is the results file of Scene-Graph-Benchmark, of a fork or of a model built on detectron2, or any
    model's outputs as one .npz. The imports of one cache may come in any order.
    """
    options = {name: value for name, value in options.items() if value is not None}
    options |= {"feature_width": None} if full_features else {}
    options |= {"allow_low_scores": True} if allow_low_scores else {}
    if not file and not annotations:
        raise click.UsageError("give a FILE of outputs, --annotations DATA, or both")
    if file and "split" not in options:
        raise click.UsageError("say which split FILE holds, as in --split test")
    if splits and not annotations:
        raise click.UsageError("--splits is for --annotations")
    if not file and options.pop("split", "train") != "train":
        raise click.UsageError("--annotations gives split train; for another, give a FILE of outputs")
    if not file and (unused := options.keys() - _DATA_OPTIONS):
        flags = {each.name: each.opts[0] for each in command.params} | {"feature_width": "--full-features"}
        raise click.UsageError(f"{flags[min(unused)]} is for a FILE of outputs")

    from sbg.console import say
    from sbg.importing import import_annotations, import_results

    location = optional_settings(config, cache).cache
    entries = ({"splits": splits} if splits else {}) | ({} if file else options)
    dataset = _read_annotations(annotations, entries) if annotations else None
    common: dict[str, Any] = {
        "dictionary": dictionary,
        "drop_shared": drop_shared,
        "allow_overlap": allow_overlap,
    }
    if file:
        manifests = import_results(file, location, annotations=dataset, **common, **options)
    else:
        assert dataset is not None
        manifests = {"train": import_annotations(dataset, location, **common)}
    for split, manifest in manifests.items():
        say(f"{location}: {split} holds {manifest}")


def _read_annotations(path: Path, entries: dict[str, Any]) -> "Dataset":
    """The readers of data sets advise the options of `sbg init`, which mean something else here."""
    from sbg.importing import read_annotations

    try:
        return read_annotations(path, **entries)
    except UserError as error:
        if set(re.findall(r" (--[a-z-]+)", str(error))) <= {"--splits"}:
            raise
        raise UserError(
            f"{error}. Give that option to `sbg init {path} --detector none`, and then import with "
            "--annotations sbg.toml"
        ) from None
