"""docs/extending.md, run as it stands."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sbg import Cache
from sbg.datasets.synthetic import write_scenes
from sbg.evaluate import Dlfe, Results, score_parts
from sbg.models import load_weights, model_names, registry
from tests.documented import code_blocks

PAGE = "docs/extending.md"
CORRECTION, CORRECTION_IN_PYTHON, MODEL, MODEL_IN_PYTHON = code_blocks(PAGE, "python")


@pytest.mark.usefixtures("in_toy_folder")
def test_the_correction_learns_what_only_the_features_tell(sbg):
    Path("residual.py").write_text(CORRECTION)
    (command,) = code_blocks(PAGE)
    sbg(*shlex.split(command)[1:], "--tensorboard", "logs")
    table = pd.read_csv("results/summary.csv", index_col="method")
    assert table.loc["residual", "seeds"] == 2
    assert table.loc["residual", "A@50"] > table.loc["reweight", "A@50"] + 20
    assert "residual" in Path("results/training.svg").read_text()
    losses = [event.value for event in EventAccumulator("logs/residual-seed1").Reload().Scalars("loss")]
    assert losses[-1] < losses[0] / 2

    names = {"__name__": "notebook"}
    exec(CORRECTION + CORRECTION_IN_PYTHON, names)
    assert torch.equal(names["again"].layer.weight, names["fitted"].layer.weight)
    seed_0 = pd.read_csv("results/metrics.csv").query("method == 'residual' and seed == 0")["value"].iloc[0]
    assert names["results"].methods["residual"].mean(("R", 20)) == pytest.approx(seed_0, abs=1e-4)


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
