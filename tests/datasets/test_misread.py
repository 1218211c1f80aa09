"""Files that were once misread without a word, each beside a look-alike that must pass."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sbg import load_settings
from sbg.core.errors import UserError
from sbg.datasets import load_dataset, read_image
from tests.datasets import writers
from tests.datasets.writers import WRITERS, Graph, all_scenes, coco_contents, edit_json, load, write_json

NO_PIXELS = ("--detector", "none")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sized(monkeypatch):
    """Returns graphs with boxes all over images of the given size, or over a share of each side."""

    def graphs(width, height, count=30, share=1.0):
        monkeypatch.setattr(writers, "WIDTH", width)
        monkeypatch.setattr(writers, "HEIGHT", height)
        rng, sides = np.random.default_rng(0), np.array([width, height]) * share
        starts = rng.uniform(0, 0.7, (count, 3, 2)) * sides
        boxes = np.concatenate([starts, starts + rng.uniform(0.1, 0.29, (count, 3, 2)) * sides], axis=2)
        return [
            Graph(
                str(100 + number),
                "test" if number < 5 else "train",
                (own // 2 * 2).astype(int).tolist(),
                [1, 2, 3 + number % 2],
                [(0, 1, 1), (1, 2, 1 + number % 3)],
            )
            for number, own in enumerate(boxes)
        ]

    return graphs


def boxes_of(dataset):
    return {scene.image_id: scene.boxes.round(1).tolist() for scene in all_scenes(dataset)}


@pytest.mark.parametrize("size", [(2048, 1024), (800, 600), (320, 240)])
def test_pixels_under_boxes_1024(sized, size):
    graphs = sized(*size)
    writers.write_vg_h5(Path("data"), graphs)
    with pytest.raises(UserError, match="--box-scale pixels"):
        load(Path("data"))
    assert boxes_of(load(Path("data"), box_scale="pixels")) == {graph.name: graph.boxes for graph in graphs}

    writers.edit_h5("data/VG-SGG.h5", boxes_1024=lambda boxes: boxes * 1024 / size[0])
    assert boxes_of(load(Path("data"))) == {graph.name: graph.boxes for graph in graphs}


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in ("vg-h5", "vg1800")])
@pytest.mark.parametrize(("share", "cause"), [(2.5, "far outside"), (0.4, "top left quarter")])
def test_boxes_of_resized_images_in_every_format(sized, name, share, cause):
    WRITERS[name](Path("data"), graphs := sized(1000, 800, 45, share))
    with pytest.raises(UserError, match=f"{cause}.*--box-scale N"):
        load(Path("data"))
    read = sorted(boxes_of(load(Path("data"), box_scale=round(1000 * share))).values())
    expected = sorted(np.array([graph.boxes for graph in graphs]).tolist())
    np.testing.assert_allclose(np.sort(read, axis=None), np.sort(expected, axis=None) / share, atol=0.1)


def test_a_declared_format_does_not_excuse_boxes_that_nearly_all_lie_outside(sized):
    writers.write_coco(Path("data"), sized(1000, 800, share=3))
    with pytest.raises(UserError, match="far outside"):
        load(Path("data"), box_format="xywh")


def test_few_or_declared_boxes_may_lie_in_a_corner(sized):
    writers.write_coco(Path("many"), sized(1000, 800, 45, 0.4))
    assert len(all_scenes(load(Path("many"), box_scale="pixels"))) == 45
    write_json(Path("few.json"), coco_contents(sized(1000, 800, count=6, share=0.4)))
    assert len(all_scenes(load(Path("few.json")))) == 6


def splits_by(dataset, key):
    found = {}
    for split, scenes in dataset.splits.items():
        for scene in scenes:
            found.setdefault(key(scene.file_name), set()).add(split)
    return found


@pytest.mark.parametrize(("folders", "separator"), [(12, "/"), (4, "\\"), (2, "/")])
def test_each_of_many_folders_stays_in_one_split(sized, sbg, folders, separator):
    graphs = sized(640, 480, 60)
    for number, graph in enumerate(graphs):
        graph.name = f"frames/video{number % folders}{separator}{number}"
    write_json(Path("data.json"), coco_contents(graphs))
    printed, dataset = sbg("init", "data.json", *NO_PIXELS), load_dataset(load_settings().data)
    sides = splits_by(dataset, lambda name: name.rpartition("/")[0])
    assert {len(splits) for splits in sides.values()} == {1 if folders > 2 else 3}
    assert (f"lie in {folders} folders" in printed) == (folders > 2)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("evidence", ["boxes", "pixels"])
def test_mirrored_copies_stay_together(sized, axes, evidence):
    graphs, rng = sized(96, 64, 60), np.random.default_rng(0)
    for original, copy in zip(graphs[:30], graphs[30:], strict=True):
        copy.name = f"flip_{original.name}"
        if evidence == "boxes":
            boxes = np.array(original.boxes)
            for axis in axes:
                boxes[:, [axis, axis + 2]] = (96, 64)[axis] - 1 - boxes[:, [axis + 2, axis]]
            copy.boxes, copy.labels = boxes.tolist(), original.labels
        else:
            pixels = rng.integers(256, size=(8, 12, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
            Image.fromarray(pixels).save(f"{original.name}.jpg")
            Image.fromarray(np.flip(pixels, [1 - axis for axis in axes])).save(f"{copy.name}.jpg")
    dataset = load(write_json(Path("data.json"), coco_contents(graphs)))
    sides = splits_by(dataset, lambda name: name.removeprefix("flip_"))
    assert [len(splits) for splits in sides.values()] == [1] * 30
    assert len(dataset.splits["test"]) == 18


def test_the_name_of_an_h5_file_changes_nothing(sized):
    graphs = sized(1024, 512)
    graphs[0].relations *= 2
    for stem in ("VG", "VG-SGG"):
        writers.write_vg_h5(Path(stem), graphs, stem)
    assert writers.graphs_of(load(Path("VG"))) == writers.graphs_of(load(Path("VG-SGG")))


@pytest.mark.parametrize("exif", [b"JUNKJUNKJUNK", b"II*\0", b"MM\0*\0\0\0\x08\xff\xff\x01"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_a_malformed_exif_block_means_not_rotated(sized, exif, suffix):
    contents = coco_contents(sized(96, 64, 6))
    for number, image in enumerate(contents["images"]):
        image["file_name"] = f"{number}.{suffix}"
        pixels = np.random.default_rng(number).integers(256, size=(64, 96, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(image["file_name"], dpi=(72, 72), exif=b"Exif\0\0" + exif)
    scenes = all_scenes(load(write_json(Path("data.json"), contents)))
    assert [read_image(scene).size for scene in scenes] == [(96, 64)] * 6


def test_an_unknown_image_of_a_split_file_is_corrupt_only_in_visual_genome(sized):
    writers.write_vg_h5(Path("data"), graphs := sized(1024, 512))
    splits = write_json(Path("splits.json"), {"train": ["1592.jpg", *(graph.name for graph in graphs)]})
    with pytest.raises(UserError, match="not in the annotations"):
        load(Path("data"), splits=splits)


def test_a_whole_psg_test_set_has_no_note(sized):
    writers.write_psg(Path("data"), sized(640, 480))
    assert not load(Path("data")).test_notes
    edit_json(next(Path("data").glob("*.json")), lambda file: file["test_image_ids"].append("9"))
    assert "1 of the 6 images" in load(Path("data")).test_notes[0]


def test_the_case_of_corners_in_pixels(shared, sbg, refused):
    folder = shared / "cases/files/h5-pixel-corners"
    for options in ((), ("--box-format", "xyxy")):
        assert "--box-scale pixels" in refused("init", folder, *NO_PIXELS, *options)
    assert "--box-format xyxy" in refused("init", folder, *NO_PIXELS)
    sbg("init", folder, *NO_PIXELS, "--box-scale", "pixels", "--box-format", "xyxy")
    assert boxes_of(load_dataset(load_settings().data))["1"][0] == [275, 582, 435, 711]


def test_the_case_of_missing_test_images(shared, sbg):
    folder = shared / "cases/files/psg-missing-test-images"
    assert "6 of the 10" in sbg("init", folder, *NO_PIXELS, "--model", "frequency")
    sbg("train-sgg")
    sbg("extract")
    assert "The test set is shortened" in sbg("eval", "--no-report")
    assert "shortened" not in sbg("eval", "--no-report", "--split", "val")
    sbg("table", "results")
    for name in ("table.csv", "table.md", "table.tex"):
        assert "The test set is shortened" in Path("results", name).read_text(encoding="utf-8")


def test_the_case_of_a_corrupt_image_in_a_split_file(shared, sbg):
    folder = shared / "cases/files/split-names-corrupt-image"
    assert "corrupt in Visual Genome" in sbg(
        "init", folder / "data", "--splits", folder / "splits.json", *NO_PIXELS
    )
    assert list(map(len, load_dataset(load_settings().data).splits.values())) == [8, 2, 2]


def test_the_case_of_relationships_beside_objects(shared):
    scenes = all_scenes(load(shared / "cases/files/vg-relationships-with-objects"))
    assert (len(scenes), sum(len(scene.relations) for scene in scenes)) == (12, 36)
