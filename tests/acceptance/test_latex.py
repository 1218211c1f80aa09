"""`sbg table`'s LaTeX in a plain article. Needs pdflatex and booktabs: Debian's texlive-latex-recommended."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from sbg.evaluate import evaluate
from support.outputs import Sharpened, make_header, with_rows, write_cache

pytestmark = pytest.mark.acceptance

TASKS = ("predcls", "sgcls", "sgdet")
MODELS = (
    "Motif",
    "VCTree on ResNeXt-101-FPN, with a frequency bias (runs/2025_03_vg150/vctree_final)",
    "Transformer",
)
METHODS = ("sbg-balanced (iterations=40000, alpha=0.075)", "MY_METHOD_WITH_A_VERY_LONG_NAME", "ours")
ODD = r"""[a] *b* 100% $x^2$ #1 & {c} ~ \d <e> | -- "f" !`g` é"""
DOCUMENT = r"""
\documentclass[%s]{article}
\usepackage{booktabs}
\begin{document}
%s
\end{document}
"""
FLOAT = r"\begin{table}\centering\caption{Results.}\input{table.tex}\end{table}"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is missing; install texlive-latex-recommended")
    root = tmp_path_factory.mktemp("latex")
    for task in TASKS:
        header = make_header(task)
        own = [
            Sharpened(header, name, seed, 0.4 + index / 3)
            for index, name in enumerate(METHODS)
            for seed in (0, 1)
        ]
        for correction in own:
            correction.remarks = []
        results = evaluate(write_cache(root / f"{task}.zarr", header), own)
        # A paper shows one row of each baseline, which makes seven rows for a model.
        results = with_rows(results, lambda row: None if "@" in row.method else row)
        for index, model in enumerate(MODELS):
            replace(results, model=model).save(root / f"{task}-{index}")
    names = {METHODS[0]: ODD, METHODS[1]: "W" * 60, METHODS[2]: "mw" * 9}
    odd = with_rows(
        results,
        lambda row: replace(
            row, method=names.get(row.method, row.method), exact_k=dict.fromkeys(row.ranks, 60)
        ),
    )
    replace(odd, model=f"{ODD} {'M' * 70}").save(root / "odd")
    return root


def compile_table(folder, options="", body=FLOAT):
    (folder / "paper.tex").write_text(DOCUMENT % (options, body))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    run = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    log = (folder / "paper.log").read_text(errors="replace")
    assert run.returncode == 0, log
    assert not re.findall("Overfull.*|Float too large.*|Missing character.*", log)


@pytest.mark.parametrize("tasks", [1, 2, 3])
@pytest.mark.parametrize(
    ("models", "options"),
    [
        ("?", "--row none --row logit-adjust --row dlfe --row reweight --row ours"),
        ("[01]", ""),
        ("1", ""),
        ("1", "--intervals --row none --row reweight --row ours"),
        ("0", "--spread --intervals --metric F --metric tail-mR --k 100"),
        ("0", "--metric R --metric mR --metric F --k 20 --k 50 --k 100 --decimals 2"),
        ("0", "--metric mR@100"),
    ],
)
def test_the_table_fits_a_page(folders, sbg, tmp_path, tasks, models, options):
    chosen = [each for task in TASKS[:tasks] for each in sorted(folders.glob(f"{task}-{models}"))]
    assert "taller" not in sbg("table", *chosen, "--out", tmp_path, *options.split())
    compile_table(tmp_path)


def test_a_table_that_is_too_tall_breaks_between_its_panels(folders, sbg, tmp_path):
    assert "taller" in sbg("table", *sorted(folders.glob("*-?")), "--out", tmp_path, "--spread")
    compile_table(tmp_path, body=r"\input{table.tex}")


@pytest.mark.parametrize(("width", "options"), [(345, ""), (360, "11pt"), (229, "twocolumn")])
def test_odd_names_fit_other_pages_too(folders, sbg, tmp_path, width, options):
    (tmp_path / "groups.json").write_text(json.dumps({ODD: ["predicate 1"]}))
    metrics = [f"--metric={name}" for name in ("R", "mR", "A", "ng-zR@5", f"{ODD}-mR@100")]
    printed = sbg(
        "table",
        folders / "odd",
        "--out",
        tmp_path,
        "--width",
        width,
        "--groups",
        tmp_path / "groups.json",
        *metrics,
    )
    # In one column of two, these names wrap into more lines than a page has.
    assert ("taller" in printed) == (options == "twocolumn")
    compile_table(tmp_path, options, r"\input{table.tex}" if options == "twocolumn" else FLOAT)
