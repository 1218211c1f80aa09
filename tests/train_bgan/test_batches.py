import numpy as np
import pytest
import torch

from sbg import Cache
from sbg.cache_schema import Part, make_record
from sbg.corrections.splits import foreground_rows
from sbg.importing import writer as writer_module
from sbg.train_bgan import PaperRecipe, train_generator
from sbg.train_bgan.batches import whole_images
from support.plain_algorithm import training_batches, untrained
from support.toy_outputs import toy_image, write_toy_cache


@pytest.fixture
def three_pools(tmp_path, monkeypatch):
    """A train split of six parts, of which two fill a pool."""
    monkeypatch.setattr(writer_module, "PART_IMAGES", 16)
    monkeypatch.setattr("sbg.train_bgan.batches._POOL_BYTES", 20_000)
    return Cache(write_toy_cache(tmp_path / "c", [("train", 96)]))


def by_image(cache):
    return training_batches(untrained(cache, PaperRecipe()), cache, whole_images)


@pytest.mark.parametrize("settings", [{}, {"separate_inputs": True}])
def test_recipe_paper_reads_each_part_once_however_many_pools_there_are(three_pools, monkeypatch, settings):
    monkeypatch.setattr("sbg.train_bgan.paper._MEASURED_PAIRS", 100)
    read, read_part = [], three_pools.read_part
    monkeypatch.setattr(three_pools, "read_part", lambda *given: read.append(given[1]) or read_part(*given))
    train_generator(three_pools, PaperRecipe(iterations=60, **settings), 0)
    parts = three_pools.manifest("train").parts
    # The scale of the features is measured first. That reads one part, and prefetches the next.
    assert sorted(read[-len(parts) :]) == sorted(parts)
    assert len(read) <= len(parts) + (0 if settings else 2)


def test_a_split_beyond_the_memory_budget_is_streamed_whole(three_pools):
    cache, batches = three_pools, by_image(three_pools)
    everything = sorted(np.concatenate([part.logits[:, 0] for part in cache.parts("train")]).tolist())
    for _ in range(2):
        epoch = [next(batches) for _ in range(6)]
        assert sorted(torch.cat([batch["logits"][:, 0] for batch in epoch]).tolist()) == everything


def test_a_batch_is_the_pairs_of_16_whole_images(toy_cache):
    batch = next(by_image(toy_cache))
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
