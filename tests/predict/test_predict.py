import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from sbg.cache_schema import Cache
from sbg.core.errors import UserError
from sbg.corrections.changes import ChangedPredicates
from sbg.models import load_weights
from sbg.models.weights import save_weights
from sbg.pairs import Pairs
from sbg.predict import load_predictor
from sbg.settings import load_settings
from sbg.train_bgan import load_generators
from tests.datasets.writers import write_json

BOXES = [[5, 5, 60, 50], [30, 40, 120, 90], [70, 10, 110, 60]]


@pytest.fixture(autouse=True)
def folder(sgcls_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sgcls_project, tmp_path / "moved project"))


def read(path):
    return json.loads(Path(path).read_bytes())


def given(*names, **entry):
    return "--boxes", write_json(Path("given.json"), {name: {"boxes": BOXES} | entry for name in names})


def test_the_graph_before_and_after(sbg):
    sbg("predict", "new.png", "--out", "out", "--boxes", "boxes.json", "--top", 5, "--pair", 0, 1)
    sbg("predict", "new.png", "--out", "plain", "--boxes", "boxes.json", "--top", 99, "--no-generator")
    graph, plain = read("out/new.json"), read("plain/new.json")
    assert (graph["method"], plain["method"]) == ("sbg-balanced", "none")
    assert [entry["box"] for entry in graph["objects"]] == read("boxes.json")["new.png"]["boxes"]
    scores = [entry["score"] for entry in graph["relations"]]
    assert scores == sorted(scores, reverse=True)
    assert len(scores) == 5
    for entry in graph["relations"]:
        assert {"subject": entry["subject"], "object": entry["object"]} | entry["uncorrected"] in plain[
            "relations"
        ]
    assert sorted(path.name for path in Path("out").iterdir()) == [
        ".sbg",
        "new.graph.png",
        "new.json",
        "new.pair.png",
    ]


def test_the_scores_are_those_that_eval_takes_from_the_cache():
    cache = Cache("cache.zarr")
    (generator,) = load_generators(cache)
    (part,) = cache.parts("test", features=generator.feature_arrays)
    with Image.open("new.png") as image:
        graph = load_predictor(load_settings(), strength=1).graph(
            image, read("boxes.json")["new.png"]["boxes"]
        )
    assert np.array_equal(graph.pairs, part.pairs)
    wanted = generator.score(Pairs.from_part(part, generator.header, torch.device("cpu")))
    np.testing.assert_allclose(graph.corrected, wanted, rtol=1e-2, atol=1e-5)


def test_the_weights_and_a_generator_file_are_enough(sbg):
    sbg("predict", "new.png", "--out", "project", "--boxes", "boxes.json")
    cache = Cache("cache.zarr")
    Path("g.safetensors").write_bytes(cache.read_generator(cache.generator_names()[0]))
    shutil.rmtree("cache.zarr")
    Path("sbg.toml").unlink()
    files = "--checkpoint", "model.safetensors", "--generator", "g.safetensors"
    sbg("predict", "new.png", "--out", "alone", "--boxes", "boxes.json", *files)
    assert read("alone/new.json") == read("project/new.json")


def rewrite_changes(changes):
    cache = Cache("cache.zarr")
    (generator,) = load_generators(cache)
    generator.changes = changes
    cache.write_generator(cache.generator_names()[0], generator.to_bytes())
    generator.save("g.safetensors")


def test_a_generator_is_applied_as_far_as_validation_showed_a_gain(sbg, refused):
    def applied(*options):
        output = sbg("predict", "new.png", "--boxes", "boxes.json", *options)
        return read("graphs/new.json").get("strength"), output

    harm = ChangedPredicates(1, 100, 60, 10, 40)
    rewrite_changes([ChangedPredicates(0, 100, 20, 15, 1), ChangedPredicates(0.1, 100, 30, 20, 5), harm])
    assert applied()[0] == applied("--generator", "g.safetensors")[0] == 0.1
    rewrite_changes([harm])
    strength, output = applied()
    assert (strength, read("graphs/new.json")["method"]) == (None, "none")
    assert "sbg-balanced is left out" in output
    assert "10 pairs become right and 40 become wrong" in output
    assert applied("--strength", 0.5)[0] == 0.5
    strength, output = applied("--generator", "g.safetensors")
    assert strength == 1
    assert "because you named it" in output
    assert "--no-generator" in refused("predict", "new.png", "--strength", 1, "--no-generator")


def test_a_generator_without_a_record_is_validated_on_the_spot():
    before = load_predictor(load_settings()).generator.strength
    rewrite_changes([])
    assert load_predictor(load_settings()).generator.strength == before


