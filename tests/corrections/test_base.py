"""What a class gets by deriving from `sbg.Correction`."""

import random
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import sbg
from sbg import Cache, Pairs, UserError, fitting_splits
from sbg.corrections import Dlfe, LogitAdjust, Reweight, Uncorrected
from sbg.corrections.declared import describe
from sbg.evaluate import evaluate
from support.toy_outputs import toy_image, write_toy_cache


def some_pairs(cache):
    return Pairs.from_part(next(cache.parts("test")), cache.header, torch.device("cpu"))


class Plain(sbg.Correction):
    def score(self, pairs):
        return pairs.probabilities


class Noisy(sbg.Correction):
    scale = 0.5

    def build(self):
        self.layer = nn.Sequential(nn.Linear(6, 5), nn.Dropout())

    def fit(self, train, val):
        self.build()
        self.offsets, self.factors, self.power = torch.rand(5), np.random.rand(5), random.random()
        self.remarks.append("drawn")
        self.log(1, loss=torch.tensor(0.5))

    def score(self, pairs):
        return (self.layer(pairs.logits) + self.offsets).exp() ** self.power * torch.tensor(self.factors)


def test_fit_reads_train_and_val_again_and_never_test(toy_cache):
    class Reader(Plain):
        def fit(self, train, val):
            self.read = [torch.cat([pairs.logits for pairs, _ in split]) for split in (train, train, val)]
            self.labels = torch.cat([labels for _, labels in train])

    evaluate(toy_cache, [reader := Reader()])
    train, val = (next(toy_cache.parts(split)) for split in ("train", "val"))
    assert [each.tolist() for each in reader.read] == [each.logits.tolist() for each in (train, train, val)]
    assert reader.labels.tolist() == train.pair_labels.tolist()
    assert set(reader.lineage.inputs) == {"train split", "val split"}


def test_val_is_none_without_one(tmp_path):
    train, val = fitting_splits(str(write_toy_cache(tmp_path / "c", [("train", 4), ("test", 4)])))
    assert (train.name, val) == ("train", None)


def test_a_seed_decides_a_fit_and_the_callers_random_state_is_kept(toy_cache):
    def scores(seed):
        correction = Noisy()
        correction.seed = seed
        return correction.fit_on(*fitting_splits(toy_cache)).score(some_pairs(toy_cache))

    before = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    assert torch.equal(scores(1), scores(1))
    assert not torch.equal(scores(1), scores(2))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before[1:]


class Configured(Plain):
    scale, weights = 0.5, None

    def __init__(self, option=None, seed=0, **further):
        self.seed, self.folder = seed, f"run {seed}"

    def fit(self, train, val):
        self.scale, self.weights = 7, torch.rand(3)


def test_settings_are_the_arguments_and_class_attributes_before_the_fit(toy_cache):
    correction = Configured([8, 4], seed=3, depth=2)
    correction.scale = 0.25
    correction.fit_on(*fitting_splits(toy_cache))
    assert correction.requested_settings() == {"scale": 0.25, "option": "[8, 4]", "depth": 2}


def scaled(factor):
    return lambda value: factor * value


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(2, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda value: Path(f"file{value}"),
        lambda value: np.eye(100)[50 + value].repeat(50),
        lambda value: {"nested": [torch.eye(2000)[1000 + value]]},
        lambda value: SimpleNamespace(depth=value),
        lambda value: [torch.relu, torch.tanh][value],
        lambda value: [nn.ReLU, nn.Tanh][value],
        lambda value: partial(scaled, value),
        lambda value: {"a", "b", value},
        lambda value: [float("nan"), float("inf")][value],
        scaled,
        linear,
    ],
)
def test_seeds_join_only_if_a_setting_of_any_type_is_equal(toy_cache, make):
    given = [Configured(make(value), seed) for seed, value in enumerate([0, 1, 0])]
    rows = [method for method in evaluate(toy_cache, given).methods.values() if not method.is_baseline]
    assert [[scores.seed for scores in method.seeds] for method in rows] == [[0, 2], [1]]


class Network(sbg.Correction, nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, width), nn.Dropout(), nn.Linear(width, 5))
        self.scale, self.shift = nn.Parameter(torch.rand(5)), nn.Buffer(torch.zeros(5))

    def fit(self, train, val):
        self.shift, self.order = torch.rand(5), np.argsort(train.counts.numpy())[::-1]

    def score(self, pairs):
        return (self.layers(pairs.logits) * self.scale + self.shift).exp()[:, self.order.tolist()]


@pytest.mark.parametrize(
    "kind", [Noisy, partial(Network, 7), Plain, Uncorrected, Reweight, Dlfe, LogitAdjust]
)
def test_a_saved_correction_scores_as_before(toy_cache, tmp_path, kind):
    fitted = kind().fit_on(*fitting_splits(toy_cache))
    fitted.save(str(tmp_path / "saved"))
    loaded, pairs = type(fitted).load(str(tmp_path / "saved")), some_pairs(toy_cache)
    assert torch.equal(loaded.score(pairs), fitted.score(pairs))
    for name in ("method", "remarks", "history", "lineage", "strength", "is_fitted"):
        assert getattr(loaded, name) == getattr(fitted, name)
    assert loaded.requested_settings() == fitted.requested_settings()


