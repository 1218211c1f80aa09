import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from PIL import Image

from sbg.core.tags import place_tags
from sbg.predict import SceneGraph, draw_graph, draw_pair
from sbg.predict.canvas import CHANGED
from sbg.predict.drawing import objects_to_draw, relations_to_draw

BEFORE = np.array([[0.6, 0.3], [0.01, 0.02], [0.5, 0.1]], np.float32)
GRAPH = SceneGraph(
    classes=("__background__", "car", "road"),
    predicates=("__background__", "on", "parked on"),
    boxes=np.array([[10, 10, 40, 30], [0, 28, 99, 59], [60, 10, 90, 30]], np.float32),
    labels=np.array([1, 2, 1]),
    object_scores=np.ones(3, np.float32),
    pairs=np.array([[0, 1], [1, 0], [2, 1]]),
    uncorrected=BEFORE,
    corrected=BEFORE * [1, 3],
    model="transformer",
    method="sbg-balanced",
)


def drawn(graph, path, size=(100, 60)):
    draw_graph(Image.new("RGB", size, "white"), graph, path)
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def has_orange(pixels):
    return (pixels == np.round(255 * np.array(to_rgb(CHANGED)))).all(axis=2).any()


@pytest.mark.parametrize(("scores", "caption"), [([1, 1, 1], "car #0"), ([1, 0.9, 0.8], "car #0  1.00")])
def test_the_scores_of_given_boxes_are_left_out(tmp_path, scores, caption):
    graph = replace(GRAPH, object_scores=np.array(scores, np.float32))
    draw_graph(Image.new("RGB", (100, 60)), graph, tmp_path / "a.svg")
    texts = re.findall("<!-- (.*) -->", (tmp_path / "a.svg").read_text())
    assert max((text for text in texts if text.startswith("car #0")), key=len) == caption


def test_only_changed_predicates_are_marked(tmp_path):
    assert has_orange(drawn(GRAPH, tmp_path / "a.png"))
    assert not has_orange(drawn(replace(GRAPH, corrected=BEFORE), tmp_path / "b.png"))


def test_pairs_that_the_model_takes_for_unrelated_are_not_drawn():
    assert [
        (each.subject, each.uncorrected_predicate, each.predicate) for each in relations_to_draw(GRAPH)
    ] == [
        (0, 1, 2),
        (2, 1, 1),
    ]


def test_the_least_score_is_the_users_or_follows_the_best():
    assert [len(relations_to_draw(GRAPH, min_score=score)) for score in (0, 0.1, 0.5, 0.6)] == [2, 2, 1, 0]
    assert len(relations_to_draw(replace(GRAPH, corrected=BEFORE), min_score=0)) == 3
    assert GRAPH.default_min_score == pytest.approx(0.2 * 0.54)
    doubted = replace(GRAPH, object_scores=np.full(3, 0.1, np.float32))
    assert not relations_to_draw(doubted)
    assert doubted.headline(None) == "3 objects, and no relation is likely enough to draw"
    assert (
        doubted.headline(0.01)
        == "3 objects, and no relation reaches the score 0.01; the best score is 0.0054"
    )


def test_no_box_below_the_least_score_is_drawn(tmp_path):
    def shown(scores):
        graph = replace(GRAPH, object_scores=np.array(scores, np.float32))
        draw_graph(Image.new("RGB", (100, 60)), graph, tmp_path / "a.png", min_score=0.8)
        return (tmp_path / "a.png").read_bytes()

    assert shown([0.9, 0.7, 0.6]) == shown([0.9, 0.1, 0.2]) != shown([0.9, 0.85, 0.2])


def test_a_rare_predicates_weight_lifts_no_unrelated_pair():
    lifted = replace(GRAPH, corrected=BEFORE * [1, 1000] * [[1], [50], [1]])
    assert [(each.subject, each.object) for each in lifted.relations()] == [(0, 1), (2, 1), (1, 0)]
    assert lifted.relations()[-1].score <= BEFORE[1].sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [r"$\broken{$", "_汽车 سيارة 🚗", "long " * 200])
def test_names_stay_text(tmp_path, name):
    graph = replace(GRAPH, classes=("", name, "road"), predicates=("", "on", name), model=name)
    assert drawn(graph, tmp_path / "graph.png").shape[1] < 4000
    draw_pair(graph, (0, 1), tmp_path / "pair.png")
    with Image.open(tmp_path / "pair.png") as image:
        assert has_orange(np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("size", [(1, 1), (5000, 2), (2, 5000)])
def test_images_of_any_shape(tmp_path, size):
    assert max(drawn(GRAPH, tmp_path / "a.png", size).shape) < 2500


def test_a_large_sure_object_is_boxed_however_many_small_ones_there_are():
    spectators = [[4 * number, 0, 4 * number + 3, 5] for number in range(20)]
    crowd = replace(
        GRAPH,
        boxes=np.array([*spectators, [30, 10, 60, 58], [0, 10, 25, 58]], np.float32),
        labels=np.ones(22, int),
        object_scores=np.array([1] * 20 + [0.998, 0.3], np.float32),
    )
    rows = objects_to_draw(crowd, relations_to_draw(crowd), (100, 60))
    assert rows[0] == 20
    assert {0, 1, 2} <= set(rows)
    assert 21 not in rows
    assert len(rows) == 8


@given(st.integers(0, 2**32 - 1), st.integers(1, 30), st.sampled_from([1, 30, 400]))
def test_no_tag_hides_another(seed, count, side):
    rng = np.random.default_rng(seed)
    boxes = np.sort(rng.uniform(0, side, (count, 2, 2)), axis=1).reshape(count, 4)
    widths = rng.uniform(40, 120, count)
    tags = place_tags(boxes, widths.tolist(), side, 14)
    assert tags[:, 2] - tags[:, 0] == pytest.approx(widths)
    for first, second in combinations(tags, 2):
        assert (np.minimum(first[2:], second[2:]) <= np.maximum(first[:2], second[:2])).any()
