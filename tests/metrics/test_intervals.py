from dataclasses import replace

import numpy as np
import pytest

from sbg.core.errors import UserError
from sbg.evaluate import paired_difference
from sbg.metrics.intervals import Resampling
from support.simulation import called_significant, coverage, draw_results, population

R = [("R", 100)]


def drawn(images, seed=0):
    return draw_results(np.random.default_rng(seed), images, *population(20))


@pytest.mark.parametrize(("images", "predicates"), [(20, 8), (150, 50)])
def test_intervals_hold_the_truth_on_long_tails(images, predicates):
    found = coverage(images, predicates, trials=200)
    assert min(found.values()) >= 90, found
    assert np.mean(list(found.values())) >= 94, found


def test_on_many_images_the_interval_is_the_textbook_one():
    scores = drawn(3000)[1]
    per_image = np.bincount(scores.ground_truth.images, scores.ranks["graph"] == 0) / np.bincount(
        scores.ground_truth.images
    )
    margin = 100 * 1.96 * per_image.std(ddof=1) / np.sqrt(3000)
    value, low, high = Resampling([scores], R).interval([scores], R)
    assert value == pytest.approx(100 * per_image.mean())
    assert (value - low, high - value) == pytest.approx((margin, margin), rel=0.08)


def test_pairing_is_narrower_than_either_interval():
    _, first, second = drawn(1000)
    alone, paired = Resampling([first], R).interval([first], R), paired_difference([first], [second], R)
    assert paired.high - paired.low < 0.7 * (alone.high - alone.low)


def test_the_default_difference_averages_seeds_and_both_ks():
    biased, first, second = drawn(300)
    first = replace(
        first, ranks={"graph": np.maximum(first.ranks["graph"], 70 * (first.ground_truth.images % 2))}
    )
    expected = np.mean([each["A", k] - biased["A", k] for each in (first, second) for k in (50, 100)])
    value, low, high = paired_difference([first, second], [biased])
    assert low < value == pytest.approx(expected)
    assert value < high


def test_no_hit_is_not_taken_for_certainty():
    scores = drawn(5)[0]
    scores = replace(scores, ranks={"graph": np.full_like(scores.ranks["graph"], 100)})
    value, low, high = Resampling([scores], R).interval([scores], R)
    assert value == low == 0
    assert high > 10


def test_a_method_does_not_differ_from_itself():
    scores = drawn(30)[1]
    assert paired_difference([scores], [replace(scores, method="copy")]) == (0, 0, 0)


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.5])
def test_equal_methods_are_rarely_called_different(noise):
    rates = called_significant(200, 20, noise, trials=150)
    assert np.mean(list(rates.values())) <= 6, rates


@pytest.mark.parametrize("name", ["R", "mR", "A", "F"])
@pytest.mark.parametrize(("changed", "is_significant"), [(1, False), (5, False), (25, True)])
def test_a_gain_on_few_images_is_not_significant(name, changed, is_significant):
    """Five images of five give p = 1/16 in a sign test."""
    before = drawn(1000)[0]
    truth, ranks = before.ground_truth, before.ranks["graph"].copy()
    misses = np.flatnonzero(ranks > 0)
    ranks[misses[np.unique(truth.images[misses], return_index=True)[1][:changed]]] = 0
    after = replace(before, ranks={"graph": ranks})
    gain, loss = (paired_difference([a], [b], [(name, 100)]) for a, b in [(after, before), (before, after)])
    assert gain.value > 0
    assert (gain.low > 0, loss.high < 0) == (is_significant, is_significant)


def test_other_images_are_not_paired():
    with pytest.raises(UserError, match="different images"):
        paired_difference(drawn(30, seed=1), drawn(30, seed=2))
