import pytest

from sbg.datasets.synthetic import write_scenes
from sbg.settings import Settings
from tests.train_sgg.colour_detector import ColourDetector


@pytest.fixture(scope="session")
def drawn_scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), train=64, val=8, test=24)


@pytest.fixture
def settings(drawn_scenes, tmp_path):
    """A run of a few steps on the drawn scenes."""
    return Settings(
        cache=str(tmp_path / "cache.zarr"),
        results=tmp_path / "results",
        data={"path": drawn_scenes},
        detector={"backbone": "tiny"},
        model={"weights": tmp_path / "model.safetensors"},
        train={"iterations": 4, "batch_size": 4},
    )


@pytest.fixture
def colour_detector(monkeypatch):
    """Makes every detector a `ColourDetector`."""
    monkeypatch.setattr("sbg.models.detectors.build._class_of", lambda _: ColourDetector)
