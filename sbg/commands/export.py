"""`sbg export`."""

from pathlib import Path

import click

from sbg.commands.options import (
    FILE,
    Methods,
    cache_option,
    config_option,
    method_options,
    optional_settings,
)


@click.command()
@method_options(
    "A row of the table, such as none, reweight@val or sbg-balanced@0.5, or a correction of your own, "
    "such as mine.py:Mine or mine.py:Mine@val. "
    "Of several seeds, the lowest is exported unless you give --seed.  [required]",
    metavar="ROW|FILE.py:CLASS",
    multiple=False,
)
@click.option("--split", default="test", show_default=True, help="The split to export.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["jsonl", "eval_results", "sgbench"]),
    default="jsonl",
    show_default=True,
    help="The format of the file: JSON lines, Scene-Graph-Benchmark's eval_results.pytorch, "
    "or the input of the package sgbench.",
)
@click.option(
    "--out",
    type=FILE,
    required=True,
    help="The file to write. An earlier export is replaced, and any other existing file is refused.",
)
@click.option(
    "--top",
    type=click.IntRange(min=1),
    help="The largest number of relations for one image, in the formats jsonl and sgbench.  [default: 100]",
)
@click.option(
    "--dlfe-c", type=FILE, help="A JSON file with DLFE's label frequencies c.  [default: as in the results]"
)
@config_option
@cache_option
def command(
    methods: Methods,
    split: str,
    file_format: str,
    out: Path,
    top: int | None,
    dlfe_c: Path | None,
    config: Path | None,
    cache: str | None,
) -> None:
    """Write the corrected predictions of a split, for other programs and evaluators."""
    if not methods.addresses:
        raise click.UsageError("name the row to export with --method, as in --method sbg-balanced")
    if top and file_format == "eval_results":
        raise click.UsageError("the format eval_results always holds all pairs; leave out --top")

    from sbg.core.console import say
    from sbg.export import export
    from sbg.project.project import Project
    from sbg.project.scoring import cache_with_current_generators

    settings = optional_settings(config, cache)
    row = export(
        cache_with_current_generators(Project(settings)),
        out=out,
        split=split,
        format=file_format,
        top=top or 100,
        dlfe_frequencies=dlfe_c,
        results=settings.results,
        **methods.one_row(),
    )
    seed = "" if row.seed is None else f" with seed {row.seed}"
    say(f"Wrote the predictions of {row.method}{seed} on {split} to {out}.")
