"""`sbg train-sgg`."""

from pathlib import Path

import click

from sbg.commands.options import config_option, project_settings, show_device, tensorboard_option


@click.command("train-sgg")
@config_option
@click.option("--iterations", type=click.IntRange(min=1), help="Training steps.  [default: the preset's]")
@click.option("--seed", type=click.IntRange(min=0), help="[default: the settings', or 0]")
@click.option(
    "--debias",
    metavar="METHOD",
    help="A debiasing method, such as ietrans, or none.  [default: the settings']",
)
@click.option("--force", is_flag=True, help="Train even if the weights exist, and replace them.")
@tensorboard_option
def command(
    config: Path | None,
    iterations: int | None,
    seed: int | None,
    debias: str | None,
    force: bool,
) -> None:
    """Train the relation model that `extract` freezes. A stopped run resumes."""
    from sbg.console import say
    from sbg.train_sgg import train_sgg

    settings = project_settings(config)
    settings = settings.override("train", iterations=iterations, seed=seed, debias=debias)
    show_device()
    model = train_sgg(settings, force=force)
    say(f"{settings.model.weights}: {model.name} for {model.task}. Next: sbg extract --split all")
