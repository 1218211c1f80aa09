import resource
import signal

import pytest
import torch

from sbg.core.errors import UserError
from sbg.core.weight_files import ResumeFile, load_tensors, read_metadata, save_tensors

STATE = {"step": torch.arange(10_000.0)}


def save_state(path, state):
    ResumeFile(path, {}, 0).save(**state)


@pytest.mark.parametrize("save", [save_state, lambda path, tensors: save_tensors(path, tensors, "key", {})])
def test_a_full_disk_is_named_and_the_earlier_file_stays(tmp_path, save):
    path = tmp_path / "weights"
    path.write_text("earlier")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match="weights: File too large; free some disk space"):
            save(path, STATE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[:9000], lambda whole: whole[:9000] + b"xx" + whole[9002:]],
)
def test_a_damaged_state_is_named(tmp_path, damage):
    save_state(tmp_path / "state", STATE)
    torch.testing.assert_close(ResumeFile(tmp_path / "state", {}, 0).restore(), STATE)
    (tmp_path / "state").write_bytes(damage((tmp_path / "state").read_bytes()))
    with pytest.raises(UserError, match="state: the file is damaged"):
        ResumeFile(tmp_path / "state", {}, 0).restore()


def test_only_the_state_of_the_same_run_is_restored(tmp_path):
    trained, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    ResumeFile(tmp_path / "state", {"layer": trained}, 0, run="a").save(step=3)

    assert ResumeFile(tmp_path / "state", {"layer": fresh}, 0, run="b").restore() is None
    assert not torch.equal(fresh.weight, trained.weight)
    assert ResumeFile(tmp_path / "state", {"layer": fresh}, 0, run="a").restore() == {"step": 3}
    assert torch.equal(fresh.weight, trained.weight)


@pytest.mark.parametrize(
    "alter", [lambda whole: whole[:-9] + b"x" + whole[-8:], lambda whole: whole.replace(b"sgcls", b"sgdet")]
)
def test_an_altered_tensor_or_header_is_named(tmp_path, alter):
    path = tmp_path / "weights"
    tensors = STATE | {
        "count": torch.tensor(3),
        "turned": torch.arange(6.0).view(2, 3).T,
        "none": torch.zeros(0, 2),
    }
    save_tensors(path, tensors, "key", {"task": "sgcls", "sides": (1, 2)})
    torch.testing.assert_close(load_tensors(path, read_metadata(path, "key")), tensors)
    path.write_bytes(alter(path.read_bytes()))
    with pytest.raises(UserError, match="weights: the file was altered"):
        load_tensors(path, read_metadata(path, "key"))
