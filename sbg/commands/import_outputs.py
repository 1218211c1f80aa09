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
    allow_overlap_option,
    cache_option,
    config_option,
    optional_settings,
)
from sbg.core.errors import UserError

if TYPE_CHECKING:
    from sbg.datasets import Dataset

_DATA_OPTIONS = {"box_format", "first_class", "first_predicate"}


@click.command("import")
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@cache_option
@click.option("--split", help="The split that FILE holds: train, val, test or a name of your own.")
@click.option(
    "--task",
    type=TASK,
    help="The task of the outputs. An .npz file needs this option.  [default: what a results file shows]",
)
@click.option("--name", help="The name of the model in tables.")
@click.option(
    "--annotations",
    metavar="DATA",
    type=click.Path(exists=True, path_type=Path),
    help="A data set that `sbg init` can read, or an sbg.toml that names one. "
    "Its training images become the train split.",
)
@click.option(
    "--splits", type=FILE, help="A split file for DATA, which lists the images of train, val and test."
)
@click.option(
    "--dictionary",
    type=FILE,
    help="A file with the names of the model's classes and predicates, in the model's order.  "
    "[default: the names of DATA]",
)
@click.option(
    "--hold-out",
    metavar="N",
    type=click.IntRange(min=1),
    help="Make the first N images of FILE the val split. The others stay in test.",
)
@click.option(
    "--drop-shared",
    is_flag=True,
    help="Leave out the images of FILE that another split of the cache has already.",
)
@allow_overlap_option
@click.option(
    "--allow-low-scores",
    is_flag=True,
    help="Accept outputs that almost never match their ground truth, "
    "because you know that the model is that weak. Every table then carries a warning.",
)
@click.option(
    "--scores",
    "score_kind",
    type=click.Choice(["softmax", "sigmoid"]),
    help="How the logits become probabilities. Logits without a background column need this option.  "
    "[default: softmax, or what a results file shows]",
)
@click.option(
    "--full-features",
    is_flag=True,
    help="Store the union features whole. By default they are reduced to a width of 256.",
)
@click.option(
    "--probabilities/--logits",
    default=None,
    help="Whether the scores are probabilities or logits.  [default: logits, or what a results file shows]",
)
@click.option(
    "--background",
    type=click.Choice(["first", "last", "none"]),
    help='Where the column for "no relation" is, if there is one.  [default: first, '
    "if the scores have a column more than there are predicates]",
)
@click.option(
    "--box-format",
    type=BOX_FORMAT,
    metavar="FORMAT",
    help="The format of the predicted boxes. It is xyxy, xywh or cxcywh, "
    "with `normalized-` in front for fractions of the image.  [default: xyxy]",
)
@click.option(
    "--gt-box-format",
    type=BOX_FORMAT,
    metavar="FORMAT",
    help="The format of the ground-truth boxes, with the same choices.  [default: xyxy]",
)
@click.option(
    "--first-class",
    type=FIRST_NUMBER,
    help="The number of the first class that is not the background.  [default: 1]",
)
@click.option(
    "--first-predicate",
    type=FIRST_NUMBER,
    help="The number of the first predicate that is not the background.  [default: 1]",
)
@click.option(
    "--coverage",
    type=click.Choice(["all", "annotated", "sampled"]),
    help="Which pairs the file holds. "
    "`all` means that the model chose its pairs without the ground truth. "
    "`annotated` means only the pairs with a relation, "
    "and `sampled` means those and some of the others, as in training.  [default: "
    "sbg finds this out from the pairs]",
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
        raise click.UsageError(
            "there is nothing to import; give a FILE of the model's outputs, --annotations DATA, or both"
        )
    if file and "split" not in options:
        raise click.UsageError(
            f"{file}: sbg cannot tell which split this file holds; name the split, as in --split test"
        )
    if splits and not annotations:
        raise click.UsageError(
            "--splits works only together with --annotations; add --annotations DATA, or leave out --splits"
        )
    if not file and options.pop("split", "train") != "train":
        raise click.UsageError(
            "--annotations imports only the train split; "
            "to import another split, give a FILE of the model's outputs"
        )
    if not file and (unused := options.keys() - _DATA_OPTIONS):
        flags = {option.name: option.opts[0] for option in command.params} | {
            "feature_width": "--full-features"
        }
        raise click.UsageError(
            f"{flags[min(unused)]} is for a FILE of the model's outputs, but you gave no such file; "
            "give the file, or leave the option out"
        )

    from sbg.core.console import say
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
    """Read a data set. If its error advises an option of `sbg init`, say that the option belongs there."""
    from sbg.importing import read_annotations

    try:
        return read_annotations(path, **entries)
    except UserError as error:
        if set(re.findall(r" (--[a-z-]+)", str(error))) <= {"--splits"}:
            raise
        raise UserError(
            f"{error}. `sbg import` cannot apply that option to the annotations, "
            f"so give the option to `sbg init {path} --detector none`, "
            "and then import with --annotations sbg.toml"
        ) from None
