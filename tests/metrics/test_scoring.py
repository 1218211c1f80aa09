import numpy as np
import pytest
import torch

from sbg.cache_schema import Part
from sbg.core.errors import UserError
from sbg.corrections import Dlfe, LogitAdjust, Reweight, Uncorrected
from sbg.evaluate import score_parts
from sbg.metrics import scoring
from sbg.metrics.ranking import Ranker
from sbg.pairs import Pairs
from support.outputs import (
    Sharpened,
    as_records,
    draw_image,
    draw_images,
    keep_best,
    make_header,
    probabilities,
)
from support.plain_loop import plain_metrics

SEEN = np.argwhere(np.random.default_rng(0).random((4, 4, 12)) < 0.5) + 1
COUNTS = np.array([500, 200, 90, 40, 30, 20, 10, 5, 3, 2, 1, 0])
TASKS = ["predcls", "sgcls", "sgdet"]


class Verbatim(Sharpened):
    """Takes the logits for scores, so that a test decides every tie."""

    def score(self, pairs):
        return pairs.logits[:, 1:]


def assert_equals_plain_loop(header, images, correction):
    records = as_records(header, images)
    parts = [Part.join(records[:7]), Part.join(records[7:])]
    (scores,) = score_parts(header, parts, [correction], seen_triplets=SEEN, device=torch.device("cpu"))
    kind = header.model_dump(include={"score_kind", "has_background"})
    scored = [
        (each, correction.score(Pairs(torch.from_numpy(each.logits), **kind)).numpy()) for each in records
    ]
    expected = plain_metrics(header, scored, SEEN)
    assert 0 < expected["R", 20] < 100
    assert dict(scores) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("first_id", [0, 100, 200])
def test_equals_the_plain_loop(task, first_id):
    header = make_header(task)
    correction = [Uncorrected(), Reweight(header, COUNTS), Sharpened(header)][first_id // 100]
    assert_equals_plain_loop(header, draw_images(header, 30, first_id), correction)


@pytest.mark.parametrize("task", TASKS)
def test_ties_go_to_the_earlier_pair_then_the_lower_predicate(task):
    header = make_header(task)
    rng = np.random.default_rng(1)
    images = draw_images(header, 30)
    for image in images:
        image["pairs"] = rng.permutation(image["pairs"])
        image["logits"] = rng.choice([0, 0.5, 1], image["logits"].shape, p=[0.8, 0.15, 0.05])
    assert_equals_plain_loop(header, images, Verbatim(header))


@pytest.mark.parametrize("score_kind", ["softmax", "sigmoid"])
@pytest.mark.parametrize("has_background", [True, False])
def test_one_stage_outputs_with_their_own_boxes_for_each_triplet(score_kind, has_background):
    header = make_header("sgdet", score_kind=score_kind, has_background=has_background)
    images = draw_images(header, 30)
    for image in images:
        pair_indices = image["pairs"][::2].ravel()
        image |= {name: image[name][pair_indices] for name in ("boxes", "labels", "scores")}
        image |= {"pairs": np.arange(len(pair_indices)).reshape(-1, 2), "logits": image["logits"][::2]}
    assert_equals_plain_loop(header, images, Uncorrected())


def test_accuracy_follows_object_sources_when_objects_are_reordered_or_missing():
    header = make_header("sgcls")
    images = draw_images(header, 30)
    for image in images:
        sources = np.arange(len(image["gt_boxes"]))[:0:-1]
        kept = (image["pairs"] > 0).all(axis=1)
        image |= {"boxes": image["gt_boxes"][sources], "object_sources": sources}
        image |= {name: image[name][sources] for name in ("labels", "scores")}
        image |= {"pairs": len(sources) - image["pairs"][kept], "logits": image["logits"][kept]}
    assert_equals_plain_loop(header, images, Uncorrected())


@pytest.mark.parametrize("task", TASKS)
def test_any_k_equals_the_plain_loop(task):
    header, ks = make_header(task), (7, 255, 256, 1000)
    records = as_records(header, [draw_image(header, index, boxes=6 * index, skill=0) for index in range(5)])
    jobs = [(Uncorrected(), scoring.allowed_rankings(header, "all"))]
    (scores,) = scoring.score_rankings(header, [Part.join(records)], jobs, SEEN, depth=max(ks))
    expected = plain_metrics(header, [(each, probabilities(header, each)) for each in records], SEEN, ks)
    assert expected["ng-R", 100] < expected["ng-R", 1000] < 100
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-9)


def test_no_weight_for_each_predicate_moves_imr():
    header = make_header("sgcls")
    part = Part.join(as_records(header, draw_images(header, 30, skill=1)))
    rows = [Uncorrected(), Reweight(header, COUNTS), Dlfe(header, (COUNTS + 5) / 1000)]
    plain, *weighted = score_parts(header, [part], rows, seen_triplets=SEEN)
    for scores in weighted:
        assert scores["mR", 50] != plain["mR", 50]
        assert [scores["IMR", 10], scores["wIMR", 10]] == [plain["IMR", 10], plain["wIMR", 10]]


