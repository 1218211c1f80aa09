"""The guides on a correction and a relation model of your own, run as they stand."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sbg import Cache
from sbg.corrections import Dlfe
from sbg.datasets import Dataset, Scene
from sbg.datasets.synthetic import write_scenes
from sbg.evaluate import Results, score_parts
from sbg.export import export
from sbg.importing import import_annotations
from sbg.models import load_weights, registry
from sbg.models.registry import model_names
from sbg.pairs import Layout, Pairs
from support.toy_outputs import toy_image, write_toy_cache
from tests.manual.pages import code_blocks, run_block

PAGE = "docs/guides/correction.md"
LABEL_PRIOR, COMPETITION, _, CORRECTION_IN_PYTHON = code_blocks(PAGE, "python")
MODEL, MODEL_IN_PYTHON = code_blocks("docs/guides/training.md", "python")
SEEDS, SWEEP, LONG_FIT = code_blocks(PAGE)

RESIDUAL = '''
import torch
from torch import nn
from torch.nn import functional

import sbg


class Residual(sbg.Correction):
    """Moves a pair's log-probabilities by a linear function of its union feature."""

    method = "residual"
    feature_arrays = frozenset({"union_features"})
    steps = 200

    def build(self):
        self.layer = nn.Linear(self.header.feature_width, self.header.num_predicates)

    def fit(self, train, val):
        self.build()
        related = [(pairs.select(labels > 0), labels[labels > 0] - 1) for pairs, labels in train]
        weights = (train.counts + 1.0).rsqrt().to(train.device)
        optimizer = torch.optim.AdamW(self.layer.to(train.device).parameters(), lr=0.01, weight_decay=1)
        for step in range(self.steps):
            pairs, labels = related[step % len(related)]
            loss = functional.cross_entropy(self.logits(pairs), labels, weights)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            self.log(step, loss=loss.item())

    def logits(self, pairs):
        return (pairs.probabilities + 1e-9).log() + self.layer(pairs.features.float())

    def score(self, pairs):
        return self.logits(pairs).softmax(dim=1) * pairs.probabilities.sum(dim=1, keepdim=True)
