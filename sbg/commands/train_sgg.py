"""`sbg train-sgg`."""

from pathlib import Path

import click

from sbg.commands.options import config_option, project_settings, show_device, tensorboard_option


@click.command("train-sgg")
@config_option
@click.option(
    "--iterations",
    type=click.IntRange(min=1),
    help="The number of training steps.  [default: the preset decides]",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    help="The seed of the training.  [default: train.seed in the settings file]",
)
@click.option(
    "--debias",
    metavar="METHOD",
    help="Train with a published debiasing method, such as ietrans, or with `none`.  [default: "
    "train.debias in the settings file]",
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
    """Train the relation model whose outputs `sbg extract` stores.

    Run the command again to continue a stopped run.
    """
    from sbg.core.console import say
    from sbg.train_sgg import train_sgg

    settings = project_settings(config)
    settings = settings.override("train", iterations=iterations, seed=seed, debias=debias)
    show_device()
    model = train_sgg(settings, force=force)
    say(
        f"{settings.model.weights} holds the model {model.name}, trained for {model.task}. "
        "Next: sbg extract --split all"
    )
