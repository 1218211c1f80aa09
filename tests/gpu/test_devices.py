import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from sbg.core import devices
from sbg.core.devices import describe_device, join_world, pick_device
from sbg.core.errors import UserError
from sbg.datasets.synthetic import write_scenes
from sbg.models import SceneGraphModel


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Installs an nvidia-smi that knows one card."""

    def install(name, driver, capability):
        program = tmp_path / "nvidia-smi"
        answer = f"echo {capability}" if capability else "exit 2"
        cases = f"*=name) echo {name};; *=driver_version) echo {driver};; *) {answer};;"
        program.write_text(f'#!/bin/sh\ncase "$1" in {cases} esac\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return install


@pytest.mark.parametrize(
    ("name", "driver", "capability", "build", "fix"),
    [
        (
            "GTX 1080 Ti",
            "580.65.06",
            "6.1",
            "13.2",
            "torch==2.14.1 torchvision==0.29.1 --index-url https://download.pytorch.org/whl/cu126`",
        ),
        ("RTX 3090", "535.104.05", "8.6", "13.0", "whl/cu126`"),
        ("RTX 4090", "581.15", "8.9", None, "whl/cu130`"),
        ("RTX 5090", "570.86", "12.0", "13.0", "update the NVIDIA driver from version 570 to 580"),
        ("V100", "470.57.02", None, "13.0", "update the NVIDIA driver from version 470"),
        ("A100", "580.65.06", "8.0", "13.0", "should work with this GPU"),
        ("A100", "580.65.06", "8.0", "13.2", "should work with this GPU"),
    ],
)
def test_an_unusable_gpu_is_named_with_its_fix(card, monkeypatch, name, driver, capability, build, fix):
    card(name, driver, capability)
    monkeypatch.setattr(torch.version, "cuda", build)
    (line,) = describe_device().splitlines()
    assert line.startswith("Device: the CPU")
    assert f"cannot use the {name}" in line
    assert fix in line
    assert "pip install" not in line.replace(f"{sys.executable} -m pip install", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert name not in describe_device()


def test_a_mac_is_told_that_it_uses_the_cpu(card, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "does not use a Mac's GPU" in describe_device()


@pytest.mark.parametrize(
    ("capability", "builds", "device"),
    [
        ((8, 9), ["sm_75", "sm_86"], "cuda"),
        ((6, 1), ["sm_75", "compute_120"], "cpu"),
        ((7, 0), ["sm_75"], "cpu"),
        ((12, 0), ["sm_90"], "cpu"),
        ((12, 0), ["sm_90", "compute_90"], "cuda"),
        ((10, 3), ["sm_100a"], "cuda"),
    ],
)
def test_a_card_without_kernels_is_passed_over(gpu, capability, builds, device):
    with mock.patch.multiple(
        torch.cuda, get_device_capability=lambda _: capability, get_arch_list=lambda: builds
    ):
        assert pick_device().type == device


def test_an_error_on_one_rank_waits_for_no_other(gpu, monkeypatch):
    monkeypatch.setattr(devices, "dist", dist := mock.Mock())
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(KeyError), join_world():
        raise KeyError
    assert [call[0] for call in dist.method_calls] == ["init_process_group", "get_rank", "get_world_size"]
    with join_world():
        assert dist.init_process_group.call_args.args == ("nccl",)
    dist.destroy_process_group.assert_called_once()


def test_windows_has_no_nccl(gpu, monkeypatch):
    monkeypatch.setattr(devices, "dist", dist := mock.Mock())
    monkeypatch.setattr(devices, "sys", mock.Mock(platform="win32"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with join_world():
        assert dist.init_process_group.call_args.args == ("gloo",)


@pytest.mark.parametrize("cause", ["out of memory", "CUDA-capable device(s) is/are busy or unavailable"])
def test_a_gpu_that_another_program_holds_gets_one_line(gpu, in_toy_folder, refused, cause):
    with mock.patch.object(
        torch.cuda, "mem_get_info", side_effect=torch.AcceleratorError(f"CUDA error: {cause}")
    ):
        assert "another program uses it" in refused("train-bgan")
    with pytest.raises(torch.AcceleratorError), devices.explain_out_of_memory("wait"):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def test_more_ranks_than_gpus_are_refused(gpu, monkeypatch):
    monkeypatch.setattr(devices, "dist", None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="--nproc-per-node 1"), join_world():
        pass


def test_each_long_command_names_its_device_and_the_setting_for_a_full_one(
    gpu, sbg, refused, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sbg("init", write_scenes(Path("data"), 8, 4, 4), "--backbone", "tiny", "--task", "sgdet")
    convolutions = set()

    def spy(*arguments, feature_maps=SceneGraphModel.feature_maps):
        convolutions.add((command[0], torch.backends.cudnn.allow_tf32))
        return feature_maps(*arguments)

    monkeypatch.setattr(SceneGraphModel, "feature_maps", spy)
    for *command, setting in [
        ("train-detector", "--iterations", 60, "detector.images_at_once"),
        ("train-sgg", "--iterations", 2, "train.batch_size"),
        ("extract", "extract.batch_size"),
        ("train-bgan", "--iterations", 2, "--set width"),
        ("eval", "--no-report", "stop other programs"),
        ("predict", min(Path("data").rglob("*.png")), "stop other programs"),
    ]:
        with mock.patch.object(gpu, "capacity", gpu.used + 1000):
            line = refused(*command)
        assert "ran out of memory" in line
        assert setting in line
        assert "Device: cuda:0, simulated GPU with 8 GB." in sbg(*command)
    assert {each for each in convolutions if each[0] != "train-sgg"} == {
        ("extract", False),
        ("predict", False),
    }


def test_a_copied_lstm_is_made_contiguous_again(gpu, sbg, tmp_path, monkeypatch):
    """cuDNN would warn at every step."""
    flattened, run = set(), set()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", lambda self: flattened.add(self))
    sbg("init", write_scenes(Path("data"), 8, 4, 4), "--detector", "none", "--model", "motif")
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: run.add(module)):
        sbg("train-sgg", "--iterations", 2)
    lstms = {module for module in run if isinstance(module, torch.nn.LSTM)}
    assert len(lstms) == 4
    assert lstms <= flattened
