"""A fitted generator inside a researcher's own model."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import sbg
from sbg.corrections import Dlfe, Inf, LogitAdjust, Reweight, Uncorrected
from sbg.train_bgan import BalancedRecipe, PaperRecipe, train_generator
from support.toy_outputs import toy_image, write_toy_cache

RECIPES = [BalancedRecipe(iterations=60, width=32, generator_rate=1e-2), PaperRecipe(iterations=40)]


@pytest.fixture(scope="module", params=RECIPES, ids=lambda recipe: recipe.name)
def fitted(request, tmp_path_factory):
    """The cache projects the features, as that of a real model does."""
    cache = sbg.Cache(write_toy_cache(tmp_path_factory.mktemp("toy") / "cache.zarr", feature_width=8))
    generator = train_generator(cache, request.param, 0)
    assert not torch.allclose(
        generator(**image(5)), Reweight().fit_on(*sbg.fitting_splits(cache))(**image(5))
    )
    return generator


@pytest.fixture
def generator(fitted):
    return copy.deepcopy(fitted)


def image(objects):
    toy = toy_image(np.random.default_rng(objects), 0, objects=objects)
    names = {"logits": "logits", "features": "union_features", "boxes": "gt_boxes", "size": "size"}
    given = {ours: torch.tensor(toy[name]).float() for ours, name in names.items()}
    return given | {"pairs": torch.tensor(toy["pairs"]), "labels": torch.tensor(toy["gt_labels"])}


def batch(*counts):
    images, starts = list(map(image, counts)), np.cumsum([0, *counts])
    joined = {name: torch.cat([each[name] for each in images]) for name in images[0]}
    return joined | {
        "pairs": torch.cat([each["pairs"] + start for each, start in zip(images, starts, strict=False)]),
        "size": joined["size"].view(-1, 2),
        "images": torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)),
    }


def test_a_parents_training_mode_changes_no_score(generator):
    expected, parent = generator(**image(6)), nn.ModuleDict({"generator": generator}).train()
    assert parent.training
    assert torch.equal(generator(**image(6)), expected)


def test_the_state_dict_holds_all_that_the_scores_depend_on(generator, tmp_path):
    sizes = [("train", 300), ("val", 40)]
    other = train_generator(
        sbg.Cache(write_toy_cache(tmp_path / "c", sizes, feature_width=8)), generator.recipe, 1
    )
    weaker = generator.with_strength(0.3)
    torch.save(nn.Sequential(weaker).state_dict(), tmp_path / "parent.pt")
    nn.Sequential(other).load_state_dict(torch.load(tmp_path / "parent.pt", weights_only=True))
    assert (other.strength, generator.strength) == (0.3, 1)
    assert torch.equal(other(**image(6)), weaker(**image(6)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_parents_precision_changes_no_score(generator, dtype):
    given = {name: each.to(dtype) if each.is_floating_point() else each for name, each in image(6).items()}
    expected = generator(
        **{name: each.float() if each.dtype == dtype else each for name, each in given.items()}
    )
    nn.Sequential(generator).to(dtype)
    assert torch.equal(generator(**given), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(generator(**given), expected)


def test_a_batch_gives_the_scores_of_its_images(generator):
    counts = 5, 2, 1, 9, 5
    torch.testing.assert_close(
        generator(**batch(*counts)), torch.cat([generator(**image(n)) for n in counts])
    )


def test_the_objects_of_a_batch_may_come_in_any_order(generator):
    given, order = batch(4, 6), torch.randperm(10, generator=torch.manual_seed(0))
    shuffled = {name: given[name][order] for name in ("boxes", "labels", "images")}
    scores = generator(**given | shuffled | {"pairs": order.argsort()[given["pairs"]]})
    torch.testing.assert_close(scores, generator(**given))


def wide(given):
    return given | {
        "boxes": given["boxes"] * torch.tensor([3, 1, 3, 1]),
        "size": given["size"] * torch.tensor([3, 1]),
    }


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (image(4) | {"boxes": image(4)["boxes"] / 250}, "fractions"),
        (image(4) | {"size": (1, 1)}, "far outside"),
        (wide(image(4)) | {"size": (250, 750)}, "swapped"),
        (image(4) | {"size": (0, 250)}, "above 0"),
        (image(4) | {"labels": torch.tensor([1, 2, 3, 4])}, "`labels` holds 4"),
        (image(4) | {"pairs": image(4)["pairs"] + 1}, "`pairs` holds 4"),
        (image(4) | {"pairs": image(3)["pairs"]}, "`pairs` has shape"),
        (image(4) | {"features": image(3)["features"]}, "one row of union features"),
        (batch(3, 3) | {"images": None}, "add `images`"),
        (batch(3, 3) | {"size": (190, 190)}, "for each image"),
        (batch(3, 3) | {"images": torch.tensor([0, 0, 0, 2, 2, 2])}, "`images` holds 2"),
        (batch(3, 3) | {"pairs": image(3)["pairs"].repeat(2, 1)}, "whole batch"),
        (batch(3, 3) | {"images": torch.tensor([0, 1] * 3)}, "two images"),
    ],
)
def test_inputs_that_cannot_be_right_are_refused(fitted, given, cause):
    with pytest.raises(sbg.UserError, match=cause):
        fitted(**given)


def test_fractions_with_a_size_of_1_and_a_stray_box_pass(generator):
    given = image(4)
    scores = generator(**given | {"boxes": given["boxes"] / 250, "size": (1, 1)})
    torch.testing.assert_close(scores, generator(**given))
    given["boxes"][0, 2] = 900
    assert generator(**given).isfinite().all()


def test_it_compiles_to_one_graph_for_all_sizes(generator):
    torch.compiler.reset()
    compiled = torch.compile(generator, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**batch(7, 3, 4)), generator(**batch(7, 3, 4)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for given in (batch(9, 2), batch(40, 3, 3, 5, 6)):
            torch.testing.assert_close(compiled(**given), generator(**given))
    torch.testing.assert_close(compiled(**image(6)), generator(**image(6)))


@pytest.mark.parametrize(
    ("example", "others"),
    [(image(4), [image(2), image(7), image(70)]), (batch(4, 3), [batch(2), batch(9, 1, 30, 2)])],
    ids=["image", "batch"],
)
def test_onnxruntime_gives_the_scores_of_torch(generator, tmp_path, example, others):
    onnxruntime = pytest.importorskip("onnxruntime")
    weaker, shapes = generator.with_strength(0.5), {name: {0: Dim.AUTO} for name in example}
    torch.onnx.export(weaker, (), tmp_path / "g.onnx", kwargs=example, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "g.onnx")
    for given in others:
        (scores,) = session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})
        np.testing.assert_allclose(scores, weaker(**given), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("kind", [Uncorrected, Reweight, LogitAdjust, Dlfe, Inf])
def test_a_baseline_is_called_and_saved_as_a_generator_is(kind, toy_cache, tmp_path):
    baseline = kind().fit_on(*sbg.fitting_splits(toy_cache))
    baseline = baseline if baseline.strength is None else baseline.with_strength(0.4)
    baseline.save(tmp_path / "baseline.safetensors")
    loaded = kind.load(tmp_path / "baseline.safetensors")
    assert torch.equal(loaded(**batch(4, 6)), torch.cat([baseline(**image(4)), baseline(**image(6))]))
    if kind is not Inf:  # The number of different pairs of classes decides the shapes of its tensors.
        torch.compiler.reset()
        compiled = torch.compile(lambda logits: loaded(logits), fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(image(4)["logits"]), baseline(**image(4)))
        assert loaded(image(4)["logits"].to("meta")).is_meta


def test_an_unfitted_baseline_says_what_to_call():
    with pytest.raises(sbg.UserError, match="fit_on"):
        Reweight()(**image(4))
