"""`sbg.predict` as a notebook uses it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from sbg.core.errors import UserError
from sbg.predict import BoxesFile, draw_graph, load_predictor, predict_files
from sbg.predict.images import rgb_image
from tests.datasets.writers import write_json
from tests.manual.pages import code_blocks

BOXES = [[5, 5, 60, 50], [30, 40, 95, 90], [70, 10, 90, 60]]
COLOUR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


@pytest.fixture(scope="module")
def predictor(sgcls_project):
    return load_predictor(str(sgcls_project / "sbg.toml"))


@pytest.fixture
def image(sgcls_project):
    with Image.open(sgcls_project / "new.png") as file:
        return file.crop((0, 0, 128, 100))


@pytest.fixture
def turned(image, tmp_path):
    """A file that shows `image` once its EXIF rotation is applied."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    return tmp_path / "turned.png"


def test_every_form_of_an_image_gives_one_graph_and_one_drawing(predictor, image, turned, tmp_path):
    expected = predictor.graph(image, BOXES)
    assert predictor.graph(ImageOps.invert(image), BOXES).as_json() != expected.as_json()
    draw_graph(image, expected, tmp_path / "expected.png")
    tensor = torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255
    for form in (turned, str(turned), image.convert("CMYK"), np.asarray(image), tensor):
        assert predictor.graph(form, BOXES).as_json() == expected.as_json()
    for form in (str(turned), tensor):
        draw_graph(form, expected, str(tmp_path / "drawn.png"))
        assert (tmp_path / "drawn.png").read_bytes() == (tmp_path / "expected.png").read_bytes()


def test_a_path_gives_what_the_command_writes(predictor, sgcls_project, turned, tmp_path, sbg):
    boxes = write_json(tmp_path / "boxes.json", {turned.name: {"boxes": BOXES}})
    sbg("predict", turned, "--out", tmp_path, "--boxes", boxes, "--config", sgcls_project / "sbg.toml")
    written = json.loads((tmp_path / "turned.json").read_bytes())
    header = {"picture": "turned.png", "width": 128, "height": 100}
    assert written == header | predictor.graph(turned, BOXES).as_json(20)


def test_a_pil_image_is_not_turned_by_its_exif_tag(image, turned):
    with Image.open(turned) as file:
        assert np.array_equal(rgb_image(file), image.transpose(Image.Transpose.ROTATE_90))
        assert np.array_equal(rgb_image(ImageOps.exif_transpose(file)), image)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode_gives_its_grey(mode):
    levels = np.array([[0, 255]] if mode == "1" else [[0, 64, 200, 255]], np.uint8)
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (4, 1), levels.repeat(2).tobytes())
    else:
        image = Image.fromarray(levels).convert({"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}.get(mode, "L"))
        image = image.convert(mode)
    rounding = 2 if mode == "LAB" else 0
    np.testing.assert_allclose(np.asarray(rgb_image(image), int), np.dstack([levels] * 3), atol=rounding)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (np.dstack([COLOUR, GREY]), COLOUR),
        (COLOUR[..., ::-1].copy()[..., ::-1], COLOUR),
        (COLOUR.transpose(2, 0, 1), COLOUR),
        (COLOUR.astype(np.int64), COLOUR),
        (COLOUR.astype(np.uint16) * 256 + 7, COLOUR),
        (COLOUR / 255, COLOUR),
        (torch.tensor(COLOUR), COLOUR),
        (torch.tensor(COLOUR / 255).half().requires_grad_(), COLOUR),
        (GREY, GREY),
        (GREY[..., None], GREY),
        (torch.tensor(GREY)[None], GREY),
        (GREY > 99, 255 * (GREY > 99)),
        (Image.fromarray(GREY / np.float32(255)), GREY),
        (Image.fromarray(GREY.astype(np.int32) * 256), GREY),
    ],
)
def test_layouts_and_number_types(form, expected):
    assert np.array_equal(rgb_image(form), np.broadcast_to(np.atleast_3d(expected), COLOUR.shape))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (COLOUR[:3], "first or last"),
        (COLOUR[None], r"shape \(1, 6, 9, 3\); give one image"),
        (COLOUR[..., :2], "1, 3 or 4 channels"),
        (COLOUR[:0], r"shape \(0, 9, 3\)"),
        (COLOUR.astype(np.float32), "floats from 0 to 1"),
        (COLOUR / 255 - 0.5, "not normalised"),
        (COLOUR.astype(np.int32) * 2, "integers from 0 to 255"),
        (np.where(COLOUR > 9, 0.5, np.nan), "from nan to nan"),
        (Image.fromarray(GREY * np.float32(100)), "floats from 0 to 1"),
        (None, "the image is None"),
        (object(), "holds no numbers"),
        ("nowhere.png", "nowhere.png: no such"),
    ],
)
def test_what_is_ambiguous_or_no_image_is_refused(predictor, form, cause):
    with pytest.raises(UserError, match=cause):
        predictor.graph(form, BOXES)


