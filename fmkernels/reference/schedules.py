"""The coefficients of each affine path, from its definition and independently of `fmkernels.paths`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.paths import (
    AffinePath,
    BridgePath,
    CosinePath,
    LinearPath,
    LinearVPPath,
    Path,
    PolynomialPath,
    Schedule,
    ScheduledPath,
    VPPath,
)
from fmkernels.paths.base import validate_affine_path
from fmkernels.paths.custom import evaluate_with_derivative

type Coefficients = tuple[Tensor, Tensor, Tensor, Tensor]


def _evaluate_linear(path: LinearPath | BridgePath, u: Tensor, s: Tensor) -> Coefficients:
    sigma_min = getattr(path, "sigma_min", 0.0)
    return u, s + sigma_min * u, torch.ones_like(u), torch.full_like(u, sigma_min - 1)


def _evaluate_cosine(path: CosinePath, u: Tensor, s: Tensor) -> Coefficients:
    sine, cosine = torch.sin(math.pi / 2 * u), torch.sin(math.pi / 2 * s)
    return sine, cosine, math.pi / 2 * cosine, -math.pi / 2 * sine


def _evaluate_polynomial(path: PolynomialPath, u: Tensor, s: Tensor) -> Coefficients:
    derivative = path.n * u ** (path.n - 1)
    return u**path.n, 1 - u**path.n, derivative, -derivative


def _evaluate_linear_vp(path: LinearVPPath, u: Tensor, s: Tensor) -> Coefficients:
    beta = torch.sqrt(s * (1 + u))
    return u, beta, torch.ones_like(u), -u / beta


def _evaluate_vp(path: VPPath, u: Tensor, s: Tensor) -> Coefficients:
    rate = path.beta_min + s * (path.beta_max - path.beta_min)
    integrated_rate = s * (path.beta_min + rate) / 2
    alpha, beta = torch.exp(-integrated_rate / 2), torch.sqrt(-torch.expm1(-integrated_rate))
    return alpha, beta, rate * alpha / 2, -rate * alpha**2 / (2 * beta)


def _evaluate_user_functions(path: AffinePath, u: Tensor, s: Tensor) -> Coefficients:
    (alpha, d_alpha), (beta, d_beta) = (evaluate_with_derivative(f, u) for f in (path.alpha, path.beta))
    return alpha, beta, d_alpha, d_beta


# From the path, the progress u and the noise level s = 1 - u, to alpha, beta and their derivatives in u.
_DEFINITIONS: dict[type, Callable[..., Coefficients]] = {
    LinearPath: _evaluate_linear,
    BridgePath: _evaluate_linear,
    CosinePath: _evaluate_cosine,
    PolynomialPath: _evaluate_polynomial,
    LinearVPPath: _evaluate_linear_vp,
    VPPath: _evaluate_vp,
    AffinePath: _evaluate_user_functions,
}


def compute_mean_schedule(path: ScheduledPath, t: Tensor) -> Schedule:
    """The coefficients of data and noise, ignoring any term in z. A subclass's `_schedule` defines it."""
    evaluate = _DEFINITIONS.get(type(path), type(path)._schedule)
    if path.is_reversed:
        alpha, beta, d_alpha, d_beta = evaluate(path, 1 - t, t)
        return Schedule(alpha, beta, -d_alpha, -d_beta)
    return Schedule(*evaluate(path, t, 1 - t))


def compute_schedule(path: Path, t: Tensor) -> Schedule:
    """The reference implementation of `path.schedule(t)`."""
    return compute_mean_schedule(validate_affine_path(path), t)


def compute_z_coefficients(path: Path, t: Tensor) -> tuple[Tensor | float, Tensor | float]:
    """The coefficient of z in x_t, and its derivative in t."""
    if not isinstance(path, BridgePath) or not path.sigma:
        return path.blur or 0.0, 0.0
    unit_std = torch.sqrt(t * (1 - t))
    return path.sigma * unit_std, path.sigma * (1 - 2 * t) / (2 * unit_std)
