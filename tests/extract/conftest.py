import shutil

import pytest

from sbg.datasets.synthetic import write_scenes
from sbg.extract import extract
from sbg.settings import load_settings
from sbg.train_sgg import train_sgg

SETTINGS = """
[data]
path = "scenes"
[detector]
backbone = "tiny"
[train]
iterations = 4
batch_size = 4
[extract]
feature_width = 16
"""


@pytest.fixture(scope="session")
def extracted(tmp_path_factory):
    """A project with a barely trained model, and its whole cache in parts of two images."""
    folder = tmp_path_factory.mktemp("extracted")
    write_scenes(folder / "scenes", train=8, val=4, test=12)
    (folder / "sbg.toml").write_text(SETTINGS)
    settings = load_settings(folder / "sbg.toml")
    train_sgg(settings)
    extract(settings, part_images=2)
    return folder


@pytest.fixture
def project(extracted, tmp_path, monkeypatch):
    """That project in a new place, as the working folder, without its test split's cache."""
    folder = shutil.copytree(extracted, tmp_path / "moved project")
    shutil.rmtree(folder / "cache.zarr" / "test")
    monkeypatch.chdir(folder)
    return folder
