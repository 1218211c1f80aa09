import shutil
from functools import partial

import numpy as np
import pytest
import torch

from sbg import Cache, UserError, fitting_splits, load_generator, train_classifier_correction
from sbg.corrections import Reweight, Uncorrected
from sbg.evaluate import score_parts
from sbg.pairs import Pairs
from sbg.train_bgan import (
    BalancedGenerator,
    BalancedRecipe,
    PaperRecipe,
    load_generators,
    train_bgan,
    train_generator,
)
from sbg.train_bgan.ensembles import shared_words
from support.plain_algorithm import untrained
from support.toy_outputs import FREQUENCIES, PREDICATES, toy_image, write_toy_cache

SMALL = BalancedRecipe(iterations=80, width=32, generator_rate=1e-2)
BOTH = pytest.mark.parametrize("recipe", [SMALL, PaperRecipe(iterations=20)], ids=lambda recipe: recipe.name)


def pairs_of(cache):
    return Pairs.from_part(next(cache.parts("test", {"union_features"})), cache.header, torch.device("cpu"))


def scored(cache, *corrections):
    parts = cache.parts("test", corrections[0].feature_arrays)
    return score_parts(cache.header, parts, corrections, quick=True)


def reweight(cache):
    return Reweight(cache.header, cache.predicate_counts())


@pytest.fixture(scope="module")
def balanced(toy_cache):
    return train_generator(toy_cache, SMALL, 0)


def test_balanced_starts_at_reweight(toy_cache):
    start = untrained(toy_cache, SMALL)
    pairs = pairs_of(toy_cache)
    torch.testing.assert_close(start.score(pairs), reweight(toy_cache).score(pairs))
    torch.testing.assert_close(start.upper_bounds, reweight(toy_cache).upper_bounds)


def test_balanced_reads_from_the_features_what_the_logits_lack(toy_cache, balanced):
    trained, start = scored(toy_cache, balanced, reweight(toy_cache))
    assert trained["A", 50] > start["A", 50] + 20


@pytest.mark.parametrize(
    ("rows", "iterations", "batch"),
    [(30, 400, 32), (1600, 600, 32), (24_000, 1000, 288), (150_000, 1757, 1024), (400_000, 2000, 1024)],
)
def test_default_training_is_sized_to_the_data(rows, iterations, batch):
    recipe = BalancedRecipe().sized_for(rows)
    assert (recipe.iterations, recipe.batch_size(rows)) == (iterations, batch)
    assert BalancedRecipe(iterations=4000).sized_for(rows).iterations == 4000


def test_useless_features_are_given_no_weight(tmp_path):
    cache = Cache(write_toy_cache(tmp_path / "c", image=partial(toy_image, signal=0)))
    trained, start = scored(cache, train_generator(cache, SMALL, 0), reweight(cache))
    assert trained["A", 50] == pytest.approx(start["A", 50], abs=3)


def test_harm_on_validation_gives_the_starting_point_and_says_so(toy_cache, monkeypatch):
    monkeypatch.setattr(
        BalancedGenerator, "fit_stacking_weights", lambda self, *_, **__: self.stacking_weights[2:].fill_(-3)
    )
    generator = train_generator(toy_cache, SMALL, 0)
    assert "`reweight` is used instead" in generator.remarks[-1]
    assert "the same as reweight" in generator.caveats()[0]
    pairs = pairs_of(toy_cache)
    torch.testing.assert_close(generator.score(pairs), reweight(toy_cache).score(pairs))


def test_a_model_that_is_debiased_already_comes_to_no_harm(tmp_path, monkeypatch):
    def image(rng, image_id):
        toy = toy_image(rng, image_id, signal=1.5)
        # The true log-likelihoods, and the prior as `reweight` would leave it.
        toy["logits"][:, 1:] += 1.5 * toy["union_features"][:, :5] + np.log1p(0.2 / FREQUENCIES.clip(0.05))
        return toy | {"union_features": rng.normal(size=(12, 4))}

    cache = Cache(write_toy_cache(tmp_path / "c", [("train", 200), ("val", 300), ("test", 300)], image))
    trained, plain, twice = scored(cache, train_generator(cache, SMALL, 0), Uncorrected(), reweight(cache))
    assert trained.headline > plain.headline - 1
    assert twice.headline < plain.headline - 1

    monkeypatch.setattr(BalancedGenerator, "fit_stacking_weights", lambda self, _: None)
    train_bgan(cache, SMALL)
    (untrained,), pairs = load_generators(cache), pairs_of(cache)
    assert "`none` is used instead" in untrained.remarks[-1]
    torch.testing.assert_close(untrained.score(pairs), pairs.probabilities)


