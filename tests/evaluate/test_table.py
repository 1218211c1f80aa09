import json

import numpy as np
import pandas as pd
import pytest

from sbg.evaluate import Results, evaluate, paired_difference
from support.outputs import Sharpened, make_header, write_cache


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    runs = {
        "motif": ("motif", "predcls", {}),
        "motif-sgdet": ("motif", "sgdet", {}),
        "rtpb": ("rtpb", "predcls", {"skill": 5}),
        "namesake": ("motif", "predcls", {"skill": 1}),
        "elsewhere": ("other", "predcls", {"count": 11}),
        "odd": ("=A1 | 100%_{x} <b>\\", "sgcls", {}),
    }
    for folder, (model, task, options) in runs.items():
        header = make_header(task, model=model)
        cache = write_cache(root / f"{folder}.zarr", header, ["test"], **{"count": 12} | options)
        own = [Sharpened(header, seed=seed) for seed in (0, 1)] if folder == "motif" else []
        evaluate(cache, own, out=root / folder, report=False)
    evaluate(
        write_cache(root / "val.zarr", make_header(), ["val"], 5), split="val", out=root / "val", report=False
    )
    return root


def test_models_go_down_and_tasks_across(folders, sbg, tmp_path):
    printed = sbg(
        "table", folders / "motif-sgdet", folders / "motif", folders / "rtpb/metrics.csv", "--out", tmp_path
    )
    table = pd.read_csv(tmp_path / "table.csv").set_index(["model", "method"])
    assert table.index.tolist() == [("motif", "none"), ("motif", "own"), ("rtpb", "none")]
    assert table.columns.tolist() == [
        *(
            f"{task} {name}@{k}"
            for task in ("predcls", "sgdet")
            for name in ("R", "mR", "A")
            for k in (50, 100)
        ),
        "note",
    ]
    own = pd.read_csv(folders / "motif/summary.csv").set_index("method").loc["own"]
    assert table.loc[("motif", "own"), "predcls mR@50"] == own["mR@50"]
    cell = f"{own['R@50']:.1f} / {own['R@100']:.1f}"
    assert cell in printed
    assert f"| motif | own | {cell} |" in (tmp_path / "table.md").read_text().replace("**", "")
    latex = (tmp_path / "table.tex").read_text().splitlines()
    assert r" & \multicolumn{6}{c}{PredCls} & \multicolumn{6}{c@{}}{SGDet} \\" in latex
    start = f"own & {cell.replace('/', '&')}"
    assert any(line.startswith(start) and line.endswith(r"-- & -- \\") for line in latex)


def test_only_caches_with_equal_ground_truth_are_paired(folders, sbg, tmp_path):
    printed = sbg("table", *(folders / name for name in ("motif", "rtpb", "elsewhere")), "--out", tmp_path)
    differences = pd.read_csv(tmp_path / "table_differences.csv")
    assert set(differences["model"]) | set(differences["baseline_model"]) == {"motif", "rtpb"}
    assert "cannot be compared with each other" in printed
    row = differences.query("model == 'rtpb' and baseline == 'none' and metric == 'headline'")
    expected = paired_difference(
        Results.load(folders / "rtpb").scores, Results.load(folders / "motif").scores[:1]
    )
    assert row[["value", "ci_low", "ci_high"]].to_numpy()[0] == pytest.approx(expected, abs=1e-4)


def test_namesakes_keep_their_own_rows_and_a_repeated_folder_counts_once(folders, sbg, tmp_path):
    sbg("table", folders / "motif", folders / "namesake", folders / "namesake", "--out", tmp_path)
    table = pd.read_csv(tmp_path / "table.csv").query("method == 'none'")
    assert table["model"].tolist() == [f"motif ({folders / name})" for name in ("motif", "namesake")]


def test_names_stay_text(folders, sbg, tmp_path):
    sbg("table", folders / "odd", "--out", tmp_path)
    assert "\n'=A1 | 100%_{x} <b>\\,none," in (tmp_path / "table.csv").read_text()
    assert r"| =A1 \| 100%\_{x} \<b\>\\ | none |" in (tmp_path / "table.md").read_text()
    escaped = r"=A1 \textbar{} 100\%\_\{x\} \textless{}b\textgreater{}\textbackslash{}}"
    assert escaped in (tmp_path / "table.tex").read_text()


def test_wrong_folders_are_refused(folders, refused, tmp_path):
    out = ("--out", tmp_path / "out")
    assert "same split" in refused("table", folders / "motif", folders / "val", *out)
    assert "`sbg eval` wrote" in refused("table", tmp_path, *out)
    whole = (folders / "motif/tallies.npz").read_bytes()
    for damaged in (b"", whole[:200], whole[:100] + bytes(50) + whole[150:]):
        (tmp_path / "tallies.npz").write_bytes(damaged)
        assert "damaged" in refused("table", tmp_path, *out)
    np.savez(tmp_path / "tallies.npz", facts=json.dumps({"version": 99}))
    assert "newer sbg" in refused("table", tmp_path, *out)
    assert not (tmp_path / "out").exists()
