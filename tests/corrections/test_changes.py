import numpy as np
import pytest

from sbg.corrections import Reweight, fitting_splits
from sbg.corrections.changes import ChangedPredicates, best_for_reading, count_changes
from sbg.corrections.graph_rules import GraphRules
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
                coarse = int(given.probabilities[row].argmax())
                allowed = [coarse, *generator.graph_rules.finer[coarse]]
                before, after = coarse + 1, max(allowed, key=lambda column: scores[row, column]) + 1
                pairs, changed = pairs + 1, changed + (before != after)
                right += before != after == part.pair_labels[row]
                wrong += after != before == part.pair_labels[row]
        assert changes[1:] == (pairs, changed, right, wrong)
    assert best_for_reading(generator.changes)
    generator.save(tmp_path / "g.safetensors")
    loaded = load_generator(tmp_path / "g.safetensors")
    assert (loaded.changes, loaded.graph_rules) == (generator.changes, generator.graph_rules)


def test_weights_that_know_nothing_of_a_pair_are_no_gain(toy_cache):
    """The toy model's probabilities are the frequencies, so a lifted rare predicate wins on every pair."""
    train, val = fitting_splits(toy_cache)
    reweight = Reweight().fit_on(train, val)
    reweight.counts = reweight.counts * reweight.counts.new_tensor([100, 100, 100, 1, 1])
    changes = count_changes(reweight, val, GraphRules.from_counts(reweight.counts.numpy()))
    assert changes[0].changed == 0
    assert changes[-1].changed == changes[-1].pairs
    assert best_for_reading(changes) is None


@pytest.mark.parametrize(
    ("right", "wrong", "are_finer", "is_chosen"),
    [
        (40, 79, True, True),
        (40, 80, True, False),
        (40, 39, False, True),
        (40, 40, False, False),
        (5, 0, True, False),
    ],
)
def test_the_strength_is_the_greatest_with_enough_right_changes(right, wrong, are_finer, is_chosen):
    weak, middle = (ChangedPredicates(strength, 500, 150, right, wrong) for strength in (0, 0.1))
    harmful = ChangedPredicates(1, 500, 300, 40, 200)
    assert best_for_reading([weak, middle, harmful], are_finer) == (middle if is_chosen else None)