def test_the_weights_are_calibrated_on_val(tmp_path):
    """Val and test have more relations in an image than train, and every predicate equally often."""

    def image(rng, image_id):
        toy = toy_image(rng, image_id, signal=0)
        if not image_id.startswith("train"):
            toy["gt_relations"] = np.column_stack([toy["pairs"][:8], np.arange(8) % 4 + 1])
        return toy

    cache = Cache(write_toy_cache(tmp_path / "c", [("train", 200), ("val", 200)], image))
    generator = BalancedGenerator(SMALL)
    generator._fall_back_if_worse = lambda val: None
    train, val = fitting_splits(cache)
    generator.fit_on(train, val)
    # A hit on each of the four predicates adds 1 / (P · 1/4) to mR.
    assert generator.rarities.tolist() == pytest.approx([4 / 5] * 4, rel=0.1)
    related = (pairs.select(labels > 0) for pairs, labels in val)
    weights = torch.cat([generator.predict(generator.encode(pairs))["image_weights"] for pairs in related])
    assert weights.mean().item() == pytest.approx(1, abs=1e-4)

    loaded, pairs = BalancedGenerator.from_bytes(generator.to_bytes(), "file"), next(iter(val))[0]
    torch.testing.assert_close(loaded.score(pairs), generator.score(pairs))
    plain = BalancedGenerator(SMALL.model_copy(update={"calibrate": False})).fit_on(train, val)
    assert plain.rarities.max() > 10 * plain.rarities.min()


def test_calibration_keeps_the_weights_where_val_is_like_train(toy_cache):
    generator = train_generator(toy_cache, SMALL, 0)
    expected = reweight(toy_cache).upper_bounds[:4] - 1
    assert generator.rarities.tolist() == pytest.approx(expected.tolist(), rel=0.25)
    assert not generator.caveats()


def test_predicates_share_weights_by_the_words_of_their_names():
    words = shared_words(["on", "Parked_on", "parked along", "near"])
    assert words.tolist() == [[1, 1, 0, 0], [0, 1, 1, 0]]
    assert shared_words(["on", "near"]).shape == (0, 2)


def test_recipe_paper_gives_up_mean_recall_for_recall_as_alpha_grows(tmp_path):
    def image(rng, image_id):
        toy = toy_image(rng, image_id, signal=1)
        toy["logits"][:, 1:] += toy["union_features"][:, :5]
        return toy

    cache = Cache(write_toy_cache(tmp_path / "c", [("train", 200), ("test", 400)], image))
    recipes = [PaperRecipe(alpha=alpha, iterations=300, generator_rate=1e-3) for alpha in (0, 0.001, 0.075)]
    low, middle, high = scored(cache, *(train_generator(cache, recipe, 0) for recipe in recipes))
    assert low["R", 50] + 2 < middle["R", 50] < high["R", 50] - 2
    assert low["mR", 50] > high["mR", 50] + 2


def test_without_a_validation_split_training_images_stand_in(tmp_path):
    cache = Cache(write_toy_cache(tmp_path / "c", [("train", 300), ("test", 60)]))
    generator = train_generator(cache, SMALL, 0)
    assert "no validation split" in generator.remarks[1]
    trained, start = scored(cache, generator, reweight(cache))
    assert trained["A", 50] > start["A", 50] + 20


def test_strength_trades_recall_for_mean_recall_and_leaves_the_original(tmp_path):
    # Features that leave doubt, since a certain generator has nothing to trade.
    cache = Cache(write_toy_cache(tmp_path / "c", image=partial(toy_image, signal=1)))
    balanced = train_generator(cache, SMALL, 0)
    low, high = scored(cache, balanced.with_strength(0), balanced.with_strength(10))
    assert low["R", 50] > high["R", 50]
    assert low["mR", 50] < high["mR", 50]
    assert balanced.strength == 1


@BOTH
def test_a_predicate_without_training_rows_keeps_its_probability(toy_cache, recipe):
    pairs = pairs_of(toy_cache)
    corrected = train_generator(toy_cache, recipe, 0).score(pairs)
    plain = Uncorrected().score(pairs)
    assert torch.equal(corrected[:, -1], plain[:, -1])
    assert not torch.allclose(corrected[:, 0], plain[:, 0])


@BOTH
def test_a_saved_generator_corrects_full_features_as_eval_does(tmp_path, recipe):
    image = partial(toy_image, feature_width=40)
    cache = Cache(write_toy_cache(tmp_path / "c", [("train", 60), ("test", 1)], image, feature_width=16))
    trained = train_bgan(cache, recipe)
    module = load_generator(cache.generator_location(f"{trained.method}-seed0"))
    given = image(np.random.default_rng(1), 0)
    logits, features, pairs, boxes, labels = (
        torch.tensor(given[name]) for name in ("logits", "union_features", "pairs", "gt_boxes", "gt_labels")
    )
    objects = {"boxes": boxes, "labels": labels, "size": given["size"]}
    assert isinstance(module, torch.nn.Module)
    torch.testing.assert_close(
        module(logits, features, pairs=pairs, **objects), trained.score(pairs_of(cache))
    )
    assert module(logits[:0], features[:0], pairs=pairs[:0], **objects).shape == (0, 5)
    with pytest.raises(UserError, match=r"give features of shape \(pairs, 40\)"):
        module(logits, features[:, :16], pairs=pairs, **objects)


