"""`sbg train-bgan`."""

from pathlib import Path

import click

from sbg.commands.options import (
    SEED,
    cache_option,
    config_option,
    optional_settings,
    parse_assignments,
    show_device,
    tensorboard_option,
)


@click.command("train-bgan")
@cache_option
@click.option("--recipe", metavar="balanced|paper", help="[default: the settings', or balanced]")
@click.option("--name", help="Its row in tables. Runs of other names are kept.  [default: sbg-RECIPE]")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="A setting of the recipe.")
@click.option(
    "--seed",
    "seeds",
    type=SEED,
    multiple=True,
    help="Repeat it to train several generators; `sbg eval` averages them.  [default: the settings', or 0]",
)
@click.option(
    "--iterations", type=click.IntRange(min=1), help="[default: 4000 for paper; by the data for balanced]"
)
@config_option
@tensorboard_option
def command(
    cache: str | None,
    recipe: str | None,
    name: str | None,
    assignments: tuple[str, ...],
    seeds: tuple[int, ...],
    iterations: int | None,
    config: Path | None,
) -> None:
    """Train a generator of per-pair biases from the cache, and save it there."""
    from sbg.project.check import current_cache
    from sbg.project.generators import train_generators
    from sbg.project.project import Project

    options = {"iterations": iterations, **parse_assignments(assignments)}
    settings = optional_settings(config, cache)
    show_device()
    train_generators(current_cache(Project(settings)), settings.bgan, recipe, name, seeds, options)
