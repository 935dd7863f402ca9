"""The programs of the losses: a target, a penalty of the residual, weights and a reduction."""

import math

import torch

from fmkernels.formula import (
    INPUT_DTYPE,
    Expr,
    Program,
    Result,
    coefficient,
    field,
    formula,
    mask,
    program,
    propagate_nan,
    stack,
    store,
    where,
)
from fmkernels.ops import validation
from fmkernels.ops.reduction import build_reduction
from fmkernels.ops.scalars import nan_if_not_finite, reciprocal
from fmkernels.paths.spec import PathSpec
from fmkernels.paths.terms import (
    DATA,
    NOISE,
    T,
    Z,
    build_noise_level,
    build_schedule,
    build_velocity,
    build_x_t,
    get_checked_inputs,
)
from fmkernels.training.loss_options import LossSpec
from fmkernels.training.penalties import NOISE_LEVEL_WEIGHTINGS, PENALTIES

_PRED = field("pred")


def _apply_mask(spec: LossSpec, value: Expr) -> Expr:
    """A select, not a multiplication, so that a masked NaN reaches neither the value nor a gradient."""
    return where(mask("mask"), value) if spec.has_mask else value


def _build_weights(spec: LossSpec, noise_level: Expr | None) -> list[Expr]:
    """The factors of each term. An invalid tensor option makes one NaN, since raising would synchronize."""
    weights = [_apply_mask(spec, coefficient("weight"))] if spec.has_weight else []
    if spec.weighting == "adaptive":
        # A sum that overflowed would give the weight 0, and so hide the divergence.
        weights.append(coefficient("adaptive_weight") + nan_if_not_finite(coefficient("sample_sum")))
    elif spec.weighting and noise_level:
        weights.append(_apply_mask(spec, NOISE_LEVEL_WEIGHTINGS[spec.weighting](noise_level)))
    return weights


def build_loss(
    spec: LossSpec, residuals: list[Expr], noise_level: Expr | None, component_shape: tuple[int, ...] = ()
) -> Result:
    """`residuals` holds one expression, or one for each component of `component_shape`."""
    delta = _apply_mask(spec, coefficient("delta"))
    penalties = [PENALTIES[spec.penalty](_apply_mask(spec, residual), delta) for residual in residuals]
    terms, weights = (
        [factors[-1] for factors in penalties],
        [*penalties[0][:-1], *_build_weights(spec, noise_level)],
    )
    if component_shape and spec.reduction == "none":
        return store(stack([math.prod(weights) * term for term in terms]), _PRED, None, component_shape)
    total = sum(terms[1:], terms[0])
    return build_reduction(total, weights, _PRED, spec.reduction, spec.has_tensor_denominator)


def _build_target(
    spec: PathSpec, prediction: str, noise: Expr = NOISE, data: Expr = DATA, z: Expr = Z
) -> Expr:
    if prediction == "velocity":
        return build_velocity(spec, noise, data, z)
    if prediction == "score":
        std, gaussian = (coefficient("gamma"), z) if spec.has_z else (build_schedule(spec).beta, noise)
        return propagate_nan(-reciprocal(std) * gaussian, T)
    return propagate_nan(data if prediction == "data" else noise, T)


def _build_flow_matching_loss(path_spec: PathSpec, prediction: str, loss_spec: LossSpec) -> Result:
    endpoints = [NOISE, DATA, Z]
    if prediction == "score" or path_spec.kind == "coefficients":
        # The gradient of a coefficient is a sum of products with these fields, so they are masked too.
        endpoints = [_apply_mask(loss_spec, endpoint) for endpoint in endpoints]
    return build_loss(
        loss_spec, [_PRED - _build_target(path_spec, prediction, *endpoints)], build_noise_level(path_spec)
    )


@formula
def build_flow_matching_program(path_spec: PathSpec, prediction: str, loss_spec: LossSpec) -> Program:
    loss = _build_flow_matching_loss(path_spec, prediction, loss_spec)
    return program(loss, name="flow_matching_loss", checked=get_checked_inputs(path_spec))


@formula
def build_fused_program(
    path_spec: PathSpec, prediction: str, loss_spec: LossSpec | None, dtype: torch.dtype | None
) -> Program:
    """x_t in `dtype`, the target, and the loss unless `loss_spec` is None."""
    validation.check_dtype(dtype)
    results = [
        store(build_x_t(path_spec), DATA, dtype or INPUT_DTYPE),
        store(_build_target(path_spec, prediction), DATA),
    ]
    if loss_spec is not None:
        results.append(_build_flow_matching_loss(path_spec, prediction, loss_spec))
    return program(*results, name="fused_flow_matching", checked=get_checked_inputs(path_spec))


@formula
def build_regression_program(spec: LossSpec) -> Program:
    return program(build_loss(spec, [_PRED - field("target")], None), name="regression_loss")