@BOTH
@pytest.mark.parametrize("features", [True, False])
def test_sigmoid_scores_without_a_background_with_or_without_features(tmp_path, recipe, features):
    def image(rng, image_id):
        return toy_image(rng, image_id, has_background=False) | ({} if features else {"union_features": None})

    sizes = [("train", 60), ("val", 20), ("test", 5)]
    cache = Cache(write_toy_cache(tmp_path / "c", sizes, image, score_kind="sigmoid", has_background=False))
    generator = train_generator(cache, recipe, 0).with_strength(0)
    pairs = Pairs.from_part(
        next(cache.parts("test", generator.feature_arrays)), cache.header, torch.device("cpu")
    )
    if recipe.name == "balanced":
        generator.uses_image_weights.zero_()
    torch.testing.assert_close(generator.score(pairs).sum(dim=1), pairs.logits.sigmoid().sum(dim=1))


def test_one_seed_gives_one_csv_from_a_copied_cache(toy_cache, tmp_path, monkeypatch, sbg):
    tables = []
    for folder, seed in [("a", 1), ("b c", 1), ("d", 2)]:
        shutil.copytree(toy_cache.location, tmp_path / folder / "copy.zarr")
        monkeypatch.chdir(tmp_path / folder)
        printed = sbg("train-bgan", "--cache", "copy.zarr", "--iterations", 15, "--seed", seed)
        assert "recipe balanced" in printed
        assert "have no training relations, so they are not adjusted: never seen" in printed
        sbg("eval", "--cache", "copy.zarr", "--no-report")
        tables.append((tmp_path / folder / "results" / "metrics.csv").read_bytes())
    assert tables[0] == tables[1] != tables[2]


def test_training_never_reads_the_test_split(toy_cache, tmp_path, balanced):
    copy = shutil.copytree(toy_cache.location, tmp_path / "c")
    for chunk in copy.glob("test/part-*/*/c*"):
        chunk.unlink()
    assert torch.equal(train_generator(Cache(copy), SMALL, 0).stacking_weights, balanced.stacking_weights)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "other"}, "another model"),
        ({"predicates": PREDICATES[::-1]}, "another vocabulary of classes or predicates"),
    ],
)
def test_a_generator_from_elsewhere_is_refused(tmp_path, options, cause):
    ours = write_toy_cache(tmp_path / "ours", [("train", 8)])
    theirs = write_toy_cache(tmp_path / "theirs", [("train", 8)], **options)
    train_bgan(theirs, "paper", iterations=1)
    shutil.copytree(theirs / "generators", ours / "generators")
    with pytest.raises(UserError, match=cause):
        load_generators(ours)


def test_a_classifiers_probabilities_are_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(UserError, match="look like probabilities"):
        train_classifier_correction(
            rng.dirichlet([1, 1, 1], 50), rng.normal(size=(50, 4)), rng.integers(3, size=50)
        )


def test_a_cache_without_a_train_split_says_what_to_run(tmp_path, refused):
    location = write_toy_cache(tmp_path / "c", [("test", 2)])
    assert "sbg extract --split train" in refused("train-bgan", "--cache", location)


@pytest.mark.parametrize(("has_background", "scale"), [(False, 1), (True, 1), (False, 1e6)])
def test_any_long_tailed_classifier_is_corrected(has_background, scale):
    rng = np.random.default_rng(0)
    frequencies = np.array([0.6, 0.3, 0.07, 0.03])
    labels = rng.choice(4, 2500, p=frequencies)
    features = rng.normal(size=(2500, 8)) + 3 * np.eye(8)[labels]
    logits = np.log(frequencies) + 0.3 * features[:, :4]
    features *= scale
    correction = train_classifier_correction(
        logits[:2000], features[:2000], labels[:2000], has_background=has_background, recipe=SMALL
    )
    is_rarest = np.flatnonzero(labels[2000:] == 3) + 2000
    scores = correction(torch.tensor(logits[is_rarest]), torch.tensor(features[is_rarest]))
    assert scores.shape[1] == 4 - has_background
    assert (logits[is_rarest].argmax(axis=1) == 3).mean() < 0.1
    assert (scores.argmax(dim=1) + has_background == 3).float().mean() > 0.7


@BOTH
def test_features_beyond_float16_give_finite_scores(toy_cache, recipe):
    generator, image = train_generator(toy_cache, recipe, 0), toy_image(np.random.default_rng(0), 0)
    layout = {
        "pairs": image["pairs"],
        "boxes": image["gt_boxes"],
        "labels": image["gt_labels"],
        "size": image["size"],
    }
    features = torch.tensor(image["union_features"]) * 1e6
    assert generator(torch.tensor(image["logits"]), features, **layout).isfinite().all()
