"""`sbg train-detector`."""

from pathlib import Path

import click

from sbg.commands.options import (
    DEFAULT_CONFIG,
    FILE,
    config_option,
    project_settings,
    show_device,
    tensorboard_option,
)


@click.command("train-detector")
@config_option
@click.option(
    "--iterations",
    type=click.IntRange(min=1),
    help="The number of training steps.  [default: depends on the preset and the size of train]",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    help="The seed of the training.  [default: train.seed in the settings file]",
)
@click.option(
    "--out",
    type=FILE,
    help="The file for the weights.  [default: detector.weights if that is a safetensors file, "
    "or else detector.safetensors, with NAME- in front for --config NAME.toml]",
)
@click.option(
    "--force", is_flag=True, help="Replace a trained detector, or an unfinished training with other settings."
)
@tensorboard_option
def command(
    config: Path | None, iterations: int | None, seed: int | None, out: Path | None, force: bool
) -> None:
    """Train a detector on the data set's boxes, as SGDet needs.

    It reports the COCO mAP on val, and enters the weights in the settings file. Run the command again to
    continue a stopped run.
    """
    from sbg.core.console import say
    from sbg.init.settings_file import set_detector_weights
    from sbg.train_detector import describe_detector, train_detector

    settings = project_settings(config).override("train", seed=seed)
    show_device()
    trained = train_detector(settings, iterations=iterations, out=out, force=force)
    set_detector_weights(config or DEFAULT_CONFIG, trained.path)
    say(describe_detector(trained))
    say(
        f"Wrote {trained.path}, and set detector.weights in {config or DEFAULT_CONFIG} to that file. "
        "Next: sbg train-sgg"
    )
