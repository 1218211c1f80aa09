"""A row stays in the tables as long as the files behind it are unchanged, and is never deleted unasked."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import sbg as sbg_package
from sbg.evaluate import evaluate
from support.toy_outputs import PREDICATES, write_toy_cache

pytestmark = pytest.mark.usefixtures("in_toy_folder")

MINE = """
import sys, numpy, torch, sbg
from pathlib import Path
from safetensors.torch import load_file
from helper import POWER
from parts.inner import SCALE
sys.path.append(str(Path(__file__).parents[1] / "library"))

class Mine(sbg.Correction):
    method, rate, table, checkpoint = "mine", 1.0, "table.safetensors", "best.pt"
    depends_on = ["prior.npy"]

    def build(self):
        self.layer = torch.nn.Linear(5, 5)

    def fit(self, train, val):
        with open("fits.log", "a") as log:
            log.write("x")
        import far
        self.build()
        self.weights = (train.counts.float() + SCALE) ** -POWER * torch.tensor(numpy.load("prior" + ".npy"))
        self.weights *= load_file(self.table)["values"] * far.ONE
        torch.save(self.layer.state_dict(), self.checkpoint)

    def score(self, pairs):
        import late
        return pairs.probabilities * self.weights * self.layer(pairs.probabilities).sigmoid() * late.ONE
