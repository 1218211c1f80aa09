"""sbg replaces or deletes only its own unchanged files, which it wrote for the same project or model."""

import json
import random
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from sbg import Cache, load_generator, load_settings
from sbg.cli import main
from sbg.core.errors import UserError
from sbg.datasets.synthetic import write_scenes
from sbg.evaluate import Results, evaluate
from sbg.train_bgan import train_bgan
from support.settings import edit_settings
from support.toy_outputs import folder_contents, toy_image, toy_writer, write_toy_cache
from tests.project.album import QUICK, Album

METHOD = "import sbg\nclass Ours(sbg.Correction):\n    def score(self, pairs): return pairs.probabilities\n"
BOXES = {"0.png": {"boxes": [[1, 1, 20, 20], [10, 10, 40, 40]], "labels": ["class 1", "class 2"]}}
# Each command comes with whether it has the option --force.
COMMANDS = [
    ("init data", True),
    ("train-detector --iterations 1 --out trained.safetensors --config other.toml", True),
    ("train-sgg", True),
    ("extract", True),
    ("train-bgan", False),
    ("run", True),
    ("eval --method mine.py:Ours --save-fit fit.safetensors", False),
    ("eval --no-report --fresh", False),
    ("eval --split val --no-report", False),
    ("table results", False),
    ("table results --out paper", False),
    ("plot per-predicate results --out paper/bars.svg", False),
    ("export --method none --out export.jsonl", False),
    ("ablate --table 8 --seeds 1 --iterations 1", False),
    ("predict data/0.png --boxes boxes.json --graphml --no-draw", True),
]


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    figures = {"tradeoff.svg": b"<svg/>", "per_predicate.svg": b"<svg/>"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sbg.evaluate.report.page._draw_figures", lambda *_: figures)
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory, sbg, make_project):
    """A project in which every command has run, and the files that the commands wrote there."""
    entries = QUICK | {"bgan.iterations": 2}
    folder = make_project(tmp_path_factory.mktemp("finished"), entries)
    with chdir(folder):
        Path("mine.py").write_text(METHOD)
        Path("boxes.json").write_text(json.dumps(BOXES))
        given = {name for name in folder_contents(folder) if not name.startswith("sbg")}
        sbg("init", "data", "--backbone", "tiny", "--config", "other.toml")
        edit_settings(entries, "other.toml")
        for command, _ in COMMANDS[1:]:
            sbg(*command.split())
    # A damaged part of a cache is repaired on purpose, and the settings files are edited in place.
    written = [
        name
        for name in sorted(set(folder_contents(folder)) - given)
        if not any(part.startswith((".", "__")) for part in Path(name).parts)
        and (name.endswith("seed0.safetensors") or not name.startswith("cache.zarr"))
        and not name.endswith(".toml")
    ]
    return folder, written


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished[0], tmp_path / "project"))


