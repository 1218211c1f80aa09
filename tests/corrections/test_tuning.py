"""Each rival is shown as published, and with one strength that was chosen on val."""

import json

import numpy as np
import pytest

from sbg import Correction, UserError, fitting_splits
from sbg.corrections import Dlfe, Inf, LogitAdjust, Reweight
from sbg.corrections.tuning import tuned_on_val
from sbg.evaluate import evaluate, score_parts
from support.outputs import BASELINE_ROWS, draw_images, make_header, write_cache, write_split

HEADER = make_header()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write_cache(tmp_path_factory.mktemp("tuning") / "cache.zarr", HEADER, skill=2)


def shifted_cache(path, tau):
    """A model whose logits have been adjusted with `tau` already."""
    for first_id, split in [(0, "train"), (1000, "val")]:
        images = draw_images(HEADER, 60, first_id, skill=2.5)
        for image in images:
            image["logits"][:, 1:] += tau * 1.5 * np.log(np.arange(1, 13))
        cache = write_split(path, HEADER, split, images)
    return cache


@pytest.mark.parametrize(("shift", "low", "high"), [(1.2, -1, -0.1), (3.5, -4, -1.01), (-2.5, 1.51, 4)])
def test_logit_adjustment_undoes_a_shift_of_either_sign_and_beyond_its_grid(tmp_path, shift, low, high):
    fitted = LogitAdjust().fit_on(*fitting_splits(shifted_cache(tmp_path / "c.zarr", shift)))
    assert low <= fitted.strength <= high
    assert fitted.with_strength(-0.5).strength == -0.5


@pytest.mark.parametrize("kind", [Dlfe, Reweight, Inf])
def test_the_tuned_row_is_the_best_on_val(cache, kind):
    train, val = fitting_splits(cache)
    published = kind().fit_on(train, val)
    tuned = tuned_on_val(published, val)
    grid = map(published.with_strength, published.tuning_strengths)
    best, *others = score_parts(HEADER, cache.parts("val"), [tuned, *grid], quick=True)
    assert (
        best.headline >= max(scores.headline for scores in others) > min(scores.headline for scores in others)
    )
    assert (published.method, published.strength, set(published.lineage.splits)) == (
        kind.method,
        1,
        {"train"},
    )
    assert set(tuned.lineage.splits) == {"train", "val"}


def test_the_test_split_has_no_say_in_any_strength(cache, tmp_path):
    other = write_cache(tmp_path / "c.zarr", HEADER, ["train", "val"], skill=2)
    other = write_split(other.location, HEADER, "test", draw_images(HEADER, 9, 500, skill=9))
    first, second = (evaluate(each, [Inf()]) for each in (cache, other))
    assert list(first.methods) == [*BASELINE_ROWS, "inf", "inf@val"]
    assert [row.lineage.settings for row in first.records] == [row.lineage.settings for row in second.records]


def test_inf_at_strength_zero_is_the_model(cache):
    results = evaluate(cache, [Inf()], strengths=[0])
    assert results.methods["inf@0"].mean(("mR", 50)) == results.methods["none"].mean(("mR", 50))


class Lift(Correction):
    strength, tuning_strengths = 1.0, (0, 0.5, 1, 2)

    def score(self, pairs):
        return pairs.probabilities * pairs.probabilities.new_tensor(range(1, 13)) ** self.strength


def test_a_users_correction_gets_the_same_search_and_its_costs_are_kept(cache, tmp_path):
    def rows():
        return {row["method"]: row for row in json.loads((tmp_path / "run.json").read_text())["rows"]}

    evaluate(cache, [Lift()], out=tmp_path, report=False)
    first = rows()
    assert all(row["fit_seconds"] >= 0 and row["parameters"] == 0 for row in first.values())
    kept = evaluate(cache, out=tmp_path, report=False, keep_methods=True)
    assert list(kept.methods)[-2:] == ["Lift", "Lift@val"]
    assert rows()["Lift@val"] == first["Lift@val"]


def test_a_search_needs_a_strength(cache):
    correction = Lift()
    correction.strength = None
    with pytest.raises(UserError, match="has no strength"):
        evaluate(cache, [correction])
