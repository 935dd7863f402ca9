"""Estimates the rounding error of the posterior's logits, to choose the precision of each row."""

import torch
from torch import Tensor

FLOAT32_TOLERANCE = 256 * torch.finfo(torch.float32).eps
"""The relative error of the softmax weights that is accepted for a float32 result."""

FLOAT64_TOLERANCE = 1e-7


def estimate_logit_scale(query_norms: Tensor, norm_weights: Tensor, key_norms: Tensor) -> Tensor:
    """Returns each row's magnitude of the terms of <query, key> - norm_weight |key|^2 / 2, for near keys."""
    min_norm, max_norm = key_norms.aminmax()
    radius = torch.fmin(max_norm, query_norms / norm_weights + min_norm)
    return radius * query_norms.addcmul(norm_weights, radius, value=0.5)


def is_resolved(logit_scale: Tensor, dtype: torch.dtype, tolerance: float, entropy: Tensor | float) -> Tensor:
    """Whether arithmetic in `dtype` meets `tolerance`, for each row. NaN counts as unresolved.

    An error in the logits barely moves the softmax mean if one key has nearly all the weight, which a small
    `entropy` shows. Pass 1 for the log-sum-exp, which inherits the whole error.
    """
    logit_error = logit_scale * torch.finfo(dtype).eps
    return logit_error * (4 * logit_error + entropy).clamp(max=1) <= tolerance
