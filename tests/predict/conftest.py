import json
import shutil

import pytest

from sbg.core.errors import UserError
from sbg.datasets import load_dataset
from sbg.datasets.synthetic import write_scenes
from sbg.models.detectors import downloads
from sbg.settings import load_settings


@pytest.fixture(scope="session")
def sgcls_project(tmp_path_factory, sbg):
    """A briefly trained SGCls model and its generator. Of the data set, only `new.png` is left."""
    folder = tmp_path_factory.mktemp("predict")
    config = "--config", folder / "sbg.toml"
    sbg("init", write_scenes(folder / "data", 60, 40, 1), "--backbone", "tiny", "--task", "sgcls", *config)
    sbg("train-sgg", "--iterations", 30, *config)
    sbg("extract", "--features", "backbone", *config)
    assert "applies the generator at that strength" in sbg("train-bgan", "--iterations", 120, *config)
    (scene,) = load_dataset(load_settings(config[1]).data).splits["test"]
    shutil.copy(scene.image_path, folder / "new.png")
    (folder / "boxes.json").write_text(json.dumps({"new.png": {"boxes": scene.boxes.tolist()}}))
    shutil.rmtree(folder / "data")
    return folder


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    """A test that needs a pretrained model makes its own. The hub is never asked."""

    def refuse(name):
        raise UserError(f"detector {name} is not downloaded in tests")

    monkeypatch.setattr(downloads, "_require_on_hub", refuse)
