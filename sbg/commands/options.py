"""Options that several commands share, and how they combine with `sbg.toml`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from sbg.training_log import tensorboard

if TYPE_CHECKING:
    from sbg.settings import Settings

DEFAULT_CONFIG = Path("sbg.toml")
FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
TASK = click.Choice(["predcls", "sgcls", "sgdet"])

BOX_FORMAT = click.Choice(
    [f"{unit}{order}" for unit in ("", "normalized-") for order in ("xyxy", "xywh", "cxcywh")]
)
FIRST_NUMBER = click.IntRange(0, 1)
SEED = click.IntRange(0, 2**32)

config_option = click.option("--config", type=FILE, help="The settings file.  [default: sbg.toml]")
cache_option = click.option(
    "--cache", metavar="PATH", help="A folder or an s3:// address.  [default: the settings', or cache.zarr]"
)
synonyms_option = click.option(
    "--synonyms", type=FILE, help='JSON from a hub detector\'s labels to classes, such as {"tv": "screen"}.'
)


def _log_to_tensorboard(context: click.Context, _: click.Parameter, folder: Path | None) -> None:
    if folder:
        context.with_resource(tensorboard(folder))


tensorboard_option = click.option(
    "--tensorboard",
    type=FOLDER,
    callback=_log_to_tensorboard,
    expose_value=False,
    help="Log the training to this folder, for TensorBoard.",
)


def show_device() -> None:
    """For a long command, once its settings have been read."""
    from sbg.console import note
    from sbg.devices import describe_device

    note(describe_device())


def command_line() -> str | None:
    """The running command, as it was typed."""
    return click.get_current_context().meta.get("command")


def project_settings(config: Path | None, cache: str | None = None) -> "Settings":
    """The settings of a command that cannot work without them."""
    from sbg.settings import load_settings

    return load_settings(config or DEFAULT_CONFIG).with_cache(cache)


def optional_settings(config: Path | None, cache: str | None = None) -> "Settings":
    """The settings of a command that also runs without a settings file."""
    from sbg.settings import Settings

    if config or DEFAULT_CONFIG.is_file():
        return project_settings(config, cache)
    return Settings().with_cache(cache)
