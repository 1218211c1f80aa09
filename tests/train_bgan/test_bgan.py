from itertools import islice

import numpy as np
import pytest
import torch

from sbg import Cache, UserError
from sbg.corrections import Uncorrected
from sbg.evaluate import score_parts
from sbg.train_bgan import PaperRecipe, train_generator
from sbg.train_bgan.bgan import Bgan, BiasGenerator
from sbg.train_bgan.recipes import resolve_recipe
from support.plain_algorithm import PlainAlgorithm, default_batches, untrained
from support.toy_outputs import toy_image, write_toy_cache


def test_the_default_settings_train_as_algorithm_1_is_printed(toy_cache):
    generator = untrained(toy_cache, PaperRecipe()).double()
    torch.manual_seed(0)
    bgan = generator.start_bgan()
    plain = PlainAlgorithm(generator, bgan.critic.double())
    assert (type(bgan), type(generator.network)) == (Bgan, BiasGenerator)

    batches = [
        (batch["logits"].double(), batch["features"].double(), batch["labels"])
        for batch in islice(default_batches(generator, toy_cache), 30)
    ]

    def prepared(logits, features, labels):
        centre, scale = generator.feature_moments
        mapped_features = generator.feature_map((features - centre) / scale)
        return {"logits": logits, "features": features, "mapped_features": mapped_features, "labels": labels}

    before = generator.predict(prepared(*batches[0]))["bias"].detach()
    for batch in batches:
        bgan.train_one_iteration(prepared(*batch))
        bgan.update_learning_rates()
        plain.step(*batch)

    after = generator.predict(prepared(*batches[0]))["bias"].detach()
    assert (after - before).abs().max() > 1e-2
    torch.testing.assert_close(after, plain.predict(*batches[0][:2]).detach(), rtol=0, atol=1e-7)


def gain_over_none(folder, change=lambda features: features, **settings):
    """On a toy cache in which only the features know the predicate. `change` is applied to the features."""

    def image(rng, image_id):
        toy = toy_image(rng, image_id)
        return toy | {"union_features": change(toy["union_features"])}

    cache = Cache(write_toy_cache(folder / "c", [("train", 100), ("test", 60)], image, feature_width=None))
    generator = train_generator(cache, PaperRecipe(iterations=600, **settings), 0)
    ours, plain = score_parts(
        cache.header, cache.parts("test", {"union_features"}), [generator, Uncorrected()]
    )
    return ours.headline - plain.headline


CHANGES = {
    "as they are": lambda features: features,
    "tiny": lambda features: features * 1e-3,
    "large and off centre": lambda features: features * 1000 + 20_000,
    "a scale for each channel": lambda features: features * np.geomspace(1, 100, features.shape[1]),
    "mostly dead": lambda features: np.pad(features, ((0, 0), (0, 200))),
    "wide": lambda features: np.tile(features, 4096 // features.shape[1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_generator_learns_from_features_of_any_width_and_scale(tmp_path, change):
    assert gain_over_none(tmp_path, CHANGES[change]) > 25


@pytest.mark.parametrize("blinding", [{"change": np.zeros_like}, {"summed_inputs": True}])
def test_the_gain_needs_a_feature_that_the_generator_reads(tmp_path, blinding):
    assert abs(gain_over_none(tmp_path, **blinding)) < 8


def test_the_inputs_cannot_be_both_summed_and_separate():
    with pytest.raises(UserError, match="both separate and summed"):
        resolve_recipe("paper", {"summed_inputs": True, "separate_inputs": True})
