import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import Phase, settings

from sbg import Cache
from sbg.cli import main
from sbg.datasets.synthetic import write_scenes
from support.settings import edit_settings
from support.toy_outputs import write_toy_cache
from tests.project.album import Album

# The tests expect a CPU's exact results, also on a machine with a GPU. `make gpu-check` checks the GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Shrinking a failure takes minutes where each example writes a data set.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Under SBG_NO_SKIPS, a skip is a failure. The tests of detectron2 run in an environment of their own."""
    report = yield
    if report.skipped and os.environ.get("SBG_NO_SKIPS") and not item.get_closest_marker("detectron2"):
        report.outcome, report.longrepr = "failed", f"SBG_NO_SKIPS is set. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_summaries(tmp_path_factory):
    """The summaries of the tests' data sets stay out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SBG_CACHE_HOME", str(tmp_path_factory.mktemp("summaries")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of golden cases and real annotations."""
    folder = Path(os.environ.get("SBG_SHARED", Path(__file__).parents[2] / "shared")).resolve()
    if not folder.is_dir():
        pytest.skip(f"there is no golden data at {folder}; set SBG_SHARED")
    return folder


@pytest.fixture(scope="session")
def sbg():
    """Runs a command that must succeed and returns what it printed."""

    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.fixture(scope="session")
def refused():
    """Runs a command that must stop with a one-line error and returns that line."""

    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code != 0, result.output
        line = result.stderr.strip().splitlines()[-1]
        assert line.startswith("Error: "), result.output
        return line

    return run


@pytest.fixture(scope="session")
def make_project(sbg):
    """Makes a project with the tiny backbone in a folder, sets dotted `entries`, and runs `commands` there.

    Its data are drawn scenes, if `scenes` gives the sizes of train, val and test, and otherwise an `Album`.
    """

    def make(folder, entries, commands=(), scenes=None):
        with chdir(folder):
            if scenes:
                write_scenes("my scenes", *scenes)
                Path("sbg.toml").write_text('[data]\npath = "my scenes"\n[detector]\nbackbone = "tiny"\n')
            else:
                Album("data")
                sbg("init", "data", "--backbone", "tiny")
            edit_settings(entries)
            for command in commands:
                sbg(*command.split())
        return folder

    return make


@pytest.fixture(scope="session")
def toy_cache(tmp_path_factory):
    """To read only: tests that save a generator work on a copy."""
    return Cache(write_toy_cache(tmp_path_factory.mktemp("toy") / "cache.zarr"))


@pytest.fixture
def in_toy_folder(toy_cache, tmp_path, monkeypatch):
    """Runs the test in a folder that has a copy of the toy cache and nothing else."""
    shutil.copytree(toy_cache.location, tmp_path / "cache.zarr")
    monkeypatch.chdir(tmp_path)
