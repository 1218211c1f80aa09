"""The README's commands as they stand, in a fresh clone."""

import subprocess

import pytest

from sbg.datasets.synthetic import write_scenes
from tests.manual.pages import ROOT, code_blocks, run_block

pytestmark = pytest.mark.acceptance


def test_the_readme_leads_to_a_table_and_an_image(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "sbg"], check=True)
    own_data, without_data, *_ = code_blocks("README.md")
    (demo,) = (line for line in without_data.splitlines() if line.startswith("make demo"))
    assert "sbg-balanced" in run_block(demo, tmp_path / "sbg")
    assert (tmp_path / "sbg/sbg-demo/results/example.png").is_file()

    write_scenes(tmp_path / "sbg/path/to/data", train=60, val=20, test=20)
    assert "sbg-balanced" in run_block(f". .venv/bin/activate\n{own_data}", tmp_path / "sbg")