def test_what_could_not_be_loaded_again_is_not_saved(toy_cache, tmp_path):
    path, correction = tmp_path / "saved", Plain().fit_on(*fitting_splits(toy_cache))
    correction.save(path)
    saved = path.read_bytes()
    for value, cause in [
        (nn.Linear(1, 1), "define `build`, and create the module there"),
        ([torch.ones(1)], "Plain.extra cannot be saved"),
        (torch.eye(2).to_sparse(), "Plain.extra cannot be saved"),
    ]:
        correction.extra = value
        with pytest.raises(UserError, match=cause):
            correction.save(path)
    assert path.read_bytes() == saved
    with pytest.raises(UserError, match="does not hold a correction of class Noisy"):
        Noisy.load(path)


def test_a_saved_correction_is_refused_on_the_images_that_it_was_fitted_on(toy_cache, tmp_path):
    class Own(Dlfe):
        method = "own"

    Own().fit_on(*fitting_splits(toy_cache)).save(tmp_path / "saved")
    other = write_toy_cache(tmp_path / "c", [("test", 20)])  # Drawn like the toy cache's train.
    with pytest.raises(sbg.CacheError, match="trained or tuned on 20 of the 20 images"):
        evaluate(other, [Own.load(tmp_path / "saved")])


def test_object_features_reach_the_corrections_that_name_them(tmp_path):
    def image(rng, image_id):
        toy = toy_image(rng, image_id)
        return toy | {"object_features": np.repeat(toy["gt_labels"][:, None], 3, axis=1)}

    seen = []

    class Blind(sbg.Correction):
        def fit(self, train, val):
            self.score(next(iter(train))[0])

        def score(self, pairs):
            features, labels = pairs.object_features, pairs.layout.labels
            seen.append((self.method, features is not None and torch.equal(features[:, 2].long(), labels)))
            return pairs.probabilities

    class Seeing(Blind):
        method, feature_arrays = "Seeing", frozenset({"object_features"})

    evaluate(Cache(write_toy_cache(tmp_path / "c", [("train", 5), ("test", 5)], image)), [Blind(), Seeing()])
    assert seen == [("Blind", False), ("Seeing", True)] * 2


def test_probabilities_are_computed_once_and_an_edit_reaches_no_other_correction(toy_cache):
    class Vandal(sbg.Correction):
        def score(self, pairs):
            assert pairs.probabilities is pairs.probabilities
            return pairs.probabilities.zero_()

    results = evaluate(toy_cache, [Vandal(), Plain()])
    assert dict(results.methods["Plain"].seeds[0]) == pytest.approx(dict(results.scores[0]), nan_ok=True)


class WithFeatures(sbg.Correction):
    feature_arrays = frozenset({"union_features"})

    def score(self, pairs):
        return pairs.probabilities * pairs.features[:, :5].float().exp() * pairs.layout.boxes.mean()


def test_a_fitted_correction_gets_its_features_from_the_splits_outside_fit(toy_cache):
    train, val = fitting_splits(toy_cache)
    correction = WithFeatures().fit_on(train, val)
    pairs, labels = next(iter(val))
    assert correction.score(pairs).shape == (len(labels), 5)
    assert fitting_splits(toy_cache)[1].evaluate([correction])[0].headline > 50


def test_a_fitted_correction_is_called_on_a_models_full_features(tmp_path):
    image = partial(toy_image, feature_width=40)
    cache = Cache(write_toy_cache(tmp_path / "c", [("train", 60), ("test", 1)], image, feature_width=16))
    WithFeatures().fit_on(*fitting_splits(cache)).save(tmp_path / "saved")
    correction, given = WithFeatures.load(tmp_path / "saved"), image(np.random.default_rng(1), 0)
    logits, features = torch.tensor(given["logits"]), torch.tensor(given["union_features"])
    objects = {"pairs": given["pairs"], "boxes": given["gt_boxes"], "labels": given["gt_labels"]}
    cached = Pairs.from_part(next(cache.parts("test", {"union_features"})), cache.header, torch.device("cpu"))
    torch.testing.assert_close(
        correction(logits, features, size=given["size"], **objects), correction.score(cached)
    )
    with pytest.raises(UserError, match="trained with union features"):
        correction(logits, size=given["size"], **objects)


def test_a_correction_that_is_a_module_keeps_its_own_forward(toy_cache):
    class Squaring(sbg.Correction, nn.Module):
        def forward(self, probabilities):
            return probabilities**2

        def score(self, pairs):
            return self(pairs.probabilities)

    assert evaluate(toy_cache, [network := Squaring()]).methods["Squaring"].mean(("R", 50)) > 0
    assert not network.training


def test_fit_is_the_users_own_function_and_names_fit_on_if_it_is_called_alone(toy_cache):
    class Sized(Plain):
        def fit(self, train, val):
            self.width = self.header.feature_width

    with pytest.raises(UserError, match="call `fit_on"):
        Sized().fit(*fitting_splits(toy_cache))


def test_an_object_of_another_class_is_told_to_derive(toy_cache):
    other = SimpleNamespace(method="other", seed=None, feature_arrays=frozenset(), score=Plain().score)
    with pytest.raises(UserError, match=r"derive it from sbg\.Correction"):
        evaluate(toy_cache, [other])


def test_an_object_with_a_set_is_described_alike_whatever_the_order_of_the_set():
    # 0 and 8 share a slot of a small set, so their order is the order in which they were added.
    assert describe(SimpleNamespace(ids={0, 8})) == describe(SimpleNamespace(ids={8, 0}))
    assert describe(SimpleNamespace(ids={0, 8})) != describe(SimpleNamespace(ids={0, 9}))
