"""`GraphSampler.check` accepts what a CUDA graph can capture, and names the line of what it cannot."""

import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmkernels as fm
from tests.sampling.graphs.conftest import requires_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_gpu, id="gpu")])
def x(request):
    return torch.rand(2, 3, device=request.param)


class Model(nn.Module):
    def __init__(self, compute_gain, device):
        super().__init__()
        self.compute_gain, self.device_name, self.host_table = compute_gain, device.type, torch.ones(4)
        self.weight, self.buffer = (
            nn.Parameter(torch.ones(3, device=device)),
            nn.Buffer(torch.ones(3, device=device)),
        )

    def forward(self, x, t):
        gain = self.compute_gain(self, x, t)
        return x * gain if isinstance(gain, float) else x.clone()


FAULTS = {
    "item": lambda self, x, t: t[0].item(),
    "float of a parameter": lambda self, x, t: float(self.weight.sum()),
    "branch on a buffer": lambda self, x, t: 1 if self.buffer.any() else 2,
    "tolist": lambda self, x, t: x.tolist(),
    "cpu": lambda self, x, t: x.cpu(),
    "to cpu": lambda self, x, t: x.to("cpu"),
    "format": lambda self, x, t: f"{t}",
    "boolean index": lambda self, x, t: x[x > 0],
    "boolean assignment": lambda self, x, t: x.clone().index_put_((x > 0,), t[0]),
    "nonzero": lambda self, x, t: torch.where(x > 0),
    "unique": lambda self, x, t: x.unique(),
    "equal": lambda self, x, t: torch.equal(x, x),
    "tensor as a bound": lambda self, x, t: x[: t[0].long()],
    "tensor of scalars": lambda self, x, t: torch.tensor([t[0], t[1]]),
    "factory": lambda self, x, t: torch.arange(3, device=x.device).max().item(),
    "moved table": lambda self, x, t: self.host_table.to(self.device_name)[0].item(),
    "one_hot": lambda self, x, t: F.one_hot(t.long()),
    "repeat_interleave": lambda self, x, t: x.repeat_interleave(t.long() + 1, 0),
    "inverse": lambda self, x, t: torch.linalg.inv(torch.diag(x[0] + 1)),
    "host noise": lambda self, x, t: torch.randn(3).to(x.device),
    "clock": lambda self, x, t: time.time(),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_reported_with_its_line(x, name, is_inference):
    sampler = fm.GraphSampler(Model(FAULTS[name], x.device), steps=2)
    location = f"test_check.py:{FAULTS[name].__code__.co_firstlineno}: "
    with torch.inference_mode(is_inference), pytest.raises(RuntimeError, match=location):
        sampler.check(x)


def fill_cache(self, x, t):
    if not hasattr(self, "cache"):
        self.cache = self.weight.sum().item()
    return self.cache


def assign_number(self, x, t):
    x = x.clone()
    x[x > 0.5] = 1.0
    x[0] = 2.0


ACCEPTED = {
    "host arithmetic": lambda self, x, t: torch.tensor([1.0, 2.0]).sum().item(),
    "host table": lambda self, x, t: (self.host_table.to(x.device), self.host_table[0].item())[1],
    "constant": lambda self, x, t: x * torch.tensor([1.0, 2.0, 3.0], device=x.device),
    "index list": lambda self, x, t: x[:, [0, 2]],
    "device name": lambda self, x, t: x.to(self.device_name) + torch.randn(3, device=self.device_name),
    "one_hot": lambda self, x, t: F.one_hot(t.long(), 2),
    "repeat_interleave": lambda self, x, t: x.repeat_interleave(2, 0),
    "masked assignment": assign_number,
    "fmkernels op": lambda self, x, t: fm.interpolate(fm.lazy_noise(x), x, t),
    "cache": fill_cache,
    "read outside a capture": lambda self, x, t: (
        not x.is_cuda or torch.cuda.is_current_stream_capturing() or bool(x.any())
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_capturable_model_passes(x, name):
    model = Model(ACCEPTED[name], x.device)
    sampler = fm.GraphSampler(model, steps=6, eta=0.5)
    sampler.check(x)
    assert sampler(x).shape == sampler(x).shape == x.shape
    assert sampler.graph_count == x.is_cuda


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["Python", "NumPy"])
def test_host_generator_raises(x, draw):
    with pytest.raises(RuntimeError, match=r"each solve changes model\.compute_gain\.draw"):
        fm.GraphSampler(Model(lambda self, x, t: draw(), x.device), steps=2).check(x)


def test_check_runs_one_solve_and_leaves_tensors_and_generators_unchanged(x, capsys):
    def model(x, t, counter):
        print("call")
        counter += 1
        return x + torch.randn_like(x)

    counter, state = x.new_zeros(()), torch.get_rng_state()
    fm.GraphSampler(model, steps=3).check(x, model_kwargs={"counter": counter})
    assert capsys.readouterr().out == "call\n" * 3
    assert counter == 0 and torch.get_rng_state().equal(state)
