"""Attention and MeanFlow from their textbook formulas. The JVP stores the attention scores."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fmkernels import mean_flow
from fmkernels.backends import use_backend
from fmkernels.mean_flow.loss import MeanFlowResult
from fmkernels.model.call import Kwargs, Model
from fmkernels.model.structure import unwrap_output
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.scalars import divide_or_zero
from fmkernels.paths import LINEAR, Path
from fmkernels.reference.interpolation import sample_path
from fmkernels.reference.operands import align_coefficient, align_time, to_compute_dtype
from fmkernels.sampling.guidance.options import GuidanceOption
from fmkernels.sampling.loop import Callback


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
    """Calls torch's math backend, the only one that has a forward-mode derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def mean_flow_loss(
    model: Model,
    noise: Tensor | LazyNoise,
    data: Tensor,
    r: Tensor | float,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    model_kwargs: Kwargs | None = None,
    velocity: Tensor | None = None,
    jvp_direction: Tensor | None = None,
    weighting: str | None = "adaptive",
    power: float | None = None,
    weight: Tensor | float | None = None,
    mask: Tensor | bool | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
    dtype: torch.dtype | None = None,
    separate_jvp: bool | None = None,
    return_details: bool = False,
) -> Tensor | MeanFlowResult:
    """Computes the weighted squared error against v - (t - r) du/dt. `separate_jvp` does not change it."""
    x_t, path_velocity = sample_path(noise, data, t, path=path, z=z, dtype=dtype)
    velocity = (path_velocity if velocity is None else velocity).detach()
    direction = (velocity if jvp_direction is None else jvp_direction).to(x_t.dtype)
    r, t = align_time(r, path_velocity), align_time(t, path_velocity)
    batch_r, batch_t = (x.flatten().expand(len(data)).contiguous() for x in (r, t))

    def predict(*inputs: Tensor) -> tuple[Tensor, tuple]:
        output = model(*inputs, **(model_kwargs or {}))
        return (output[0], output[1:]) if isinstance(output, tuple) else (unwrap_output(output), ())

    with sdpa_kernel(SDPBackend.MATH):
        tangents = direction, torch.zeros_like(batch_r), torch.ones_like(batch_t)
        pred, d_pred, *extras = torch.func.jvp(predict, (x_t, batch_r, batch_t), tangents, has_aux=True)
    target = (velocity - torch.where(r == t, 0, (t - r) * d_pred)).detach()

    def sum_samples(terms: Tensor) -> Tensor:
        return terms.reshape(len(data), math.prod(data.shape[1:])).sum(1)

    residual = pred - target
    if mask is None:
        counts = residual.new_full((len(data),), math.prod(data.shape[1:]))
    else:
        is_selected = align_coefficient("mask", torch.as_tensor(mask, device=data.device), residual) != 0
        residual, counts = residual.where(is_selected, 0), sum_samples(is_selected.expand_as(residual))
    squares = residual.square()
    errors = sum_samples(squares.detach()) / counts.clamp(min=1)
    sums = sum_samples(squares if weight is None else squares * align_coefficient("weight", weight, squares))
    losses = sums / counts.clamp(min=1)
    if weighting == "adaptive":
        losses = sums / (errors * counts + 0.01) ** (1.0 if power is None else power)
    elif weighting == "adaptive_mean":
        losses = losses / (errors + 0.001) ** (1.0 if power is None else power)
    if reduction == "mean":
        total, count = (sums.sum(), counts.sum()) if weighting is None else (losses.sum(), (counts > 0).sum())
        losses = divide_or_zero(total, count if denominator is None else denominator)
    return MeanFlowResult(losses, errors, extras[0], velocity, batch_r, batch_t) if return_details else losses


def mean_flow_sample(
    model: Model,
    x: Tensor | LazyNoise,
    *,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    path: Path = LINEAR,
    model_kwargs: Kwargs | None = None,
    guidance: GuidanceOption = None,
    uncond: Model | str | None = None,
    uncond_kwargs: Kwargs | None = None,
    trajectory: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    differentiable: bool = False,
) -> Tensor:
    """Takes steps x <- x - (t - r) model(x, r, t). Guidance and observers run the sampler on torch ops."""
    if trajectory or progress or any(x is not None for x in (guidance, uncond, uncond_kwargs, callback)):
        with use_backend("reference"):
            return mean_flow.mean_flow_sample(
                model, x, steps=steps, times=times, path=path, model_kwargs=model_kwargs,
                guidance=guidance, uncond=uncond, uncond_kwargs=uncond_kwargs,
                trajectory=trajectory, callback=callback, progress=progress, differentiable=differentiable,
            )  # fmt: skip
    if times is None:
        count = steps or 1
        times = [1 - step / count if path.is_reversed else step / count for step in range(count + 1)]
    (state,) = to_compute_dtype(x)
    with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
        for step in range(len(times) - 1):
            t, r = float(times[step]), float(times[step + 1])
            batch_r, batch_t = state.new_full((len(state),), r), state.new_full((len(state),), t)
            output = unwrap_output(model(state.to(x.dtype), batch_r, batch_t, **(model_kwargs or {})))
            state = state - (t - r) * output.to(state.dtype)
    return state
