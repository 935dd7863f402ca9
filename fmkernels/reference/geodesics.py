"""Geodesics from their textbook formulas. They lose precision near an antipode, and are undefined at one."""

import math

import torch
from torch import Tensor

from fmkernels.manifolds import SO3, FlatTorus, Manifold, PoincareBall, Sphere
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.paths.custom import evaluate_with_derivative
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


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _add_mobius(x: Tensor, y: Tensor, c: float) -> Tensor:
    numerator = (1 + 2 * c * _dot(x, y) + c * _dot(y, y)) * x + (1 - c * _dot(x, x)) * y
    return numerator / (1 + 2 * c * _dot(x, y) + c * c * _dot(x, x) * _dot(y, y))


def _compute_norm(x: Tensor) -> Tensor:
    return x.norm(dim=-1, keepdim=True).clamp(min=1e-15)


def compute_metric_scale(manifold: Manifold, x: Tensor) -> Tensor | float:
    """Returns the ratio of a tangent vector's length in the metric to the norm of its coordinates."""
    return 2 / (1 - manifold.curvature * _dot(x, x)) if isinstance(manifold, PoincareBall) else 1.0


def compute_log(manifold: Manifold, x: Tensor, y: Tensor) -> Tensor:
    if isinstance(manifold, Sphere):
        return _slerp(x, y, x.new_zeros(()))[1]
    if isinstance(manifold, FlatTorus):
        return (y - x + manifold.period / 2) % manifold.period - manifold.period / 2
    if isinstance(manifold, SO3):
        return _compute_rotation_vector(*[to_rotation_matrix(z) if z.shape[-1] == 4 else z for z in (x, y)])
    if isinstance(manifold, PoincareBall):
        difference = _add_mobius(-x, y, manifold.curvature)
        norm = math.sqrt(manifold.curvature) * _compute_norm(difference)
        return 2 / compute_metric_scale(manifold, x) * norm.atanh() / norm * difference
    return y - x


def compute_exp(manifold: Manifold, x: Tensor, u: Tensor) -> Tensor:
    if isinstance(manifold, Sphere):
        u = u - _dot(x, u) * x
        return _compute_norm(u).cos() * x + torch.sinc(_compute_norm(u) / math.pi) * u
    if isinstance(manifold, SO3) and x.shape[-1] == 4:
        half_angle, (real, vector) = _compute_norm(u) / 2, x.split([1, 3], -1)
        product = torch.cat([-_dot(vector, u), real * u + torch.linalg.cross(vector, u)], -1)
        return half_angle.cos() * x + torch.sinc(half_angle / math.pi) / 2 * product
    if isinstance(manifold, SO3):
        return x @ torch.linalg.matrix_exp(to_skew_matrix(u))
    if isinstance(manifold, PoincareBall):
        norm = math.sqrt(manifold.curvature) * _compute_norm(u)
        step = torch.tanh(compute_metric_scale(manifold, x) * norm / 2) / norm * u
        return _add_mobius(x, step, manifold.curvature)
    return (x + u) % manifold.period if isinstance(manifold, FlatTorus) else x + u


def compute_distance(manifold: Manifold, x: Tensor, y: Tensor) -> Tensor:
    u = compute_metric_scale(manifold, x) * compute_log(manifold, x, y)
    return u.norm(dim=-1) if isinstance(manifold, (Sphere, SO3, PoincareBall)) else u.abs()


def _compute_progress(path: GeodesicPath, t: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns kappa and its derivative, which broadcast with the tangent vectors at `points`."""
    t = t.reshape(t.shape[: len(path.manifold.get_tangent_shape(points.shape))])
    kappa, _, d_kappa, _ = compute_schedule(path.get_single_base_path(), t)
    return kappa, d_kappa + torch.zeros_like(t)


def compute_geodesic(path: GeodesicPath, noise: Tensor, data: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Returns x_t and its velocity, for a `t` with data's rank."""
    manifold, (kappa, d_kappa) = path.manifold, _compute_progress(path, t, data)
    if isinstance(manifold, Sphere):
        x_t, derivative = _slerp(noise, data, kappa)
        return x_t, d_kappa * derivative
    u = compute_log(manifold, noise, data)
    if isinstance(manifold, PoincareBall):
        x_t, derivative = evaluate_with_derivative(
            lambda kappa: compute_exp(manifold, noise, kappa * u), kappa
        )
        return x_t, d_kappa * derivative
    return compute_exp(manifold, noise, kappa * u), d_kappa * u


def compute_residual(
    path: GeodesicPath, pred: Tensor, noise: Tensor, data: Tensor, t: Tensor, prediction: str
) -> Tensor:
    """Returns the error of `pred` as a tangent vector whose norm is its length in the metric."""
    path.check_prediction(prediction, 0.5)
    if prediction == "data":
        return compute_metric_scale(path.manifold, data) * compute_log(path.manifold, data, pred)
    x_t, velocity = compute_geodesic(path, noise, data, t)
    return compute_metric_scale(path.manifold, x_t) * (pred - velocity)


def convert_prediction(
    path: GeodesicPath, value: Tensor, x_t: Tensor, t: Tensor, source: str, to: str
) -> Tensor:
    for prediction in (source, to):
        path.check_prediction(prediction, 0.5)
    kappa, d_kappa = _compute_progress(path, t, x_t)
    if source == to:
        return value
    if source == "data":
        return d_kappa / (1 - kappa) * compute_log(path.manifold, x_t, value)
    return compute_exp(path.manifold, x_t, (1 - kappa) / d_kappa * value)
