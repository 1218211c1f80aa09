"""Which files `sbg init` reads, how it reads turned images, and where it puts images the second time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from sbg import load_settings
from sbg.datasets import load_dataset, read_image
from tests.datasets.writers import (
    HEIGHT,
    WIDTH,
    WRITERS,
    all_scenes,
    coco_contents,
    distinct_graphs,
    some_graphs,
    write_coco,
    write_json,
)
from tests.project.album import Album, saved_split

NO_PIXELS = ("--detector", "none")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_splits(*files):
    graphs = some_graphs(4 * len(files))
    for number, file in enumerate(files):
        write_json(Path("data", file), coco_contents(graphs[4 * number : 4 * number + 4]))


@pytest.mark.parametrize(
    "files",
    [
        ("train.json", "Val.json", "Test.JSON"),
        ("TRAIN/_annotations.coco.json", "Valid/annotations.json", "testing/labels.json"),
        (
            "annotations/instances_train2017.json",
            "annotations/instances_val2017.json",
            "annotations/test-dev.json",
        ),
        ("trainAnnotations.json", "dev.json", "test_annotations.json"),
    ],
)
def test_every_split_file_is_read_and_printed(sbg, files):
    write_splits(*files)
    write_json(Path("data/test_scores.json"), {"R@50": 1})
    printed = sbg("init", "data", *NO_PIXELS)
    assert all(f"Read {Path('data', file).absolute()}\n" in printed for file in files)
    splits = load_dataset(load_settings().data).splits
    assert [Path(scenes[0].file_name).stem for scenes in splits.values()] == ["100", "104", "108"]
    assert not Path("sbg-splits.json").exists()


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_of_every_format_is_printed(sbg, name):
    WRITERS[name](Path("data"), some_graphs())
    printed = sbg("init", "data", *NO_PIXELS)
    assert all(f"Read {file.absolute()}\n" in printed for file in Path("data").rglob("*.*"))


@pytest.mark.parametrize(
    ("files", "passed_over"),
    [
        (("train.json", "test.json", "test_2.json"), "test_2.json"),
        (("train.json", "val.json", "valid.json"), "valid.json"),
        (("annotations.json", "test.json"), "annotations.json"),
        (("train.json", "more/2024/test.json"), "more/2024/test.json"),
    ],
)
def test_no_file_that_looks_like_a_split_is_passed_over(sbg, refused, files, passed_over):
    write_splits(*files)
    assert f"{passed_over}: this file looks like" in refused("init", "data", *NO_PIXELS)


def test_the_same_holds_for_other_formats_and_a_named_file_is_a_choice(sbg, refused):
    WRITERS["vrd"](Path("data"), some_graphs())
    shutil.copy("data/annotations_test.json", "data/annotations_test_2.json")
    assert "annotations_test_2.json: this file looks like a test split" in refused("init", "data", *NO_PIXELS)
    assert "Not read: " in sbg("init", "data/annotations_train.json", *NO_PIXELS)


def write_turned(orientations, annotated_upright, writer="coco", suffix=".jpg"):
    """A data set whose first images are stored turned. Returns the pixels that its boxes refer to."""
    graphs = some_graphs()
    WRITERS[writer](Path("data"), graphs)
    wanted = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    wanted[:8, :8] = 255
    for number, graph in enumerate(graphs):
        orientation, exif = dict(enumerate(orientations)).get(number, 1), Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        stored = np.rot90(wanted, {1: 0, 3: 2, 6: 1, 8: 3}[orientation] * annotated_upright)
        path = Path("data", graph.split if writer == "coco" else "", f"{graph.name}.jpg")
        Image.fromarray(stored).save(path, {".jpg": "PNG", ".tif": "TIFF"}[suffix], exif=exif)
    return wanted


def assert_read_as(wanted):
    for scene in all_scenes(load_dataset(load_settings().data)):
        np.testing.assert_array_equal(read_image(scene), wanted)


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
@pytest.mark.parametrize("upright", [True, False])
@pytest.mark.parametrize("orientations", [(6, 8), (3, 6, 8)], ids=["quarter turns", "and a half turn"])
def test_quarter_turns_show_how_images_were_annotated(sbg, orientations, upright, suffix):
    wanted = write_turned(orientations, upright, suffix=suffix)
    sbg("init", "data", "--backbone", "tiny")
    assert_read_as(wanted)


@pytest.mark.parametrize("exif", ["upright", "raw"])
def test_a_half_turn_without_evidence_needs_a_setting(sbg, refused, exif):
    wanted = write_turned([3], exif == "upright")
    assert "100.jpg: the EXIF orientation" in refused("init", "data", "--backbone", "tiny")
    sbg("init", "data", "--backbone", "tiny", "--exif", exif)
    assert_read_as(wanted)


def test_a_turned_square_that_comes_later_is_refused_before_training(sbg, refused):
    Album("data")
    sbg("init", "data", "--backbone", "tiny")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 64)).save(Path("data", saved_split()["train"][0]), exif=exif)
    assert 'exif = "upright"' in refused("train-sgg")


def test_a_public_data_set_keeps_raw_pixel_order(sbg):
    wanted = write_turned([3], False, "gqa200")
    sbg("init", "data", "--backbone", "tiny")
    assert_read_as(wanted)


def homes(album):
    return {album.images[name]["id"]: split for split, names in saved_split().items() for name in names}


def test_known_images_keep_their_split_and_new_ones_get_their_share(sbg):
    album = Album("data", 30)
    sbg("init", "data", *NO_PIXELS)
    for _ in range(20):
        before = homes(album)
        album.add(1)
        sbg("init", "data", *NO_PIXELS, "--force")
        assert before.items() < homes(album).items()
    assert list(map(len, saved_split().values())) == [30, 6, 14]


def test_images_are_known_when_renumbered_edited_or_copied(sbg):
    album = Album("data", 30)
    sbg("init", "data", *NO_PIXELS)
    before, split = homes(album), saved_split()
    for number in reversed(range(30)):
        album.rename(f"{number}.png", f"{number + 1}.png")
    sbg("init", "data", *NO_PIXELS, "--force")
    assert homes(album) == before

    split = saved_split()
    for name in split["train"][:5]:
        album.put(name, labels=[1, 1, 1], paint=album.images[name]["paint"] + 500)
    for name in split["train"][5:]:
        album.put(f"a copy of {name}", **album.content(name))
    album.images = dict(reversed(album.images.items()))
    album.save()
    sbg("init", "data", *NO_PIXELS, "--force")
    assert saved_split() == split


def test_a_split_that_was_given_or_edited_by_hand_is_kept(sbg):
    album = Album("data", 10)
    names = list(album.images)
    chosen = {"train": names[:3], "val": names[3:5], "test": names[5:]}
    Path("mine.json").write_text(json.dumps(chosen))
    sbg("init", "data", *NO_PIXELS, "--splits", "mine.json")
    album.add(5)
    assert "5  images were left out, because they belong to no split" in sbg("init", "data", "--force")
    assert load_settings().data.splits == Path("mine.json").absolute()
    Path("sbg.toml").unlink()
    Path("mine.json").rename("sbg-splits.json")
    sbg("init", "data", *NO_PIXELS)
    splits = json.loads(load_settings().data.splits.read_bytes())
    assert sum(map(len, splits.values())) == 15
    assert {split: own[: len(chosen[split])] for split, own in splits.items()} == chosen


def test_a_second_init_moves_no_image_to_the_data_sets_own_split(sbg, refused):
    write_coco(Path("data"), graphs := distinct_graphs(20))
    names = [f"{graph.split}/{graph.name}.jpg" for graph in graphs]
    Path("mine.json").write_text(json.dumps({"train": names[:15], "test": names[15:]}))
    sbg("init", "data", *NO_PIXELS, "--splits", "mine.json")
    assert "would move it to" in refused("init", "data", "--force")
    sbg("init", "data", "--force", "--splits", "mine.json")
    assert saved_split()["test"] == names[15:]
