"""No image is in two splits of a cache, whatever it is called there."""

import shutil

import numpy as np
import pytest

from sbg import Cache, CacheError, UserError, load_generator
from sbg.cache_schema.images import as_digests, is_among
from sbg.evaluate import evaluate
from sbg.train_bgan import load_generators, train_bgan
from tests.toy_outputs import folder_contents, toy_image, toy_writer


def write(location, split, keys, change=lambda image: image):
    """Each split is numbered from 0."""
    with toy_writer(location, split) as writer:
        for number, key in enumerate(keys):
            writer.add(**change(toy_image(np.random.default_rng(key), number)))
    return location


def reordered(image):
    last = len(image["gt_boxes"]) - 1
    relations = np.column_stack([last - image["gt_relations"][:, :2], image["gt_relations"][:, 2]])
    return image | {
        "gt_boxes": image["gt_boxes"][::-1],
        "gt_labels": image["gt_labels"][::-1],
        "gt_relations": np.vstack([relations[::-1], relations[:1]]),
        "pairs": last - image["pairs"],
    }


@pytest.mark.parametrize(
    ("first", "second"), [("train", "test"), ("test", "val"), ("val", "train"), ("train", "mine")]
)
def test_an_overlap_is_refused_with_the_splits_and_the_count(tmp_path, first, second):
    write(tmp_path / "c", first, range(10))
    before = folder_contents(tmp_path)
    with pytest.raises(CacheError, match=f"of the 8 images of {second}, 3 are also in {first}"):
        write(tmp_path / "c", second, range(7, 15), reordered)
    assert folder_contents(tmp_path) == before


def test_ids_from_0_a_subset_of_test_and_unannotated_images_are_no_overlap(tmp_path):
    for split, keys in [("train", range(5)), ("test", range(5, 10)), ("subset", range(5, 7))]:
        write(tmp_path / "c", split, keys)
    write(tmp_path / "c", "val", range(10), lambda image: image | {"gt_relations": []})
    assert Cache(tmp_path / "c").splits() == ["train", "val", "test", "subset"]


def test_an_image_decides_where_both_images_have_one():
    known = as_digests([(1, 10), (2, 0), (0, 0)])
    images = {
        (1, 10): True,
        (1, 11): False,
        (3, 10): True,
        (1, 0): True,
        (2, 12): True,
        (3, 0): False,
        (0, 0): False,
    }
    assert is_among(as_digests(images), known).tolist() == list(images.values())


def test_splits_that_were_copied_together_by_hand_are_not_scored(tmp_path):
    write(tmp_path / "c", "train", range(10))
    shutil.copytree(write(tmp_path / "other", "test", range(8, 12)) / "test", tmp_path / "c/test")
    with pytest.raises(CacheError, match="2 are also in train"):
        evaluate(tmp_path / "c")


def test_a_generator_remembers_its_images_and_its_splits(tmp_path, monkeypatch, sbg, refused):
    monkeypatch.chdir(tmp_path)
    location = tmp_path / "cache.zarr"
    for split, keys in [("train", range(10)), ("val", range(10, 15)), ("test", range(15, 20))]:
        write(location, split, keys)
    trained = train_bgan(location, iterations=1)
    saved = load_generator(location / "generators/sbg-balanced-seed0.safetensors")

    assert "sbg-balanced" in evaluate(write(tmp_path / "new", "test", range(30, 35)), [saved]).methods
    with pytest.raises(CacheError, match="trained or tuned on 2 of the 4 images"):
        evaluate(write(tmp_path / "seen", "test", [3, 12, 40, 41]), [saved])

    shutil.rmtree(location / "val")
    assert "sbg-balanced" in sbg("eval", "--no-report")
    write(location, "val", range(10, 15), lambda image: image | {"logits": 2 * image["logits"]})
    with pytest.raises(UserError, match="split val was replaced"):
        load_generators(location)
    with pytest.raises(UserError, match="trained on another val split"):
        evaluate(location, [trained])
    assert "results is out of date: split val" in refused("table", "results")


def test_a_generator_of_version_1_is_older_than_any_split_that_has_a_lineage(tmp_path, monkeypatch):
    with monkeypatch.context() as version_1:
        version_1.setattr("sbg.importing.writer.Lineage", lambda **_: None)
        generator = train_bgan(write(tmp_path / "c", "train", range(10)), iterations=1)
    generator.lineage = None
    Cache(tmp_path / "c").write_generator("sbg-balanced-seed0", generator.to_bytes())
    assert len(load_generators(tmp_path / "c")) == 1

    shutil.rmtree(tmp_path / "c/train")
    write(tmp_path / "c", "train", range(10), lambda image: image | {"logits": 2 * image["logits"]})
    with pytest.raises(UserError, match="split train was replaced"):
        load_generators(tmp_path / "c")
