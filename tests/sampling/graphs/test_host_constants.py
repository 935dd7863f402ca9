"""A model that copies constants from the host is captured unedited, and again if they change."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fmkernels as fm
from tests.helpers.mock_graph import MockGraph
from tests.sampling.graphs.conftest import requires_gpu


@pytest.fixture(params=["meta", pytest.param("cuda", marks=requires_gpu, id="gpu")])
def x(request):
    """A meta tensor has no values, but its mock graph rejects a copy from the host as a CUDA graph does."""
    if request.param == "meta":
        request.getfixturevalue("mock_runtime")
    return torch.rand(2, 4, device=request.param)


class Policy(nn.Module):
    def __init__(self, compute_velocity):
        super().__init__()
        self.compute_velocity, self.order = compute_velocity, [1, 0, 3, 2]
        self.table, self.array = torch.arange(20_000.0), np.arange(4.0)

    def change_constants(self):
        self.order.reverse()
        self.table[:4] *= -1
        self.array += 1

    def forward(self, x, t):
        return self.compute_velocity(self, x)


def assign_items(x, index, value):
    x = x.clone()
    x[:, index] = value
    return x


COPIES = {
    "tensor": lambda self, x: x * torch.tensor(self.order, dtype=x.dtype, device=x.device),
    "written tensor": lambda self, x: torch.tensor([self.order] * 2, device=x.device).float().mul_(x),
    "new_tensor": lambda self, x: x * x.new_tensor(self.order[0]),
    "as_tensor": lambda self, x: x * torch.as_tensor(self.array, device=x.device).float(),
    "from_numpy": lambda self, x: x * torch.from_numpy(self.array).to(x),
    "to": lambda self, x: x * self.table[:4].to(x.device, non_blocking=True),
    "computed": lambda self, x: x * (self.table[:8:2].cos() + torch.arange(4)).type_as(x),
    "copy_": lambda self, x: torch.empty_like(x).copy_(self.table[:4]),
    "index list": lambda self, x: x[:, self.order],
    "index tensor": lambda self, x: x[:, torch.tensor(self.order)],
    "host mask": lambda self, x: x[:, torch.tensor(self.order) < 1].expand_as(x),
    "assigned number": lambda self, x: assign_items(x, self.order[:1], 5.0),
    "assigned mask": lambda self, x: assign_items(x, torch.tensor(self.order) < 1, 5.0),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("name", COPIES)
def test_copy_from_the_host_is_captured(x, name, is_inference):
    policy = Policy(COPIES[name])
    sampler = fm.GraphSampler(policy, steps=2)
    for graph_count in (1, 2):
        with torch.inference_mode(is_inference):
            for scale in (1, 2, 3):
                assert_close(sampler(scale * x), fm.sample(policy, scale * x, steps=2))
        assert sampler.graph_count == graph_count
        policy.change_constants()


def test_mock_graph_rejects_a_copy_from_the_host():
    with pytest.raises(RuntimeError, match="Cannot copy"), MockGraph():
        torch.ones(3).to("meta")


def test_compiled_model_copies_from_the_host(x):
    policy = torch.compile(Policy(COPIES["to"]), backend="eager" if x.is_meta else "inductor")
    sampler = fm.GraphSampler(policy, steps=2)
    for scale in (1, 2):
        assert_close(sampler(scale * x), fm.sample(policy, scale * x, steps=2))
    assert sampler.graph_count == 1


def test_values_that_differ_in_each_solve_raise(x):
    policy = Policy(lambda self, x: x * torch.from_numpy(np.random.default_rng().random(4)).to(x))
    with pytest.raises(RuntimeError, match="copies other values from the host in each solve"):
        fm.GraphSampler(policy, steps=2)(x)


SOLVES = {
    "unipc": lambda: {"method": "unipc", "guidance": fm.Guidance(2.0, rescale=0.5), "uncond": lambda x, t: x},
    "sde": lambda: {"eta": 0.5, "path": fm.CosinePath(), "return_log_density": True},
    "sphere": lambda: {"path": fm.GeodesicPath(fm.manifolds.Sphere()), "method": "midpoint"},
}


@pytest.mark.parametrize("name", SOLVES)
def test_solver_reads_nothing_on_the_host(x, name):
    sampler = fm.GraphSampler(lambda x, t: -x, steps=8, **SOLVES[name]())
    x = nn.functional.normalize(x)
    torch.manual_seed(0)
    first_result = sampler(x)
    torch.manual_seed(0)
    assert_close(sampler(x), first_result)
