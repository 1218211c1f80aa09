"""`SceneGraphModel` with random weights: its shortcuts against plain loops, and its file."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from sbg.core.errors import UserError
from sbg.models import SceneGraphModel, load_model, load_weights
from sbg.models.boxes import union_boxes
from sbg.models.config import RelationConfig
from sbg.models.detectors.backbone import BackboneDetector
from sbg.models.pooling import average_cells, union_keys
from sbg.models.registry import preset_entries
from sbg.models.weights import read_header, save_weights
from sbg.settings import Settings
from tests.train_sgg.colour_detector import ColourDetector

CLASSES, PREDICATES = ("-", *"abcdef"), ("-", *"xyz")
SIZE = (200, 150)
NAMES = ["transformer", "motif", "vctree", "frequency"]


def make_model(name="transformer", task="predcls", detector=None, **entries):
    torch.manual_seed(0)
    entries = preset_entries("small", name) | {"frequency_keys": 20} | entries
    config = RelationConfig(name=name, num_classes=len(CLASSES), num_predicates=len(PREDICATES), **entries)
    detector = detector or BackboneDetector("tiny", (128, 224))
    model = SceneGraphModel(detector, config, task, CLASSES, PREDICATES).eval().requires_grad_(False)
    # Layers that start at zero would hide the pixels.
    for parameter in model.relation.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    return model


def look(model, seed=0):
    noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (15, 20, 3), dtype=np.uint8))
    image = model.detector.prepare(noise.resize(SIZE), SIZE)
    return image, model.feature_maps([image])[0]


def random_boxes(count):
    corners = torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(count)) * (
        torch.tensor(SIZE) - 1
    )
    return corners.sort(dim=1).values.flatten(1), torch.arange(count) % 6 + 1


def outputs(model, source="model", seed=0):
    objects = model.find_objects(*look(model, seed), *random_boxes(5))
    return model.score_pairs(objects, model.candidate_pairs(objects), source)


@pytest.mark.parametrize(
    ("features", "source"), [("compact", "model"), ("compact", "backbone"), ("pyramid", "model")]
)
def test_chunks_and_shared_unions_equal_one_pair_at_a_time(features, source, monkeypatch):
    monkeypatch.setattr("sbg.models.model._PAIRS_PER_CHUNK", 7)
    model = make_model(features=features, detector=ColourDetector() if features == "pyramid" else None)
    image, maps = look(model)
    objects = model.find_objects(image, [torch.randn_like(level) for level in maps], *random_boxes(6))
    pairs = model.candidate_pairs(objects)

    together = model.score_pairs(objects, pairs, source)

    singly = [model.score_pairs(objects, pair[None], source) for pair in pairs]
    for found, expected in zip(together, zip(*singly, strict=True), strict=True):
        torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)

    sizes = []
    _, kept = model.score_pairs(
        objects, pairs, source, lambda full: sizes.append(len(full)) or full[:, :3].half()
    )
    assert torch.equal(kept, together[1][:, :3].half())
    assert max(sizes) == 7


def test_pairs_with_one_key_have_one_union_box_and_both_directions_have_one_key():
    boxes = (random_boxes(12)[0] / 40).round()
    pairs = torch.cartesian_prod(torch.arange(12), torch.arange(12))
    keys, unions = union_keys(boxes, pairs), union_boxes(*boxes[pairs].unbind(1))
    assert torch.equal(keys, union_keys(boxes, pairs.flip(1)))
    assert all(len(unions[keys == key].unique(dim=0)) == 1 for key in keys.unique())


def test_cell_averages_equal_the_mean_of_the_enlarged_map():
    level = torch.randn(1, 3, 8, 12)
    pixels = level[0].repeat_interleave(4, dim=1).repeat_interleave(4, dim=2)
    pooled = average_cells([level], torch.tensor([[5.0, 2, 34, 19]]), [4], aligned=True, grid=2)
    cells = [pixels[:, y : y + 9, x : x + 15].mean(dim=(1, 2)) for y in (2, 11) for x in (5, 20)]
    torch.testing.assert_close(pooled[0], torch.cat(cells))


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize("task", ["predcls", "sgcls"])
@pytest.mark.parametrize("name", NAMES)
def test_few_boxes_come_back_exactly_with_arrays_of_the_right_shape(name, task, count):
    model = make_model(name, task)
    boxes, labels = random_boxes(count)

    objects = model.find_objects(*look(model), boxes, labels if task == "predcls" else None)
    logits, union = model.score_pairs(objects, model.candidate_pairs(objects))

    assert torch.equal(objects.boxes, boxes)
    assert objects.features.shape == (count, model.relation.object_width)
    assert logits.shape == (count * (count - 1), len(PREDICATES))
    assert union.shape == (len(logits), model.feature_width())
    assert logits.isfinite().all()


@pytest.mark.parametrize("name", NAMES)
def test_an_image_without_a_detection_gives_no_objects(name):
    model = make_model(name, "sgdet", ColourDetector())
    image = model.detector.prepare(Image.new("RGB", SIZE, "white"), SIZE)
    maps = model.feature_maps([image])[0]
    objects = model.find_objects(image, maps)
    assert objects.boxes.shape == (0, 4)
    assert model.score_pairs(objects, model.candidate_pairs(objects))[0].shape == (0, len(PREDICATES))
    assert model.image_feature(image, maps).shape == (model.feature_width(),)


def test_a_model_without_pixels_ignores_the_image_but_its_backbone_features_do_not():
    model = make_model(pixels=False)
    first, second = outputs(model, "backbone", seed=0), outputs(model, "backbone", seed=1)
    assert torch.equal(first[0], second[0])
    assert not torch.allclose(first[1], second[1])


def test_the_frequency_table_is_what_the_logits_hold():
    model = make_model()
    keys, rows, default = model.frequency_table()
    table = dict(zip(map(tuple, keys.tolist()), rows.clone(), strict=True))
    pair_indices = [
        (subject, target) for subject in range(1, 6) for target in range(1, 6) if subject != target
    ]
    expected = torch.stack([table.get(pair, default) for pair in pair_indices])
    with_term = outputs(model)[0]
    model.relation.frequency = None
    torch.testing.assert_close(with_term - outputs(model)[0], expected)
    assert 0 < len(table.keys() & pair_indices) < len(pair_indices)


def test_what_the_weights_cannot_do_is_refused():
    with pytest.raises(UserError, match="labels were given without boxes"):
        make_model().find_objects(*look(make_model()), labels=random_boxes(2)[1])
    with pytest.raises(UserError, match="needs boxes with labels"):
        make_model().find_objects(*look(make_model()), random_boxes(2)[0])
    with pytest.raises(UserError, match="no detector"):
        make_model(task="sgcls").find_objects(*look(make_model()))


def test_vctree_refuses_a_huge_vocabulary():
    config = RelationConfig(name="vctree", num_classes=70_001, num_predicates=1_808)
    with pytest.raises(UserError, match=r"VCTree .* not 70,000; set model.name"):
        SceneGraphModel(ColourDetector(), config, "predcls", (), ())


@pytest.fixture
def saved(tmp_path):
    save_weights(make_model(), tmp_path / "model.safetensors", {})
    return tmp_path / "model.safetensors"


def test_the_file_alone_gives_the_same_model(saved):
    original, loaded = make_model(), load_weights(saved.rename(saved.with_name("moved.safetensors")))
    assert torch.equal(outputs(loaded)[0], outputs(original)[0])
    assert loaded.fingerprint == original.fingerprint
    changed = make_model()
    changed.detector.body.layers[0].bias[0] += 1
    assert changed.fingerprint != original.fingerprint


@pytest.mark.parametrize(
    ("entries", "classes", "message"),
    [
        ({"task": "sgcls"}, CLASSES, "ask for transformer for sgcls"),
        ({"name": "motif"}, CLASSES, "ask for motif"),
        ({"effect": "TDE"}, CLASSES, "needs a checkpoint"),
        ({}, CLASSES[::-1], "other classes"),
    ],
)
def test_weights_for_something_else_are_refused(saved, entries, classes, message):
    with pytest.raises(UserError, match=message):
        load_model(Settings().override("model", weights=saved, **entries), classes, PREDICATES)


def test_newer_cut_and_missing_files_are_refused(saved):
    save_file({}, saved, {"sbg.model": json.dumps(read_header(saved) | {"format_version": 2})})
    with pytest.raises(UserError, match="newer sbg"):
        load_weights(saved)
    saved.write_bytes(saved.read_bytes()[:100])
    with pytest.raises(UserError, match="cut short, or is not a model"):
        load_weights(saved)
    with pytest.raises(UserError, match="run `sbg train-sgg`"):
        load_weights(saved.with_name("other.safetensors"))
