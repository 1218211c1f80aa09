"""Peak memory of `extract` on 600 and on 6,000 of the demo's scenes, with pixels and the tiny backbone.

python -m benchmarks.extract_memory
"""

import tempfile
from contextlib import chdir
from pathlib import Path

from benchmarks.scale import run
from sbg.datasets.synthetic import write_scenes


def main():
    for images in (600, 6000):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            run("init", str(write_scenes(Path("scenes"), 20, 10, images)), "--backbone=tiny")
            run("train-sgg", "--iterations=1")
            run("extract", "--split=test")


if __name__ == "__main__":
    main()
