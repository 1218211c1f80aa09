import shutil

import pytest

from tests.project.album import QUICK, Album


@pytest.fixture(scope="session")
def finished(tmp_path_factory, make_project):
    commands = "train-sgg", "extract", "train-bgan --iterations 2", "eval --no-report"
    return make_project(tmp_path_factory.mktemp("finished"), QUICK, commands)


@pytest.fixture
def album(finished, tmp_path, monkeypatch):
    """The data of a finished project, which has been moved to the working folder."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "moved", copy_function=shutil.copy))
    return Album("data")


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing takes longer than all the stages of so small a project."""
    monkeypatch.setattr(
        "sbg.evaluate.report.page._draw_figures", lambda *_: {"tradeoff.svg": b"", "per_predicate.svg": b""}
    )
