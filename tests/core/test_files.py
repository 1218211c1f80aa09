import subprocess
import sys

import pytest
import torch

from sbg.core.files import is_made_from, replacing, replacing_together, why_protected
from sbg.core.weight_files import save_tensors


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail_half_way():
        with replacing(tmp_path / "table.csv") as scratch:
            scratch.write_text("half")
            raise OSError("disk full")

    (tmp_path / "table.csv").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        fail_half_way()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"table.csv": "old"}


def test_weights_get_the_permissions_of_any_new_file(tmp_path):
    save_tensors(tmp_path / "model.safetensors", {"weight": torch.zeros(1)}, "key", {})
    (tmp_path / "plain").touch()
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode


KILLED = """
import os, sys
from pathlib import Path
from sbg.core.files import replacing_together
with replacing_together(Path(sys.argv[1]), ["table.csv"]) as scratch:
    (scratch / "table.csv").write_text("half")
    os._exit(0)
"""


def test_only_the_scratch_folder_of_a_killed_command_is_removed(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=True)
    assert (abandoned := list(tmp_path.iterdir()))
    (tmp_path / ".my_notes").mkdir()
    (tmp_path / ".my_notes/table.csv").touch()
    with replacing_together(tmp_path, ["table.csv"]) as running:
        assert not any(path.exists() for path in abandoned)
        (running / "table.csv").write_text("first")
        with replacing_together(tmp_path, ["table.csv"]) as later:
            (later / "table.csv").write_text("second")
    assert (tmp_path / "table.csv").read_text() == "first"
    assert {path.name for path in tmp_path.iterdir()} == {"table.csv", ".my_notes", ".sbg"}


def test_a_record_of_release_0_3_names_the_owner_but_no_inputs(tmp_path):
    (graph := tmp_path / "graph.json").write_text("{}")
    (tmp_path / ".sbg").mkdir()
    (tmp_path / ".sbg/366c973d7c894f99").write_text("1349cde127705c16 72347b00c5cd9f16\n")
    assert why_protected(graph, "model") is None
    assert why_protected(graph, "other model") == "was written for another model"
    assert not is_made_from(graph, "")


def test_windows_gets_a_whole_path_to_another_drive(tmp_path, monkeypatch, toy_cache, sbg):
    def relpath(path, start):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    sbg("eval", "--cache", toy_cache.location, "--out", tmp_path / "results", "--no-report")
    monkeypatch.setattr("os.path.relpath", relpath)
    sbg("table", tmp_path / "results", "--out", tmp_path / "paper")
    assert (tmp_path / "results").as_posix() in (tmp_path / "paper/table_sources.json").read_text()
