"""What all debiasing methods share: their settings, their plain model, resuming and several processes."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from sbg import load_settings
from sbg.core.errors import UserError
from sbg.datasets import load_dataset
from sbg.datasets.synthetic import write_scenes
from sbg.models import load_weights
from sbg.models.batch import UnionBlend
from sbg.models.boxes import union_boxes
from sbg.models.weights import read_header, save_weights
from sbg.project.check import outdated
from sbg.project.project import Project
from sbg.train_sgg import train_sgg
from sbg.train_sgg.examples import Examples
from sbg.train_sgg.method import method_class, method_names
from sbg.train_sgg.plain import confusion_matrix
from sbg.train_sgg.trainer import Trainer
from tests.train_sgg.runs import elsewhere, untrained, written

METHODS = method_names()


@pytest.fixture(scope="module")
def drawn_scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), train=16, val=3, test=3)


@pytest.fixture
def layout(settings):
    return settings.override("detector", kind="none").override("train", iterations=2)


@pytest.fixture
def plain_weights(layout):
    train_sgg(elsewhere(layout))
    return elsewhere(layout).model.weights


@pytest.mark.usefixtures("colour_detector")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("name", "task", "preset"),
    [("transformer", "sgcls", "small"), ("motif", "predcls", "paper"), ("vctree", "sgdet", "small")],
)
def test_each_method_trains_an_ordinary_model(settings, monkeypatch, method, name, task, preset):
    # So few relations would make one group, and leave GCL no classifier of its own.
    monkeypatch.setattr("sbg.train_sgg.debias.gcl._LEAST_BOUND", 1)
    if preset == "paper":
        narrow = {"feature_width": 16, "pooling_width": 32, "hidden_width": 16}
        monkeypatch.setattr("sbg.train_sgg.build.preset_entries", lambda *_: narrow)
    dataset = load_dataset(settings.data)
    scenes = dataset.splits["train"]
    odd = [
        replace(scene, boxes=scene.boxes[:count], labels=scene.labels[:count], relations=scene.relations[:0])
        for scene, count in zip(scenes, (0, 1, 3), strict=False)
    ]
    flat = replace(scenes[3], boxes=scenes[3].boxes[:, [0, 1, 0, 3]])
    dataset = replace(dataset, splits=dataset.splits | {"train": [*odd, flat, *scenes[4:9]]})
    monkeypatch.setattr("sbg.datasets.Dataset.related", lambda _: dataset)
    settings = settings.override("model", name=name, task=task, preset=preset).override("data", flip=True)

    model = train_sgg(settings.override("train", debias=method, iterations=2))

    assert model.name == f"{name}+{method}"
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert read_header(settings.model.weights)["training"]["kept"]["loss"] > 0
    assert (
        settings.model.weights.with_suffix(".plain.safetensors").exists() == method_class(method).needs_plain
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_stopped_method_resumes_to_the_same_weights(layout, monkeypatch, capsys, method):
    monkeypatch.setattr("sbg.train_sgg.debias.gcl._LEAST_BOUND", 1)
    layout = layout.override("train", debias=method, iterations=3)
    whole = train_sgg(elsewhere(layout))
    take_step = Trainer._take_step

    def stop(trainer, rate):
        if trainer.step == 2 and trainer.training.debias == method:
            raise KeyboardInterrupt
        return take_step(trainer, rate)

    with monkeypatch.context() as patch:
        patch.setattr("sbg.train_sgg.trainer._SAVE_SECONDS", 0)
        patch.setattr(Trainer, "_take_step", stop)
        with pytest.raises(KeyboardInterrupt):
            train_sgg(layout)

    assert train_sgg(layout).fingerprint == whole.fingerprint
    assert "Resuming at step 2" in capsys.readouterr().err


def test_two_processes_train_a_method_and_its_plain_model_as_one_does(layout):
    layout = layout.override("train", debias="cogtree", batch_size=24)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launch, "--nproc-per-node=2", "-m", "sbg", "train-sgg", "--config", written(layout)], check=True
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = train_sgg(elsewhere(layout))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(load_weights(layout.model.weights).state_dict(), alone.state_dict())


def test_a_given_plain_model_stands_for_the_own_one_and_is_an_input(layout, plain_weights):
    own = train_sgg(layout.override("train", debias="fgpl"))
    layout.model.weights.with_suffix(".plain.safetensors").unlink()
    given = layout.override("train", debias="fgpl", plain_weights=plain_weights)

    assert train_sgg(given, force=True).fingerprint == own.fingerprint
    assert not layout.model.weights.with_suffix(".plain.safetensors").exists()
    assert not list(outdated(Project(given)))

    train_sgg(elsewhere(layout).override("train", seed=1), force=True)
    assert [output.cause for output in outdated(Project(given))] == [f"{plain_weights} has changed"]


def test_the_own_plain_model_is_reused_until_it_is_out_of_date(layout):
    path = layout.model.weights.with_suffix(".plain.safetensors")
    train_sgg(layout.override("train", debias="fgpl"))
    first = path.stat().st_mtime_ns
    train_sgg(layout.override("train", debias="cogtree"), force=True)
    assert path.stat().st_mtime_ns == first
    train_sgg(layout.override("train", debias="cogtree", seed=1), force=True)
    assert read_header(path)["training"]["recipe"]["seed"] == 1


def test_a_wrong_plain_model_is_refused(layout, plain_weights, tmp_path):
    given = layout.override("train", debias="fgpl", plain_weights=plain_weights)
    other_data = write_scenes(tmp_path / "other scenes", train=15, val=3, test=3)
    with pytest.raises(UserError, match="trained on other data"):
        train_sgg(given.override("data", path=other_data))
    with pytest.raises(UserError, match=r"is also model\.weights"):
        train_sgg(elsewhere(given), force=True)
    train_sgg(elsewhere(layout).override("train", debias="rtpb"), force=True)
    with pytest.raises(UserError, match="was trained with rtpb"):
        train_sgg(given)
    shutil.rmtree(plain_weights.parent)
    with pytest.raises(UserError, match="does not exist"):
        train_sgg(given)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("predicates", "used"), [(3, 3), (3, 1), (1807, 11)])
def test_a_tiny_or_mostly_unseen_vocabulary_trains(layout, monkeypatch, method, predicates, used):
    dataset = load_dataset(layout.data)
    train = [
        replace(scene, relations=scene.relations.clip(max=[99, 99, used]))
        for scene in dataset.splits["train"]
    ]
    val = [
        replace(scene, relations=scene.relations.clip(min=[0, 0, predicates], max=[99, 99, predicates]))
        for scene in dataset.splits["val"]
    ]
    names = (dataset.predicates[0], *map(str, range(predicates)))
    dataset = replace(dataset, predicates=names, splits={"train": train, "val": val})
    monkeypatch.setattr("sbg.datasets.Dataset.related", lambda _: dataset)

    train_sgg(layout.override("train", debias=method))

    assert 0 <= read_header(layout.model.weights)["training"]["kept"]["loss"] < 1000


@pytest.mark.usefixtures("colour_detector")
@pytest.mark.parametrize("preset", ["small", "paper"])
def test_a_union_box_blended_with_itself_is_unchanged(settings, monkeypatch, preset):
    if preset == "paper":
        monkeypatch.setattr("sbg.train_sgg.build.preset_entries", lambda *_: {"feature_width": 16})
    model, scenes = untrained(settings.override("model", name="motif", task="sgcls", preset=preset))
    relation, examples = model.relation.eval(), Examples(model)
    if preset == "small":
        torch.nn.init.normal_(relation.features.union_visual[-1].weight)
    (example,) = examples.of(examples.views(scenes[:1]))
    objects, pairs = replace(example.objects, maps=[example.view.maps]), torch.tensor([[0, 1], [1, 0]])

    def union_features(donor):
        pooled = relation.features.pool_union_boxes(example.view.maps, donor)
        blended = replace(objects, union_blend=UnionBlend(torch.tensor([1]), pooled, 0.5))
        return relation.score(blended, relation.encode(objects), pairs)[1]

    _, expected = relation.score(objects, relation.encode(objects), pairs)
    torch.testing.assert_close(
        union_features(union_boxes(objects.boxes[:1], objects.boxes[1:2])), expected, atol=1e-4, rtol=1e-4
    )
    is_same = torch.isclose(union_features(objects.boxes[2:3]), expected, atol=1e-4).all(dim=1)
    assert is_same.tolist() == [True, False]


def test_the_confusions_are_those_of_one_image_at_a_time(layout):
    model, scenes = train_sgg(layout), load_dataset(layout.data).splits["train"]
    expected = torch.zeros(12, 12, dtype=torch.long)
    for scene in scenes:
        image = model.detector.prepare(None, (scene.width, scene.height))
        objects = model.find_objects(image, [], torch.tensor(scene.boxes), torch.tensor(scene.labels))
        logits, _ = model.score_pairs(objects, torch.tensor(scene.relations[:, :2]))
        for predicate, row in zip(scene.relations[:, 2], logits, strict=True):
            expected[predicate, 1 + row[1:].argmax()] += 1
    assert torch.equal(confusion_matrix(model, scenes), expected)


@pytest.mark.parametrize(
    ("entry", "options", "name"),
    [
        ('debias = "fgpl"', ["--debias", "rtpb"], "transformer+rtpb"),
        ("rtpb = true", [], "transformer+rtpb"),
        ("rtpb = true", ["--debias", "none"], "transformer"),
        ("rtpb = false", [], "transformer"),
    ],
)
def test_the_option_outranks_the_entry_and_a_stored_rtpb_opens(layout, sbg, entry, options, name):
    config = with_train_entry(layout, entry)
    assert f"the model {name}, trained for predcls" in sbg("train-sgg", "--config", config, *options)


def with_train_entry(settings, entry):
    config = written(settings)
    config.write_text(config.read_text().replace("[train]\n", f"[train]\n{entry}\n"))
    return config


def test_two_methods_in_one_file_are_refused(layout, refused):
    config = with_train_entry(layout, 'debias = "fgpl"\nrtpb = true')
    assert "two methods" in refused("train-sgg", "--config", config)


@pytest.mark.parametrize("was_option", [False, True])
def test_weights_that_recorded_rtpb_as_a_flag_are_current(layout, was_option):
    debiased = layout.override("train", debias="rtpb")
    model, path = train_sgg(debiased), layout.model.weights
    training = read_header(path)["training"]
    training["lineage"]["settings"] |= {"train.debias": "none", "train.rtpb": True}
    training["lineage"]["overridden"] = {"train.rtpb": False} if was_option else {}
    save_weights(model, path, training)
    assert not list(outdated(Project(load_settings(written(debiased)))))
    assert bool(list(outdated(Project(load_settings(written(layout)))))) != was_option


def test_run_keeps_the_option(layout, sbg, monkeypatch):
    monkeypatch.setattr("sbg.run.train_generators", lambda *_, **__: None)
    sbg("train-sgg", "--config", written(layout), "--debias", "fgpl")
    config = written(layout.override("train", seed=1))
    assert "transformer+fgpl" in sbg("run", "--config", config, "--force")


def test_weights_from_before_the_entry_are_current_until_it_is_set(layout):
    model, path = train_sgg(layout), layout.model.weights
    training = read_header(path)["training"]
    del training["lineage"]["settings"]["train.debias"], training["recipe"]["debias"]
    save_weights(model, path, training)
    assert train_sgg(layout).fingerprint == model.fingerprint
    (output,) = outdated(Project(layout.override("train", debias="fgpl")))
    assert output.cause == "train.debias changed from none to fgpl"


@pytest.mark.parametrize(
    ("model", "train", "message"),
    [
        ({"name": "frequency"}, {"debias": "fgpl"}, "no loss for fgpl"),
        ({"name": "frequency"}, {"debias": "rtpb"}, "no loss for rtpb"),
        ({}, {"debias": "nice"}, "no such method; choose"),
        ({}, {"debias": "ppdl"}, "PPDL is left out"),
        ({}, {"debias": "hml"}, "HML is left out"),
    ],
)
def test_settings_that_cannot_be_debiased_are_refused(layout, refused, model, train, message):
    config = written(layout.override("model", **model).override("train", **train))
    assert message in refused("train-sgg", "--config", config)
    assert not list(config.parent.glob("*.safetensors"))