def protect(name, kind):
    """Put the user's work at a path that sbg writes, and return its bytes."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((path.read_bytes() if kind == "edited" and path.exists() else b"") + b"\nprecious\n")
    return path.read_bytes()


def attempt(command):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code in (0, 1), result.output
    return result.exit_code == 0


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_commands_touches_a_foreign_or_an_edited_file(finished, project, seed):
    """The seeds share out all the paths. The files appear one by one, so early commands reach their end."""
    rng, names, protected = random.Random(seed), finished[1][seed::6], {}
    assert len(finished[1]) > 45
    # These changes give the commands a reason to write.
    Album("data", 18)
    edit_settings({"train.seed": 1})
    assert attempt("init data --force" if seed % 2 else "run --force")
    rng.shuffle(names)
    for command, has_force in rng.sample(COMMANDS * 2, 2 * len(COMMANDS)):
        if names:
            name = names.pop()
            protected[name] = protect(name, rng.choice(["foreign", "edited"]))
        line = command + " --force" * (has_force and rng.random() < 0.7)
        attempt(line)
        assert {name: Path(name).read_bytes() for name in protected} == protected, line
    assert not list(Path().rglob(".sbg-scratch-*"))


@pytest.mark.parametrize("kind", ["foreign", "edited"])
def test_each_command_spares_each_of_its_own_paths(finished, project, kind):
    """Here all other outputs are current, so no earlier refusal hides a command's own fault."""
    writers = {
        "model": "train-sgg --force",
        "trained": f"{COMMANDS[1][0]} --force",
        "cache.zarr": "train-bgan",
        "fit": COMMANDS[6][0],
        "results/val": COMMANDS[8][0],
        "results/table": "table results",
        "results/ablation": COMMANDS[13][0],
        "results": "eval",
        "paper/bars": COMMANDS[11][0],
        "paper": "table results --out paper",
        "export": COMMANDS[12][0],
    }
    for name in finished[1]:
        command = next((line for start, line in writers.items() if name.startswith(start)), None)
        if command and "/runs/" not in name:
            original, mine = Path(name).read_bytes(), protect(name, kind)
            assert not attempt(command), name
            assert Path(name).read_bytes() == mine
            Path(name).write_bytes(original)
    for command, has_force in COMMANDS:
        assert attempt(command + " --force" * has_force), command


def test_a_file_of_the_user_stops_eval_before_any_fit(in_toy_folder, refused):
    Path("mine.py").write_text(METHOD + "    def fit(self, train, val): raise AssertionError\n")
    protect("results/metrics.csv", "foreign")
    line = refused("eval", "--method", "mine.py:Ours")
    assert "metrics.csv exists, and sbg has no record" in line
    assert "--out" in line


def test_an_edited_table_stays_and_the_others_go(project, sbg):
    mine = protect("results/table.tex", "edited")
    assert "do not show the new results: table.tex." in sbg("eval")
    assert [path.name for path in Path("results").glob("table*")] == ["table.tex"]
    assert Path("results/table.tex").read_bytes() == mine


def test_a_link_is_not_replaced(project, refused):
    Path("export.jsonl").rename("kept.jsonl")
    Path("export.jsonl").symlink_to("kept.jsonl")
    assert "is a folder or a link" in refused(*COMMANDS[12][0].split())


@pytest.mark.parametrize("name", ["motif", "vctree"])
def test_a_second_model_replaces_nothing_of_the_first(tmp_path, monkeypatch, sbg, refused, name):
    monkeypatch.chdir(tmp_path)
    write_toy_cache("first.zarr", model="motif")
    write_toy_cache("second.zarr", [("train", 30), ("test", 30)], model=name)
    commands = ["eval --no-report", "export --method none --out e.jsonl"]
    for command in commands:
        sbg(*command.split(), "--cache", "first.zarr")
    before = folder_contents(tmp_path)
    for command in commands:
        assert "another model" in refused(*command.split(), "--cache", "second.zarr")
    assert folder_contents(tmp_path) == before

    Path("first.zarr").rename("renamed.zarr")
    assert evaluate("renamed.zarr", out="results", report=False, model="Motif").model == "Motif"


def test_another_model_in_the_place_of_an_imported_one(in_toy_folder, sbg, refused):
    sbg("eval", "--no-report")
    for name in ("vctree", None):
        shutil.rmtree("cache.zarr")
        write_toy_cache("cache.zarr", [("train", 30), ("test", 30)], model=name)
        if name:
            assert "another model" in refused("eval", "--no-report")
    assert "30 images" in sbg("eval", "--no-report")


def test_results_of_a_newer_release_are_not_replaced(in_toy_folder, monkeypatch, sbg, refused):
    with monkeypatch.context() as patch:
        patch.setattr("sbg.evaluate.tallies_file.TALLIES_VERSION", 99)
        sbg("eval", "--no-report")
    assert "newer sbg" in refused("eval", "--fresh")


