"""The flow matching loss, and plain regression on the same kernel.

Each function validates its options into specs, gathers the operands, gets the program and runs it.
"""

import functools

import torch
from torch import Tensor

from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.results import Operands
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.paths.affine import is_default_linear
from fmkernels.paths.spec import LoweredPath, PathSpec
from fmkernels.training.geodesic_loss import compute_geodesic_loss, make_terms_like
from fmkernels.training.loss_options import DEFAULT_LOSS_SPEC, LossOptions, validate_loss_options
from fmkernels.training.loss_programs import (
    build_flow_matching_program,
    build_fused_program,
    build_regression_program,
)
from fmkernels.training.weighting import compute_adaptive_operands, compute_noise_level

# The key is path.is_reversed. A call with default options skips lowering, which saves host time.
_DEFAULT_PROGRAMS = {
    is_reversed: build_flow_matching_program(PathSpec("linear", is_reversed), "velocity", DEFAULT_LOSS_SPEC)
    for is_reversed in (False, True)
}


def _lower_loss(
    loss: LossOptions,
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    path: Path,
    z: Tensor | LazyNoise | None,
    prediction: str,
    needs_x_t: bool,
) -> LoweredPath:
    """Validates the path's arguments, and returns its spec with all operands of the loss program."""
    check_path(path)
    is_velocity = prediction == "velocity"
    if not is_velocity:
        path.check_prediction(prediction, t)
    loss_operands: Operands = loss.operands
    path_spec, operands = path.lower(noise, data, t, z, loss_operands.get("mask"), needs_x_t, is_velocity)
    operands.update(loss_operands)
    weighting = loss.spec.weighting
    if weighting == "adaptive":
        build_program = functools.partial(build_flow_matching_program, path_spec, prediction)
        operands.update(compute_adaptive_operands(build_program, loss, operands))
    elif weighting and path_spec.kind != "linear":
        operands["noise_level"] = compute_noise_level(path, t, weighting)
    return path_spec, operands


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
    """Computes the mean of weight penalty(pred - target), without storing the target.

    `t`, `delta`, `weight` and `mask` are numbers, or tensors aligned from the left with `pred`, such as [B].

    Args:
        pred: The model's output, with data's shape. A velocity on `SO3` is a rotation vector, [..., 3].
        noise: The source samples, with data's shape: a tensor or lazy noise.
        data: The target samples, [B, ...].
        t: The times, in [0, 1].
        path: The path that x_t was computed on.
        z: The auxiliary noise of a path that has one, such as `BridgePath`.
        prediction: The target: "velocity" (dx_t/dt), "data", "noise" or "score" (-noise/beta, or -z/gamma on
            a path with z).
        penalty: For a residual r: "l2" r^2, "l1" |r|, "huber" as in torch, or "pseudo_huber"
            delta (sqrt(r^2 + delta^2) - delta).
        delta: The positive scale of the two Huber penalties. The default is 1.
        weighting: A factor that multiplies `weight`. For the noise level s (1 - t, or t on a reversed path):
            "sigma_sqrt" 1/s^2, "cosmap" 2/(pi (1 - 2s + 2s^2)) or "jit" 1/max(s, 0.05)^2. "adaptive" is
            1/(S + 0.01)^power, for the detached sum S of each sample's terms.
        power: The exponent of "adaptive". The default is 1.
        weight: Scales the terms, and does not change the divisor.
        mask: Boolean. An element where it is false contributes to no value or gradient, even if it is NaN.
        reduction: "mean" over the selected elements (0 if there are none), "sum", "sample" (a mean for each
            sample) or "none".
        denominator: The divisor of "mean", in place of the number of selected elements.

    Returns:
        The loss in fp32: [] for "mean" and "sum", [B] for "sample", and pred's shape for "none". It is NaN if
        a tensor `denominator` is negative or not finite, a tensor `delta` is negative, or the square of a
        pseudo-Huber `delta` overflows.

    Raises:
        ValueError: If a shape or device differs, an option is unknown or out of range, options conflict, or
            the loss is infinite at a float `t`.
        TypeError: If a tensor has the wrong dtype, or `path` is not a path.

    >>> fm.flow_matching_loss(torch.tensor([3.0, 7.0]), torch.ones(2), torch.full((2,), 5.0), 0.5)
    tensor(5.)
    """
    if (
        z is None
        and mask is None
        and weight is None
        and weighting is None
        and denominator is None
        and delta is None
        and power is None
        and prediction == "velocity"
        and penalty == "l2"
        and reduction == "mean"
        and isinstance(pred, Tensor)
        and is_default_linear(path, t)
    ):
        inputs = {"data": data, "noise": noise, "t": t, "pred": pred, "denominator": pred.numel()}
        return run(_DEFAULT_PROGRAMS[path.is_reversed], inputs)[0]
    terms = make_terms_like(pred, data, path, prediction) if isinstance(path, GeodesicPath) else pred
    loss = validate_loss_options(
        terms, penalty, delta, weighting, power, weight, mask, reduction, denominator
    )
    if isinstance(path, GeodesicPath):
        return compute_geodesic_loss(loss, pred, noise, data, t, path, z, prediction)
    path_spec, operands = _lower_loss(loss, noise, data, t, path, z, prediction, prediction == "score")
    return run(build_flow_matching_program(path_spec, prediction, loss.spec), operands)[0]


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
    """Computes x_t, the target and the loss in one pass.

    Args:
        pred, noise, data, t, path, z, prediction, penalty, delta, weighting, power, weight, mask, reduction,
            denominator: As for `flow_matching_loss`. `mask` applies only to the loss.
        dtype: The dtype of x_t. The default is data's.

    Returns:
        `(x_t, target, loss)`. x_t and the fp32 target have data's shape.

    Raises:
        ValueError, TypeError: As for `flow_matching_loss`.

    >>> fm.fused_flow_matching(torch.tensor([3.0]), torch.tensor([1.0]), torch.tensor([5.0]), 0.25)
    (tensor([2.]), tensor([4.]), tensor(1.))
    """
    terms = make_terms_like(pred, data, path, prediction) if isinstance(path, GeodesicPath) else pred
    loss = validate_loss_options(
        terms, penalty, delta, weighting, power, weight, mask, reduction, denominator
    )
    if isinstance(path, GeodesicPath):
        value = compute_geodesic_loss(loss, pred, noise, data, t, path, z, prediction)
        x_t, *velocity = path.evaluate(noise, data, t, z, dtype, True, prediction == "velocity")
        return x_t, velocity[0] if velocity else data.to(value.dtype, copy=True), value
    path_spec, operands = _lower_loss(loss, noise, data, t, path, z, prediction, True)
    if not path_spec.is_loss_only:
        x_t, target, value = run(build_fused_program(path_spec, prediction, loss.spec, dtype), operands)
        return x_t, target, value
    (value,) = run(build_flow_matching_program(path_spec, prediction, loss.spec), operands)
    path_spec, operands = path.lower(noise, data, t, z, None, True, prediction == "velocity")
    x_t, target = run(build_fused_program(path_spec, prediction, None, dtype), operands)
    return x_t, target, value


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
    """Computes the mean of weight penalty(pred - target), for a given target.

    Args:
        pred: The model's output, [B, ...].
        target: A tensor or lazy noise, with pred's shape.
        weighting: None or "adaptive". The other weightings require a time.
        penalty, delta, power, weight, mask, reduction, denominator: As for `flow_matching_loss`.

    Returns:
        The loss in fp32, shaped as for `flow_matching_loss`.

    Raises:
        ValueError, TypeError: As for `flow_matching_loss`.

    >>> fm.regression_loss(torch.tensor([[1.0], [2.0]]), torch.zeros(2, 1), reduction="sample")
    tensor([1., 4.])
    """
    if weighting is not None:
        validation.check_option("weighting", weighting, ("adaptive",))
    loss = validate_loss_options(pred, penalty, delta, weighting, power, weight, mask, reduction, denominator)
    operands = {**loss.operands, "target": target}
    if weighting:
        operands.update(compute_adaptive_operands(build_regression_program, loss, operands))
    return run(build_regression_program(loss.spec), operands)[0]
