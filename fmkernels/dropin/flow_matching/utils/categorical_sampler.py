"""Sampling from categorical distributions."""

import math

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels.discrete.chunked_draw import invert_cdf
from fmkernels.discrete.draw import draw_from_probabilities
from fmkernels.discrete.steps import draw_uniform
from fmkernels.discrete.validation import check_logits
from fmkernels.ops import validation
from fmkernels.ops.tracing import needs_dispatcher

# Up to this size, the general draw's dozens of torch ops take longer than a float64 CDF of all the weights.
_MAX_DIRECT_ELEMENTS = 1 << 16


def _draw_directly(probs: Tensor) -> Tensor | None:
    """Returns None, for the general draw, if a weight is negative or a row's sum is not a normal float."""
    rows = probs if probs.ndim == 2 else probs.reshape(-1, probs.shape[-1])
    columns, cdf = invert_cdf(rows, torch.rand(rows.shape[0], 1, dtype=torch.float64, device="cpu"))
    totals = cdf.numpy()[:, -1]
    is_valid = probs.min().item() >= 0 and totals.min() > 1e-300 and totals.max() < math.inf
    return columns.view(probs.shape[:-1]) if is_valid else None


def categorical(probs: Tensor) -> Tensor:
    """Draws one int64 index for each row of [..., V] nonnegative weights, which need not sum to 1."""
    validation.check_field("probs", probs)
    probs = probs.detach()
    is_eager_cpu = probs.is_cpu and not needs_dispatcher(probs) and backends.get_forced_backend() != "triton"
    is_direct = is_eager_cpu and probs.ndim and 0 < probs.numel() <= _MAX_DIRECT_ELEMENTS
    if is_direct and (tokens := _draw_directly(probs)) is not None:
        return tokens
    tokens = probs.new_zeros(probs.shape[:-1], dtype=torch.int64)
    check_logits("probs", probs, "the result", tokens)
    if probs.ndim == 1:
        return categorical(probs[None])[0]
    return draw_from_probabilities(tokens, draw_uniform(tokens, None), probs)
