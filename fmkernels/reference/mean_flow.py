"""Attention and MeanFlow from their textbook formulas. The JVP stores the attention scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, Path
from fmkernels.reference.interpolation import sample_path
from fmkernels.reference.operands import align_time, to_compute_dtype


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's math backend, the only one that has a forward-mode derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def mean_flow_loss(
    model: Callable[..., Tensor],
    noise: Tensor | LazyNoise,
    data: Tensor,
    r: Tensor | float,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    weighting: str | None = "adaptive",
    power: float | None = None,
    reduction: str = "mean",
    dtype: torch.dtype | None = None,
    separate_jvp: bool = False,
) -> Tensor:
    """The weighted squared error against v - (t - r) du/dt. `separate_jvp` does not change the value."""
    x_t, velocity = sample_path(noise, data, t, path=path, z=z, dtype=dtype)
    r, t = align_time(r, velocity), align_time(t, velocity)
    batch_r, batch_t = (x.flatten().expand(len(data)).contiguous() for x in (r, t))
    with sdpa_kernel(SDPBackend.MATH):
        pred, d_pred = torch.func.jvp(
            lambda *inputs: model(*inputs, **(model_kwargs or {})),
            (x_t, batch_r, batch_t),
            (velocity.to(x_t.dtype), torch.zeros_like(batch_r), torch.ones_like(batch_t)),
        )[:2]
    target = (velocity - (t - r) * d_pred).detach()
    sums = (pred - target).square().reshape(len(data), math.prod(data.shape[1:])).sum(1)
    losses = sums if weighting == "adaptive" else sums / math.prod(data.shape[1:])
    if weighting is not None:
        offset = {"adaptive": 0.01, "adaptive_mean": 0.001}[weighting]
        losses = losses / (losses.detach() + offset) ** (1.0 if power is None else power)
    return losses if reduction == "sample" else losses.sum() / max(len(data), 1)


def mean_flow_sample(
    model: Callable[..., Tensor],
    x: Tensor | LazyNoise,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    path: Path = LINEAR,
    model_kwargs: Mapping[str, Any] | None = None,
    differentiable: bool = False,
) -> Tensor:
    """Steps x <- x - (t - r) model(x, r, t)."""
    if times is None:
        count = steps or 1
        times = [1 - step / count if path.is_reversed else step / count for step in range(count + 1)]
    (state,) = to_compute_dtype(x)
    with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
        for step in range(len(times) - 1):
            t, r = float(times[step]), float(times[step + 1])
            batch_r, batch_t = state.new_full((len(state),), r), state.new_full((len(state),), t)
            state = state - (t - r) * model(state.to(x.dtype), batch_r, batch_t, **(model_kwargs or {})).to(
                state.dtype
            )
    return state
