"""Options that several commands share, and how they combine with `sbg.toml`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sbg.core.errors import UserError
from sbg.core.training_log import tensorboard

if TYPE_CHECKING:
    from sbg.corrections import Correction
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
rows_option = click.option(
    "--row",
    "rows",
    metavar="NAME",
    multiple=True,
    help="Show only this method, this model or this MODEL/METHOD. Rows keep the order that you give. "
    "May be repeated.",
)
rename_option = click.option(
    "--rename",
    metavar="OLD=NEW",
    multiple=True,
    help="Show a method, a model, a MODEL/METHOD or a test set under another name. "
    "The other options accept both names. May be repeated.",
)
cache_option = click.option(
    "--cache",
    metavar="PATH",
    help="The cache, as a folder or an s3:// address.  [default: the one in the settings file, "
    "or cache.zarr]",
)
allow_overlap_option = click.option(
    "--allow-overlap",
    is_flag=True,
    help="Keep the images that seem to be in two splits, because you know that they differ. "
    "Every table then carries a warning.",
)
synonyms_option = click.option(
    "--synonyms",
    type=FILE,
    help='A JSON file that maps the labels of a pretrained detector to classes, such as {"tv": "screen"}.',
)


def _log_to_tensorboard(context: click.Context, _: click.Parameter, folder: Path | None) -> None:
    if folder:
        context.with_resource(tensorboard(folder))


tensorboard_option = click.option(
    "--tensorboard",
    type=FOLDER,
    callback=_log_to_tensorboard,
    expose_value=False,
    help="Log the training losses to this folder, for TensorBoard.",
)


def parse_assignments(assignments: Sequence[str]) -> dict[str, str]:
    """Return the values of all `--set KEY=VALUE` options, by key."""
    settings = {}
    for key, equals, value in (assignment.partition("=") for assignment in assignments):
        if not equals:
            raise UserError(f"--set {key} has no value; give KEY=VALUE, as in alpha=1")
        if (name := key.strip().replace("-", "_")) in settings:
            raise UserError(
                f"--set gives {name} twice; give each setting once, and run the command once for each value"
            )
        settings[name] = value.strip()
    return settings


@dataclass(frozen=True)
class Methods:
    """What the user gave for --method, --name, --set, --seed and --load-fit."""

    addresses: tuple[str, ...]
    name: str | None
    assignments: tuple[str, ...]
    seeds: tuple[int, ...]
    fit: Path | None

    def __post_init__(self) -> None:
        for option, value in (("--seed", self.seeds), ("--name", self.name), ("--set", self.assignments)):
            if value and not self.addresses:
                raise click.UsageError(
                    f"{option} is for --method, but you gave no --method; add --method, "
                    f"or give {option} to `sbg train-bgan` if you mean a generator"
                )
        if self.name is not None and (len(self.addresses) > 1 or not self.name.strip()):
            raise click.UsageError(
                "--name names the row of exactly one --method; "
                "give only one --method, and a name that is not empty"
            )
        if self.fit:
            self.require_one_fit("--load-fit")

    def require_one_fit(self, option: str) -> None:
        if len(self.addresses) != 1 or len(set(self.seeds)) > 1:
            raise click.UsageError(
                f"the file of {option} holds one fit; give exactly one --method, and at most one --seed"
            )

    def load(self) -> list["Correction"]:
        """Run the user's files, and make a correction for each method and seed."""
        from sbg.evaluate.methods import load_method

        settings = parse_assignments(self.assignments)
        return [
            correction
            for address in self.addresses
            for correction in load_method(address, self.seeds, self.name, settings, self.fit)
        ]

    def one_row(self) -> dict[str, Any]:
        """Return the arguments `method`, `strength` and `seed`, for a command that takes one row."""
        from sbg.evaluate.records import split_strength

        address, strength = split_strength(self.addresses[0])
        if self.fit or address.rpartition(":")[0].endswith(".py") or address.endswith(".py"):
            return {"method": replace(self, addresses=(address,)).load()[0], "strength": strength}
        if self.name or self.assignments:
            raise click.UsageError(
                f"--name and --set apply only to a correction of your own (--method FILE.py:CLASS), "
                f"but {address} is a row of the table; leave out --name and --set"
            )
        return {"method": address, "strength": strength, "seed": next(iter(self.seeds), None)}


def method_options(
    help: str, metavar: str = "FILE.py:CLASS|inf", multiple: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options of `Methods` to a command, which receives them as one argument `methods`.

    Args:
        multiple: whether the command takes more than one method or seed.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @click.option("--method", "addresses", metavar=metavar, multiple=True, help=help)
        @click.option(
            "--name",
            help="The name of the row for --method.  [default: the class's `method`, followed by any --set]",
        )
        @click.option(
            "--set",
            "assignments",
            metavar="KEY=VALUE",
            multiple=True,
            help="Change a setting of --method. Write the value as in Python; text needs no quotes. "
            "May be repeated.",
        )
        @click.option(
            "--seed",
            "seeds",
            type=SEED,
            multiple=True,
            help="The seed of --method." + " May be repeated." * multiple,
        )
        @click.option(
            "--load-fit",
            type=FILE,
            help="Do not fit --method, but load the fit that `sbg eval --save-fit` wrote to this file.",
        )
        @wraps(command)
        def with_methods(
            addresses: tuple[str, ...],
            name: str | None,
            assignments: tuple[str, ...],
            seeds: tuple[int, ...],
            load_fit: Path | None,
            **others: Any,
        ) -> None:
            if not multiple and max(len(addresses), len(seeds)) > 1:
                raise click.UsageError("this command takes only one --method and one --seed")
            methods = Methods(tuple(dict.fromkeys(addresses)), name, assignments, seeds, load_fit)
            command(methods=methods, **others)

        return with_methods

    return decorate


def show_device() -> None:
    """Print which device will be used. A long command calls this after it has read its settings."""
    from sbg.core.console import note
    from sbg.core.devices import describe_device

    note(describe_device())


def command_line() -> str | None:
    """Return the running command, as it was typed."""
    return click.get_current_context().meta.get("command")


def project_settings(config: Path | None, cache: str | None = None) -> "Settings":
    """Return the settings for a command that needs a settings file."""
    from sbg.settings import load_settings

    return load_settings(config or DEFAULT_CONFIG).with_cache(cache)


def optional_settings(config: Path | None, cache: str | None = None) -> "Settings":
    """Return the settings for a command that also runs without a settings file."""
    from sbg.settings import Settings

    if config or DEFAULT_CONFIG.is_file():
        return project_settings(config, cache)
    return Settings().with_cache(cache)
