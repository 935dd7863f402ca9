"""x_t, its velocity, and conversions among prediction types."""

import torch
from torch import Tensor

from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import LINEAR, CurvePath, Path, ScheduledPath, check_path
from fmkernels.paths.base import PREDICTIONS
from fmkernels.paths.custom import evaluate_with_derivative
from fmkernels.reference.geodesics import compute_geodesic, convert_prediction
from fmkernels.reference.operands import align_time, to_compute_dtype
from fmkernels.reference.schedules import compute_mean_schedule, compute_schedule, compute_z_coefficients


def sample_path(
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    check_path(path)
    path.check_z(z, noise)
    x0, x1, *auxiliary = to_compute_dtype(noise, data, *([] if z is None else [z]))
    time = align_time(t, x1)
    if isinstance(path, GeodesicPath):
        x_t, velocity = compute_geodesic(path, x0, x1, time)
    elif isinstance(path, CurvePath):
        x_t, velocity = evaluate_with_derivative(
            lambda time: path.gamma(1 - time if path.is_reversed else time, x0, x1, *auxiliary), time
        )
    else:
        assert isinstance(path, ScheduledPath)
        alpha, beta, d_alpha, d_beta = compute_mean_schedule(path, time)
        x_t, velocity = alpha * x1 + beta * x0, d_alpha * x1 + d_beta * x0
        if auxiliary:
            gamma, d_gamma = compute_z_coefficients(path, time)
            x_t, velocity = x_t + gamma * auxiliary[0], velocity + d_gamma * auxiliary[0]
    return x_t.to(dtype or data.dtype), velocity.to(x1.dtype)


def interpolate(
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return sample_path(noise, data, t, path=path, z=z, dtype=dtype)[0]


def target_velocity(
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
) -> Tensor:
    return sample_path(noise, data, t, path=path, z=z)[1]


def convert(
    value: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    *,
    source: str,
    to: str,
    path: Path = LINEAR,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Solves for both data and noise first, so it requires t in (0, 1)."""
    validation.check_option("source", source, PREDICTIONS)
    validation.check_option("to", to, PREDICTIONS)
    value, x_t = to_compute_dtype(value, x_t)
    if isinstance(path, GeodesicPath):
        converted = convert_prediction(path, value, x_t, align_time(t, x_t), source, to)
        return converted.to(dtype or x_t.dtype, copy=True)
    alpha, beta, d_alpha, d_beta = compute_schedule(path, align_time(t, x_t))
    if source == "velocity":
        determinant = d_alpha * beta - d_beta * alpha
        data, noise = (
            (beta * value - d_beta * x_t) / determinant,
            (d_alpha * x_t - alpha * value) / determinant,
        )
    elif source == "data":
        data, noise = value, (x_t - alpha * value) / beta
    else:
        noise = value if source == "noise" else -beta * value
        data = (x_t - beta * noise) / alpha
    velocity, score = d_alpha * data + d_beta * noise, -noise / beta
    return dict(zip(PREDICTIONS, (velocity, data, noise, score)))[to].to(dtype or x_t.dtype, copy=True)
