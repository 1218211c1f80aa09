"""Relation models are found by name, whether they come with the package or from a user's own file."""

import sys

import pytest
import torch
from torch import nn

from sbg.cache_schema import Cache
from sbg.core.errors import UserError
from sbg.datasets.synthetic import write_scenes
from sbg.extract import extract
from sbg.init.settings_file import save_settings
from sbg.models import Context, RelationModel, load_weights, register_model, registry, zoo
from sbg.models.registry import model_names
from sbg.settings import Settings
from sbg.train_sgg import train_sgg
from tests.train_sgg.colour_detector import ColourDetector

BUILT_IN = ["frequency", "motif", "transformer", "vctree"]


class LoneContext(nn.Module):
    """No object sees another."""

    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(config.num_classes, config.embedding_width)
        self.quadrants = nn.Embedding(4, config.hidden_width)
        self.project = nn.Linear(config.feature_width, config.hidden_width)

    def forward(self, objects, features):
        labels = objects.input_labels
        right, below = (objects.boxes[:, :2] > objects.sizes / 2).long().unbind(1)
        edges = self.project(features) + self.quadrants(right + 2 * below)
        return Context(
            logits=objects.logits, labels=labels, label_vectors=self.embedding(labels), edges=edges
        )


class Lone(RelationModel):
    def build_context(self, config):
        return LoneContext(config)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    model_names()
    monkeypatch.setattr(registry, "_models", dict(registry._models))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), train=8, val=2, test=2)


@pytest.fixture
def settings(scenes, tmp_path):
    return Settings(
        cache=str(tmp_path / "cache.zarr"),
        results=tmp_path / "results",
        data={"path": scenes},
        detector={"backbone": "tiny"},
        model={"name": "lone", "weights": tmp_path / "model.safetensors"},
        train={"iterations": 2, "batch_size": 4},
    )


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_a_users_model_trains_and_fills_a_cache(settings, monkeypatch, task):
    monkeypatch.setattr("sbg.models.detectors.build._class_of", lambda _: ColourDetector)
    register_model("lone")(Lone)
    settings = settings.override("model", task=task)

    model = train_sgg(settings)
    manifests = extract(settings)

    assert isinstance(model.relation, Lone)
    assert (Cache(settings.cache).header.model, manifests["test"].images) == ("lone", 2)
    assert manifests["test"].pairs > 0


def test_word_vectors_start_a_users_label_embeddings_and_no_other_table(settings, tmp_path):
    register_model("lone")(Lone)
    (tmp_path / "glove.txt").write_text("car 1 2 3\n")
    settings = settings.override("model", word_vectors=tmp_path / "glove.txt")
    model = train_sgg(settings.override("train", learning_rate=1e-9))
    vector = model.relation.context.embedding.weight[model.classes.index("car")]
    torch.testing.assert_close(vector, torch.tensor([1.0, 2, 3]))


def test_a_file_in_the_zoo_works_on_the_command_line(scenes, tmp_path, monkeypatch, sbg):
    (tmp_path / "dropped.py").write_text(
        "from sbg.models import register_model\nfrom sbg.models.zoo.motif import Motif\n\n"
        '@register_model("dropped")\nclass Dropped(Motif):\n    pass\n'
    )
    monkeypatch.setattr(zoo, "__path__", [*zoo.__path__, str(tmp_path)])
    monkeypatch.chdir(tmp_path)
    try:
        sbg("init", scenes, "--model", "dropped", "--detector", "none")
        sbg("train-sgg", "--iterations", 2)
        sbg("extract")
    finally:
        sys.modules.pop("sbg.models.zoo.dropped", None)
    assert Cache("cache.zarr").header.model == "dropped"


@pytest.mark.parametrize("name", ["imp", "causal", "this"])
def test_a_wrong_name_lists_the_known_ones_and_imports_nothing(settings, scenes, tmp_path, refused, name):
    config = tmp_path / "sbg.toml"
    lines = {"--model": refused("init", scenes, "--model", name, "--config", config)}
    assert not config.exists()
    save_settings(settings.override("model", name=name), config)
    lines["model.name"] = refused("train-sgg", "--config", config)

    for origin, line in lines.items():
        assert line.startswith(f"Error: {origin}: relation model {name!r} is not registered")
        assert ", ".join(BUILT_IN) in line
    assert name not in sys.modules


def test_without_its_code_a_models_weights_are_refused_and_its_cache_is_scored(
    settings, tmp_path, sbg, refused
):
    register_model("lone")(Lone)
    train_sgg(settings)
    extract(settings)
    save_settings(settings, tmp_path / "sbg.toml")
    del registry._models["lone"]

    with pytest.raises(UserError, match=r"model\.safetensors: relation model 'lone' is not registered"):
        load_weights(settings.model.weights)
    assert "'lone' is not registered" in refused("extract", "--config", tmp_path / "sbg.toml")
    assert "lone" in sbg("eval", "--no-report", "--config", tmp_path / "sbg.toml")


def test_a_name_belongs_to_the_module_that_registered_it():
    with pytest.raises(UserError, match=r"'motif' is already registered by sbg\.models\.zoo\.motif"):
        register_model("motif")(Lone)

    @register_model("lone")
    class First(Lone):
        pass

    @register_model("lone")
    class Edited(Lone):
        pass

    assert registry.model_class("lone") is Edited
    assert model_names() == sorted([*BUILT_IN, "lone"])
