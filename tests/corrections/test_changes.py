import numpy as np
import pytest

from sbg.corrections import Reweight, fitting_splits
from sbg.corrections.changes import ChangedPredicates, best_for_reading, count_changes
from sbg.pairs import Pairs
from sbg.train_bgan import load_generator, train_generator
from sbg.train_bgan.recipes import resolve_recipe


def test_the_counts_are_those_of_a_loop(toy_cache, tmp_path):
    generator = train_generator(toy_cache, resolve_recipe("balanced", {"iterations": 60}), seed=0)
    _, val = fitting_splits(toy_cache)
    for changes in generator.changes:
        pairs = changed = right = wrong = 0
        for part in toy_cache.parts("val", generator.feature_arrays):
            given = Pairs.from_part(part, toy_cache.header, val.device)
            scores = generator.with_strength(changes.strength).score(given)
            for row in np.flatnonzero(part.pair_labels):
                before, after = given.probabilities[row].argmax() + 1, scores[row].argmax() + 1
                pairs, changed = pairs + 1, changed + (before != after)
                right += before != after == part.pair_labels[row]
                wrong += after != before == part.pair_labels[row]
        assert changes[1:5] == (pairs, changed, right, wrong)
    assert best_for_reading(generator.changes)
    generator.save(tmp_path / "g.safetensors")
    assert load_generator(tmp_path / "g.safetensors").changes == generator.changes


def test_weights_that_know_nothing_of_a_pair_are_no_gain(toy_cache):
    """The toy model's probabilities are the frequencies, so a lifted rare predicate wins on every pair."""
    train, val = fitting_splits(toy_cache)
    reweight = Reweight().fit_on(train, val)
    reweight.counts = reweight.counts * reweight.counts.new_tensor([100, 100, 100, 1, 1])
    changes = count_changes(reweight, val)
    assert changes[0].changed == 0
    assert changes[-1].changed == changes[-1].pairs
    assert best_for_reading(changes) is None


@pytest.mark.parametrize(
    ("right", "wrong", "error", "is_gain"),
    [(40, 20, 8, True), (40, 33, 8, False), (5, 0, 2, False), (20, 40, 8, False)],
)
def test_a_gain_is_beyond_chance(right, wrong, error, is_gain):
    weak = ChangedPredicates(0, 100, 80, right, wrong, error)
    level, harmful = ChangedPredicates(0.1, 100, 90, 41, 40, 9), ChangedPredicates(1, 100, 95, 40, 50, 9)
    assert best_for_reading([weak, level, harmful]) == (level if is_gain else None)
