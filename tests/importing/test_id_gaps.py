"""A COCO-style dictionary whose ids have gaps, with a model that uses the ids or their ranks."""

import pytest

from sbg.core.errors import CacheError
from sbg.datasets import read_dictionary
from sbg.importing.id_gaps import in_model_order
from tests.datasets.writers import write_json


@pytest.fixture
def names(tmp_path):
    contents = {
        "categories": [{"id": key, "name": name} for key, name in {1: "a", 2: "b", 4: "d", 5: "e"}.items()],
        "rel_categories": [{"id": 1, "name": "on"}, {"id": 3, "name": "near"}],
    }
    path = write_json(tmp_path / "names.json", contents)
    by_rank = read_dictionary(path)
    return lambda labels, predicates: in_model_order(path, by_rank, labels, predicates, (1, 1))


def test_a_label_above_the_number_of_classes_shows_ids(names):
    classes, predicates = names({1, 4, 5}, 3)
    assert (classes[4:], predicates[3]) == (("d", "e"), "near")


def test_a_label_in_a_gap_shows_ranks(names):
    classes, predicates = names({1, 3, 4}, 2)
    assert (classes[3:], predicates[2]) == (("d", "e"), "near")


def test_labels_below_the_first_gap_need_no_decision(names):
    assert names({1, 2}, 2).classes[1:3] == ("a", "b")


def test_labels_that_fit_both_are_refused_without_annotations(names):
    with pytest.raises(CacheError, match="have gaps"):
        names({1, 2, 4}, 2)
