"""`sbg plot`."""

from dataclasses import replace
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from sbg.evaluate import Results, evaluate
from sbg.evaluate.figures import charts
from sbg.evaluate.figures.before_and_after import Comparison
from sbg.evaluate.tables.rows import table_rows
from support.outputs import Sharpened, make_header, write_cache

HEADER = make_header()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plot")
    cache = write_cache(folder / "cache.zarr", HEADER)
    evaluate(cache, [Sharpened(HEADER, seed=seed) for seed in (0, 1)], out=folder)
    # The row `own` is now a kept one, whose code is not run.
    evaluate(cache, out=folder, keep_methods=True)
    evaluate(cache, split="val", out=folder / "val", report=False)
    return folder


@pytest.fixture(scope="module")
def rows(folder):
    return {row.method: row for row in table_rows({folder: Results.load(folder)}, {folder: ()})}


def texts(path):
    return [element.text for element in ElementTree.parse(path).findall(".//{*}text")]


@pytest.mark.parametrize("kind", ["tradeoff", "per-predicate", "examples"])
def test_each_figure_is_written_in_each_format_at_its_width(folder, sbg, tmp_path, kind):
    options = ["--row", "own", "--rename", "own=$Ours$", "--width", 289]
    options += ["--cache", folder / "cache.zarr"] if kind == "examples" else []
    for name in ("a.pdf", "b.pdf", "a.svg", "a.PNG"):
        sbg("plot", kind, folder, *options, "--out", tmp_path / name)
    assert (tmp_path / "a.pdf").read_bytes() == (tmp_path / "b.pdf").read_bytes()
    assert b"Type3" not in (tmp_path / "a.pdf").read_bytes()
    assert "$Ours$" in texts(tmp_path / "a.svg")
    with Image.open(tmp_path / "a.PNG") as image:
        assert image.width == pytest.approx(4 * 300, abs=1)


def test_the_tradeoff_shows_the_mean_the_seeds_and_the_curve_of_a_kept_row(rows):
    curve, seeds, mean, _ = charts.tradeoff([rows["own"]], 50, 3.3).axes[0].lines
    expected = [[scores["R", 50], scores["mR", 50]] for scores in rows["own"].seeds]
    assert seeds.get_xydata().tolist() == expected
    assert mean.get_xydata()[0] == pytest.approx(np.mean(expected, axis=0))
    none = rows["none"].seeds[0]
    points = curve.get_xydata().tolist()
    assert [points[0], points[2]] == [[none["R", 50], none["mR", 50]], expected[0]]


def test_the_bars_are_the_differences_from_the_baseline(rows):
    own, none = rows["own"], rows["none"]
    (axes,) = charts.per_predicate([own], 100, 6, {own: none}).axes
    names = [label.get_text() for label in axes.get_xticklabels()]
    heights = dict(zip(names, axes.patches[0].get_data().values[::2], strict=True))
    recalls = own.results.per_predicate().groupby(["method", "predicate"])["R@100"].mean()
    assert heights == pytest.approx((recalls["own"] - recalls["none"]).dropna().to_dict())


@pytest.mark.parametrize("width", [237, 480])
def test_no_name_of_an_example_hides_another_or_leaves_the_figure(folder, rows, width):
    results = rows["own"].results
    images = [results.ground_truth.image_ids[row] for row in np.unique(results.ground_truth.images)[:6]]
    figure = results.plot("examples", cache=folder / "cache.zarr", images=images, rows=["own"], width=width)
    figure.draw_without_rendering()
    for axes in (axes for axes in figure.axes if axes.patches):
        places = [text.get_window_extent() for text in axes.texts]
        assert len(places) >= 2
        assert not any(first.overlaps(second) for first, second in combinations(places, 2))
        assert all(figure.bbox.contains(*corner) for place in places for corner in place.corners())


def test_examples_show_the_chosen_image_with_its_true_changes(folder, rows, sbg, tmp_path):
    results = rows["own"].results
    ranks = results.ranks().query("not is_repeat").fillna({"seed": 0}).query("seed == 0")
    before, after = (ranks[ranks["method"] == name].reset_index() for name in ("none", "own"))
    gains = after["predicted"].eq(after["predicate"]).astype(int) - before["predicted"].eq(
        before["predicate"]
    )
    by_image = gains.groupby(after["image_id"], sort=False).sum()
    comparison = Comparison(results, rows["none"].seeds[0], rows["own"].seeds[0], ("", ""))
    assert comparison.most_improved(1) == [by_image.idxmax()]

    worst, out = by_image.idxmin(), tmp_path / "e.svg"
    options = ["--row", "own", "--cache", folder / "cache.zarr", "--out", out, "--width", 400]
    assert "not typical" in sbg("plot", "examples", folder, *options)
    printed = sbg("plot", "examples", folder, *options, "--image", worst)
    assert "not typical" not in printed
    assert "only the boxes" in printed
    changed = (after["image_id"] == worst) & (after["predicted"] != before["predicted"])
    expected = [
        f"{'✓' if row.predicted == row.predicate else '✗'} {row.predicted}"
        for pair in zip(before[changed].itertuples(), after[changed].itertuples(), strict=True)
        for row in pair
    ][:8]
    assert [text for text in texts(out) if text[0] in "✓✗"][: len(expected)] == expected != []


def test_a_figure_of_val_says_so(folder, sbg, tmp_path):
    printed = sbg("plot", "tradeoff", folder / "val", "--out", tmp_path / "a.svg")
    assert "R@100 on val (%)" in texts(tmp_path / "a.svg")
    assert "no curves" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tradeoff {} --out a.jpg", "PDF, SVG or PNG"),
        ("tradeoff {} --out a.pdf --k 101", "from 1 to 100"),
        ("tradeoff {} --out a.pdf --row nobody", "no row"),
        ("tradeoff {} --out a.pdf --rename own=上", "write an SVG"),
        ("tradeoff {} other --out a.pdf", "different tasks or test sets"),
        ("per-predicate {} --out a.pdf --row none --baseline none", "no row to compare"),
        ("examples {0} --out a.pdf --cache {0}/cache.zarr", "name one row other than the baseline"),
        ("examples {0} --out a.pdf --cache {0}/cache.zarr --row own --image x", "no images called"),
        ("examples {} --out a.pdf --cache other.zarr --row own", "has other images"),
    ],
)
def test_a_wrong_request_is_refused(folder, refused, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    replace(Results.load(folder), task="sgcls").save("other")
    write_cache("other.zarr", HEADER, ["test"], count=3)
    assert cause in refused("plot", *arguments.format(folder).split())
    assert not list(tmp_path.glob("a.*"))
