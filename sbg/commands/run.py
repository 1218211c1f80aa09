"""`sbg run`."""

from pathlib import Path

import click

from sbg.commands.options import (
    Methods,
    command_line,
    config_option,
    method_options,
    project_settings,
    show_device,
    tensorboard_option,
)


@click.command("run")
@config_option
@click.option("--force", is_flag=True, help="Also replace the weights and the caches that are out of date.")
@method_options("Also fit and score a correction of your own, or Inf. May be repeated.")
@tensorboard_option
def command(config: Path | None, force: bool, methods: Methods) -> None:
    """Make everything that is missing or out of date, from the detector to the table.

    It stands for train-detector if the task needs one, train-sgg, extract, train-bgan and eval.
    """
    settings = project_settings(config)

    from sbg.evaluate.grid import show_results
    from sbg.run import run

    show_device()
    results = run(settings, force=force, methods=methods.load(), command=command_line())
    show_results(results, f"The results are in {settings.results}")
