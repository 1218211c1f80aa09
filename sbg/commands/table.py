"""`sbg table`."""

from pathlib import Path
from typing import Any

import click

from sbg.commands.options import FILE, FOLDER, rename_option, rows_option


@click.command("table")
@click.argument("results", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out", type=FOLDER, default="results", show_default=True, help="The folder for the files of the table."
)
@rows_option
@click.option(
    "--metric",
    "metrics",
    metavar="NAME[@K]",
    multiple=True,
    help="A metric to show, such as F, zR, tail-mR or Acc@1. May be repeated.  [default: R, mR and A, "
    "or the accuracies if there are no recalls]",
)
@click.option(
    "--k",
    "ks",
    type=int,
    multiple=True,
    help="The K of each --metric that has no @K. It can be up to 100, "
    "or up to the largest --k of `sbg eval`. May be repeated.  [default: 50 and 100; for IMR 10, "
    "20 and 50; for accuracies 1, 5 and 10]",
)
@click.option(
    "--groups", type=FILE, help="A JSON file with groups of predicates.  [default: the groups of the results]"
)
@rename_option
@click.option(
    "--baseline",
    metavar="ROW",
    help="Add each value's difference from this row, with * if its 95% interval excludes zero. "
    "If you name only a method, each model is compared with its own row of that method.",
)
@click.option("--published", type=FILE, help="A CSV file with rows that are quoted from papers.")
@click.option(
    "--zero-shot",
    type=FILE,
    help="A file with the triplets that zR counts, such as Scene-Graph-Benchmark's "
    "zeroshot_triplet.pytorch.  [default: the triplets that the train split lacks]",
)
@click.option("--intervals", is_flag=True, help="Add each value's 95% interval over images.")
@click.option("--spread", is_flag=True, help="Add each value's standard deviation over seeds.")
@click.option(
    "--bold",
    type=click.Choice(["column", "model", "none"]),
    default="column",
    show_default=True,
    help="Set in bold the best value of each column, the best value among each model's rows, or nothing.",
)
@click.option(
    "--decimals",
    type=click.IntRange(0, 4),
    default=1,
    show_default=True,
    help="The number of decimals that are shown. The CSV files always have four.",
)
@click.option(
    "--width",
    type=click.IntRange(min=200),
    default=345,
    show_default=True,
    help="The width of a line of your paper, in points. The LaTeX table is made to fit it.",
)
def command(results: tuple[Path, ...], out: Path, width: int, **options: Any) -> None:
    """Join folders that `sbg eval` wrote into one table, as CSV, Markdown and LaTeX."""
    from sbg.core.console import say
    from sbg.evaluate.grid import show
    from sbg.evaluate.tables.join import join_results, require_replaceable_table
    from sbg.evaluate.tables.selection import Selection
    from sbg.project.scoring import load_current_results

    require_replaceable_table(out)
    joined = join_results(load_current_results(results), Selection(**options), width)
    joined.write(out)
    show(joined.grid, joined.notes)
    say(f"Wrote table.csv, table.md, table.tex and table_differences.csv to {out}")