"""
MODULES = {
    "idea/helper.py": "POWER = 1",
    "idea/parts/inner.py": "SCALE = 1",
    "idea/late.py": "ONE = 1",
    "library/far.py": "ONE = 1",
}
EVAL = ("eval", "--no-report")
METHOD = (*EVAL, "--method", "idea/mine.py:Mine")


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_text(text)


def edit(name):
    if name.endswith(".py"):  # The size stays, which Python's bytecode cache would miss.
        write(name, Path(name).read_text().replace("= 1", "= 2").replace("+ SCALE", "+ 2 * SCALE"))
    elif name.endswith(".npy"):
        np.save(name, np.arange(5.0))
    else:
        save_file({"values": np.arange(5.0)}, name)


@pytest.fixture(autouse=True)
def _files(in_toy_folder):
    for name, text in (MODULES | {"idea/mine.py": MINE}).items():
        write(name, text)
    np.save("prior.npy", np.ones(5))
    save_file({"values": np.ones(5)}, "table.safetensors")


def fits():
    return len(Path("fits.log").read_text())


def table(folder="results"):
    return pd.read_csv(f"{folder}/summary.csv", index_col="method")


def test_a_row_depends_on_its_modules_and_on_the_files_that_it_declares(sbg):
    for seed in (0, 1, 2):
        sbg(*METHOD, "--seed", seed)
        files = json.loads(Path("results/run.json").read_text())["rows"][-1]["files"]
        assert set(files) == {
            f"../{name}" for name in (*MODULES, "idea/mine.py", "prior.npy", "table.safetensors")
        }
    assert (fits(), table().loc["mine", "seeds"]) == (3, 3)
    assert not {"helper", "parts", "parts.inner", "far", "late"} & set(sys.modules)


def test_a_saved_fit_gives_the_same_row_without_a_fit(sbg, refused):
    sbg(*METHOD, "--seed", 4, "--set", "rate=2", "--save-fit", "fit.safetensors")
    fitted = Path("results/metrics.csv").read_bytes()
    load = *METHOD, "--load-fit", "fit.safetensors"
    sbg(*load, "--fresh")
    sbg(*load, "--seed", 4, "--set", "rate=2")
    assert (fits(), Path("results/metrics.csv").read_bytes()) == (1, fitted)
    assert "was fitted with seed=4" in refused(*load, "--seed", 5)
    assert "was fitted with rate=2.0" in refused(*load, "--set", "rate=3")
    assert "holds one fit" in refused(*METHOD, "--save-fit", "x", "--seed", 0, "--seed", 1)
    assert "give --save-fit another file" in refused(*METHOD, "--save-fit", "table.safetensors")
    assert fits() == 1
    Path("fit.safetensors").unlink()
    assert "fit.safetensors is gone" in sbg(*EVAL)


def test_fits_of_two_versions_of_the_code_are_not_averaged(sbg):
    for seed in (0, 1):
        sbg(*METHOD, "--seed", seed, "--save-fit", f"fit{seed}")
        write("idea/helper.py", f"POWER = {seed + 2}")
    for seed in (0, 1):
        sbg(*METHOD, "--load-fit", f"fit{seed}")
    assert table().loc["mine", "seeds"] == 1


def test_a_fit_that_cannot_be_saved_still_gives_its_row(refused):
    write("idea/mine.py", MINE.replace("import far", "import far; self.parts = [torch.ones(1)]"))
    assert "mine.parts cannot be saved" in refused(*METHOD, "--save-fit", "fit")
    assert "mine" in table().index


@pytest.mark.parametrize("name", [*MODULES, "idea/mine.py", "prior.npy", "table.safetensors"])
def test_after_an_edit_the_row_leaves_the_tables_until_the_edit_is_undone(sbg, name):
    sbg(*METHOD)
    before, contents = table(), Path(name).read_bytes()
    edit(name)
    line = f"{Path(name).name} has changed; score it again with `sbg {' '.join(METHOD)}`"
    assert line in sbg("table", "results")
    assert "mine" not in set(pd.read_csv("results/table.csv")["method"])
    assert line in sbg(*EVAL)
    assert "mine" not in table().index
    Path(name).write_bytes(contents)
    sbg(*EVAL)
    pd.testing.assert_frame_equal(table(), before)


@pytest.mark.parametrize("out", ["results", "elsewhere/deep"])
@pytest.mark.parametrize("cache", [(), ("--cache", "cache.zarr")])
def test_results_are_checked_in_any_folder_but_a_copy_is_a_record(sbg, refused, out, cache):
    sbg("train-bgan", "--iterations", 2)
    sbg(*METHOD, "--out", out, *cache)
    shutil.copytree(out, f"{out}-copy")
    sbg("train-bgan", "--iterations", 2, "--seed", 1)
    assert "sbg-balanced with seed 1 is in the cache but not in this table" in sbg("table", out, "--out", "t")
    sbg("train-bgan", "--iterations", 3)
    Path("idea/late.py").unlink()
    edit("idea/helper.py")
    printed = sbg("table", out, "--out", "t")
    assert "sbg-balanced is left out, because generator sbg-balanced-seed0 was replaced" in printed
    assert not {"mine", "sbg-balanced"} & set(pd.read_csv("t/table.csv")["method"])
    shutil.rmtree("cache.zarr/val")
    write_toy_cache("other.zarr", [("train", 9), ("val", 9)])
    shutil.copytree("other.zarr/val", "cache.zarr/val")
    assert f"--out {out}" in refused("table", out, "--out", "t")
    assert "mine may be out of date, because helper.py has changed" in sbg(
        "table", f"{out}-copy", "--out", "t"
    )
    assert {"mine", "sbg-balanced"} < set(pd.read_csv("t/table.csv")["method"])


def test_a_folder_in_depends_on_counts_with_all_its_files(sbg, refused):
    write("idea/mine.py", MINE.replace('["prior.npy"]', '["weights"]'))
    assert "depends on weights, which does not exist" in refused(*METHOD)
    write("weights/epoch1", "1")
    sbg(*METHOD)
    write("weights/epoch2", "2")
    assert "weights has changed" in sbg(*EVAL)


def test_seeds_without_a_file_join_only_within_one_call():
    def notebook_class():
        names = {"sbg": sbg_package, "__name__": "a notebook"}
        exec("class Ours(sbg.Correction):\n    def score(self, pairs): return pairs.probabilities", names)
        return names["Ours"]

    def scored(kind, *seeds):
        corrections = [kind() for _ in seeds]
        for correction, seed in zip(corrections, seeds, strict=True):
            correction.seed = seed
        results = evaluate("cache.zarr", corrections, out="results", report=False)
        return [scores.seed for scores in results.methods["Ours"].seeds], len(results.left_out)

    assert scored(notebook_class(), 0, 1) == ([0, 1], 0)
    assert scored(notebook_class(), 2) == ([2], 2)
    assert scored(None) == ([2], 2)


def test_comments_docstrings_layout_and_a_move_do_not_count(sbg, tmp_path, monkeypatch):
    sbg(*METHOD)
    for name in (*MODULES, "idea/mine.py"):
        text = Path(name).read_text().replace("pairs):\n", 'pairs):\n        """Scores."""\n')
        Path(name).write_text(f"'About it.'\n\n{text}  # Why.\n", encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name} moved")))
    sbg("table", "results")
    sbg(*EVAL)
    assert "mine" in table().index


@pytest.mark.parametrize("place", ["import helper\nclass M(sbg.Correction):\n", "class M(sbg.Correction):\n"])
def test_each_method_gets_the_helper_of_its_own_folder(sbg, place):
    for name, formula in [("same", "p"), ("opposite", "1 - p")]:
        write(f"{name}/helper.py", f"def rescore(p): return {formula}")
        write(
            f"{name}/m.py",
            f"import sbg\n{place}    method = {name!r}\n    def score(self, pairs):\n"
            "        import helper\n        return helper.rescore(pairs.probabilities)",
        )
    sbg(*EVAL, "--method", "same/m.py:M", "--method", "opposite/m.py:M")
    recalls = table()["R@50"]
    assert recalls["opposite"] + 20 < recalls["same"] == recalls["none"]


def test_a_row_from_python_watches_what_its_module_imports(sbg, monkeypatch):
    write("python_helper.py", "ONE = 1")
    write(
        "python_idea.py",
        "import sbg\nfrom python_helper import ONE\nclass Mine(sbg.Correction):\n"
        "    def score(self, pairs): return pairs.probabilities * ONE",
    )
    monkeypatch.syspath_prepend(Path.cwd())
    evaluate("cache.zarr", [__import__("python_idea").Mine()], out="results", report=False)
    sbg(*EVAL)
    assert "Mine" in table().index
    edit("python_helper.py")
    assert "python_helper.py has changed" in sbg(*EVAL)


@pytest.mark.parametrize(
    ("option", "before", "after"),
    [
        ("--dlfe-c", [0.5] * 5, [0.5, 0.1, 0.1, 0.1, 0.1]),
        ("--groups", {"few": PREDICATES[:2]}, {"few": PREDICATES[:3]}),
    ],
)
def test_the_files_of_options_are_watched_too(sbg, refused, option, before, after):
    write("given.json", json.dumps(before))
    sbg(*EVAL, option, "given.json")
    sbg("table", "results")
    write("given.json", json.dumps(after))
    # A changed c ends the rows of DLFE, and changed groups end the whole table.
    run = sbg if option == "--dlfe-c" else refused
    assert f"`sbg eval --no-report {option} given.json`" in run("table", "results")


def test_two_rows_never_share_a_label(refused):
    Path("near.py").write_text(
        "import sbg\n"
        "class Near(sbg.Correction):\n"
        "    strength = 1.0\n"
        "    def score(self, pairs):\n"
        "        return pairs.probabilities**self.strength\n"
    )
    strengths = "--strength", 0.5, "--strength", 0.50000001
    assert "same label" in refused("eval", "--no-report", "--method", "near.py:Near", *strengths)


def test_seeds_join_although_init_puts_the_seed_into_a_setting(sbg):
    Path("keeper.py").write_text(
        "import sbg, torch\n"
        "class Keeper(sbg.Correction):\n"
        "    log_file = 'log'\n"
        "    def __init__(self, seed=0, path='best{}.pt'):\n"
        "        self.path, self.log_file = path.format(seed), f'log{seed}'\n"
        "    def fit(self, train, val):\n"
        "        torch.save(torch.rand(len(train.counts)), self.path)\n"
        "        self.factors = torch.load(self.path)\n"
        "    def score(self, pairs):\n"
        "        return pairs.probabilities * self.factors\n"
    )
    for seed in (0, 1, 0):
        printed = sbg("eval", "--no-report", "--method", "keeper.py:Keeper", "--seed", seed)
    assert "Keeper (2 seeds)" in printed
