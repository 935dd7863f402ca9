"""The pairwise operations on a GPU: no synchronization, CUDA graph capture, and large sizes."""

import pytest
import torch
from torch.testing import assert_close

import fmkernels as fm
from fmkernels.backends.pairwise import PairwiseScores
from fmkernels.ops.pairwise import reduce_pairwise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


def make_pair_call(noise):
    labels = torch.arange(len(noise), device="cuda") % 2
    coupling = fm.SemiDiscreteCoupling(noise[:32].repeat(2, 1), groups=labels[:64], reg=0.5).fit(
        progress=False
    )
    return lambda: coupling.pair(noise, groups=labels)


CALLS = {
    "pair": make_pair_call,
    "sinkhorn_pairs": lambda x: lambda: fm.sinkhorn_pairs(x, x.flip(0), reg=20.0, iterations=4),
    "sinkhorn_pairs with conditions": lambda x: (
        lambda: fm.sinkhorn_pairs(x, x.flip(0), reg=20.0, iterations=4, conditions=(x, x[:, 0]))
    ),
    "velocity in 2 dimensions": lambda x: (
        lambda: fm.marginal_velocity(x[:, :2], x[:, 2:4], x[:, 0].sigmoid())
    ),
    "log_prob in 32 dimensions": lambda x: lambda: fm.marginal_log_prob(x, x.flip(0), x[:, 0].sigmoid()),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_synchronization_and_capture(name):
    call = CALLS[name](torch.randn(256, 32, device="cuda"))
    expected = call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call()
    graph.replay()
    first = captured.clone()
    graph.replay()
    if expected.is_floating_point():
        assert torch.equal(first, expected)
    else:
        assert 0 <= captured.min() <= captured.max() < 256 and not torch.equal(captured, first)


def test_keys_beyond_32_bit_offsets():
    keys = torch.zeros(2**26 + 5, 32, dtype=torch.bfloat16, device="cuda")
    keys[-2] = 1
    scores = PairwiseScores(torch.ones(1, 32, device="cuda"), keys, torch.zeros(len(keys), device="cuda"))
    assert reduce_pairwise(scores, "argmax").key_index.item() == len(keys) - 2


@pytest.mark.parametrize("dimension", [2, 64])
def test_large_field_matches_the_cpu(dimension):
    data, t = torch.randn(20_000, dimension), torch.linspace(0, 0.999, 500)
    x = fm.interpolate(torch.randn(500, dimension), data[:500], t)
    expected = fm.marginal_velocity(x.double(), data.double(), t.double()).float()
    assert_close(fm.marginal_velocity(x.cuda(), data.cuda(), t.cuda()).cpu(), expected, rtol=1e-4, atol=2e-4)
