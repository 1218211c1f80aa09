import json
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import xarray
import zarr

from sbg import Cache, CacheError
from sbg.cache_schema.header import FORMAT_VERSION
from sbg.importing import writer as writer_module
from support.toy_outputs import PREDICATES, folder_contents, toy_image, toy_writer, write_toy_cache


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writer_module, "PART_IMAGES", 3)


@pytest.mark.usefixtures("small_parts")
def test_images_come_back_as_written_across_parts(tmp_path, rng):
    images = [toy_image(rng, f"é {n}", objects=objects) for n, objects in enumerate([4, 0, 1, 2, 5, 0, 0])]
    with toy_writer(tmp_path / "c", "test") as writer:
        for image in images:
            writer.add(**image)
    parts = list(Cache(tmp_path / "c").parts("test", {"union_features"}))
    assert [len(part) for part in parts] == [3, 3, 1]
    singles = [part.slice(row, row + 1) for part in parts for row in range(len(part))]
    for image, stored in zip(images, singles, strict=True):
        assert stored.image_ids == (image["image_id"],)
        np.testing.assert_array_equal(stored.logits, image["logits"].astype(np.float32))
        np.testing.assert_array_equal(stored.union_features, image["union_features"].astype(np.float16))
        np.testing.assert_array_equal(stored.object_boxes, image["gt_boxes"].astype(np.float32))
        labelled = np.column_stack([stored.pairs, stored.pair_labels])[stored.pair_labels > 0]
        assert sorted(labelled.tolist()) == sorted(image["gt_relations"].tolist())


def test_plain_zarr_and_xarray_read_it(tmp_path):
    location = write_toy_cache(tmp_path / "c", [("test", 5)])
    (part,) = Cache(location).parts("test")
    with warnings.catch_warnings(action="error"):
        split = zarr.open_group(location, mode="r")["test"]
        (name,) = split.attrs["sbg"]["parts"]
        np.testing.assert_array_equal(split[name]["logits"][:], part.logits)
    dataset = xarray.open_zarr(location, group=f"test/{name}", consolidated=False, chunks=None)
    assert dataset["logits"].dims == ("pair", "logit")
    np.testing.assert_array_equal(dataset["pair_labels"].values, part.pair_labels)


def test_statistics_come_from_train_alone(tmp_path):
    cache = Cache(write_toy_cache(tmp_path / "c", [("test", 9), ("train", 20)]))
    (train,) = cache.parts("train")
    assert (
        cache.predicate_counts().tolist() == np.bincount(train.gt_relations[:, 2], minlength=6)[1:].tolist()
    )
    pair_indices = train.gt_relations[:, :2] + train.gt_box_offsets[train.images_of("gt_relation"), None]
    seen = np.unique(np.column_stack([train.gt_labels[pair_indices], train.gt_relations[:, 2]]), axis=0)
    np.testing.assert_array_equal(cache.seen_triplets(), seen)


def test_wide_features_share_one_projection_of_512_bytes(tmp_path, rng):
    image = toy_image(rng, 0, feature_width=700)
    for shift, split in enumerate(["test", "train"]):
        with toy_writer(tmp_path / "c", split) as writer:
            writer.add(**image | {"gt_boxes": image["gt_boxes"] + 9 * shift})
    cache = Cache(tmp_path / "c")
    test, train = (next(cache.parts(split, {"union_features"})).union_features for split in ("test", "train"))
    assert test[0].nbytes == 512
    np.testing.assert_array_equal(test, train)
    with pytest.raises(CacheError, match="was made from features with 700 columns"):
        toy_writer(tmp_path / "c", "val").add(**toy_image(rng, 0, feature_width=600))


def test_tensors_are_copied_whatever_their_type(tmp_path, rng):
    image = toy_image(rng, 0)
    logits = torch.tensor(image["logits"], dtype=torch.float32, requires_grad=True)
    features = torch.tensor(image["union_features"]).bfloat16()
    with toy_writer(tmp_path / "c", "test") as writer:
        writer.add(**image | {"logits": logits, "union_features": features})
        logits.data.zero_()
    (part,) = Cache(tmp_path / "c").parts("test")
    np.testing.assert_array_equal(part.logits, image["logits"].astype(np.float32))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"logits": np.full((12, 6), np.nan)}, "logits holds a NaN"),
        ({"union_features": np.full((12, 12), 1e6)}, "overflows float16"),
        ({"logits": np.zeros((12, 5))}, "background column"),
        ({"logits": np.zeros((11, 6))}, "logits has 11 rows, but pairs has 12"),
        ({"gt_labels": [0, 1, 1, 1]}, "count from 1"),
        ({"gt_labels": [1.5, 1, 1, 1]}, "whole numbers"),
        ({"gt_labels": list("abcd")}, "must hold numbers"),
        ({"gt_relations": [[0, 4, 1]]}, "gt_relations holds 4"),
        ({"gt_relations": [[0, 1, 6]]}, "predicate of gt_relations holds 6"),
        ({"pairs": [[0, 1]] * 12}, "one pair twice"),
        ({"gt_boxes": [[50, 50, 10, 10]] * 4}, "x1, y1, x2, y2"),
        ({"scores": [1, 1, 1, 87]}, "scores holds 87"),
        ({"logits": None}, "no logits"),
        ({"size": (0, 10)}, "width and height"),
        ({"union_features": None}, "union_features is missing, but it was given for the first image"),
    ],
)
def test_a_bad_image_is_named_and_the_split_is_not_committed(tmp_path, rng, change, cause):
    writer = toy_writer(tmp_path / "c", "test")
    writer.add(**toy_image(rng, "good"))
    with pytest.raises(CacheError, match=f"image bad: .*{cause}"), writer:
        writer.add(**toy_image(rng, "bad") | change)
    assert Cache.find(tmp_path / "c") is None


