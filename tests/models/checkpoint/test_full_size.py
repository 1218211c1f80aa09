import pytest
import torch

from sbg.models.checkpoint.load import load_checkpoint
from sbg.models.detectors.maskrcnn_benchmark import Architecture
from sbg.settings import ModelSettings, Settings
from tests.models.checkpoint.random_checkpoints import PREDICTORS, X101, tensor_shapes


@pytest.mark.parametrize("name", PREDICTORS)
def test_the_keys_and_shapes_of_a_real_checkpoint_load(tmp_path, name):
    shapes = tensor_shapes(name, X101)
    # Every tensor is a view of one number, so the file is small.
    state = {f"module.{key}": torch.tensor(0.25).expand(shape) for key, shape in shapes.items()}
    torch.save({"model": state, "iteration": 1}, tmp_path / "model_final.pth")

    model = load_checkpoint(
        Settings(model=ModelSettings(checkpoint=tmp_path / "model_final.pth", task="sgdet"))
    )

    assert model.detector.architecture == Architecture()
    assert (model.name, len(model.classes), len(model.predicates)) == (name, 151, 51)
    assert model.feature_width() == 4096
    assert model.config.hidden_width == 512
    left_random = [key for key, value in model.relation.named_parameters() if value.flatten()[0] != 0.25]
    assert left_random == []
