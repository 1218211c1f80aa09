"""`sbg ablate`."""

from pathlib import Path
from typing import Any

import click

from sbg.commands.options import FOLDER, cache_option, config_option, optional_settings, show_device

TABLE_NAMES = ("7", "8", "11", "12", "13", "14", "15", "16", "readings", "balanced")


@click.command("ablate")
@cache_option
@click.option(
    "--table",
    "tables",
    type=click.Choice(TABLE_NAMES),
    multiple=True,
    help="Which table to make. A number is that table of the paper. "
    "`readings` tries other choices where the paper is silent, "
    "and `balanced` removes the parts of the default recipe one by one. May be repeated.  "
    "[default: every table that the cache allows]",
)
@click.option(
    "--seeds",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    help="How many times each variant is trained, with another seed each time.",
)
@click.option("--split", default="val", show_default=True, help="The split to score.")
@click.option(
    "--iterations",
    type=click.IntRange(min=1),
    help="The number of training iterations of each run.  [default: as in `sbg train-bgan`]",
)
@click.option(
    "--out", type=FOLDER, help="The folder for the tables.  [default: `ablations` in the results folder]"
)
@config_option
def command(
    cache: str | None, tables: tuple[str, ...], out: Path | None, config: Path | None, **options: Any
) -> None:
    """Train and score variants of the two recipes.

    It writes ablations.csv, with the means over seeds, and ablation_runs.csv. Each finished run is kept, so
    the same command continues after a stop. The generators in the cache are not changed.
    """
    from sbg.commands.ablations.stage import ablate
    from sbg.core.console import say
    from sbg.project.check import current_cache
    from sbg.project.project import Project

    settings = optional_settings(config, cache)
    current_cache(Project(settings))
    out = out or settings.results / "ablations"
    show_device()
    say(
        ablate(settings, out, tables or TABLE_NAMES, **options).to_string(
            index=False, float_format="{:.2f}".format, na_rep=""
        )
    )
    say(f"Wrote {out / 'ablations.csv'}")
