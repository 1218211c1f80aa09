"""The README's commands as they stand, in a fresh clone."""

import shutil
import subprocess

import pytest

from tests.manual.pages import ROOT, code_blocks, run_block

pytestmark = pytest.mark.acceptance


def test_the_readme_leads_to_a_table_and_an_image(tmp_path, shared):
    clone = tmp_path / "sbg"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    without_data, own_data, *_ = code_blocks("README.md")
    (demo,) = (line for line in without_data.splitlines() if line.startswith("make demo"))
    assert "sbg-balanced" in run_block(demo, clone)
    assert (clone / "sbg-demo/results/example.png").is_file()

    (clone / "example.py").write_text(*code_blocks("README.md", "python"))
    printed = run_block(".venv/bin/python example.py", clone)
    assert "tensor(50.) tensor(50.)" in printed
    assert "sbg-balanced" in printed

    # VRD comes without image files.
    shutil.copytree(shared / "data/vrd", tmp_path / "project/path/to/data")
    assert "sbg-balanced" in run_block(f". ../sbg/.venv/bin/activate\n{own_data}", tmp_path / "project")
