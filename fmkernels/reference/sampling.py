"""The stochastic step, and whole solves."""

import math

import torch
from torch import Tensor

from fmkernels import sampling
from fmkernels.backends import use_backend
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.paths import LINEAR, Path
from fmkernels.reference.operands import align_coefficient, align_time, to_compute_dtype
from fmkernels.reference.schedules import compute_schedule
from fmkernels.sampling.stochastic.coefficients import NoiseLevel


def sde_step(
    x: Tensor,
    velocity: Tensor,
    t: Tensor | float,
    t_next: Tensor | float,
    *,
    eta: NoiseLevel | None = None,
    diffusion: NoiseLevel | None = None,
    path: Path = LINEAR,
    noise: Tensor | LazyNoise | None = None,
    generator: torch.Generator | None = None,
    x_next: Tensor | None = None,
    dtype: torch.dtype | None = None,
    return_distribution: bool = False,
) -> tuple[Tensor, ...]:
    """`fmkernels.sde_step`, computed through the score. So `t` must not be at the data end."""
    x, velocity = to_compute_dtype(x, velocity)
    level = eta if diffusion is None else diffusion
    if level is None:
        raise ValueError("pass exactly one of eta and diffusion")
    scale = align_coefficient("the noise scale", level(t) if callable(level) else level, x)
    t, t_next = align_time(t, x), align_time(t_next, x)
    alpha, beta, d_alpha, d_beta = compute_schedule(path, t)
    determinant, step_size = d_alpha * beta - alpha * d_beta, abs(t_next - t)
    score = (alpha * velocity - d_alpha * x) / (beta * determinant)
    if diffusion is None:
        overshoots = scale**2 * step_size * d_alpha.abs() / 2 >= alpha
        denominator = torch.where(overshoots, compute_schedule(path, t_next).alpha, alpha)
        variance = scale**2 * beta * determinant.abs() / denominator * step_size
    else:
        variance = 2 * scale * step_size
    mean, std = x + (t_next - t) * velocity + variance / 2 * score, variance.sqrt()
    if x_next is None:
        (z,) = to_compute_dtype(lazy_noise(x, generator=generator) if noise is None else noise)
        x_next = (mean + std * z).to(dtype or x.dtype)
        residual = x_next.detach() - mean
    else:
        residual = x_next - mean
    nonzero_variance = torch.where(variance == 0, 1, variance)
    terms = -0.5 * (residual**2 / nonzero_variance + torch.log(2 * math.pi * nonzero_variance))
    log_density = torch.where(variance == 0, 0, terms).reshape(len(x), math.prod(x.shape[1:])).mean(1)
    return (x_next, log_density, mean, std) if return_distribution else (x_next, log_density)


# This is `fmkernels.sample`, with the same signature and coefficients, on plain PyTorch ops.
sample = use_backend("reference")(sampling.sample)
