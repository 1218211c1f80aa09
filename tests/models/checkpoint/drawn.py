"""Drawn scenes with as many names as the golden checkpoints have, and those as training runs' folders."""

import json
import shutil

import yaml

from sbg.datasets.synthetic import write_scenes


def write_data(folder, **counts):
    for path in write_scenes(folder, **counts).glob("*/*.json"):
        file = json.loads(path.read_text())
        file["categories"] += [{"id": key, "name": f"class {key}"} for key in range(7, 21)]
        file["rel_categories"] = file["rel_categories"][:10]
        file["rel_annotations"] = [entry for entry in file["rel_annotations"] if entry["predicate_id"] <= 10]
        path.write_text(json.dumps(file))
    return folder


def write_run(folder, checkpoints, model, task):
    """The golden checkpoint of `model` with a `config.yml` for `task` and small pictures."""
    config = yaml.safe_load((checkpoints / f"{model}.yaml").read_text()) | {"INPUT": {"MIN_SIZE_TEST": 128}}
    config["MODEL"]["ROI_RELATION_HEAD"] |= {
        "USE_GT_BOX": task != "sgdet",
        "USE_GT_OBJECT_LABEL": task == "predcls",
    }
    folder.mkdir(parents=True)
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    return shutil.copyfile(checkpoints / f"{model}.pth", folder / "model_final.pth")
