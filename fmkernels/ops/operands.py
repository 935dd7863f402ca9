"""Conversions of operands for code that computes with torch ops."""

from typing import Any

import torch
from torch import Tensor

from fmkernels.ops.lazy import LazyNoise


def align_left(value: Tensor, like: Any) -> Tensor:
    """With axes added on the right, so that it broadcasts from the left."""
    return value.reshape(value.shape + (1,) * (like.ndim - value.ndim))


def to_compute_dtype(*fields: Tensor | LazyNoise) -> list[Tensor]:
    """The tensors in fp32, or in float64 if any is."""
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in fields) else torch.float32
    return [(x.tensor() if isinstance(x, LazyNoise) else x).to(dtype) for x in fields]
