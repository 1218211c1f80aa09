"""The README's table, against `benchmarks.comparison`.

That takes about two and a half hours of one core. To check a run that you have already made, name its
folder in SBG_COMPARISON.
"""

import os
import re
from math import sqrt
from pathlib import Path
from statistics import fmean, variance

import pytest

from benchmarks.comparison import DEFAULT, PAPER, PLAIN_MODELS, Benchmark, headline, mean
from sbg.evaluate import paired_difference
from tests.manual.pages import ROOT

pytestmark = pytest.mark.acceptance

README_ROWS = {
    "vrd-layout": "VRD, labels and boxes",
    "gqa-layout": "GQA-200, labels and boxes",
    "gqa-mixed": "GQA-200, test images unlike train",
    "gqa-photos": "GQA-200, 1,214 photographs",
}
ROUNDING = 0.1


@pytest.fixture(scope="module", params=README_ROWS)
def comparison(request, shared, tmp_path_factory):
    out = Path(os.environ.get("SBG_COMPARISON") or tmp_path_factory.mktemp("comparison")).resolve()
    comparison = Benchmark(request.param, shared / "data", out, ["*"])
    comparison.run()
    return comparison


def test_the_readmes_figures_hold(comparison):
    """Another processor rounds differently, and so trains other models, as other seeds would.

    Two means over three models then differ with a standard deviation of √(2/3) times that of one model. The
    tolerance is three of those, from the spread of the models of this run, pooled over the four rows.
    """
    text = (ROOT / "README.md").read_text(encoding="utf-8").replace("−", "-")
    (cells,) = re.findall(rf"^\| {re.escape(README_ROWS[comparison.name])} \|(.*)$", text, re.MULTILINE)
    *stated, lead, low, _ = map(float, re.findall(r"(?<![±\d])-?\d+\.\d+", cells))
    rows, (_, best) = comparison.methods(*PLAIN_MODELS), comparison.best_rival()
    measured = [rows["none"], rows[PAPER], best, rows[DEFAULT]]
    variances = [variance(scores.headline for scores in seeds) for seeds in measured if len(seeds) > 1]
    tolerance = ROUNDING + 3 * sqrt(2 / len(PLAIN_MODELS) * fmean(variances))
    assert [*map(headline, measured)] == pytest.approx(stated, abs=tolerance)
    assert paired_difference(rows[DEFAULT], best)[:2] == pytest.approx((lead, low), abs=tolerance)


def test_the_default_beats_every_rival_whatever_the_readme_says(comparison):
    rows = comparison.methods(*PLAIN_MODELS)
    assert not any(comparison.record(model, DEFAULT)["caveats"] for model in PLAIN_MODELS)
    assert paired_difference(rows[DEFAULT], rows["none"]).low > 0
    assert paired_difference(rows[DEFAULT], comparison.best_rival()[1]).value >= 0.5


def test_the_models_of_labels_and_boxes_have_converged(comparison):
    rows = comparison.methods(*PLAIN_MODELS)
    assert (
        comparison.plan.has_pixels
        or mean(rows[f"{DEFAULT}@0"], "R", 100) - mean(rows["none"], "R", 100) <= 1.0
    )


def test_the_default_does_no_harm_to_a_debiased_model(comparison):
    for debiasing in comparison.debiasing:
        rows = comparison.methods(debiasing)
        assert headline(rows[DEFAULT]) >= headline(rows["none"])