def test_batches_and_parts_do_not_change_a_rank(monkeypatch):
    header = make_header("sgcls")
    records = as_records(header, draw_images(header, 30))
    (whole,) = score_parts(header, [Part.join(records)], [Uncorrected()])
    (apart,) = score_parts(header, (Part.join([each]) for each in records), [Uncorrected()])
    monkeypatch.setattr(scoring, "_BATCH_SCORES", {"cpu": 3000})
    monkeypatch.setattr("sbg.metrics.ranking._COMPARED_SCORES", 300)
    (batched,) = score_parts(header, [Part.join(records)], [Uncorrected()])
    for ranking, ranks in whole.ranks.items():
        assert ranks.tolist() == apart.ranks[ranking].tolist() == batched.ranks[ranking].tolist()


def test_ranking_stays_on_its_device():
    """Meta tensors stand in for a GPU's: they have no values to read and do not mix with the CPU's."""
    header, device = make_header("sgcls"), torch.device("meta")
    part = Part.join(as_records(header, draw_images(header, 5)))
    ranker, pairs = Ranker(part, device), Pairs.from_part(part, header, device)
    for correction in (Reweight(header, COUNTS), LogitAdjust(header, COUNTS, 1, "zero")):
        scores = correction.score(pairs)
        best = ranker.best_pairs(scores.amax(dim=1))
        outputs = [*ranker.constrained(scores, *best), *ranker.unconstrained(scores, *best)]
        outputs += [*ranker.pairs_alone(scores, *best), *ranker.independent(scores)]
        assert {each.device for each in (*outputs, *ranker.within_pairs(scores))} == {device}


def test_an_image_without_detections_scores_zero_and_counts():
    header = make_header("sgdet")
    found = draw_image(header, 3, boxes=6, detections=12)
    nothing = found | {"boxes": [], "labels": [], "scores": [], "pairs": [], "logits": []}
    alone, both, empty = (
        score_parts(header, [Part.join(as_records(header, images))], [Uncorrected()])[0]["R", 100]
        for images in ([found], [found, nothing], [nothing])
    )
    assert alone > 0
    assert (both, empty) == (pytest.approx(alone / 2), 0)


@pytest.mark.parametrize(
    ("task", "options", "names"),
    [
        ("predcls", {"quick": True}, {"R", "mR", "A", "F"}),
        ("sgdet", {}, {"R", "mR", "A", "F", "ng-R", "ng-mR", "pair-R", "IMR"}),
        ("sgcls", {"coverage": "annotated", "quick": True}, {"Acc", "mAcc", "F-Acc"}),
        (
            "sgcls",
            {"coverage": "sampled"},
            {"Acc", "mAcc", "F-Acc", "triplet-Acc", "triplet-mAcc", "triplet-F-Acc"},
        ),
    ],
)
def test_only_meaningful_metrics_are_offered(task, options, names):
    header = make_header(task)
    part = Part.join(as_records(header, draw_images(header, 5)))
    (scores,) = score_parts(header, [part], [Uncorrected()], **options)
    assert {name for name, _ in dict(scores)} == names


def test_sampled_sgdet_pairs_are_refused():
    with pytest.raises(UserError, match="chosen with the ground truth"):
        score_parts(make_header("sgdet"), [], [], coverage="sampled")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.log, "image 1: a score is negative"),
        (lambda scores: scores * torch.nan, "not finite"),
        (lambda scores: scores / 0, "not finite"),
        (lambda scores: scores[:, 1:], "shape"),
    ],
)
def test_a_correction_that_returns_no_scores_is_refused(spoil, message):
    header = make_header()

    class Spoilt(Sharpened):
        def score(self, pairs):
            return spoil(pairs.probabilities)

    correction = Spoilt(header)
    with pytest.raises(UserError, match=message):
        score_parts(header, [Part.join(as_records(header, draw_images(header, 3)))], [correction])


def test_a_vocabulary_of_70000_classes_and_1807_predicates():
    header = make_header("sgcls", classes=70_000, predicates=1807)
    records = as_records(header, [draw_image(header, index, boxes=5, skill=12) for index in range(8)])
    first = records[0].gt_relations[0]
    seen = np.array([[*records[0].gt_labels[first[:2]], first[2]], [70_000, 70_000, 1807]], dtype=np.int32)
    (scores,) = score_parts(header, [Part.join(records)], [Uncorrected()], seen_triplets=seen)
    expected = plain_metrics(header, [(each, probabilities(header, each)) for each in records], seen)
    assert dict(scores) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("score_kind", ["softmax", "sigmoid"])
@pytest.mark.parametrize("count", [30, 120, 400])
def test_what_is_proven_of_dropped_pairs_is_true(score_kind, count):
    header = make_header("sgdet", score_kind=score_kind)
    images = [draw_image(header, index, boxes=8, detections=22) for index in range(12)]
    corrections = [
        Uncorrected(),
        Reweight(header, COUNTS),
        Dlfe(header, (COUNTS + 5) / 1000),
        LogitAdjust(header, COUNTS, 0.3, "uniform"),
        LogitAdjust(header, COUNTS, 0.3, "zero"),
        Sharpened(header),
    ]
    pruned = [keep_best(header, image, count) for image in images]
    whole, kept = (
        score_parts(header, [Part.join(as_records(header, each))], corrections) for each in (images, pruned)
    )
    for full, partial in zip(whole, kept, strict=True):
        assert full.exact_k is None
        for ranking, depth in partial.exact_k.items():
            assert (
                full.ranks[ranking].clip(max=depth).tolist()
                == partial.ranks[ranking].clip(max=depth).tolist()
            )
    assert [kept[0].is_exact("R", k) for k in (20, 100)] == [True, count > 100]
    assert not kept[-1].is_exact("R", 20)
    assert count < 400 or kept[1].is_exact("R", 10)
