"""Both ways of installing, each into a new environment away from the checkout."""

import subprocess
import sys
import venv

import pytest

from tests.documented import ROOT

pytestmark = pytest.mark.acceptance


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_sbg_runs_the_demo(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
        )
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", "--no-compile", requirement], check=True)
    subprocess.run([tmp_path / "env/bin/sbg", "demo"], cwd=tmp_path, check=True)
    assert "sbg-balanced" in (tmp_path / "sbg-demo/results/summary.csv").read_text()
    assert (tmp_path / "sbg-demo/results/report.html").is_file()