def test_files_without_records_are_copied_before_they_are_replaced(project, sbg):
    """An earlier release kept no records."""
    for records in list(Path().rglob(".sbg")):
        shutil.rmtree(records)
    names = ("results/summary.csv", "paper/table.tex", "model.training.json")
    edited = {name: Path(name).read_bytes() + b"\n\n" for name in names}
    for name, contents in edited.items():
        Path(name).write_bytes(contents)
    for command in ("train-sgg --force", "eval", "table results --out paper"):
        assert "earlier-release" in sbg(*command.split())
        assert "earlier-release" not in sbg(*command.split())
    for name, contents in edited.items():
        assert (Path(name).parent / "earlier-release" / Path(name).name).read_bytes() == contents


def test_no_advice_leads_to_the_loss_of_a_checkpoint(project, refused):
    torch.save({"model": {"weight": torch.ones(3)}}, "model_final.pth")
    edit_settings({"model.weights": "model_final.pth"})
    before = Path("model_final.pth").read_bytes()
    for command in ("run", "run --force", "train-sgg", "train-sgg --force", "extract --force"):
        line = refused(*command.split())
        assert "set `model.weights`" in line
        assert "--force" not in line
    assert Path("model_final.pth").read_bytes() == before


def test_a_copied_settings_file_replaces_nothing_of_the_first_project(project, sbg, refused):
    shutil.copy("sbg.toml", "copy.toml")
    assert "up to date" in sbg("run", "--config", "copy.toml")
    before = folder_contents(Path("cache.zarr")), Path("model.safetensors").read_bytes()
    edit_settings({"train.seed": 3}, "copy.toml")
    for command in ("run", "train-sgg"):
        assert "was made for" in refused(command, "--force", "--config", "copy.toml")
    edit_settings({"model.weights": "copy.safetensors"}, "copy.toml")
    sbg("train-sgg", "--config", "copy.toml")
    for command in ("run", "extract"):
        assert "set `cache`" in refused(command, "--force", "--config", "copy.toml")
    assert (folder_contents(Path("cache.zarr")), Path("model.safetensors").read_bytes()) == before


def test_a_renamed_settings_file_keeps_its_outputs(project, sbg):
    Path("sbg.toml").rename("renamed.toml")
    edit_settings({"train.seed": 3}, "renamed.toml")
    sbg("run", "--force", "--config", "renamed.toml")
    assert Results.load("results").lineage.settings["train.seed"] == 3


@pytest.mark.parametrize("name", ["cache.zarr/notes.txt", "cache.zarr/test/notes.txt"])
def test_a_note_inside_a_cache_stays(project, sbg, refused, name):
    mine = protect(name, "foreign")
    edit_settings({"extract.feature_width": 4})
    assert "notes.txt is not sbg's own output" in refused("extract", "--force")
    edit_settings({"extract.feature_width": 8, "extract.pairs": "annotated"})
    sbg("extract", "--force")
    assert Path(name).read_bytes() == mine


def test_predictions_that_cannot_be_replaced_get_a_number(project, sbg):
    mine = protect("graphs/0.graphml", "edited")
    assert "The new files are called 0-2" in sbg(*COMMANDS[-1][0].split())
    assert "already done" in sbg(*COMMANDS[-1][0].split())
    sbg("train-sgg", "--force", "--seed", 5)
    assert "called 0-3" in sbg(*COMMANDS[-1][0].split(), "--no-generator")
    assert Path("graphs/0.graphml").read_bytes() == mine


def test_replacing_a_generator_with_other_settings_is_announced(in_toy_folder, sbg):
    assert "replaces" not in sbg("train-bgan", "--iterations", 2) + sbg("train-bgan", "--iterations", 2)
    assert "sbg-balanced with seed 0, which had iterations=2" in sbg("train-bgan", "--iterations", 3)


