"""A joined table says what limits it, averages relation models, and has quoted rows and differences."""

import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from sbg.core.errors import UserError
from sbg.corrections import Inf
from sbg.evaluate import Results, Selection, evaluate, join_results, paired_difference
from support.outputs import Sharpened, draw_images, make_header, with_rows, write_cache, write_split

HEADER = make_header()
FILES = ("table.md", "table.tex", "table.csv", "table_differences.csv")


def scored(folder, skill, train_id=2000, seeds=(0,)):
    write_split(folder / "cache.zarr", HEADER, "train", draw_images(HEADER, 12, train_id))
    cache = write_cache(folder / "cache.zarr", HEADER, ["val", "test"], skill=skill)
    own = [Sharpened(HEADER, seed=seed) for seed in seeds]
    return evaluate(cache, own, out=folder, report=False, dataset="toys")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("fair")


@pytest.fixture(scope="module")
def runs(root):
    """Three relation models on one data set. The second has two seeds of `own`."""
    return [scored(root / "a", 2), scored(root / "b", 3, seeds=(0, 1)), scored(root / "c", 4)]


def with_entries(results, **entries):
    """The results as a project with these entries would have recorded them."""
    settings = results.lineage.settings | {
        name.replace("_", ".", 1): value for name, value in entries.items()
    }
    inputs = results.lineage.inputs | {"model.weights": str(entries)}
    return replace(
        results, lineage=results.lineage.model_copy(update={"settings": settings, "inputs": inputs})
    )


def joined(*all_results, **options):
    return join_results(
        {Path(str(index)): each for index, each in enumerate(all_results)}, Selection(**options)
    )


def test_what_limits_a_comparison_reaches_every_format(root, runs, sbg, tmp_path):
    evaluate(
        root / "a/cache.zarr", [Inf(), Sharpened(HEADER)], "val", tmp_path / "v", report=False, dataset="toys"
    )
    printed = sbg("table", tmp_path / "v", "--out", tmp_path)
    for text in (printed, *((tmp_path / name).read_text() for name in FILES)):
        for words in (
            "of the val split",
            "split of toys (",
            "their values are optimistic",
            "without the paper",
            "the cache has no such estimate",
            "own: kept its",
        ):
            assert words in " ".join(text.split())
        assert "chosen on val" not in text
    assert "without the paper" not in sbg("table", tmp_path / "v", "--out", tmp_path, "--row", "none")


def test_a_note_of_only_one_model_names_it(runs):
    table = joined(runs[0], replace(runs[1], model="short", caveats=["Its test set is shortened."]))
    assert "short, predcls: Its test set is shortened." in table.markdown


