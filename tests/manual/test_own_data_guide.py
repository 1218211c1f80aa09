"""docs/getting-started/own-data.md, run as it stands on 20 drawn images with 4 classes and 3 predicates."""

import json

import pandas as pd
import pytest
from PIL import Image

from sbg.datasets.synthetic import write_scenes
from tests.manual.pages import code_blocks, run_block

CLASSES = {"car", "person", "road", "tree"}
PREDICATES = {"on", "parked on", "near"}


def write_users_files(folder):
    """The first 20 drawn scenes that keep to the vocabulary go into `my-data`, and the next is `new.jpg`."""
    drawn = write_scenes(folder / "drawn", train=300, val=0, test=0) / "train"
    file = json.loads((drawn / "_annotations.coco.json").read_bytes())
    file["categories"] = [entry for entry in file["categories"] if entry["name"] in CLASSES]
    file["rel_categories"] = [entry for entry in file["rel_categories"] if entry["name"] in PREDICATES]
    classes, predicates = (
        {entry["id"] for entry in file[table]} for table in ("categories", "rel_categories")
    )
    unfit = {entry["image_id"] for entry in file["annotations"] if entry["category_id"] not in classes}
    unfit |= {
        entry["image_id"] for entry in file["rel_annotations"] if entry["predicate_id"] not in predicates
    }
    *file["images"], new = [image for image in file["images"] if image["id"] not in unfit][:21]
    ids = {image["id"] for image in file["images"]}
    for table in ("annotations", "rel_annotations"):
        file[table] = [entry for entry in file[table] if entry["image_id"] in ids]

    (folder / "my-data").mkdir()
    (folder / "my-data/annotations.json").write_text(json.dumps(file))
    for image in file["images"]:
        (drawn / image["file_name"]).rename(folder / "my-data" / image["file_name"])
    with Image.open(drawn / new["file_name"]) as image:
        image.save(folder / "new.jpg", quality=95)


@pytest.mark.acceptance
def test_from_20_images_to_a_table_and_a_new_graph(tmp_path):
    write_users_files(tmp_path)
    printed = "".join(run_block(block, tmp_path) for block in code_blocks("docs/getting-started/own-data.md"))
    print(printed)
    assert "4 classes, 3 predicates" in printed
    metrics = (
        pd.read_csv(tmp_path / "results/metrics.csv").query("metric == 'R' and k == 50").set_index("method")
    )
    assert set(metrics["task"]) == {"sgdet"}
    assert metrics.loc[["none", "sbg-balanced"], "value"].min() > 20
    graph = json.loads((tmp_path / "graphs/new.json").read_bytes())
    assert graph["method"] == "none"
    assert "sbg-balanced is left out" in printed
    assert graph["relations"][0]["predicate"] in PREDICATES
    assert (tmp_path / "graphs/new.graph.png").is_file()
    run_block("sbg predict new.jpg --strength 1", tmp_path)
    assert json.loads((tmp_path / "graphs/new.json").read_bytes())["method"] == "sbg-balanced"
