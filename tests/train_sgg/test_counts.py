import numpy as np
import pytest
import torch

from sbg.core.errors import UserError
from sbg.datasets import Scene
from sbg.models.layers import FrequencyTerm
from sbg.train_sgg import train_sgg
from sbg.train_sgg.counts import Counts

# Boxes 0 and 1 overlap, and box 2 lies apart.
SCENE = Scene(
    image_id="1",
    file_name="1.png",
    width=100,
    height=100,
    boxes=np.float32([[0, 0, 20, 20], [10, 10, 30, 30], [60, 60, 90, 90]]),
    labels=np.array([1, 2, 2]),
    relations=np.array([[0, 1, 1], [0, 1, 1], [0, 1, 2], [0, 2, 3]]),
)


def looked_up(counts, num_classes, class_pairs):
    term = FrequencyTerm(len(counts.keys), num_classes, counts.num_predicates)
    term.load_state_dict({"keys": torch.from_numpy(counts.keys), "rows": counts.frequency_rows()})
    return term(torch.tensor(class_pairs)).detach()


@pytest.mark.parametrize("num_classes", [3, 70_001])
def test_the_reference_table_counts_overlapping_boxes_whether_dense_or_sparse(num_classes):
    counts = Counts.of([SCENE], num_classes, 4, as_reference=True)
    frequencies = torch.tensor([[2 / 5, 2 / 5, 1 / 5, 0], [1, 0, 0, 0], [1, 0, 0, 0]])
    torch.testing.assert_close(
        looked_up(counts, num_classes, [[1, 2], [2, 1], [2, 2]]), (frequencies + 0.001).log()
    )
    assert len(counts.keys) < 10


def test_the_smoothed_table_counts_every_relation_and_falls_back_on_the_overall_shares():
    seen, unseen = looked_up(Counts.of([SCENE], 3, 4, as_reference=False), 3, [[1, 2], [1, 1]]).exp()
    torch.testing.assert_close(unseen, torch.tensor([5, 3, 2, 2]) / 12)
    torch.testing.assert_close(seen, (torch.tensor([0, 2, 1, 1]) + 20 * unseen) / 24)


def test_the_resistance_bias_is_the_count_bias():
    bias = Counts.of([SCENE], 3, 4, as_reference=True).resistance_bias()
    torch.testing.assert_close(bias, -torch.tensor([1 / 3, 2 / 3 + 0.001, 1 / 3 + 0.001, 0.001]).log())


def test_a_table_over_the_limit_is_left_out_unless_it_was_asked_for(settings, monkeypatch):
    monkeypatch.setattr("sbg.train_sgg.build.MAX_FREQUENCY_ENTRIES", 10)
    monkeypatch.setattr(
        "sbg.train_sgg.build.preset_entries", lambda *_: {"feature_width": 8, "hidden_width": 8}
    )
    with pytest.raises(UserError, match="over the limit"):
        train_sgg(settings.override("model", name="frequency"))
    assert train_sgg(settings.override("model", preset="paper")).frequency_table() is None


def test_the_frequency_baseline_says_the_commonest_predicate_of_a_class_pair(settings):
    model = train_sgg(settings.override("model", name="frequency").override("detector", kind="none"))
    labels = torch.tensor([model.classes.index(name) for name in ("bird", "tree", "car", "road")])
    objects = model.find_objects(model.detector.prepare(None, (9, 9)), [], torch.ones(4, 4), labels)
    logits, _ = model.score_pairs(objects, torch.tensor([[0, 1], [2, 3]]))
    assert [model.predicates[best + 1] for best in logits[:, 1:].argmax(dim=1)] == ["above", "on"]
