import subprocess
import sys

import pytest


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_help_loads_no_heavy_library():
    loaded = modules_after("from sbg.cli import main; main(['--help'], standalone_mode=False)")
    assert "train-bgan" in loaded
    assert not loaded & {"torch", "numpy", "pandas", "zarr", "pydantic"}


def test_help_lists_the_three_stages_first_and_gives_each_command_a_whole_line(sbg):
    lines = [
        line.split(maxsplit=1)
        for line in sbg("--help").partition("The three stages:")[2].splitlines()[1:]
        if line.startswith("  ")
    ]
    assert [name for name, _ in lines[:3]] == ["extract", "train-bgan", "eval"]
    assert len(lines) == 15
    for name, sentence in lines:
        assert sentence.endswith(".")
        assert not sentence.endswith("...")
        assert sbg(name, "--help").startswith("Usage:")


def test_stages_2_and_3_load_nothing_of_stage_1():
    loaded = modules_after("import sbg.commands.ablations, sbg.evaluate, sbg.train_bgan")
    assert not loaded & {"torchvision", "timm", "sbg.models", "sbg.datasets"}


def test_a_command_without_settings_says_how_to_get_them(tmp_path, monkeypatch, refused):
    monkeypatch.chdir(tmp_path)
    assert "sbg init" in refused("extract")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cache = ", "not TOML"),
        ("version = 2", "newer sbg"),
        ("[modle]", "modle"),
        ('[model]\ntask = "x"', "model.task"),
    ],
)
def test_wrong_settings_are_named(tmp_path, refused, text, cause):
    (tmp_path / "my.toml").write_text(text)
    line = refused("cache", "info", "--config", tmp_path / "my.toml")
    assert "my.toml" in line
    assert cause in line
