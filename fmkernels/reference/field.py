"""The exact velocity field and density, computed densely over all pairs of a point and a data point."""

import math

import torch
from torch import Tensor

from fmkernels.paths import LINEAR, Path
from fmkernels.reference.operands import align_time, to_compute_dtype
from fmkernels.reference.schedules import compute_schedule


def conditional_velocity(x: Tensor, data: Tensor, t: Tensor | float, *, path: Path = LINEAR) -> Tensor:
    x, data = to_compute_dtype(x, data)
    alpha, beta, d_alpha, d_beta = compute_schedule(path, align_time(t, x))
    return (d_alpha * data + d_beta / beta * (x - alpha * data)).to(x.dtype)


def _compute_conditionals(
    x: Tensor, data: Tensor, t: Tensor | float, path: Path, data_std: float
) -> tuple[Tensor, Tensor]:
    """The log-densities [B, N] and velocities [B, N, D], conditional on each data point."""
    x, data = (points[..., None].flatten(1) for points in to_compute_dtype(x, data))
    t = torch.as_tensor(t, dtype=x.dtype, device=x.device).reshape(-1, 1, 1)
    alpha, beta, d_alpha, d_beta = compute_schedule(path, t)
    offset, variance = x[:, None] - alpha * data, (alpha * data_std) ** 2 + beta**2
    log_density = -(offset**2 / variance + torch.log(2 * math.pi * variance)).sum(2) / 2
    return log_density, d_alpha * data + (alpha * d_alpha * data_std**2 + beta * d_beta) / variance * offset


def marginal_velocity(
    x: Tensor, data: Tensor, t: Tensor | float, *, path: Path = LINEAR, data_std: float = 0.0
) -> Tensor:
    log_density, velocity = _compute_conditionals(x, data, t, path, data_std)
    return (log_density.softmax(1)[..., None] * velocity).sum(1).reshape(x.shape)


def marginal_log_prob(
    x: Tensor, data: Tensor, t: Tensor | float, *, path: Path = LINEAR, data_std: float = 0.0
) -> Tensor:
    return _compute_conditionals(x, data, t, path, data_std)[0].logsumexp(1) - math.log(len(data))
