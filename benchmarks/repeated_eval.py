"""A first `sbg eval` on SGDet, and a second one with a new method, against an earlier commit.

python -m benchmarks.repeated_eval OUT [--release COMMIT] [--repeats N]

The cache is generated, with 80 boxes an image, and is kept in OUT. It needs a git clone, and Linux.
"""

import shutil
from pathlib import Path

import click
import pandas as pd

from benchmarks.against_release import ROOT, sbg, unpack
from support.outputs import draw_image, make_header, write_split

IMAGES = {"train": 60, "val": 120, "test": 600}
METHOD = """
import sbg

class Root(sbg.Correction):
    def score(self, pairs):
        return pairs.probabilities.sqrt()
"""


def write_cache(release, folder):
    header = make_header("sgdet", classes=150, predicates=50)
    for number, (split, count) in enumerate(IMAGES.items()):
        ids = range(1000 * number, 1000 * number + count)
        images = (draw_image(header, index, 6 + index % 13, detections=80) for index in ids)
        write_split(folder / "cache.zarr", header, split, images)
    (folder / "root.py").write_text(METHOD)
    sbg(release, folder, "train-bgan")


def measure(code, folder, out):
    shutil.rmtree(folder / out, ignore_errors=True)
    first = sbg(code, folder, "eval", "--no-report", f"--out={out}")[0]
    second = sbg(code, folder, "eval", "--no-report", f"--out={out}", "--method=root.py:Root")[0]
    return {"code": out, "first eval": first, "second eval": second}


@click.command(help=__doc__)
@click.argument("out", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--release", "commit", default="7130454", show_default=True)
@click.option("--repeats", default=2, show_default=True)
def main(out, commit, repeats):
    release, folder = unpack(commit, out), out / "sgdet"
    if not folder.exists():
        write_cache(release, folder)
    codes = {"release": release, "now": ROOT}
    runs = pd.DataFrame(measure(code, folder, name) for _ in range(repeats) for name, code in codes.items())
    least = runs.groupby("code").min().T
    print(f"Processor seconds, the least of {repeats} runs:")
    print(least.assign(ratio=least["release"] / least["now"]).round(2))
    then, now = (pd.read_csv(folder / name / "metrics.csv") for name in codes)
    print(f"The largest difference in metrics.csv is {(then['value'] - now['value']).abs().max()}.")


if __name__ == "__main__":
    main()
