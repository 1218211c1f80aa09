"""Quoted rows as papers and sbg print them, and a fixed list of zero-shot triplets."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from sbg.evaluate import evaluate
from support.outputs import draw_images, make_header, write_cache, write_split


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder, header = tmp_path_factory.mktemp("published"), make_header()
    write_split(folder / "cache.zarr", header, "train", draw_images(header, 12, 2000))
    return folder, evaluate(write_cache(folder / "cache.zarr", header, ["test"]), out=folder, report=False)


@pytest.fixture
def table(scored, tmp_path, monkeypatch):
    """Returns the arguments of a table of the row `none`, with a file of quoted rows if there is a text."""
    monkeypatch.chdir(tmp_path)

    def arguments(text, *options):
        Path("quoted.csv").write_text(text, encoding="utf-8")
        return "table", scored[0], "--row", "none", *(("--published", "quoted.csv") if text else ()), *options

    return arguments


def last_values():
    row = pd.read_csv("results/table.csv").iloc[-1].dropna()
    return {name.removeprefix("predcls "): value for name, value in row.items() if "@" in name}


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("PredCls R@50/100", "60.1 / 62.0"),
        ("PREDCLS R@50 / R@100", "60.1/62"),
        ("R@100/50 (PredCLS)", "62.0 / 60.1"),
        ("Predicate Classification: R @ 50 (%),pred-cls_r@100↑", "60.1%,**62.0**"),
        ("R@50,R@100", "6.01E+01,6.2e1"),
        ("R@20/50/100", "- / 60.1 / ~62.0"),
        ("R@50,R@100,SGGen R@50", '"60.1 ±0.3 [59.0, 61.2] (+1.2*)",62.0†,n/a'),
    ],
)
def test_headings_and_cells_of_papers(table, sbg, headings, cells):
    sbg(*table(f"MODEL,Method,{headings}\nAlder,Plain,{cells}\n"))
    assert last_values() == {"R@50": 60.1, "R@100": 62}


@pytest.mark.parametrize(
    ("written", "metric"),
    [("ngR", "ng-R"), ("NG mR", "ng-mR"), ("Tail-mR", "tail-mR"), ("MR", "mR"), ("zsR", "zR")],
)
def test_metrics_in_any_spelling(table, sbg, written, metric):
    sbg(*table(f"model,method,{written}@50\na,b,12.5\n", "--metric", metric))
    assert last_values() == {f"{metric}@50": 12.5}


def test_sbgs_own_table_can_be_quoted(table, sbg):
    sbg(*table("", "--intervals", "--spread", "--rename", "none=+plain"))
    own = pd.read_csv("results/table.csv").filter(regex=r"@\d+$")
    sbg(*table(Path("results/table.csv").read_text(encoding="utf-8-sig")))
    assert list(last_values().values()) == own.iloc[0].tolist()
    assert "| +plain† |" in Path("results/table.md").read_text(encoding="utf-8")


def test_values_that_the_table_does_not_show_are_named(table, sbg):
    printed = sbg(*table("model,method,R@20,R@50,SGGen R@50\na,b,5,6,7\n"))
    assert 'no column for these values of quoted.csv: "predcls R@20", "sgdet R@50"' in printed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model,method,source,R@50,mR@50\na,b,60,20\n", "do not match the 5 headings"),
        ("Table 1\nmodel,method,R@50\na,b,60\n", "its first line is 'Table 1'"),
        ("model;method;R@50;mR@50\na;b;60\n", "do not match the 4 headings"),
        ("model,method,R@50,\na,b,60,20\n", "do not match the 3 headings"),
        ("model,method,R@50,rare-mR@50\na,b,60,20\n", "'rare-mR@50' is not known"),
        ("model,method,R@50,Year\na,b,60,2020\n", "'Year' is not known"),
        ("model,method,R@50/100\na,b,60\n", "one number for each K"),
        ("model,method,R@50\na,b,60 / 62\n", "one number for each K"),
        ("model,method,R@50/100,r@100\na,b,60 / 62,62\n", "twice"),
        ("model,method,R@50\na,b,-5\n", "give a percentage"),
        (
            "model,method,R@50,mR@50,A@50\na,b,64.0,14.0,68.5\n",
            "a/b has 68.5 for A@50, but its R and mR give an A of 39.0",
        ),
        ("model,method,R@50,mR@50,A@50\na,b,64,14,39.3\n", "an A of 39.0"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(table, refused, text, cause):
    assert cause in refused(*table(text))


@pytest.mark.parametrize("cells", ["64.1,14.2,39.1", "64.1,14.2,39.2", "64,15,40", "64.0,,68.5"])
def test_a_rounded_mean_of_recalls_passes(table, sbg, cells):
    sbg(*table(f"model,method,R@50,mR@50,A@50\na,b,{cells}\n"))
    assert last_values()["A@50"] == float(cells.rpartition(",")[2])


def test_the_cases_of_quoted_rows(shared, table, sbg, refused):
    def case(name):
        return (shared / f"cases/files/published-{name}/quoted.csv").read_text()

    assert "Alder/Plain has 68.5" in refused(*table(case("accuracy-as-A")))
    sbg(*table(case("column-dropped"), "--metric", "R", "--metric", "tail-mR", "--k", 100))
    assert last_values() == {"R@100": 61, "tail-mR@100": 12.5}
    sbg(*table(case("paper-headings")))
    assert last_values() == {"R@50": 60.1, "R@100": 62, "mR@50": 20.2, "mR@100": 22.5}


def test_a_list_of_triplets_decides_what_zero_shot_recall_counts(scored, table, sbg):
    truth, scores = scored[1].ground_truth, scored[1].scores[0]
    triplets = np.column_stack([truth.labels, truth.predicates])
    listed = np.unique(triplets, axis=0)[::3]
    torch.save(
        torch.tensor(listed), "list.pytorch", _use_new_zipfile_serialization=False
    )  # As the real list is.
    is_listed, is_hit = (triplets[:, None] == listed).all(axis=2).any(axis=1), scores.ranks["graph"] < 5
    images = np.unique(truth.images[is_listed])
    expected = 100 * np.mean([is_hit[is_listed & (truth.images == image)].mean() for image in images])
    assert expected != pytest.approx(scores["zR", 5])

    quoted = "model,method,zR@5,R@5\na,b,3.5,40\n"
    printed = sbg(*table(quoted, "--metric", "zR@5", "--metric", "R@5", "--zero-shot", "list.pytorch"))
    assert pd.read_csv("results/table.csv")["predcls zR@5"][0] == pytest.approx(expected, abs=1e-4)
    assert f"count the {len(listed)} triplets of list.pytorch" in printed
    assert "‡" not in printed

    assert "cannot be compared" in sbg(*table(quoted, "--metric", "zR@5", "--metric", "R@5"))
    assert "| 3.5‡ | 40.0 |" in Path("results/table.md").read_text(encoding="utf-8")
    assert r"3.5$^\ddagger$" in Path("results/table.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("contents", "cause"), [({"a": 1}, "shape (n, 3)"), (torch.tensor([[1, 1, 999]]), "do not fit")]
)
def test_a_wrong_list_of_triplets_is_refused(table, refused, contents, cause):
    torch.save(contents, "list.pytorch")
    assert cause in refused(*table("", "--zero-shot", "list.pytorch"))