@pytest.mark.parametrize(
    ("labels", "first_class"),
    [
        (["road", "car", "person"], 1),
        (np.array(["road", "car", "person"]), 1),
        (["road", 0, 1], 0),
        (torch.tensor([6, 1, 2]), 1),
    ],
)
def test_labels_are_names_or_numbers(predictor, image, labels, first_class):
    graph = predictor.graph(image, BOXES, labels, first_class=first_class)
    assert [graph.classes[label] for label in graph.labels] == ["road", "car", "person"]


@pytest.mark.parametrize("name", ["dog", "__background__"])
def test_an_unknown_name_is_kept_without_relations(predictor, image, name):
    graph = predictor.graph(image, BOXES, ["car", name, "road"], scores=[0.9, 0.8, 0.7])
    assert [graph.classes[label] for label in graph.labels] == ["car", name, "road"]
    assert graph.object_scores.tolist() == pytest.approx([0.9, 0.8, 0.7])
    assert (graph.unmatched, graph.pairs.tolist()) == ((name,), [[0, 2], [2, 0]])
    without = predictor.graph(image, [BOXES[0], BOXES[2]], ["car", "road"])
    assert np.array_equal(graph.corrected, without.corrected)


def test_no_label_need_be_known(predictor, image):
    graph = predictor.graph(image, BOXES, ["forklift", "pallet", "forklift"])
    assert [entry["label"] for entry in graph.as_json()["objects"]] == ["forklift", "pallet", "forklift"]
    assert graph.headline() == "3 objects, no relation"


def test_paths_may_be_strings(sgcls_project, tmp_path):
    generator = next(sgcls_project.glob("cache.zarr/*/*.safetensors"))
    predictor = load_predictor(checkpoint=f"{sgcls_project}/model.safetensors", generator=str(generator))
    boxes = BoxesFile.read(f"{sgcls_project}/boxes.json")
    for paths in (f"{sgcls_project}/new.png", [f"{sgcls_project}/new.png"]):
        (outcome,) = predict_files(predictor, paths, str(tmp_path), boxes)
        assert outcome.graph.method == "sbg-balanced"
        assert outcome.written == (tmp_path / "new.json", tmp_path / "new.graph.png")


def test_a_notebook_shows_one_line(predictor, image):
    assert repr(predictor) == (
        "<Predictor: transformer + sbg-balanced for sgcls, 6 classes, 11 predicates, "
        f"on {predictor.model.device}>"
    )
    graph = predictor.graph(image, BOXES)
    start = "<SceneGraph by transformer + sbg-balanced: "
    assert repr(graph) == f"{start}3 objects, 6 pairs, best {graph.headline()}>"
    assert repr(predictor.graph(image, BOXES[:1])) == f"{start}one object, no relation>"


def test_the_program_of_the_page(sgcls_project, image, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sgcls_project, tmp_path / "project"))
    image.save("photo.jpg")
    names = {}
    exec(*code_blocks("docs/reference/predict.md", "python"), names)
    assert [entry["label"] for entry in names["graph"].as_json()["objects"]] == ["car", "road"]
    assert Path("graph.png").is_file()
    assert Path("pair.png").is_file()
