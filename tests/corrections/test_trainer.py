from dataclasses import replace

import numpy as np
import torch

from sbg import Cache
from sbg.cache_schema import Part, make_record
from sbg.corrections import PaperRecipe, fitting_splits
from sbg.corrections.splits import foreground_rows
from sbg.corrections.trainer import Trainer, training_batches
from sbg.importing import writer as writer_module
from sbg.pairs import Pairs
from tests.corrections.plain_algorithm import PlainAlgorithm, untrained
from tests.toy_outputs import toy_image, write_toy_cache

CPU = torch.device("cpu")
BY_IMAGE = PaperRecipe(foreground_share="images")


def start(cache, recipe, device=CPU):
    torch.manual_seed(0)
    return Trainer(untrained(cache, recipe), device)


def batches_of(trainer, cache, budget=1 << 30):
    train = replace(fitting_splits(cache)[0], features=trainer.generator.feature_arrays)
    device = trainer.generator.counts.device
    return training_batches(trainer.generator, replace(train, device=device), budget)


def test_the_fast_step_is_algorithm_1(toy_cache):
    trainer = start(toy_cache, PaperRecipe(iterations=12, start="zero", critic_clip=0.01))
    generator = trainer.generator.double()
    trainer.critic.double()
    plain = PlainAlgorithm(trainer)
    (part,) = toy_cache.parts("train", {"union_features"})
    logits = torch.tensor(part.logits).double()
    features, labels = torch.tensor(part.union_features).double(), torch.tensor(part.pair_labels).long()
    rows = generator.examples(Pairs(logits, features), labels, torch.ones_like(labels))
    before = generator.stack(rows["inputs"]).detach()
    for chosen in torch.arange(len(labels)).chunk(12):
        trainer.step({name: values[chosen] for name, values in rows.items()})
        trainer.update_rates()
        plain.step(rows["logits"][chosen], features[chosen], labels[chosen])
    after = generator.stack(rows["inputs"]).detach()
    assert (after - before).abs().max() > 1e-2
    torch.testing.assert_close(after, plain.predict(rows["inputs"], 0).detach(), rtol=0, atol=1e-7)


def test_a_split_beyond_the_memory_budget_is_streamed_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "PART_IMAGES", 16)
    cache = Cache(write_toy_cache(tmp_path / "c", [("train", 96)]))
    batches = batches_of(start(cache, BY_IMAGE), cache, budget=20_000)
    everything = sorted(np.concatenate([part.logits[:, 0] for part in cache.parts("train")]).tolist())
    for _ in range(2):
        epoch = [next(batches) for _ in range(6)]
        assert sorted(torch.cat([batch["logits"][:, 0] for batch in epoch]).tolist()) == everything


def test_a_batch_is_the_pairs_of_16_whole_images(toy_cache):
    batch = next(batches_of(start(toy_cache, BY_IMAGE), toy_cache))
    (part,) = toy_cache.parts("train")
    images = part.images_of("pair")[np.isin(part.logits[:, 0], batch["logits"][:, 0])]
    assert np.unique(images, return_counts=True)[1].tolist() == [12] * 16


def test_every_predicate_of_a_pair_is_an_example_once(toy_cache):
    rng = np.random.default_rng(0)
    relations = [[[0, 1, 2]], [[0, 1, 1], [0, 1, 3], [0, 1, 3], [2, 2, 1], [3, 2, 4]]]
    records = [
        make_record(toy_cache.header, **toy_image(rng, 0) | {"gt_relations": rows}) for rows in relations
    ]
    pairs, predicates = foreground_rows(Part.join(records))
    assert (pairs.tolist(), predicates.tolist()) == ([0, 12, 12, 23], [2, 1, 3, 4])