def test_a_generator_of_another_model_is_refused(sbg, refused):
    model = load_weights("model.safetensors")
    next(model.relation.parameters()).add_(1)
    save_weights(model, Path("model.safetensors"), {})
    start = "predict", "new.png", "--out", "out", "--boxes", "boxes.json"
    assert "another model" in refused(*start)
    sbg(*start, "--checkpoint", "model.safetensors")
    assert read("out/new.json")["method"] == "none"


def test_every_image_mode_gives_the_graph_of_its_plain_form(sbg):
    with Image.open("new.png") as image:
        palette = image.crop((0, 0, 128, 100)).quantize(64)
    colour, grey = palette.convert("RGB"), palette.convert("L")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    forms = {
        "colour.png": (colour, {}),
        "colour alpha.png": (colour.convert("RGBA"), {}),
        "colour cmyk.tif": (colour.convert("CMYK"), {}),
        "colour palette.png": (palette, {"transparency": bytes([255] * 64)}),
        "colour gif.GIF": (palette, {}),
        "colour webp.webp": (colour, {"lossless": True}),
        "colour turned.png": (colour.transpose(Image.Transpose.ROTATE_90), {"exif": exif}),
        "grey.png": (grey.convert("RGB"), {}),
        "grey 8.png": (grey, {}),
        "grey 16.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}),
        "grey alpha.png": (grey.convert("LA"), {}),
    }
    Path("forms").mkdir()
    for name, (form, options) in forms.items():
        form.save(Path("forms", name), **options)
    sbg("predict", "forms", "--out", "out", "--top", 2, *given(*forms, width=128, height=100))
    graphs = {Path(name).stem: read(f"out/{Path(name).stem}.json") | {"picture": None} for name in forms}
    assert graphs["colour"] != graphs["grey"]
    for name, graph in graphs.items():
        assert graph == graphs[name.split()[0]], name


def test_one_unreadable_image_is_named_and_the_rest_are_done(refused):
    Path("cut.png").write_bytes(Path("new.png").read_bytes()[:500])
    line = refused("predict", "cut.png", "new.png", "--out", "out", *given("cut.png", "new.png"))
    assert line.startswith("Error: cut.png: the image cannot be read")
    assert [path.name for path in Path("out").glob("*.json")] == ["new.json"]


def test_nothing_but_an_images_own_output_is_overwritten(sbg):
    Path("in/deeper").mkdir(parents=True)
    for name in ("in/a.png", "in/deeper/a.png"):
        shutil.copy("new.png", name)
    Path("in/a.json").write_text("mine")
    for _ in range(2):
        sbg("predict", "in", "in/a.png", "--out", "in", *given("a.png", "deeper/a.png"))
    assert [read(f"in/a-{number}.json")["picture"] for number in (2, 3)] == ["a.png", "deeper/a.png"]
    assert len(list(Path("in").glob("*.json"))) == 3
    assert Path("in/a.json").read_text() == "mine"
    assert Path("in/a.png").read_bytes() == Path("new.png").read_bytes()


def test_labels_by_name_or_number_are_taken_as_they_are(sbg):
    sbg("predict", "new.png", "--out", "out", *given("new.png", labels=["road", 1, "2"]))
    objects = read("out/new.json")["objects"]
    assert [(entry["label"], entry["score"]) for entry in objects] == [("road", 1), ("car", 1), ("person", 1)]


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_boxes_for_a_relation(sbg, count):
    sbg("predict", "new.png", "--out", "out", *given("new.png", boxes=BOXES[:count]))
    graph = read("out/new.json")
    assert (len(graph["objects"]), graph["relations"]) == (count, [])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"labels": [1, 2, "99"]}, "'new.png' has the unknown label '99'"),
        ({"labels": [0, 1, 2]}, "'new.png' has the unknown label 0"),
        ({"labels": [1]}, "'new.png' has 3 boxes but 1 labels"),
        ({"boxes": [[50, 50, 20, 20]]}, "box 0 of 'new.png' has no area"),
        ({"boxes": [[200, 0, 300, 20]]}, "box 0 of 'new.png' lies outside"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "'new.png': the boxes look like fractions"),
        ({"boxes": BOXES * 334}, "'new.png' has 1,002 boxes, over the limit"),
        ({"width": 256, "height": 256}, "'new.png' is given as 256×256"),
    ],
)
def test_wrong_boxes_are_named(refused, entry, message):
    assert f"given.json: {message}" in refused(
        "predict", "new.png", "--out", "out", *given("new.png", **entry)
    )
    assert not list(Path().glob("out/*"))


