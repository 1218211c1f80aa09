import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from sbg.core.errors import UserError
from sbg.models.detectors.foreign import read_foreign_weights

SAVERS = {
    "zip.pth": torch.save,
    "old.pth": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "zoo.pkl": lambda content, path: path.write_bytes(pickle.dumps(content, protocol=2)),
    "new.pkl": lambda content, path: path.write_bytes(pickle.dumps(content, protocol=5)),
}


class LeavesAMark:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def save(folder, name, **extra):
    values = np.arange(600, dtype=np.float16)
    state = {"module.layer.weight": values if name.endswith(".pkl") else torch.tensor(values)}
    SAVERS[name]({"model": state, **extra}, folder / name)
    return folder / name


@pytest.mark.parametrize("name", SAVERS)
def test_every_container_gives_the_same_float32_tensors(tmp_path, name):
    weights = read_foreign_weights(save(tmp_path, name, iteration=7))
    torch.testing.assert_close(weights.take("layer.weight", [600]), torch.arange(600.0))
    assert not weights.tensors


@pytest.mark.parametrize("name", SAVERS)
def test_a_checkpoint_that_would_run_code_is_refused(tmp_path, name):
    path = save(tmp_path, name, scheduler=LeavesAMark(tmp_path / "mark"))
    with pytest.raises(UserError, match=f"{name}: loading this file would run code"):
        read_foreign_weights(path)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_cut_file_is_named(tmp_path, name, share):
    path = save(tmp_path, name)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{name}: the file is cut short"):
        read_foreign_weights(path)


def test_a_whole_training_checkpoint_of_the_older_format_is_read(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
    model(torch.rand(4, 3)).square().sum().backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    SAVERS["old.pth"]({name: part.state_dict() for name, part in parts.items()}, tmp_path / "old.pth")
    torch.testing.assert_close(read_foreign_weights(tmp_path / "old.pth").tensors, dict(model.state_dict()))


@pytest.mark.parametrize("content", [[1, 2], {"model": None}, {"iteration": 3}])
def test_a_file_without_a_state_dict_is_refused(tmp_path, content):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(UserError, match="holds no state dict"):
        read_foreign_weights(tmp_path / "other.pth")