def test_released_results_keep_their_notes(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/version-2.zip", tmp_path)
    results = Results.load(tmp_path / "results")
    (capped,) = (note for note in results.notes if "is capped" in note)
    assert capped in joined(results).caveats


@pytest.mark.parametrize("metric", ["zR", "ng-zR", "zmR", "wIMR"])
def test_values_that_rest_on_different_train_splits_never_compete(runs, tmp_path, metric):
    other = replace(scored(tmp_path, 4, train_id=3000), model="other")
    options = {"rows": ["none"], "metrics": [f"{metric}@50"], "baseline": "toy/none"}
    table = joined(runs[0], other, **options)
    assert "**" not in table.markdown
    assert "(+" not in table.markdown
    assert "compared only within each group: toy | other." in table.caveats[-1]
    assert table.differences.query("metric == @metric")["value"].isna().all()
    with pytest.raises(UserError, match="depends on the train split"):
        paired_difference(runs[0].scores[:1], other.scores[:1], [(metric, 50)])
    with pytest.raises(UserError, match="different train splits"):
        joined(runs[0], other, metrics=[metric], rename=["other=toy"])

    same_training = joined(runs[0], replace(runs[2], model="other"), **options)
    assert "**" in same_training.markdown
    assert "(+" in same_training.markdown


def test_relation_models_that_differ_only_in_their_seed_are_one_row(runs):
    table = joined(
        *(with_entries(results, train_seed=seed) for seed, results in enumerate(runs)), baseline="none"
    )
    frame = table.frame.set_index("method")
    assert set(frame["model"]) == {"toy"}
    for method in ("none", "logit-adjust", "own"):
        values = [results.methods[method].mean(("mR", 50)) for results in runs]
        assert frame.loc[method, "predcls mR@50"] == pytest.approx(statistics.mean(values))
        assert frame.loc[method, "predcls mR@50 seed_std"] == pytest.approx(statistics.stdev(values))
    gain = frame.loc["own", "predcls mR@50"] - frame.loc["none", "predcls mR@50"]
    assert frame.loc["own", "predcls mR@50 difference"] == pytest.approx(gain)
    assert "means over 3 relation models" in table.latex


@pytest.mark.parametrize("entries", [{"train_seed": 0}, {"train_seed": 1, "train_iterations": 9}, {}])
def test_other_relation_models_stay_apart_unless_they_get_one_name(runs, entries):
    both = with_entries(runs[0], train_seed=0), with_entries(runs[2], **entries)
    assert joined(*both, rows=["none"]).frame["model"].tolist() == ["toy (0)", "toy (1)"]
    frame = joined(*both, rows=["none"], rename=["toy (0)=Toy", "toy (1)=Toy"]).frame
    assert frame["model"].tolist() == ["Toy"]
    assert frame["predcls R@50"].item() == pytest.approx(
        statistics.mean(each.scores[0]["R", 50] for each in both)
    )


def test_a_name_with_other_settings_is_not_averaged(root, runs):
    other = evaluate(root / "c/cache.zarr", [Sharpened(HEADER, strength=2)])
    table = joined(with_entries(runs[0], train_seed=0), with_entries(other, train_seed=1))
    assert table.frame["method"].tolist()[-2:] == ["own (0)", "own (1)"]
    assert any(
        "own (0) was scored on only 1 of the 2 relation models of toy." in line for line in table.caveats
    )


def test_a_row_that_some_models_lack_is_compared_only_on_the_others(root, runs):
    idle = Sharpened(HEADER, "idle", strength=0)
    best = evaluate(root / "c/cache.zarr", [idle])
    models = with_entries(runs[0], train_seed=0), with_entries(best, train_seed=1)
    table = joined(*models, rows=["none", "idle"], metrics=["R@50"], baseline="none")
    frame = table.frame.set_index("method")
    assert frame.loc["idle", "predcls R@50"] > frame.loc["none", "predcls R@50"] + 1
    assert frame.loc["idle", "predcls R@50 difference"] == 0
    assert not table.differences["value"].any()
    assert "**" not in table.markdown


def test_the_differences_grow_in_step_with_the_models(runs):
    def size(count):
        models = (replace(runs[0], model=f"m{index}", caveats=[f"Note {index}."]) for index in range(count))
        return len(joined(*models, rows=["none", "reweight", "own"]).differences.to_csv())

    assert size(9) < 2.3 * size(5)


def test_results_with_other_image_ids_are_paired(runs):
    truth = runs[2].ground_truth
    renumbered = replace(truth, image_ids=tuple(f"other {name}" for name in truth.image_ids))
    table = joined(
        runs[0], replace(runs[2], model="b", ground_truth=renumbered), rows=["none"], baseline="toy/none"
    )
    assert table.frame["predcls R@50 difference"].notna().tolist() == [False, True]


def test_rows_models_and_test_sets_are_renamed(runs):
    renamed = with_rows(runs[0], lambda row: replace(row, method=row.method.replace("own", "a=1")))
    elsewhere = replace(runs[1], model="far", test_set="x", ground_truth_digest="x", dataset=None)
    renames = ["a=1=Ours (a=1)", "toy=Toy", "far/none=Plain", "set 2=Other"]
    frame = joined(renamed, elsewhere, rows=["none", "a=1"], rename=renames).frame
    assert [
        [model, test_set.split()[0], method] for model, test_set, method in frame.iloc[:, :3].to_numpy()
    ] == [
        ["Toy", "toys", "none"],
        ["Toy", "toys", "Ours (a=1)"],
        ["far", "Other", "Plain"],
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rename": ["nobody=x"]}, "give OLD=NEW"),
        ({"rename": ["own="]}, "give OLD=NEW"),
        ({"rename": ["own=none"]}, "two rows"),
        ({"rename": ["own=a", "own=b"]}, "two names"),
        ({"baseline": "nobody"}, "no row"),
        ({"baseline": "toy"}, "as in --baseline toy/none"),
    ],
)
def test_wrong_names_are_refused(runs, options, cause):
    with pytest.raises(UserError, match=cause):
        joined(runs[0], **options)


