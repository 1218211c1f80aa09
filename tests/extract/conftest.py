import shutil

import pytest

from sbg.extract import extract
from sbg.settings import load_settings


@pytest.fixture(scope="session")
def extracted(tmp_path_factory, make_project):
    """A project with a barely trained model, and its whole cache in parts of two images."""
    entries = {"train.iterations": 4, "train.batch_size": 4, "extract.feature_width": 16}
    folder = make_project(tmp_path_factory.mktemp("extracted"), entries, ["train-sgg"], scenes=(8, 4, 12))
    extract(load_settings(folder / "sbg.toml"), part_images=2)
    return folder


@pytest.fixture
def project(extracted, tmp_path, monkeypatch):
    """That project in a new place, as the working folder, without its test split's cache."""
    folder = shutil.copytree(extracted, tmp_path / "moved project")
    shutil.rmtree(folder / "cache.zarr" / "test")
    monkeypatch.chdir(folder)
    return folder