def test_save_replaces_only_a_fit_of_the_same_row_and_model(in_toy_folder):
    generator = train_bgan("cache.zarr", iterations=2)
    generator.save("mine.safetensors")
    generator.with_strength(0.5).save("mine.safetensors")
    other = train_bgan(write_toy_cache("other.zarr", model="other"), iterations=2)
    with pytest.raises(UserError, match="for this project or model"):
        other.save("mine.safetensors")
    assert load_generator("mine.safetensors").strength == 0.5


def test_made_up_scenes_replace_no_file_of_the_user(tmp_path):
    write_scenes(write_scenes(tmp_path, 2, 0, 0), 3, 0, 0)
    mine = protect(tmp_path / "train/00001.png", "edited")
    with pytest.raises(UserError, match="was changed"):
        write_scenes(tmp_path, 2, 0, 0)
    assert (tmp_path / "train/00001.png").read_bytes() == mine


def test_init_changes_only_what_it_is_asked_to(project, sbg):
    edit_settings({"train.learning_rate": 0.0123, "data.flip": True, "model.label": "Mine"})
    text = f"# My notes\n{Path('sbg.toml').read_text()}".replace("0.0123", "1.23e-2  # tuned").replace(
        "\n", "\r\n"
    )
    Path("sbg.toml").write_bytes(text.encode())
    Album("data", 20)
    sbg("init", "data", "--force")
    assert Path("sbg.toml").read_bytes() == text.encode()
    assert sum(map(len, json.loads(Path("sbg-splits.json").read_bytes()).values())) == 20
    sbg("init", "data", "--force", "--model", "motif")
    assert Path("sbg.toml").read_bytes() == text.replace('"transformer"', '"motif"').encode()
    sbg("init", "data", "--force", "--detector", "none")
    settings = load_settings()
    assert (settings.detector.kind, settings.detector.backbone, settings.model.name) == (
        "none",
        None,
        "motif",
    )


def test_init_keeps_an_edited_split_file_and_follows_it(project, sbg):
    splits = json.loads(Path("sbg-splits.json").read_bytes())
    splits["test"].append(moved := splits["train"].pop())
    Path("sbg-splits.json").write_text(json.dumps(splits))
    Album("data", 20)
    sbg("init", "data", "--force")
    assert json.loads(Path("sbg-splits.json").read_bytes()) == splits
    assert moved in json.loads(load_settings().data.splits.read_bytes())["test"]


@pytest.mark.parametrize("text", ['[project]\nname = "mine"\n', "[train\nseed = 3"])
def test_init_does_not_replace_another_toml_file(project, refused, text):
    Path("mine.toml").write_text(text)
    assert "mine.toml" in refused("init", "data", "--config", "mine.toml", "--force")
    assert Path("mine.toml").read_text() == text


KILLED_WRITER = """
import os, numpy as np
from support.toy_outputs import toy_image, toy_writer
writer = toy_writer("cache.zarr", "test", classes=["a", "b", "typo"], part_bytes=1, feature_width=4)
writer.add(**toy_image(np.random.default_rng(0), 0))
os._exit(0)
"""


@pytest.fixture
def killed_writer(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n{KILLED_WRITER}"
    return lambda: subprocess.run([sys.executable, "-c", script], check=True)


def test_a_failed_writer_leaves_no_file(tmp_path):
    def fail():
        with toy_writer(tmp_path / "cache.zarr", "test", part_bytes=1) as writer:
            writer.add(**toy_image(np.random.default_rng(0), 0))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert not folder_contents(tmp_path)


def test_a_killed_writer_blocks_neither_an_import_nor_an_extraction(project, killed_writer, sbg):
    shutil.rmtree("cache.zarr")
    killed_writer()
    write_toy_cache("cache.zarr", [("test", 5)])
    assert folder_contents(Path("cache.zarr")) == folder_contents(
        write_toy_cache(Path("clean"), [("test", 5)])
    )
    shutil.rmtree("cache.zarr")
    killed_writer()
    sbg("run")
    assert Cache("cache.zarr").splits() == ["train", "val", "test"]
