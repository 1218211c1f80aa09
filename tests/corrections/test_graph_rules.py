import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbg import Cache, CacheWriter
from sbg.corrections.graph_rules import GraphRules

CLASSES = ["person", "horse", "cup", "table", "hat"]
PREDICATES = ["on", "near", "riding", "wearing", "never seen"]
ON, NEAR, RIDING, WEARING, NEVER_SEEN = range(5)


def scene(number):
    """Two cups stand on a table, and a person in a hat is on a horse. Every third annotator says "riding"."""
    corners = 50.0 * np.arange(6)[:, None] + [number, 0]
    person, horse, cup, other_cup, table, hat = range(6)
    relations = [
        (person, horse, ON if number % 3 else RIDING),
        (cup, table, ON),
        (other_cup, table, ON),
        (cup, other_cup, NEAR),
        (table, other_cup, NEAR),
        (person, hat, WEARING),
    ]
    return {
        "image_id": str(number),
        "size": (500, 500),
        "gt_boxes": np.hstack([corners, corners + 40]),
        "gt_labels": [1, 2, 3, 3, 4, 5],
        "gt_relations": np.array(relations) + np.array([0, 0, 1]),
        "pairs": [[person, horse]],
        "logits": np.zeros((1, 6)),
    }


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    location = tmp_path_factory.mktemp("rules") / "cache.zarr"
    with CacheWriter(
        location, split="train", task="predcls", classes=CLASSES, predicates=PREDICATES
    ) as writer:
        for number in range(60):
            writer.add(**scene(number))
    return GraphRules.learn(Cache(location))


def probabilities(*columns):
    return np.eye(5, dtype=np.float32)[list(columns)]


def test_a_finer_predicate_is_a_rarer_one_of_the_same_class_pairs(rules):
    assert rules.finer == [[RIDING], [], [], [], []]


def test_the_annotations_say_which_predicates_have_one_subject(rules):
    # Of 60 tables and 40 horses with "on", the tables have two subjects. One in ten is assumed beforehand.
    assert rules.several_subjects[ON] == pytest.approx(61 / 110, abs=1e-4)
    assert rules.several_subjects[RIDING] == pytest.approx(1 / 30, abs=1e-4)
    assert rules.several_subjects[NEVER_SEEN] == 0.1
    assert rules.several_objects[WEARING] == pytest.approx(1 / 70, abs=1e-4)


@given(st.integers(0, 2**32 - 1))
def test_a_correction_only_ever_refines(rules, seed):
    uncorrected, corrected = np.random.default_rng(seed).random((2, 50, 5))
    before = uncorrected.argmax(axis=1)
    is_refined = (before == ON) & (corrected[:, RIDING] > corrected[:, ON])
    assert rules.refined(uncorrected, corrected).tolist() == np.where(is_refined, RIDING, before).tolist()


def test_without_annotations_a_rarer_predicate_counts_as_finer():
    assert GraphRules.from_counts(np.array([9, 3, 0, 5])).finer == [[1, 3], [], [], [1]]


def test_two_riders_compete_for_a_horse_and_two_cups_share_a_table(rules):
    pairs, scores = np.array([[0, 2], [1, 2]]), np.array([0.1, 0.3], np.float32)
    assert rules.competition(pairs, probabilities(ON, ON), scores).tolist() == [1, 1]
    assert rules.competition(pairs, probabilities(NEAR, RIDING), scores).tolist() == [1, 1]
    for columns in ((RIDING, RIDING), (ON, RIDING)):
        factors = rules.competition(pairs, probabilities(*columns), scores)
        assert factors == pytest.approx([rules.several_subjects[RIDING], 1])


def test_each_of_four_close_riders_keeps_the_own_horse(rules):
    pairs = np.array([(rider, horse) for rider in range(4) for horse in range(4, 8)])
    is_own = pairs[:, 1] == pairs[:, 0] + 4
    scores = np.where(is_own, 0.2, 0.18).astype(np.float32)
    factors = rules.competition(pairs, probabilities(*[RIDING] * 16), scores)
    assert factors[is_own].tolist() == [1] * 4
    assert factors[~is_own].max() < 0.1


def test_one_person_rides_one_horse(rules):
    pairs, scores = np.array([[0, 1], [0, 2]]), np.array([0.3, 0.1], np.float32)
    factors = rules.competition(pairs, probabilities(RIDING, RIDING), scores)
    assert factors == pytest.approx([1, rules.several_objects[RIDING]])
