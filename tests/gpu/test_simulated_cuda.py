"""The simulated device catches planted faults."""

import numpy as np
import pytest
import torch

from sbg.corrections import Reweight
from sbg.evaluate import evaluate
from tests.gpu.simulated_cuda import CUDA


def ones(*shape):
    return torch.ones(*shape, device=CUDA)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: ones(3) + torch.ones(3), "same device"),
        (lambda: torch.cat([ones(3)[1:].exp(), torch.ones(3)]), "same device"),
        (lambda: torch.ones(3)[ones(1).long()], "same device"),
        (lambda: torch.zeros(()).add_(ones(())), "same device"),
        (lambda: torch.nn.Linear(3, 3)(ones(1, 3)), "same device"),
        (lambda: torch.nn.Linear(3, 3).to(CUDA)(torch.ones(1, 3)), "same device"),
        (lambda: np.asarray(ones(3)), "to numpy"),
        (lambda: torch.rand(3, device=CUDA, generator=torch.Generator()), "generator"),
        (lambda: torch.nn.utils.rnn.pack_padded_sequence(ones(2, 1, 1), ones(1).long()), "lengths"),
        (lambda: torch.empty(3 << 30, device=CUDA), "out of memory"),
    ],
)
def test_what_cuda_refuses(gpu, fault, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault()


def test_what_cuda_allows(gpu):
    values = (ones(3) * torch.tensor(2.0))[torch.tensor([0, 1])]
    assert (values.device, values.cpu().device.type, gpu.used) == (CUDA, "cpu", 8)
    assert values.cpu().numpy().tolist() == [2, 2]


@pytest.mark.parametrize(
    "fault", [lambda x: x.sum().item(), lambda x: x.cpu(), lambda x: x.nonzero(), lambda x: x.new_tensor([1])]
)
def test_a_capture_cannot_wait_for_the_device(gpu, fault):
    values = ones(3)
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        fault(values)


def test_a_graph_holds_addresses_and_constants_and_runs_only_when_replayed(gpu):
    total, step, factor = torch.zeros(2, device=CUDA), ones(2), 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += step * factor
    assert total.tolist() == [0, 0]
    step.fill_(10)
    step, factor = ones(2), 3
    graph.replay()
    graph.replay()
    assert total.tolist() == [40, 40]


def test_a_forgotten_transfer_in_sbg_is_found(gpu, toy_cache, monkeypatch):
    evaluate(toy_cache)
    monkeypatch.setattr(Reweight, "score", lambda self, pairs: pairs.probabilities * self.upper_bounds)
    with pytest.raises(RuntimeError, match="same device"):
        evaluate(toy_cache)
