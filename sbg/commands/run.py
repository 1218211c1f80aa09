"""`sbg run`."""

from pathlib import Path

import click

from sbg.commands.options import (
    command_line,
    config_option,
    project_settings,
    show_device,
    tensorboard_option,
)


@click.command("run")
@config_option
@click.option("--force", is_flag=True, help="Replace weights and caches that are out of date.")
@tensorboard_option
def command(config: Path | None, force: bool) -> None:
    """Do whatever is missing or out of date, from the detector to the table."""
    settings = project_settings(config)

    from sbg.evaluate.grid import show_results
    from sbg.run import run

    show_device()
    show_results(run(settings, force=force, command=command_line()), settings.results)
