import json
import shutil

import pytest

from sbg.datasets import load_dataset
from sbg.settings import load_settings


@pytest.fixture(scope="session")
def sgcls_project(tmp_path_factory, sbg, make_project):
    """A briefly trained SGCls model and its generator. Of the data set, only `new.png` is left."""
    commands = ["train-sgg --iterations 30", "extract --features backbone"]
    folder = make_project(tmp_path_factory.mktemp("predict"), {"model.task": "sgcls"}, commands, (60, 40, 1))
    config = "--config", folder / "sbg.toml"
    assert "applies the generator at that strength" in sbg("train-bgan", "--iterations", 120, *config)
    (scene,) = load_dataset(load_settings(config[1]).data).splits["test"]
    shutil.copy(scene.image_path, folder / "new.png")
    (folder / "boxes.json").write_text(json.dumps({"new.png": {"boxes": scene.boxes.tolist()}}))
    shutil.rmtree(folder / "my scenes")
    return folder


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    """A test that needs a pretrained model makes its own. The hub is never asked."""

    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