def test_a_base_name_that_fits_several_images_is_refused(sbg, refused):
    for folder in ("frames/a", "frames/b"):
        Path(folder).mkdir(parents=True)
        shutil.copy("new.png", folder)
    assert "'new.png' fits several images" in refused("predict", "frames", "--out", "out", *given("new.png"))
    sbg("predict", "frames", "--out", "out", *given("a/new.png", "b/new.png"))
    assert len(list(Path("out").glob("*.json"))) == 2


def test_boxes_and_labels_in_other_conventions(sbg, refused):
    start = "predict", "new.png", "--out"
    sbg(*start, "clean", *given("new.png", labels=[1, 2, 3]))
    other = given("new.png", boxes=[[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in BOXES], labels=[0, 1, 2])
    assert "--box-format xywh" in refused(*start, "other", *other)
    assert "--first-class 0" in refused(*start, "other", *other, "--box-format", "xywh")
    sbg(*start, "other", *other, "--box-format", "xywh", "--first-class", 0)
    assert read("other/new.json") == read("clean/new.json")


def test_the_python_api_has_the_same_checks():
    predictor, image = load_predictor(load_settings()), Image.open("new.png").convert("RGB")
    fractions = np.array(BOXES) / 128
    for boxes, labels, cause in [
        (fractions, None, "normalized-xyxy"),
        ([[50, 50, 20, 20], *BOXES], None, "box_format='xywh'"),
        (BOXES, [0, 1, 2], "first_class=0"),
        (BOXES, [1, 2], "3 boxes but 2 labels"),
    ]:
        with pytest.raises(UserError, match=cause):
            predictor.graph(image, boxes, labels)
    declared = predictor.graph(image, fractions, [0, 1, 2], box_format="normalized-xyxy", first_class=0)
    assert declared.as_json(9) == predictor.graph(image, BOXES, [1, 2, 3]).as_json(9)


def test_missing_input_is_named(refused):
    Path("empty").mkdir()
    assert "--boxes FILE" in refused("predict", "new.png", "--out", "out")
    assert "no entry 'new.png'" in refused("predict", "new.png", "--out", "out", *given("other.png"))
    assert "no.png: no such image" in refused("predict", "no.png", "--out", "out", *given("no.png"))
    assert "empty: this folder has no images" in refused("predict", "empty", "--out", "out", *given("no.png"))
    assert "no pair 0 7" in refused("predict", "new.png", "--out", "out", "--pair", 0, 7, *given("new.png"))


OWN_METHOD = """
import sbg, torch

class Favourite(sbg.Correction):
    feature_arrays, predicate = frozenset({"union_features"}), 0

    def fit(self, train, val):
        self.factors = 1 + 1e9 * (torch.arange(len(train.counts)) == self.predicate)

    def score(self, pairs):
        assert pairs.features.shape[1] == self.header.feature_width
        return pairs.probabilities * self.factors
"""


def test_a_method_takes_the_place_of_the_generator_and_can_load_the_fit_of_eval(sbg, refused):
    Path("mine.py").write_text(OWN_METHOD)
    method = "--method", "mine.py:Favourite", "--set", "predicate=2", "--name", "third"
    sbg("predict", "new.png", "--boxes", "boxes.json", *method)
    graph = read("graphs/new.json")
    assert graph["method"] == "third"
    assert {entry["predicate"] for entry in graph["relations"]} == {Cache("cache.zarr").header.predicates[3]}
    sbg("eval", "--no-report", *method, "--save-fit", "third.fit")
    Path("mine.py").write_text(OWN_METHOD.replace("self.factors = 1 +", "self.factors = 1 / 0 +"))
    sbg("predict", "new.png", "--boxes", "boxes.json", *method, "--load-fit", "third.fit", "--out", "loaded")
    assert read("loaded/new.json")["relations"] == graph["relations"]
    Path("mine.py").write_text(OWN_METHOD)
    assert "has no strength" in refused("predict", "new.png", *method, "--strength", 1)
    assert "takes the place of" in refused("predict", "new.png", *method, "--no-generator")
    assert "not extracted from the model" in refused("predict", "new.png", *method, "--checkpoint", "starter")


def test_any_row_of_the_table_can_be_the_method(sbg, refused):
    def relations(row):
        sbg("predict", "new.png", "--boxes", "boxes.json", "--method", row, "--out", row)
        assert read(f"{row}/new.json")["method"] == row
        return read(f"{row}/new.json")["relations"]

    sbg("eval", "--no-report")
    rows = {row["method"]: row for row in read("results/run.json")["rows"]}
    tuned = rows["reweight@val"]["settings"]["strength"]
    assert relations("reweight@val") == relations(f"reweight@{tuned:g}") != relations("reweight@7")
    assert '"reweight"' in refused("predict", "new.png", "--method", "reweigh")
