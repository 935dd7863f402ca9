"""The precision contract as an assertion."""

import torch

from fmkernels import LazyNoise


def to_float64(value):
    value = value.tensor() if isinstance(value, LazyNoise) else value
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def assert_accurate(actual, plain, exact):
    """Our error against float64 is at most twice plain PyTorch's.

    With few elements plain PyTorch may be exact by chance, so its error counts as at least one rounding.
    """
    assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype)
    if actual.numel():
        limits = torch.finfo(actual.dtype)
        our_error, plain_error = (
            (x.detach().double() - exact.detach()).abs().max().item() for x in (actual, plain)
        )
        rounding = limits.eps * (exact.abs().max().item() + limits.tiny)
        assert our_error <= 2 * max(plain_error, rounding), (
            f"error {our_error:.3g}; plain PyTorch's is {plain_error:.3g}"
        )
