"""`sbg plot`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sbg.commands.options import cache_option, config_option, optional_settings, rename_option, rows_option

if TYPE_CHECKING:
    from sbg.evaluate.figures.plot import Drawing, Plot

_K_OPTION = click.option("--k", type=int, help="The K of the recalls.  [default: 100]")


@click.group("plot")
def command() -> None:
    """Draw a figure for a paper from folders that `sbg eval` wrote."""


def _figure_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the arguments that every kind of figure takes."""
    options = [
        click.argument("results", nargs=-1, required=True, type=click.Path(path_type=Path)),
        click.option(
            "--out",
            type=click.Path(dir_okay=False, path_type=Path),
            required=True,
            help="The file to write. Its ending chooses PDF, SVG or PNG. A PNG has 300 dots for each inch.",
        ),
        rows_option,
        rename_option,
        click.option(
            "--width",
            type=click.IntRange(150, 2000),
            default=237,
            show_default=True,
            help="The width of the figure in points. Its text has 7 points at that width. "
            "The default is one column of a two-column paper.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


@command.command("tradeoff")
@_figure_options
@_K_OPTION
def tradeoff(results: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Draw R against mR, with a curve for each method that has a strength."""
    _write(_plot(results, options).tradeoff(), out)


@command.command("per-predicate")
@_figure_options
@_K_OPTION
@click.option("--baseline", metavar="ROW", help="Draw the difference from this row.")
def per_predicate(results: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Draw the recall of each predicate, the commonest first."""
    _write(_plot(results, options).per_predicate(), out)


@command.command("examples")
@_figure_options
@click.option(
    "--baseline",
    metavar="ROW",
    help="The row that is shown as the state before the correction.  [default: none]",
)
@click.option(
    "--image",
    "images",
    metavar="ID",
    multiple=True,
    help="The id or the file name of an image. May be repeated.  [default: the two images that improve most]",
)
@config_option
@cache_option
def examples(
    results: tuple[Path, ...],
    out: Path,
    images: tuple[str, ...],
    config: Path | None,
    cache: str | None,
    **options: Any,
) -> None:
    """Draw images with their relations before and after one correction."""
    from sbg.project.project import Project
    from sbg.project.scoring import plot_examples

    _write(
        plot_examples(Project(optional_settings(config, cache)), _plot(results, options), images),
        out,
    )


def _plot(results: tuple[Path, ...], options: dict[str, Any]) -> "Plot":
    from sbg.evaluate.figures.plot import Plot
    from sbg.project.scoring import load_current_results

    return Plot(load_current_results(results), **options)


def _write(drawing: "Drawing", out: Path) -> None:
    from sbg.core.console import say

    drawing.write(out)
    for line in [*drawing.notes, f"Wrote {out}"]:
        say(line)
