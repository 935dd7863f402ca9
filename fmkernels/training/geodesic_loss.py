"""The flow matching loss on a `GeodesicPath`. Its terms are the components of a tangent vector.

The geometry and the loss are one program, unless the vectors are rows, an option varies within a point, or
the weighting is adaptive. The residual is then stored, and an elementwise loss reads it.
"""

import torch
from torch import Tensor

from fmkernels.formula import Program, coefficient, field, formula, program
from fmkernels.manifolds.builder import POINT_MASK, GeometrySpec, PointProgram, ProgramBuilder
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.manifolds.geometry import ROWS
from fmkernels.manifolds.programs import build_residual, build_residual_program
from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.operands import align_left
from fmkernels.ops.results import Operand, Operands
from fmkernels.paths.base import any_requires_grad
from fmkernels.paths.masking import replace_masked_times
from fmkernels.paths.spec import PathSpec
from fmkernels.paths.terms import build_noise_level
from fmkernels.training.loss_options import LossOptions, LossSpec
from fmkernels.training.loss_programs import build_loss
from fmkernels.training.weighting import compute_adaptive_operands, compute_noise_level


@formula
def _build_fused_program(
    spec: GeometrySpec, path_spec: PathSpec, prediction: str, loss_spec: LossSpec
) -> PointProgram:
    builder = ProgramBuilder(spec, is_masked=loss_spec.has_mask)
    residual = build_residual(builder, path_spec, prediction).apply(builder.propagate_invalid)
    shape = builder.geometry.tangent_shape
    return builder.build(
        "geodesic_loss", build_loss(loss_spec, [*residual], build_noise_level(path_spec), shape)
    )


@formula
def _build_elementwise_program(spec: LossSpec) -> Program:
    return program(build_loss(spec, [field("pred")], coefficient("noise_level")), name="residual_loss")


def make_terms_like(pred: Tensor, data: Tensor, path: GeodesicPath, prediction: str) -> Tensor:
    """Checks the shape of `pred`, and returns a tensor with the shape of the loss's terms."""
    path.check_prediction(prediction, 0.5)
    manifold = path.get_single_manifold()
    validation.check_field("data", data)
    manifold.get_batch_shape("data", data.shape)
    tangent_shape = manifold.get_tangent_shape(data.shape)
    if not isinstance(pred, Tensor):
        return pred  # The validation of the options rejects it.
    if pred.shape != (expected := data.shape if prediction == "data" else tangent_shape):
        raise ValueError(f"pred has shape {list(pred.shape)}, but the target for data has {list(expected)}")
    return pred if pred.shape == tangent_shape else pred.new_empty(()).expand(tangent_shape)


def _to_point_options(loss: LossOptions, batch_rank: int) -> Operands | None:
    """Returns the options without the axis of the components, or None if one of them varies along it."""
    options = {}
    for name, value in loss.operands.items():
        if name != "pred" and isinstance(value, Tensor) and value.ndim > batch_rank:
            if value.shape[batch_rank:] != (1,):
                return None
            value = value.squeeze(-1)
        options[name] = value
    return options


def compute_geodesic_loss(
    loss: LossOptions,
    pred: Tensor,
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    path: GeodesicPath,
    z: Tensor | LazyNoise | None,
    prediction: str,
) -> Tensor:
    """`loss` holds the options, validated against the result of `make_terms_like`."""
    spec, manifold, weighting = (
        path.validate_endpoints(noise, data, z, pred),
        path.manifold,
        loss.spec.weighting,
    )
    loss_operands: Operands = loss.operands
    t, mask, terms_like = path.to_point_times(t, data), loss_operands.get("mask"), loss_operands["pred"]
    path_spec, schedule = path.lower_progress(spec, t, data)
    if (
        mask is not None
        and isinstance(t, Tensor)
        and path_spec.kind != "linear"
        and any_requires_grad(schedule)
    ):
        time = replace_masked_times(t.to(data.device), mask, terms_like, 0.5)
        schedule = {**path.lower_progress(spec, time, data)[1], "t": t}
    operands: dict[str, Operand] = {"data": data, "noise": noise, **schedule}

    batch_rank = len(manifold.get_batch_shape("data", data.shape))
    can_fuse = spec.size != ROWS and batch_rank > 0 and weighting != "adaptive"
    if can_fuse and (options := _to_point_options(loss, batch_rank)) is not None:
        operands.update(options, pred=pred)
        if weighting and path_spec.kind != "linear":
            operands["noise_level"] = compute_noise_level(path, t, weighting)
        fused = _build_fused_program(spec, path_spec, prediction, loss.spec)
        return manifold.run_program(spec, fused, operands)[0]

    if mask is not None:
        operands[POINT_MASK] = path.to_point_mask(mask, "data", data)
        if prediction == "velocity" and isinstance(mask, Tensor) and mask.ndim > batch_rank:
            pred = torch.where(
                align_left(mask, pred), pred, 0
            )  # A masked NaN must not reach the metric's gradient.
    residual_program = build_residual_program(spec, path_spec, prediction, mask is not None)
    operands = {
        **loss.operands,
        "pred": manifold.run_program(spec, residual_program, {**operands, "pred": pred})[0],
    }
    if weighting == "adaptive":
        operands.update(compute_adaptive_operands(_build_elementwise_program, loss, operands))
    elif weighting:
        operands["noise_level"] = compute_noise_level(path, t, weighting)
    return run(_build_elementwise_program(loss.spec), operands)[0]