def test_a_difference_is_marked_if_its_interval_excludes_zero(runs):
    models = runs[0], replace(runs[2], model="better")
    table = joined(*models, rows=["none", "reweight@val"], metrics=["R@50"], baseline="toy/none")
    marks = []
    for row, line in zip(table.frame.to_dict("records"), table.markdown.splitlines()[2:], strict=False):
        seeds = models[row["model"] == "better"].methods[row["method"]].seeds
        if seeds != runs[0].scores[:1]:
            expected = paired_difference(seeds, runs[0].scores[:1], [("R", 50)])
            found = [row[f"predcls R@50 difference{end}"] for end in ("", "_low", "_high")]
            assert found == pytest.approx(expected)
            marks.append(r"\*)" in line)
            assert marks[-1] == (expected.low > 0 or expected.high < 0)
    assert set(marks) == {True, False}

    own = joined(*models, rows=["reweight"], metrics=["R@50"], baseline="none").frame
    gains = [each.methods["reweight"].mean(("R", 50)) - each.scores[0]["R", 50] for each in models]
    assert own["predcls R@50 difference"].tolist() == pytest.approx(gains)


CLEAN = 'model,method,source,predcls R@50,sgdet R@50\ntoy,=TDE,"Tang, 2020",99.5,3\nbig,NA,,7,\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", ",\r\n") + ",,,,,\r\n",
        "Model;Method;Source;PredCls R@50\ntoy;=TDE;Tang, 2020;99,5\nbig;NA;;7\n",
        "model\tmethod\tsource\tR@50\tmR@50\ntoy \t=TDE\tTang, 2020\t99.5%\t-\nbig\tNA\t\t7\t\n",
    ],
)
def test_quoted_rows_are_marked_and_never_compete(root, runs, sbg, tmp_path, text):
    (tmp_path / "p.csv").write_bytes(text.encode())
    sbg("table", root / "a", "--out", tmp_path, "--published", tmp_path / "p.csv", "--baseline", "none")
    quoted = pd.read_csv(tmp_path / "table.csv", keep_default_na=False).query("quoted")
    assert quoted[["model", "method", "predcls R@50"]].to_numpy().tolist() == [
        ["toy", "'=TDE", 99.5],
        ["big", "NA", 7],
    ]
    markdown = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert "| toy | =TDE† | 99.5 | - |" in markdown
    assert any("**" in line.split(" | ")[2] for line in markdown.splitlines() if line.startswith("| toy"))
    assert all("toy/=TDE: Tang, 2020." in (tmp_path / name).read_text(encoding="utf-8") for name in FILES[:3])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("method,R@50\na,5\n", "lacks the column model"),
        ("model,method,R@50\n", "no line below"),
        ("model,method,M@50\na,b,5\n", "'M@50' is not known"),
        ("model,method,R@50,predcls R@50\na,b,5,6\n", "twice"),
        ("model,method,R@50\na,b,5,6\n", "cannot be read as CSV"),
        ("model,method,R@50\na,b,high\n", "give a percentage"),
        ("model,method,R@50\na,b,652\n", "give a percentage"),
        ("model,method,R@50\na,b,0.65\n", "in percent"),
        ("model,method,R@50\n,b,5\n", "no model or no method"),
        ("model,method,R@20\na,b,5\n", "no value in any column"),
        ("model,method,R@50\na,b,5\na,b,6\n", "two lines"),
        ("model,method,test_set,R@50\na,b,VG150,5\n", 'one of "toys"'),
        ("model,method,R@50\né,b,5\n", "not UTF-8"),
    ],
)
def test_a_wrong_file_of_quoted_rows_is_refused(root, runs, refused, tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text, encoding="cp1252")
    assert cause in refused("table", root / "a", "--out", tmp_path / "out", "--published", tmp_path / "p.csv")
    assert not (tmp_path / "out").exists()
