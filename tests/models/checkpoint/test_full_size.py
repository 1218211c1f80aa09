import json

import pytest
import torch

from sbg.models.checkpoint import load_checkpoint
from sbg.models.detectors.maskrcnn_benchmark import Architecture
from sbg.settings import ModelSettings, Settings

PREDICTORS = {
    "MotifPredictor": "motif",
    "VCTreePredictor": "vctree",
    "TransformerPredictor": "transformer",
    "CausalAnalysisPredictor": "causal",
}


@pytest.mark.parametrize("predictor", PREDICTORS)
def test_the_keys_and_shapes_of_a_real_checkpoint_load(checkpoints, tmp_path, predictor):
    groups = json.loads((checkpoints / "keys_x101.json").read_text())
    shapes = groups["detector"] | groups["relation_features"] | groups[predictor]
    # Every tensor is a view of one number, so the file is small.
    state = {f"module.{key}": torch.tensor(0.25).expand(shape) for key, shape in shapes.items()}
    torch.save({"model": state, "iteration": 1}, tmp_path / "model_final.pth")

    model = load_checkpoint(
        Settings(model=ModelSettings(checkpoint=tmp_path / "model_final.pth", task="sgdet"))
    )

    assert model.detector.architecture == Architecture()
    assert (model.name, len(model.classes), len(model.predicates)) == (PREDICTORS[predictor], 151, 51)
    assert model.feature_width() == 4096
    left_random = [name for name, value in model.relation.named_parameters() if value.flatten()[0] != 0.25]
    assert left_random == []
