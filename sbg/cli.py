"""The `sbg` command. Each subcommand parses, calls one function and prints."""

import io
import shlex
import sys
from importlib import import_module
from typing import Any

import click

from sbg.core.errors import UserError

# Each command has its module and its line in the help. The modules import torch only inside their commands.
_GROUPS = {
    "The three stages": {
        "extract": ("extract", "Run the frozen model once, and store its outputs."),
        "train-bgan": ("train_bgan", "Train a generator that corrects the stored outputs."),
        "eval": ("evaluate", "Score the model with and without each correction."),
    },
    "Start a project": {
        "demo": ("demo", "Run every stage on synthetic scenes."),
        "init": ("init", "Check a data set, and write sbg.toml."),
        "run": ("run", "Run all the steps that are missing or out of date."),
    },
    "Get a model": {
        "import": ("import_outputs", "Store the outputs of a model that ran elsewhere."),
        "train-detector": ("train_detector", "Train a detector on the boxes of the data set."),
        "train-sgg": ("train_sgg", "Train a relation model."),
    },
    "Use the results": {
        "table": ("table", "Join results into one table for a paper."),
        "plot": ("plot", "Draw a figure for a paper."),
        "export": ("export", "Write the corrected predictions for other programs."),
        "predict": ("predict", "Write and draw the scene graphs of new images."),
        "ablate": ("ablate", "Train and score variants of the two recipes."),
        "cache": ("cache", "Describe or check a cache."),
    },
}
_COMMANDS = {name: module for group in _GROUPS.values() for name, (module, _) in group.items()}


class Commands(click.Group):
    """Loads subcommands on demand and turns a user's mistake into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return import_module(f"sbg.commands.{_COMMANDS[cmd_name]}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for title, group in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), line) for name, (_, line) in group.items()])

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
