"""`sbg demo`."""

from pathlib import Path

import click

from sbg.commands.options import FOLDER, show_device


@click.command("demo")
@click.option("--out", type=FOLDER, default="sbg-demo", show_default=True, help="The project folder to make.")
def command(out: Path) -> None:
    """Run every stage on synthetic scenes. It downloads nothing."""
    from sbg.commands.demo_project import run_demo
    from sbg.evaluate.grid import show_results

    results = out / "results"
    show_device()
    place = (
        f"Open {results / 'report.html'} and {results / 'example.png'}. Every other command works in {out}."
    )
    show_results(run_demo(out), place)
