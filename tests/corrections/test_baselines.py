import numpy as np
import pytest
import torch

from sbg.corrections import Dlfe, LogitAdjust, Reweight, Uncorrected
from sbg.pairs import Pairs
from support.outputs import make_header

HEADER = make_header(predicates=3)
COUNTS = [30, 10, 0]
PAIR = Pairs(torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log())


@pytest.mark.parametrize(
    ("correction", "expected"),
    [
        (Uncorrected(), [0.3, 0.2, 0.1]),
        (Reweight(HEADER, COUNTS), [0.3 * (1 + 4 / 9), 0.2 * (1 + 4 / 3), 0.1]),
        (Reweight(HEADER, COUNTS, strength=0), [0.3, 0.2, 0.1]),
        (Dlfe(HEADER, [0.5, 0.1, 1]), [0.3 / 0.50001, 0.2 / 0.10001, 0.1 / 1.00001]),
        (LogitAdjust(HEADER, COUNTS, 1, "zero"), np.array([0.4, 0.8, 0.1]) / 1.7),
        (LogitAdjust(HEADER, COUNTS, 1, "uniform"), np.array([0.4 / 3, 0.8 / 3, 0.1]) / 0.9),
        (LogitAdjust(HEADER, [5, 5, 5], 1, "uniform"), [0.3, 0.2, 0.1]),
    ],
)
def test_worked_examples_leave_the_untrained_predicate_alone(correction, expected):
    assert correction.score(PAIR)[0].tolist() == pytest.approx(expected, rel=1e-6)


def test_sigmoid_scores_without_a_background():
    header = make_header(predicates=3, score_kind="sigmoid", has_background=False)
    pair = Pairs(torch.zeros(1, 3), score_kind="sigmoid", has_background=False)
    assert Uncorrected().score(pair).tolist() == [[0.5, 0.5, 0.5]]
    assert LogitAdjust(header, COUNTS, 1, "zero").score(pair)[0].tolist() == pytest.approx([4 / 7, 0.8, 0.5])


@pytest.mark.parametrize("score_kind", ["softmax", "sigmoid"])
@pytest.mark.parametrize("has_background", [True, False])
@pytest.mark.parametrize("background", ["uniform", "zero"])
def test_no_adjusted_score_is_above_its_upper_bound(score_kind, has_background, background):
    header = make_header(predicates=3, score_kind=score_kind, has_background=has_background)
    logits = 5 * torch.randn(2000, header.logit_width, generator=torch.Generator().manual_seed(0))
    pairs = Pairs(logits, score_kind=score_kind, has_background=has_background)
    correction = LogitAdjust(header, COUNTS, 1.5, background)
    assert (correction.score(pairs) <= Uncorrected().score(pairs) * correction.upper_bounds * 1.00001).all()
