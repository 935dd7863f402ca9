"""The losses."""

import math

import torch
from torch import Tensor

from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.reduction import REDUCTIONS
from fmkernels.paths import LINEAR, Path, ScheduledPath, check_path
from fmkernels.reference.geodesics import compute_residual
from fmkernels.reference.interpolation import interpolate, target_velocity
from fmkernels.reference.operands import align_coefficient, align_time, to_compute_dtype
from fmkernels.reference.schedules import compute_schedule, compute_z_coefficients

_PENALTIES = {
    "l2": lambda r, delta: r**2,
    "l1": lambda r, delta: r.abs(),
    "huber": lambda r, delta: torch.where(r.abs() <= delta, r**2 / 2, delta * (r.abs() - delta / 2)),
    "pseudo_huber": lambda r, delta: delta * (torch.hypot(r, delta + torch.zeros_like(r)) - delta),
}
_NOISE_LEVEL_WEIGHTINGS = {
    "sigma_sqrt": lambda level: level**-2,
    "cosmap": lambda level: 2 / (math.pi * (1 - 2 * level + 2 * level**2)),
    "jit": lambda level: level.clamp(min=0.05) ** -2,
}


def _sum_per_sample(x: Tensor) -> Tensor:
    return x[..., None].flatten(1).sum(1)


def _align_mask(mask: Tensor | bool, like: Tensor) -> Tensor:
    return align_coefficient("mask", torch.as_tensor(mask, device=like.device), like) != 0


def _compute_loss(
    pred: Tensor,
    target: Tensor | LazyNoise,
    penalty: str,
    delta: Tensor | float | None,
    weighting: str | None,
    power: float | None,
    weight: Tensor | float | None,
    mask: Tensor | bool | None,
    reduction: str,
    denominator: Tensor | float | None,
) -> Tensor:
    validation.check_option("reduction", reduction, REDUCTIONS)
    validation.check_option("penalty", penalty, _PENALTIES)
    pred, target = to_compute_dtype(pred, target)
    is_selected = _align_mask(True if mask is None else mask, pred).expand(pred.shape)
    if delta is not None:
        delta = torch.where(is_selected, align_coefficient("delta", delta, pred), pred.new_ones(()))
    residual = torch.where(is_selected, pred - target, 0)
    terms = _PENALTIES[penalty](residual, 1.0 if delta is None else delta).to(pred.dtype)
    if weight is not None:
        weight = torch.where(is_selected, align_coefficient("weight", weight, pred), pred.new_zeros(()))
        terms = (weight * terms).to(pred.dtype)
    if weighting is not None:
        validation.check_option("weighting", weighting, ("adaptive",))
        sums = align_coefficient("sums", _sum_per_sample(terms).detach(), pred)
        terms = terms / (torch.where(sums.isinf(), torch.nan, sums) + 0.01) ** (
            1.0 if power is None else power
        )
    if reduction == "none":
        return terms
    if reduction == "sample":
        return _sum_per_sample(terms) / _sum_per_sample(is_selected).clamp(min=1)
    if reduction == "sum":
        return terms.sum()
    if denominator is None:
        return terms.sum() / is_selected.sum().clamp(min=1)
    divisor = torch.as_tensor(denominator, dtype=pred.dtype, device=pred.device).reshape(())
    divisor = torch.where((divisor < 0) | divisor.isinf(), torch.nan, divisor)
    return terms.sum() / torch.where(divisor == 0, torch.inf, divisor)


def _compute_target(
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    path: Path,
    z: Tensor | LazyNoise | None,
    prediction: str,
) -> Tensor:
    path.check_prediction(prediction, t)
    if prediction == "velocity":
        return target_velocity(noise, data, t, path=path, z=z)
    noise, data = to_compute_dtype(noise, data)
    if prediction != "score":
        return (data if prediction == "data" else noise).clone()
    t = align_time(t, data)
    if z is not None:
        return (-to_compute_dtype(z, data)[0] / compute_z_coefficients(path, t)[0]).to(data.dtype)
    return (-noise / compute_schedule(path, t).beta).to(data.dtype)


def regression_loss(
    pred: Tensor,
    target: Tensor | LazyNoise,
    *,
    penalty: str = "l2",
    delta: Tensor | float | None = None,
    weighting: str | None = None,
    power: float | None = None,
    weight: Tensor | float | None = None,
    mask: Tensor | bool | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    return _compute_loss(pred, target, penalty, delta, weighting, power, weight, mask, reduction, denominator)


def flow_matching_loss(
    pred: Tensor,
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    prediction: str = "velocity",
    penalty: str = "l2",
    delta: Tensor | float | None = None,
    weighting: str | None = None,
    power: float | None = None,
    weight: Tensor | float | None = None,
    mask: Tensor | bool | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    check_path(path)
    path.check_z(z, noise)
    pred, noise, data = to_compute_dtype(pred, noise, data)
    target = None
    if isinstance(path, GeodesicPath):
        pred = compute_residual(path, pred, noise, data, align_time(t, data), prediction)
        target = torch.zeros_like(pred)
    t = align_time(t, pred)
    if mask is not None and isinstance(path, ScheduledPath):  # Zero times an infinite derivative is NaN.
        is_selected = _align_mask(mask, pred)
        t, noise, data = (torch.where(is_selected, x, 0.5) for x in (t, noise, data))
        z = None if z is None else torch.where(is_selected, to_compute_dtype(z)[0], 0.5)
    if weighting is not None and weighting != "adaptive":
        validation.check_option("weighting", weighting, (*_NOISE_LEVEL_WEIGHTINGS, "adaptive"))
        level_weight = _NOISE_LEVEL_WEIGHTINGS[weighting](t if path.is_reversed else 1 - t)
        weight = level_weight if weight is None else level_weight * align_coefficient("weight", weight, pred)
        weighting = None
    target = _compute_target(noise, data, t, path, z, prediction) if target is None else target
    return _compute_loss(pred, target, penalty, delta, weighting, power, weight, mask, reduction, denominator)


def fused_flow_matching(
    pred: Tensor,
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    z: Tensor | LazyNoise | None = None,
    prediction: str = "velocity",
    penalty: str = "l2",
    delta: Tensor | float | None = None,
    weighting: str | None = None,
    power: float | None = None,
    weight: Tensor | float | None = None,
    mask: Tensor | bool | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    loss = flow_matching_loss(
        pred,
        noise,
        data,
        t,
        path=path,
        z=z,
        prediction=prediction,
        penalty=penalty,
        delta=delta,
        weighting=weighting,
        power=power,
        weight=weight,
        mask=mask,
        reduction=reduction,
        denominator=denominator,
    )
    x_t = interpolate(noise, data, t, path=path, z=z, dtype=dtype)
    return x_t, _compute_target(noise, data, t, path, z, prediction), loss
