"""The paper's ablations on real annotations, with a union feature that knows more than the model.

python -m benchmarks.ablations DATA OUT [OPTIONS OF sbg ablate]

DATA is a data set, such as the folder of VRD. The relation model is `frequency`, which sees only the two
classes of a pair. The union feature is the geometry of the pair's boxes, and an image's feature is the mean
of its union features. OUT keeps the cache, as geometry.zarr, and the tables.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

from sbg import Cache, Pairs
from sbg.cache_schema import SplitWriter
from sbg.train_bgan.geometry import CROWD_COLUMNS, GEOMETRY_WIDTH, pair_geometry

WIDTH = GEOMETRY_WIDTH - CROWD_COLUMNS


def with_geometry(part, header):
    features = pair_geometry(Pairs.from_part(part, header, torch.device("cpu")).layout)[:, :WIDTH].numpy()
    sums = np.zeros((len(part), WIDTH), np.float32)
    np.add.at(sums, part.images_of("pair"), features)
    means = sums / np.diff(part.pair_offsets).clip(min=1)[:, None]
    return replace(part, union_features=features.astype(np.float16), image_features=means.astype(np.float16))


def write_geometry_cache(source, path):
    unknown = {"fingerprints": {}, "lineage": None, "tables": None}
    header = source.header.model_copy(update=unknown | {"feature_width": WIDTH})
    tables = {"seen_triplets": source.seen_triplets(), "predicate_counts": source.predicate_counts()}
    cache = Cache.open_or_create(path, header, tables)
    for split in source.splits():
        writer = SplitWriter(cache, split, source="geometry")
        parts = enumerate(source.parts(split))
        written = [writer.write(position, with_geometry(part, header)) for position, part in parts]
        writer.finish(written, source.manifest(split).coverage)


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("out", type=click.Path(resolve_path=True, path_type=Path))
@click.argument("options", nargs=-1)
def main(data, out, options):
    def sbg(folder, *arguments):
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "sbg", *map(str, arguments)], cwd=folder, check=True)

    if not (out / "geometry.zarr").exists():
        sbg(out / "model", "init", data, "--detector=none", "--model=frequency", "--force")
        sbg(out / "model", "train-sgg")
        sbg(out / "model", "extract")
        write_geometry_cache(Cache(out / "model/cache.zarr"), out / "geometry.zarr")
    sbg(out, "ablate", "--cache=geometry.zarr", *options)


if __name__ == "__main__":
    main()
