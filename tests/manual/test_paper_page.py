"""docs/guides/paper.md, run as it stands."""

import json

import pandas as pd

from tests.manual.pages import code_blocks, run_block

PAGE = "docs/guides/paper.md"


def test_the_guide_leads_from_an_idea_to_a_paper(tmp_path):
    start, *steps = code_blocks(PAGE)
    run_block(start, tmp_path)
    project = tmp_path / "sbg-demo"
    (project / "prototypes.py").write_text(*code_blocks(PAGE, "python"))
    (project / "published.csv").write_text(*code_blocks(PAGE, "csv"))
    run_block("".join(steps), project)

    sweep = (
        pd.read_csv(project / "results/val/summary.csv").set_index("method").filter(like="prototypes", axis=0)
    )
    assert len(sweep) == 4
    assert sweep.loc["prototypes (strength=32.0)", "A@50"] == sweep["A@50"].max()

    table = pd.read_csv(project / "paper/table.csv").set_index("method")
    assert table.index.tolist() == ["Uncorrected", "reweight@val", "sbg-balanced", "Prototypes", "A rival"]
    assert table["quoted"].tolist() == [False, False, False, False, True]
    assert table.loc["Prototypes", "predcls mR@50 difference_low"] > 0
    assert table.loc["Prototypes", "predcls mR@50 seed_std"] >= 0
    assert r"A rival$^\dagger$" in (project / "paper/table.tex").read_text()

    for figure in ("tradeoff", "predicates", "examples"):
        assert (project / f"paper/{figure}.pdf").read_bytes().startswith(b"%PDF")
    run = json.loads((project / "results/run.json").read_text())
    assert [row["seed"] for row in run["rows"] if row["method"] == "ours" and row["fit_seconds"]] == [0, 1, 2]
    graphs = [json.loads(line) for line in (project / "paper/ours.jsonl").read_text().splitlines()]
    assert len(graphs) == len(list((project / "scenes/test").glob("*.png")))