@pytest.mark.usefixtures("small_parts")
def test_a_loop_that_died_leaves_nothing_in_the_next_one(tmp_path, rng):
    abandoned = toy_writer(tmp_path / "c", "test")
    for number in range(7):
        abandoned.add(**toy_image(rng, f"abandoned {number}"))
    with pytest.raises(CacheError, match="unfinished"):
        Cache(tmp_path / "c").parts("test")
    for name in ("c", "clean"):
        write_toy_cache(tmp_path / name, [("test", 4)])
    assert folder_contents(tmp_path / "c") == folder_contents(tmp_path / "clean")


@pytest.mark.usefixtures("small_parts")
def test_of_two_interleaved_writers_the_first_to_finish_holds(tmp_path, rng):
    first, second = (toy_writer(tmp_path / "c", "test") for _ in range(2))
    for number in range(7):
        first.add(**toy_image(rng, f"first {number}"))
        second.add(**toy_image(rng, f"second {number}"))
    first.close()
    before = folder_contents(tmp_path / "c")
    with pytest.raises(CacheError, match="another writer"):
        second.close()
    assert folder_contents(tmp_path / "c") == before
    ids = [image for part in Cache(tmp_path / "c").parts("test") for image in part.image_ids]
    assert ids == [f"first {number}" for number in range(7)]


@pytest.mark.parametrize(
    ("split", "options", "cause"),
    [
        ("test", {}, "already has a split test"),
        ("val", {"model": "other"}, "different model"),
        ("val", {"predicates": PREDICATES[::-1]}, "predicate 1 is 'on' in"),
        ("../val", {}, "cannot name a split"),
        ("generators", {}, "cannot name a split"),
    ],
)
def test_nothing_else_mixes_into_a_cache(tmp_path, rng, split, options, cause):
    location = write_toy_cache(tmp_path / "c", [("test", 2)], model="mine")
    before = folder_contents(tmp_path)
    with pytest.raises(CacheError, match=cause):
        toy_writer(location, split, **options).add(**toy_image(rng, 0))
    assert folder_contents(tmp_path) == before


def test_a_folder_of_other_files_is_not_taken_for_a_cache(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(CacheError, match="holds other files"):
        toy_writer(tmp_path, "test")


def test_a_newer_format_is_refused(tmp_path, refused):
    root = write_toy_cache(tmp_path / "c", [("test", 2)]) / "zarr.json"
    metadata = json.loads(root.read_text())
    metadata["attributes"]["sbg"]["format_version"] = FORMAT_VERSION + 1
    root.write_text(json.dumps(metadata))
    assert "newer sbg" in refused("eval", "--cache", root.parent, "--out", tmp_path / "results")


def test_the_ground_truth_digest_ignores_where_parts_end(tmp_path, monkeypatch):
    digests = []
    for part_images, count in [(3, 8), (5, 8), (5, 7)]:
        monkeypatch.setattr(writer_module, "PART_IMAGES", part_images)
        location = write_toy_cache(tmp_path / f"{part_images}-{count}", [("test", count)])
        digests.append(Cache(location).manifest("test").ground_truth)
    assert digests[0] == digests[1] != digests[2]


def test_pairs_chosen_by_the_ground_truth_are_recognised(tmp_path, rng):
    image = toy_image(rng, 0)
    with toy_writer(tmp_path / "c", "test") as writer:
        annotated = {
            "pairs": image["gt_relations"][:, :2],
            "logits": image["logits"][:3],
            "union_features": None,
        }
        writer.add(**image | annotated)
    assert writer.manifest.coverage == "annotated"


def test_memory_does_not_grow_with_the_split(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(writer_module, "PART_BYTES", 2 << 20)
    image = toy_image(rng, 0, objects=30, feature_width=256)
    peaks = []
    for count in (10, 100):
        tracemalloc.start()
        with toy_writer(tmp_path / str(count), "train") as writer:
            for number in range(count):
                writer.add(**image | {"image_id": number})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_arrays_of_several_chunks_read_as_zarr_reads_them(tmp_path, monkeypatch):
    monkeypatch.setattr("sbg.cache_schema.bundle._CHUNK_BYTES", 220)
    cache = Cache(write_toy_cache(tmp_path / "c", [("test", 5)]))
    group = zarr.open_group(tmp_path / "c", mode="r")["test"][cache.manifest("test").parts[0]]
    assert group["logits"].nchunks == 7
    for name, array in next(cache.parts("test", {"union_features"})).arrays().items():
        np.testing.assert_array_equal(array, group[name][:], strict=True)
