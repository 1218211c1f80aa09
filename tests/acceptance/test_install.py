"""Both ways of installing, each into a new environment away from the checkout."""

import json
import subprocess
import sys
import venv

import pytest
from PIL import Image
from skimage.data import coffee

from tests.manual.pages import ROOT, code_blocks, run_block

pytestmark = pytest.mark.acceptance


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_sbg_runs_the_demo_and_draws_a_photographs_graph(tmp_path, source):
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

    Image.fromarray(coffee()).save(tmp_path / "photo.jpg")
    printed = run_block(f". env/bin/activate\n{code_blocks('README.md')[-1]}", tmp_path)
    assert "cup #0 -[on]-> table #1" in printed
    assert json.loads((tmp_path / "graphs/photo.json").read_bytes())["method"] == "sbg-balanced"