'''


@pytest.fixture
def from_results_files(tmp_path, monkeypatch, sbg):
    """A cache without features or training logits. The subject's class tells the predicate."""

    def image(rng, image_id):
        toy = toy_image(rng, image_id)
        subjects = toy["gt_labels"][toy["gt_relations"][:, 0]]
        toy["gt_relations"][:, 2] = np.where(subjects == 1, 4, 1)
        return toy

    monkeypatch.chdir(tmp_path)
    source = write_toy_cache("source.zarr", image=image)
    for split in ("val", "test"):
        export(source, "none", f"{split}.pytorch", split=split, format="eval_results")
        sbg("import", f"{split}.pytorch", "--split", split)
    header = Cache(source).header
    scenes = [
        Scene(x.image_id, "", *x.size, x.boxes, x.labels, x.relations)
        for x in Cache(source).annotations("train")
    ]
    import_annotations(Dataset(header.classes, header.predicates, {"train": scenes}), "cache.zarr")
    Path("label_prior.py").write_text(LABEL_PRIOR)
    Path("competition.py").write_text(COMPETITION)


@pytest.mark.usefixtures("from_results_files")
def test_the_first_correction_learns_from_annotations_alone(sbg):
    sbg(*shlex.split(SEEDS)[1:], "--tensorboard", "logs")
    table = pd.read_csv("results/summary.csv", index_col="method")
    assert table.loc["label-prior", "seeds"] == 2
    assert table.loc["label-prior", "mR@50"] > table.loc["none", "mR@50"] + 5
    assert "label-prior" in Path("results/training.svg").read_text()
    losses = [event.value for event in EventAccumulator("logs/label-prior-seed1").Reload().Scalars("loss")]
    assert losses[-1] < losses[0] / 2

    names = {"__name__": "notebook"}
    exec(LABEL_PRIOR + CORRECTION_IN_PYTHON, names)
    assert torch.equal(names["scores"], names["fitted"].score(names["pairs"]))
    seed_0 = (
        pd.read_csv("results/metrics.csv").query("method == 'label-prior' and seed == 0")["value"].iloc[0]
    )
    assert names["results"].methods["label-prior"].mean(("R", 20)) == pytest.approx(seed_0, abs=1e-4)


@pytest.mark.usefixtures("from_results_files")
def test_the_sweep_ends_in_one_table_and_an_export():
    run_block(SWEEP, Path.cwd())
    rows = pd.read_csv("results/val/summary.csv")["method"]
    assert set(rows[-3:]) == {f"competition (power={power})" for power in (0.25, 0.5, 1.0)}
    assert "ours" in pd.read_csv("results/summary.csv")["method"].tolist()
    assert len(Path("ours.jsonl").read_text().splitlines()) == 80


def test_the_second_correction_lowers_the_weaker_subject_of_a_shared_object():
    names = {"__name__": "notebook"}
    exec(COMPETITION, names)
    layout = Layout(torch.tensor([[0, 2], [1, 2], [2, 0]]), torch.ones(3), torch.ones(3, 4), torch.zeros(3))
    pairs = Pairs(torch.tensor([[0.4, 0.6], [0.8, 0.2], [0.8, 0.2]]).log(), layout=layout)
    assert names["Competition"]().score(pairs)[:, 0].tolist() == pytest.approx([0.6 * 0.75**0.5, 0.1, 0.2])


@pytest.mark.usefixtures("in_toy_folder")
def test_a_correction_learns_what_only_the_features_tell(sbg):
    Path("residual.py").write_text(RESIDUAL)
    for _ in ("fitted", "reused"):
        sbg("eval", "--no-report", "--method", "residual.py:Residual")
        table = pd.read_csv("results/summary.csv", index_col="method")
        assert table.loc["residual", "A@50"] > table.loc["reweight", "A@50"] + 20


@pytest.mark.usefixtures("in_toy_folder")
def test_the_commands_of_the_export_page(sbg):
    sbg("train-bgan", "--iterations", 2)
    for command in code_blocks("docs/guides/export.md")[0].splitlines():
        assert "Wrote the predictions" in sbg(*shlex.split(command)[1:])
    exec("import sbg\n" + code_blocks("docs/guides/export.md", "python")[0])
    assert {"graphs.jsonl", "corrected.pytorch", "corrected.json"} < {path.name for path in Path().iterdir()}


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
def test_the_relation_model_trains_and_ends_in_a_table(tmp_path, monkeypatch, task):
    model_names()
    monkeypatch.setattr(registry, "_models", dict(registry._models))
    monkeypatch.chdir(tmp_path)
    write_scenes("scenes", train=40, val=8, test=16)
    Path("sbg.toml").write_text(
        f'data.path = "scenes"\ndetector.backbone = "tiny"\nmodel.task = "{task}"\nbgan.iterations = 2\n'
        "[train]\niterations = 40\nbatch_size = 8"
    )
    names = {"__name__": "notebook"}
    exec(MODEL + MODEL_IN_PYTHON, names)
    assert isinstance(load_weights("model.safetensors").relation, names["MeanContextModel"])
    assert names["results"].model == "mean-context"
    assert names["results"].scores[0]["Acc", 1] > 40


@pytest.mark.usefixtures("in_toy_folder")
def test_a_correction_of_a_few_lines_scores_as_its_built_in_twin(sbg):
    Path("counted.py").write_text(
        "import sbg\n"
        "class Counted(sbg.Correction):\n"
        "    method = 'counted'\n"
        "    def fit(self, train, val):\n"
        "        self.divisors = (train.counts + 1.0).sqrt()\n"
        "    def score(self, pairs):\n"
        "        return pairs.probabilities / self.divisors\n"
    )
    sbg("eval", "--no-report", "--method", "counted.py:Counted")
    cache = Cache("cache.zarr")
    same = Dlfe(cache.header, (cache.predicate_counts() + 1) ** 0.5)
    (expected,) = score_parts(cache.header, cache.parts("test"), [same])
    assert Results.load("results").methods["counted"].seeds[0].headline == pytest.approx(expected.headline)


@pytest.mark.usefixtures("from_results_files")
def test_a_long_fit_is_kept_and_exported():
    Path("label_prior.py").write_text(LABEL_PRIOR)
    run_block(LONG_FIT, Path())
    assert '"label-prior"' in Path("label-prior.jsonl").read_text()
