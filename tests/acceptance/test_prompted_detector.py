"""A detector that is prompted with the model's classes, with its real weights. It is downloaded."""

import json

import numpy as np
import pytest
import transformers

from sbg.core.boxes import MATCH_IOU, inclusive_iou
from sbg.datasets import load_dataset, read_image
from sbg.settings import DataSettings

pytestmark = pytest.mark.acceptance

NAME = "google/owlvit-base-patch32"


def test_owl_vit_finds_annotated_objects_as_its_own_pipeline_does(sbg, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shared / "data/gqa200"
    dataset = load_dataset(DataSettings(path=data, splits=data / "split-photos.json"))
    scenes = dataset.splits["val"][:12]
    sbg("predict", *(scene.image_path for scene in scenes), "--detector", NAME)

    pipeline, annotated, relations = transformers.pipeline("zero-shot-object-detection", NAME), 0, 0
    for scene in scenes:
        graph = json.loads((tmp_path / "graphs" / f"{scene.image_path.stem}.json").read_text())
        relations += len(graph["relations"])
        for found in graph["objects"]:
            labels = scene.labels[inclusive_iou(np.array(found["box"]), scene.boxes) >= MATCH_IOU]
            annotated += found["label"] in [dataset.classes[label] for label in labels]
        for best in graph["objects"][:1]:
            expected = pipeline(read_image(scene), candidate_labels=[best["label"]])[0]
            box = np.clip([*expected["box"].values()], 0, (scene.width, scene.height) * 2)
            assert best["score"] == pytest.approx(expected["score"], abs=1e-3)
            assert best["box"] == pytest.approx(box, abs=1.5)
    boxes = sum(len(scene.boxes) for scene in scenes)
    print(f"{annotated} objects match one of the {boxes} annotated boxes and its class.")
    # Wrong prompts or boxes would match almost nothing among 200 classes.
    assert annotated >= boxes / 5
    assert relations
