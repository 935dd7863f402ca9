"""Geodesics from their textbook formulas. They lose precision near an antipode, and are undefined at one."""

import math
from typing import Any

import torch
from torch import Tensor

from fmkernels.manifolds import SO3, FlatTorus, Sphere
from fmkernels.reference.schedules import compute_schedule


def _slerp(x: Tensor, y: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """The point on the great circle, and its derivative in `kappa`."""
    x, y = x / x.norm(dim=-1, keepdim=True), y / y.norm(dim=-1, keepdim=True)
    angle = 2 * torch.atan2((x - y).norm(dim=-1, keepdim=True), (x + y).norm(dim=-1, keepdim=True))
    angle = angle.clamp(min=1e-15)
    point = (torch.sin((1 - kappa) * angle) * x + torch.sin(kappa * angle) * y) / angle.sin()
    return point, angle * (torch.cos(kappa * angle) * y - torch.cos((1 - kappa) * angle) * x) / angle.sin()


def to_skew_matrix(v: Tensor) -> Tensor:
    """hat(v), such that hat(v) a is the cross product of v and a."""
    x, y, z = v.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


def to_rotation_matrix(q: Tensor) -> Tensor:
    q = q / q.norm(dim=-1, keepdim=True)
    skew = to_skew_matrix(q[..., 1:])
    return torch.eye(3, dtype=q.dtype, device=q.device) + 2 * q[..., :1, None] * skew + 2 * skew @ skew


def _compute_rotation_vector(start: Tensor, end: Tensor) -> Tensor:
    relative = start.mT @ end
    skew = (relative - relative.mT) / 2
    scaled_axis = torch.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], -1)
    cosine = (relative.diagonal(0, -2, -1).sum(-1, keepdim=True) - 1) / 2
    return scaled_axis / torch.sinc(torch.atan2(scaled_axis.norm(dim=-1, keepdim=True), cosine) / math.pi)


def compute_geodesic(path: Any, noise: Tensor, data: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """x_t and its velocity on a `GeodesicPath`, for a `t` with data's rank."""
    manifold, (kappa, _, d_kappa, _) = path.manifold, compute_schedule(path.base_path, t)
    if isinstance(manifold, Sphere):
        x_t, derivative = _slerp(noise, data, kappa)
    elif isinstance(manifold, FlatTorus):
        derivative = (data - noise + manifold.period / 2) % manifold.period - manifold.period / 2
        x_t = (noise + kappa * derivative) % manifold.period
    elif isinstance(manifold, SO3) and data.shape[-1] == 4:
        derivative = _compute_rotation_vector(to_rotation_matrix(noise), to_rotation_matrix(data))
        x_t = _slerp(noise, torch.where((noise * data).sum(-1, keepdim=True) < 0, -data, data), kappa)[0]
    elif isinstance(manifold, SO3):
        derivative, d_kappa = _compute_rotation_vector(noise, data), (d_kappa + torch.zeros_like(t))[..., 0]
        x_t = noise @ torch.linalg.matrix_exp(kappa * to_skew_matrix(derivative))
    else:
        x_t, derivative = noise + kappa * (data - noise), data - noise
    return x_t, d_kappa * derivative
