"""What it costs to know a data set of Visual Genome's size by its content, against only parsing it.

python -m benchmarks.lineage

The images are hard links to a few files of VG's usual size, so the disk's cache holds them all.
"""

import json
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

from sbg.datasets import load_dataset
from sbg.datasets.formats import coco
from sbg.datasets.image_files import file_digest
from sbg.datasets.source import Source
from sbg.settings import DataSettings

BOXES, RELATIONS, LINKS_PER_FILE = 12, 6, 1000


def write_data(folder, images):
    rng = np.random.default_rng(0)
    contents = {"images": [], "annotations": [], "rel_annotations": []}
    for image in range(images):
        if image % LINKS_PER_FILE == 0:
            original = folder / f"{image}.jpg"
            Image.fromarray(rng.integers(256, size=(375, 500, 3), dtype=np.uint8)).save(original, quality=85)
        else:
            (folder / f"{image}.jpg").hardlink_to(original)
        contents["images"].append({"id": image, "file_name": f"{image}.jpg", "width": 500, "height": 375})
        for box, bbox in enumerate(rng.integers(9, 180, (BOXES, 4)).tolist()):
            contents["annotations"].append({"image_id": image, "id": box, "category_id": 1, "bbox": bbox})
        for box in range(RELATIONS):
            relation = {"image_id": image, "subject_id": box, "object_id": box + 1, "predicate_id": 1}
            contents["rel_annotations"].append(relation)
    names = {"categories": [{"id": 1, "name": "thing"}], "rel_categories": ["near"]}
    (folder / "annotations.json").write_text(json.dumps(contents | names))


def seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


@click.command()
@click.option("--images", default=108_000, show_default=True)
def main(images):
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch), images)
        files, data = list(Path(scratch).glob("*.jpg")), DataSettings(path=Path(scratch))
        print(f"images: {seconds(lambda: list(map(file_digest, files))):.1f} s for every byte")
        parsed, loaded = seconds(lambda: coco.read(Source(data))), seconds(lambda: load_dataset(data))
        print(f"data set: {loaded:.0f} s, against {parsed:.0f} s to parse it ({loaded / parsed:.2f} times)")


if __name__ == "__main__":
    main()
