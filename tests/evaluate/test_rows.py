"""A row is one method with one set of settings, scored on its own."""

import numpy as np
import pandas as pd
import pytest
import torch

from sbg import Cache, Correction, UserError
from sbg.corrections import LogitAdjust, Reweight, Uncorrected
from sbg.evaluate import evaluate, score_parts
from sbg.train_bgan import BalancedGenerator, load_generators, train_bgan
from support.outputs import (
    BASELINE_ROWS,
    Sharpened,
    draw_image,
    keep_best,
    make_header,
    write_cache,
    write_split,
)
from support.toy_outputs import folder_contents

HEADER = make_header()
SGDET = make_header("sgdet")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write_cache(tmp_path_factory.mktemp("rows") / "cache.zarr", HEADER, count=15)


def test_only_equal_settings_are_averaged_as_seeds(tmp_path):
    cache = write_cache(tmp_path / "cache.zarr", HEADER, count=15)
    for seed, iterations in enumerate([2, 1, 2]):
        train_bgan(cache, seed=seed, iterations=iterations)
    generators = load_generators(cache)
    results = evaluate(cache, generators, out=tmp_path / "results", strengths=[2])
    assert list(results.summary().set_index("method")["seeds"].items())[len(BASELINE_ROWS) :] == [
        ("sbg-balanced (iterations=2)", 2),
        ("sbg-balanced (iterations=1)", 1),
        ("sbg-balanced (iterations=2)@2", 2),
        ("sbg-balanced (iterations=1)@2", 1),
    ]
    moved = evaluate(cache, [generators[0], generators[2].with_strength(3.0)])
    assert list(moved.methods)[len(BASELINE_ROWS) :] == [
        "sbg-balanced (strength=1.0)",
        "sbg-balanced (strength=3.0)",
    ]


class Vandal(Sharpened):
    def score(self, pairs):
        scores = super().score(pairs)
        pairs.logits.numpy()[:] = 0
        pairs.layout.labels.zero_()
        pairs.memo["spoilt"] = True
        return scores


class Witness(Sharpened):
    def score(self, pairs):
        assert pairs.layout.labels.all()
        assert not pairs.memo
        return super().score(pairs)


def test_no_correction_changes_what_another_sees(cache):
    others = [Witness(HEADER), Uncorrected(), LogitAdjust(HEADER, cache.predicate_counts(), 1, "zero")]
    alone = score_parts(HEADER, cache.parts("test"), others)
    after = score_parts(HEADER, cache.parts("test"), [Vandal(HEADER, "vandal"), *others])[1:]
    assert list(map(dict, after)) == list(map(dict, alone))


class Remembering(Correction):
    def __init__(self, power):
        self.power = power

    def score(self, pairs):
        return pairs.memo.setdefault("scores", pairs.probabilities * torch.arange(1, 13) ** self.power)


def test_two_instances_of_a_class_share_no_memo(cache):
    together = score_parts(HEADER, cache.parts("test"), [Remembering(0), Remembering(3)])[1]
    assert dict(together) == dict(score_parts(HEADER, cache.parts("test"), [Remembering(3)])[0])


def test_the_seed_reaches_a_score_that_draws_random_numbers(cache):
    class Drawing(Correction):
        def __init__(self, seed):
            self.seed = seed

        def score(self, pairs):
            return pairs.probabilities * torch.rand_like(pairs.probabilities) * np.random.rand(12)

    first, again, other = (
        evaluate(cache, [Drawing(seed)]).scores[-1].ranks["ng"].tolist() for seed in (0, 0, 1)
    )
    assert first == again != other


def test_a_users_class_is_scored_only_at_the_strengths_that_are_named(cache, tmp_path):
    tried = set()

    class Mix(Correction):
        strength, tuning_strengths = 0.5, np.linspace(0, 1, 3)

        def score(self, pairs):
            tried.add(self.strength)
            return pairs.probabilities * torch.arange(1, 13) ** (self.strength / 4)

    results = evaluate(cache, [Mix()], out=tmp_path, strengths=[0.25])
    assert tried == {0, 0.25, 0.5, 1}
    assert any("the largest of its `tuning_strengths`" in note for note in results.notes)


@pytest.mark.parametrize(("tuning", "strengths"), [((), [0]), ((0, 1, 2), [])])
def test_a_strength_that_only_the_fit_reads_is_refused(cache, tuning, strengths):
    class Early(Correction):
        strength, tuning_strengths = 1.0, tuning

        def fit(self, train, val):
            self.weights = (train.counts + 1.0) ** -self.strength

        def score(self, pairs):
            return pairs.probabilities * self.weights

    with pytest.raises(UserError, match=r"read `self\.strength` in `score`"):
        evaluate(cache, [Early()], strengths=strengths)


@pytest.mark.parametrize("name", ["none", "reweight", "Reweight ", "dlfe", "sbg-balanced", "sbg-paper@2"])
def test_a_built_in_name_is_not_taken(tmp_path, name):
    cache = write_cache(tmp_path / "cache.zarr", HEADER, ["test"], count=5)
    with pytest.raises(UserError, match="like a built-in method"):
        evaluate(cache, [Sharpened(HEADER, name)])


