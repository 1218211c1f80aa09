import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sbg.train_bgan.bgan import global_bias, true_bias


@given(
    seed=st.integers(0, 10_000),
    columns=st.integers(1, 60),
    scale=st.sampled_from([0.0, 1e-3, 1.0, 30.0, 2000.0, 1e7]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    is_tied=st.booleans(),
)
def test_a_constructed_bias_makes_the_true_class_win_and_moves_nothing_else(
    seed, columns, scale, dtype, is_tied
):
    chance = torch.Generator().manual_seed(seed)
    logits, prior = torch.randn(2, 200, columns, generator=chance)
    logits, prior = (logits.round(), prior.round()) if is_tied else (logits, prior)
    logits, prior = (scale * logits).to(dtype), (scale * prior).to(dtype)
    labels = torch.randint(columns, (200,), generator=chance)
    bias = true_bias(logits, prior, labels, 1e-4)
    is_true = torch.arange(columns) == labels[:, None]
    corrected = logits + bias
    assert ((corrected < corrected[is_true][:, None]) | is_true).all()
    assert torch.equal(bias[~is_true], prior[~is_true])


def test_the_true_class_rises_by_the_gap_plus_the_margin_only_where_it_loses():
    logits = torch.tensor([[1.0, 5.0, 4.0], [9.0, 5.0, 4.0]], dtype=torch.float64)
    bias = true_bias(logits, torch.ones_like(logits), torch.tensor([0, 0]), 1e-4)
    assert bias.flatten().tolist() == pytest.approx([5.0001, 1, 1, 1, 1, 1], abs=1e-9)


def test_global_bias_leaves_an_unseen_predicate_level_with_the_background():
    expected = [math.log(3), -math.log(0.751), -math.log(0.251), math.log(3)]
    assert global_bias(torch.tensor([30, 10, 0])).tolist() == pytest.approx(expected)
