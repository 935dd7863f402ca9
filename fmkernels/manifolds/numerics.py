"""Tensor helpers that the manifolds share."""

import torch
from torch import Tensor


def get_squared_norm_offset(dtype: torch.dtype) -> float:
    """A constant far below the dtype's precision, to add to a squared norm n^2 before its square root.

    sin(n)/n and atan(n)/n then have the right values and gradients at 0, with no series expansion.
    """
    return 1e-48 if dtype is torch.float64 else 1e-24


def compute_smooth_sqrt(squared_norm: Tensor) -> Tensor:
    return (squared_norm + get_squared_norm_offset(squared_norm.dtype)).sqrt()


def project_to_unit_norm(x: Tensor) -> Tensor:
    x = x / x.detach().abs().amax(-1, keepdim=True)  # Keeps the squares from overflowing or underflowing.
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True)