class Reversed(Reweight):
    def score(self, pairs):
        return super().score(pairs).flip(1)


def test_an_overridden_score_is_called_and_inherits_neither_name_nor_proof(cache, tmp_path):
    own = Reversed(HEADER, cache.predicate_counts())
    with pytest.raises(UserError, match="like a built-in method"):
        evaluate(cache, [own])
    own.method = "reversed"
    summary = evaluate(cache, [own]).summary().set_index("method")
    assert summary.loc["reversed", "R@50"] < summary.loc["reweight", "R@50"] - 20

    pruned = write_split(tmp_path / "pruned.zarr", SGDET, "test", detections(0, 70))
    plain, flipped = (kind(SGDET, torch.ones(12)) for kind in (Reweight, Reversed))
    proofs = [each.is_exact("R", 20) for each in score_parts(SGDET, pruned.parts("test"), [plain, flipped])]
    assert proofs == [True, False]


def detections(first_id, kept):
    return [
        keep_best(SGDET, draw_image(SGDET, first_id + index, 6, detections=15), kept) for index in range(6)
    ]


@pytest.mark.parametrize(
    ("pruned", "unproven"),
    [
        (None, []),
        ("val", ["logit-adjust", "logit-adjust@1", "dlfe@val", "reweight@val", "sbg-balanced"]),
        ("train", ["dlfe", "dlfe@val", "sbg-balanced"]),
    ],
)
def test_what_was_fitted_on_a_pruned_split_is_not_proven(tmp_path, pruned, unproven):
    for first_id, split in enumerate(["train", "val", "test"]):
        write_split(tmp_path / "c", SGDET, split, detections(100 * first_id, 10 if split == pruned else 999))
    summary = evaluate(tmp_path / "c", [train_bgan(tmp_path / "c", iterations=1)]).summary()
    assert summary["method"][summary["approximate"]].tolist() == unproven


def test_a_failure_while_writing_leaves_the_earlier_results_whole(cache, tmp_path, monkeypatch):
    evaluate(cache, out=tmp_path, report=False)
    before = folder_contents(tmp_path)

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", full_disk)
    with pytest.raises(UserError, match="No space left"):
        evaluate(cache, [Sharpened(HEADER)], out=tmp_path)
    assert folder_contents(tmp_path) == before


def test_a_joined_table_does_not_outlive_the_results_beside_it(cache, tmp_path, sbg):
    for folder in ("a", "b"):
        evaluate(cache, out=tmp_path / folder, report=False)
        sbg("table", tmp_path / "a", "--out", tmp_path / folder)
    for folder in ("a", "b"):
        evaluate(cache, out=tmp_path / folder, report=False)
    assert [path.parent.name for path in tmp_path.glob("*/table.tex")] == ["b"]


def test_different_test_sets_never_share_a_row(tmp_path, sbg):
    for folder, task, keys in [
        ("a", "predcls", [3, 4, 5]),
        ("b", "sgcls", [5, 3, 4]),
        ("c", "sgdet", [3, 4, 6]),
    ]:
        header = make_header(task)
        write_split(tmp_path / f"{folder}.zarr", header, "test", [draw_image(header, key, 6) for key in keys])
        evaluate(Cache(tmp_path / f"{folder}.zarr"), out=tmp_path / folder, report=False)
    sbg("table", tmp_path / "a", tmp_path / "b", "--out", tmp_path)
    assert "test_set" not in pd.read_csv(tmp_path / "table.csv")
    sbg("table", *(tmp_path / folder for folder in "abc"), "--out", tmp_path)
    table = pd.read_csv(tmp_path / "table.csv")
    assert table[["predcls R@50", "sgcls R@50", "sgdet R@50"]].notna().to_numpy().tolist() == [
        [1, 1, 0],
        [0, 0, 1],
    ]
    for name in ("table.csv", "table.md", "table.tex"):
        assert "set 2 (" in (tmp_path / name).read_text()


def test_seeds_share_a_row_whatever_their_fits_choose(cache):
    class Tuned(Correction):
        strength = 1.0

        def fit(self, train, val):
            self.strength = self.settings["chosen"] = 0.5 * self.seed

        def score(self, pairs):
            return pairs.probabilities

    seeds = [Tuned() for _ in range(3)]
    for seed, correction in enumerate(seeds):
        correction.seed = seed
    assert len(evaluate(cache, seeds).methods["Tuned"].seeds) == 3


def test_a_seed_that_fell_back_to_none_stays_in_the_mean(tmp_path, monkeypatch):
    cache = write_cache(tmp_path / "cache.zarr", HEADER, count=15)
    monkeypatch.setattr(
        BalancedGenerator, "_fall_back_if_worse", lambda self, _: setattr(self, "strength", float(self.seed))
    )
    trained = [train_bgan(cache, seed=seed, iterations=1) for seed in (0, 1)]
    for generators in (trained, load_generators(cache), [trained[0], load_generators(cache)[1]]):
        assert [generator.strength for generator in generators] == [0, 1]
        methods = evaluate(cache, generators, strengths=[0, 2]).methods
        assert [len(methods[f"sbg-balanced{at}"].seeds) for at in ("", "@0", "@2")] == [2, 2, 2]
