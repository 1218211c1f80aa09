"""Where this process computes, and its place among the processes that torchrun started."""

import os
import random
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from sbg.core.errors import UserError, pip_install

# The first drivers of CUDA 12 and 13, and the compute capabilities that torch's builds for them cover.
_CUDA_12_DRIVER, _CUDA_13_DRIVER = 525, 580
_OLDEST_CARD, _OLDEST_CUDA_13_CARD, _NEWEST_CUDA_12_CARD = 5.0, 7.5, 9.0
# PyTorch publishes no builds for CUDA 12 after this release.
_LAST_CUDA_12_RELEASE = "torch==2.14.1 torchvision==0.29.1"


def pick_device() -> torch.device:
    """Return this process's GPU if torch can use it, or the CPU. `CUDA_VISIBLE_DEVICES=` forces the CPU."""
    with warnings.catch_warnings(action="ignore"):  # `describe_device` explains an unusable GPU.
        if torch.cuda.is_available():
            gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
            if torch.version.hip or _has_kernels(gpu):
                return gpu
    return torch.device("cpu")


def _has_kernels(gpu: torch.device) -> bool:
    """Machine code runs on later cards of its own generation, and PTX on any later card."""
    major, minor = torch.cuda.get_device_capability(gpu)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not builds or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in builds
    )


def describe_device() -> str:
    """Return one line that names the device. If torch cannot use a GPU, the line says how to fix that."""
    device = pick_device()
    if device.type == "cuda":
        with explain_out_of_memory():
            total = torch.cuda.mem_get_info(device)[1]  # This is the first call that takes memory on the GPU.
        return f"Device: {device}, {torch.cuda.get_device_name(device)} with {total / 2**30:.0f} GB."
    threads = torch.get_num_threads()
    line = f"Device: the CPU, {threads} {'thread' if threads == 1 else 'threads'}."
    if sys.platform == "darwin":
        return f"{line} sbg does not use a Mac's GPU."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (name := _ask_driver("name")):
        return line
    return f"{line} torch {torch.__version__} cannot use the {name}; {_gpu_fix()}"


def _gpu_fix() -> str:
    driver = int(float(_ask_driver("driver_version").partition(".")[0] or 0))
    # Drivers before CUDA 12's may not know this field.
    capability = float(_ask_driver("compute_cap") or 0) if driver >= _CUDA_12_DRIVER else None
    if capability is not None and capability < _OLDEST_CARD:
        return "this GPU is too old for any build of torch."
    if capability is None or (driver < _CUDA_13_DRIVER and capability > _NEWEST_CUDA_12_CARD):
        return f"update the NVIDIA driver from version {driver} to {_CUDA_13_DRIVER} or later."
    takes_cuda_13 = driver >= _CUDA_13_DRIVER and capability >= _OLDEST_CUDA_13_CARD
    if (torch.version.cuda or "").startswith("13." if takes_cuda_13 else "12.6"):
        return (
            "this build of torch should work with this GPU, so check the variable CUDA_VISIBLE_DEVICES. "
            "If you have just updated the driver, restart the computer."
        )
    packages, build = ("torch torchvision", "cu130") if takes_cuda_13 else (_LAST_CUDA_12_RELEASE, "cu126")
    index = f"https://download.pytorch.org/whl/{build}"
    return f"run {pip_install(f'--force-reinstall {packages} --index-url {index}')}."


def _ask_driver(field: str) -> str:
    """Return a field of nvidia-smi for the first GPU, or an empty string if there is no GPU."""
    if (program := shutil.which("nvidia-smi")) is None:
        return ""
    query = [program, f"--query-gpu={field}", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return "" if answer.returncode or "N/A" in answer.stdout else answer.stdout.partition("\n")[0].strip()


@contextmanager
def explain_out_of_memory(fix: str = "stop other programs that use the GPU") -> Iterator[None]:
    """Turn the errors of a full or busy GPU into a message of one line. `fix` names the setting to change."""
    use_cpu = "set CUDA_VISIBLE_DEVICES to an empty value to use the CPU"
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"the GPU ran out of memory; {fix}, or {use_cpu}") from None
    except torch.AcceleratorError as error:
        if not (cause := re.search("out of memory|busy or unavailable", str(error))):
            raise
        raise UserError(
            f"the GPU is {cause[0]}, probably because another program uses it; stop that program, "
            f"choose another GPU with CUDA_VISIBLE_DEVICES, or {use_cpu}"
        ) from None


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Turn off TF32 and its coarser rounding, so that `predict` and `extract` give the same outputs."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@dataclass(frozen=True)
class World:
    """Process `rank` of `size`, computing on `device`."""

    rank: int
    size: int
    device: torch.device

    def wait_for_all(self) -> None:
        if self.size > 1:
            dist.barrier()


@contextmanager
def join_world() -> Iterator[World]:
    """Join torchrun's process group while the block runs. Without torchrun, there is one process."""
    device = pick_device()
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World(0, 1, device)
        return
    if device.type == "cuda":
        processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if processes > gpus:
            raise UserError(
                f"torchrun started {processes} processes for {gpus} GPU(s), "
                "but each process needs its own GPU; "
                f"give torchrun --nproc-per-node {gpus}"
            )
        torch.cuda.set_device(device)
    has_nccl = device.type == "cuda" and sys.platform != "win32"
    # A process that runs out of work early may wait long for the others.
    dist.init_process_group("nccl" if has_nccl else "gloo", timeout=timedelta(hours=12))
    yield World(dist.get_rank(), dist.get_world_size(), device)
    # This is skipped after an error, because NCCL would then wait forever for the other processes.
    # torchrun ends them.
    dist.destroy_process_group()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, numpy and `random` inside a `with` block, and restore their state afterwards."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
