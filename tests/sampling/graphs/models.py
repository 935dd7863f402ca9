"""A small model, and the comparison of replays with eager solves."""

import torch
from torch import nn

import fmkernels as fm


def assert_near(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x, t, shift=0.0):
        return torch.tanh(self.layer(x) + shift) * (1 + t.view(-1, 1, 1))


def draw_normal(*shape):
    return torch.randn(*(shape or (4, 8, 64)))


def compare_with_eager(model, create_call, tolerance=1e-4, **options):
    sampler = fm.GraphSampler(model, **options)
    for seed in range(3):
        x, arguments = create_call()
        torch.manual_seed(seed)
        actual = sampler(x, **arguments)
        torch.manual_seed(seed)
        assert_near(actual, fm.sample(model, x, **options, **arguments), tolerance)
    assert sampler.graph_count == 1, sampler.graph_count
