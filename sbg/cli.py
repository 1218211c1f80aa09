"""The `sbg` command. Each subcommand parses, calls one function and prints."""

import io
import shlex
import sys
from importlib import import_module
from typing import Any

import click

from sbg.core.errors import UserError

# In the order of a user's work. The modules import torch only inside their commands.
_COMMANDS = {
    "demo": "demo",
    "init": "init",
    "run": "run",
    "train-detector": "train_detector",
    "train-sgg": "train_sgg",
    "extract": "extract",
    "import": "import_outputs",
    "train-bgan": "train_bgan",
    "eval": "evaluate",
    "table": "table",
    "plot": "plot",
    "export": "export",
    "ablate": "ablate",
    "predict": "predict",
    "cache": "cache",
}


class Commands(click.Group):
    """Loads subcommands on demand and turns a user's mistake into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return import_module(f"sbg.commands.{_COMMANDS[cmd_name]}").command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["command"] = shlex.join(["sbg", *map(str, args)])
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sbg")
def main() -> None:
    """Correct a scene graph model's bias towards common predicates, and score the correction fairly."""
    # A name in another script must not stop a command whose terminal cannot show it.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
