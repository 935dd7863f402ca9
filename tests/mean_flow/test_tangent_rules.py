"""The replaced forward-mode derivatives equal torch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from fmkernels.attention.mode import ReplacementMode
from fmkernels.mean_flow.tangent_rules import REPLACEMENTS

FUNCTIONS = {
    "add": lambda x, c: 1 + x + c,
    "add with broadcasting": lambda x, c: c.expand(2, 3, 4, 4) + x[0],
    "add with alpha": lambda x, c: c.add(x, alpha=3) + x.add(c, alpha=2),
    "sub": lambda x, c: (x - c) * (c - x) * (2 - x),
    "mul": lambda x, c: 2 * x * c * x,
    "div": lambda x, c: x / c / 3 + c / x + x.div(c, rounding_mode="floor"),
    "promotion": lambda x, c: (x.float() + c) * (x.float() * c),
    "in place": lambda x, c: (x + 1).mul_(x) + (x * 2).relu_() + F.linear(x, c).sin_() + x,
    "linear": lambda x, c: F.linear(x, c, bias=c[0]) + F.linear(input=x, weight=c),
    "linear with a dual weight": lambda x, c: F.linear(x, x[0]) + F.linear(c, x[0]) + F.linear(x, c, x[0, 0]),
    "layer_norm": lambda x, c: F.layer_norm(x.mT, (4,)) + F.layer_norm(x, (4, 4), c, c, 0.1),
    "layer_norm with a dual weight": lambda x, c: F.layer_norm(x, (4,), x[0, 0]),
    "group_norm": lambda x, c: F.group_norm(x, 2, c[0], c[1]),
    "vmap": lambda x, c: torch.func.vmap(lambda row: F.linear(row * c, c) + 1)(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rule_matches_torch(name):
    (x, direction), constant = torch.randn(2, 3, 4, 4, dtype=torch.float64), torch.randn(4, 4).double()
    with forward_ad.dual_level():
        expected = forward_ad.unpack_dual(FUNCTIONS[name](forward_ad.make_dual(x, direction), constant))
        with ReplacementMode(REPLACEMENTS):
            actual = forward_ad.unpack_dual(FUNCTIONS[name](forward_ad.make_dual(x, direction), constant))
    torch.testing.assert_close(tuple(actual), tuple(expected))


def test_group_norm_accepts_channels_last():
    x, direction = torch.randn(2, 2, 4, 3, 3)
    expected = torch.func.jvp(lambda x: F.group_norm(x, 2), (x,), (direction,))
    with forward_ad.dual_level(), ReplacementMode(REPLACEMENTS):
        dual = forward_ad.make_dual(x.to(memory_format=torch.channels_last), direction)
        torch.testing.assert_close(tuple(forward_ad.unpack_dual(F.group_norm(dual, 2))), expected)
