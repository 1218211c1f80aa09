"""`sbg predict` with the starter model, against an earlier release.

python -m benchmarks.predict PHOTOS [--one PHOTO] [--release COMMIT] [--repeats N]

It times the whole command, on the folder PHOTOS and on one photograph.
It needs a git clone, and Linux.
"""

import tempfile
from pathlib import Path

import click
import pandas as pd

from benchmarks.against_release import ROOT, sbg, unpack

EXISTING = click.Path(exists=True, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("photos", type=EXISTING)
@click.option("--one", type=EXISTING)
@click.option("--release", "commit", default="9aa3267", show_default=True)
@click.option("--repeats", default=3, show_default=True)
def main(photos, one, commit, repeats):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "release": (unpack(commit, Path(folder)), []),
            "now": (ROOT, ["--force"]),
            "--no-draw": (ROOT, ["--force", "--no-draw"]),
        }
        for _ in range(repeats):
            for images in filter(None, (photos, one)):
                for name, (code, options) in runs.items():
                    rows.append((images.name, name, *sbg(code, folder, "predict", images, *options)))
    times = pd.DataFrame(rows, columns=["images", "run", "seconds", "GB"])
    least = times.groupby(["images", "run"], sort=False).min()
    least["ratio"] = least["seconds"] / least["seconds"].xs("release", level="run")
    print(f"The least processor time of {repeats} runs:\n{least.round(2)}")


if __name__ == "__main__":
    main()
