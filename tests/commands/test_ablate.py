from dataclasses import replace

import pandas as pd
import pytest
import torch

from sbg import Cache, Pairs, fitting_splits
from sbg.commands.ablate import TABLE_NAMES
from sbg.commands.ablations import stage
from sbg.commands.ablations.stage import ablate
from sbg.commands.ablations.variants import TABLES
from sbg.evaluate import Results, evaluate
from sbg.settings import Settings
from sbg.train_bgan import BalancedRecipe, train_generator
from sbg.train_bgan.recipes import resolve_recipe
from support.toy_outputs import toy_image, write_toy_cache

CPU = torch.device("cpu")


def test_every_table_runs_in_a_project_that_allows_it(tmp_path, monkeypatch, sbg, make_project):
    entries = {
        "model.frequency_term": True,
        "train.iterations": 3,
        "train.batch_size": 4,
        "extract.image_features": True,
    }
    monkeypatch.chdir(make_project(tmp_path, entries, ["train-sgg", "extract"], scenes=(12, 6, 2)))
    weights = (tmp_path / "model.safetensors").read_bytes()
    assert "left out" not in sbg("ablate", "--seeds", 1, "--iterations", 2)
    table = pd.read_csv("results/ablations/ablations.csv", dtype={"table": str})
    assert tuple(TABLES) == TABLE_NAMES
    assert list(zip(table.table, table.variant, strict=True)) == [
        (key, row) for key in TABLES for row in TABLES[key]
    ]
    runs = [Results.load(folder).scores for folder in (tmp_path / "results/ablations/runs").iterdir()]
    assert len(runs) == len({variant for rows in TABLES.values() for variant in rows.values()})
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    assert Cache("cache.zarr").generator_names() == []


def test_a_row_holds_what_its_variant_scores_when_trained_by_hand(toy_cache, tmp_path):
    table = ablate(Settings(cache=toy_cache.location), str(tmp_path), ["balanced"], seeds=1, iterations=150)
    headlines = table.query("table == 'balanced'").set_index("variant")["headline"]
    blind = train_generator(toy_cache, BalancedRecipe(region="none", iterations=150), 0)
    by_hand = evaluate(toy_cache, [blind], "val").methods
    assert headlines["starting point"] == by_hand["reweight"].seeds[0].headline
    assert headlines["no union feature"] == by_hand["sbg-balanced"].seeds[0].headline
    # Only the toy model's features know the predicate.
    assert headlines.drop(["starting point", "no union feature"]).min() > headlines["no union feature"] + 20


def trained(cache, table, name):
    return train_generator(cache, resolve_recipe(TABLES[table][name], {"iterations": 3}), 0)


@pytest.fixture(scope="module")
def uneven_cache(tmp_path_factory):
    """Images of two or three relations. Where all have as many, every image weight is 1."""

    def image(rng, image_id):
        return toy_image(rng, image_id, objects=rng.choice([2, 4]))

    return Cache(write_toy_cache(tmp_path_factory.mktemp("uneven") / "cache.zarr", image=image))


@pytest.mark.parametrize("table", ["8", "11", "13", "14", "15", "readings", "balanced"])
def test_the_variants_of_a_table_give_different_scores(uneven_cache, table):
    pairs = Pairs.from_part(next(uneven_cache.parts("val", {"union_features"})), uneven_cache.header, CPU)
    names = [name for name, variant in TABLES[table].items() if not isinstance(variant, str)]
    scores = [
        trained(uneven_cache, table, name).score(pairs).numpy().tobytes()
        for name in names
        if name != "before the frequency term"
    ]
    assert len(set(scores)) == len(scores) > 2


def test_the_margin_is_that_by_which_a_constructed_bias_wins(toy_cache):
    pairs, labels = next(iter(replace(fitting_splits(toy_cache)[0], features={"union_features"}, device=CPU)))
    for name, recipe in TABLES["16"].items():
        generator = trained(toy_cache, "16", name).cpu().requires_grad_()
        batch = generator.training_inputs(pairs) | {"labels": labels}
        constructed = generator.start_bgan().forward_pass(batch).true_bias
        first, second = (batch["logits"] + constructed).topk(2).values.T
        assert (first - second).quantile(0.01) == pytest.approx(recipe.margin, rel=0.2)


def test_a_variant_without_the_union_feature_is_blind_to_it(toy_cache):
    pairs = Pairs.from_part(next(toy_cache.parts("val", {"union_features"})), toy_cache.header, CPU)
    shuffled = Pairs(pairs.logits, pairs.features.flip(0))
    for name, is_blind in [("global bias", True), ("union feature", False)]:
        generator = trained(toy_cache, "8", name)
        assert torch.equal(generator.score(pairs), generator.score(shuffled)) == is_blind
        assert generator.network.global_bias.any() == is_blind


def test_the_default_number_of_iterations_is_not_taken_for_a_given_one(toy_cache, tmp_path, monkeypatch):
    iterations = []

    def quick(cache, recipe, seed):
        iterations.append(recipe.sized_for(int(cache.predicate_counts().sum())).iterations)
        return train_generator(cache, resolve_recipe(recipe, {"iterations": 1}), seed)

    monkeypatch.setattr(stage, "train_generator", quick)
    monkeypatch.setitem(TABLES, "balanced", {"as built": BalancedRecipe()})
    for given in (None, 2000, None):
        ablate(Settings(cache=toy_cache.location), tmp_path, ["balanced"], seeds=1, iterations=given)
    assert iterations == [400, 2000]


def test_a_stopped_study_resumes_to_the_same_tables(tmp_path, monkeypatch, sbg):
    monkeypatch.chdir(tmp_path)
    write_toy_cache("cache.zarr", [("train", 30), ("val", 10)])
    command = ("ablate", "--table", 8, "--table", 7, "--table", 12, "--seeds", 2, "--iterations", 5)
    printed = sbg(*command, "--out", "straight")
    assert "`sbg extract --image-features`" in printed
    assert "needs an sbg.toml" in printed

    train_generator, calls = stage.train_generator, []

    def stopped_once(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise RuntimeError("stopped")
        return train_generator(*arguments)

    monkeypatch.setattr(stage, "train_generator", stopped_once)
    with pytest.raises(RuntimeError, match="stopped"):
        sbg(*command, "--out", "resumed")
    sbg(*command, "--out", "resumed")
    assert len(calls) == 3 * 2 + 1
    for name in ("ablations.csv", "ablation_runs.csv"):
        assert (tmp_path / "resumed" / name).read_text() == (tmp_path / "straight" / name).read_text()
