"""Compares a drop-in's results with the original library's."""

import torch
from torch.testing import assert_close

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SHAPES = [(6,), (5, 2), (4, 4), (3, 2, 5, 7)]


def assert_matches_peer(actual, expected, ulps=16, coarsest_dtype=torch.float64):
    """Types, dtypes and shapes are equal, and values differ by at most `ulps` of the largest one.

    `coarsest_dtype` is the least precise dtype that the original rounds an intermediate value to.
    """
    if isinstance(expected, (tuple, list)):
        assert type(actual) is type(expected)
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_matches_peer(actual_item, expected_item, ulps, coarsest_dtype)
    elif isinstance(expected, torch.Tensor) and expected.is_floating_point():
        eps = max(torch.finfo(expected.dtype).eps, torch.finfo(coarsest_dtype).eps)
        assert_close(actual, expected, rtol=0, atol=ulps * eps * max(expected.abs().max().item(), 0.25))
    else:
        assert_close(actual, expected)
