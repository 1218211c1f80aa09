"""`make gpu-check`, and with it every command, on the simulated device."""

import json

import torch
from click.testing import CliRunner

from benchmarks import gpu_check
from sbg.cli import main
from sbg.corrections import Reweight


def check(out, *options):
    result = CliRunner().invoke(gpu_check.main, ["--out", out, *options], catch_exceptions=False)
    return result, json.loads(out.read_bytes()) if out.exists() else None


def test_every_command_runs_and_agrees_with_the_cpu(gpu, tmp_path):
    result, report = check(tmp_path / "check.json", "--small")
    assert [row for row in report["rows"] if row["verdict"] == "failed"] == []
    assert result.exit_code == 0
    commands = {row["what"].split()[1] for row in report["rows"] if row["what"].startswith("sbg ")}
    assert commands == set(main.list_commands(None))
    assert sum("against the CPU's" in row["what"] for row in report["rows"]) >= 7
    assert sum(row["unit"] == "times" and row["value"] > 0 for row in report["rows"]) == 3
    assert all(row["value"] is not None for row in report["rows"] if row["verdict"] == "ok")
    assert gpu.replays
    assert report["warnings"] == []
    assert "simulated GPU" in result.stdout


def test_a_metric_that_moves_on_the_device_fails_the_check(gpu, tmp_path, monkeypatch):
    def score(self, pairs):
        return pairs.probabilities.flip(1) if pairs.logits.is_cuda else pairs.probabilities

    monkeypatch.setattr(Reweight, "score", score)
    result, report = check(tmp_path / "check.json", "--small", "--only", "predcls")
    assert result.exit_code == 1
    assert any("eval" in row["what"] and row["verdict"] == "failed" for row in report["rows"])


def test_without_a_gpu_it_says_so_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result, report = check(tmp_path / "check.json")
    (line,) = result.output.splitlines()
    assert line.startswith("No GPU to check.")
    assert (result.exit_code, report) == (0, None)
