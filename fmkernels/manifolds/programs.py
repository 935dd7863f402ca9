"""The programs of a manifold's methods and of `GeodesicPath`, for any geometry."""

import torch

from fmkernels.formula import Expr, coefficient, detach, formula, less, mask, propagate_nan, where
from fmkernels.manifolds.builder import POINT_MASK, GeometrySpec, PointProgram, ProgramBuilder
from fmkernels.manifolds.vectors import Vector
from fmkernels.paths.base import Schedule
from fmkernels.paths.conversion import compute_conversion_weights
from fmkernels.paths.spec import PathSpec
from fmkernels.paths.terms import T, build_noise_level, build_schedule


@formula
def build_exp_program(spec: GeometrySpec, dtype: torch.dtype) -> PointProgram:
    builder = ProgramBuilder(spec)
    geometry, x, u = builder.geometry, builder.load_point("x"), builder.load_tangent("u")
    return builder.build(
        "exp_map", builder.store_point(geometry.exp(x, geometry.project_tangent(x, u)), dtype)
    )


@formula
def build_log_program(spec: GeometrySpec) -> PointProgram:
    builder = ProgramBuilder(spec)
    u = builder.geometry.log(builder.load_point("x"), builder.load_point("y"))
    return builder.build("log_map", builder.store_tangent(u))


@formula
def build_distance_program(spec: GeometrySpec) -> PointProgram:
    builder = ProgramBuilder(spec)
    distance = builder.geometry.compute_distance(builder.load_point("x"), builder.load_point("y"))
    return builder.build("geodesic_distance", builder.store(Vector([distance]), ()))


@formula
def build_projection_program(
    spec: GeometrySpec, name: str, is_checked: bool, dtype: torch.dtype
) -> PointProgram:
    builder = ProgramBuilder(spec)
    x = builder.geometry.project(builder.load_point(name, is_checked=is_checked))
    return builder.build("project", builder.store_point(x, dtype))


@formula
def build_tangent_projection_program(spec: GeometrySpec) -> PointProgram:
    builder = ProgramBuilder(spec)
    u = builder.geometry.project_tangent(builder.load_point("x"), builder.load_tangent("u"))
    return builder.build("project_tangent", builder.store_tangent(u))


@formula
def build_rounding_program(spec: GeometrySpec, dtype: torch.dtype) -> PointProgram:
    builder = ProgramBuilder(spec)
    return builder.build(
        "round_points", builder.store_point(builder.load_point("x", is_checked=False), dtype)
    )


@formula
def build_uniform_program(spec: GeometrySpec, dtype: torch.dtype) -> PointProgram:
    builder = ProgramBuilder(spec)
    x = builder.geometry.to_uniform_point(builder.load("random", builder.geometry.random_shape))
    return builder.build("sample_uniform", builder.store_point(x, dtype))


def _build_defect(builder: ProgramBuilder, x: Vector) -> Expr:
    """Returns 0 for a valid point, and otherwise 1 or NaN."""
    x = x.apply(detach)
    return (x - x).sum() + builder.geometry.is_invalid(x)


@formula
def build_validity_program(spec: GeometrySpec) -> PointProgram:
    builder = ProgramBuilder(spec)
    is_valid = less(_build_defect(builder, builder.load_point("x", is_checked=False)), 1)
    return builder.build("is_valid", builder.store(Vector([is_valid]), ()))


@formula
def build_padding_program(spec: GeometrySpec, name: str, dtype: torch.dtype) -> PointProgram:
    builder = ProgramBuilder(spec)
    geometry, x = builder.geometry, builder.load_point(name, is_checked=False)
    is_kept = less(where(1 - mask(POINT_MASK), _build_defect(builder, x)), 1)
    x = x.select(is_kept, geometry.make_placeholder())
    return builder.build("replace_padding", builder.store(x, geometry.point_shape, dtype))


def _build_progress(builder: ProgramBuilder, path_spec: PathSpec) -> tuple[Expr, Expr]:
    """Returns kappa and its derivative in t. Both are NaN for an invalid time."""
    alpha, _, d_alpha, _ = build_schedule(path_spec)
    fraction, speed = [propagate_nan(x, T) for x in Vector([alpha, d_alpha])]
    return builder.apply_mask(fraction), builder.apply_mask(speed)


@formula
def build_path_program(
    spec: GeometrySpec, path_spec: PathSpec, x_t_dtype: torch.dtype | None, needs_velocity: bool
) -> PointProgram:
    """Stores x_t unless its dtype is None, and then the velocity if it is needed."""
    builder = ProgramBuilder(spec)
    data, noise = builder.load_point("data"), builder.load_point("noise")
    fraction, speed = _build_progress(builder, path_spec)
    geodesic = builder.geometry.follow_geodesic(noise, data, fraction)
    results = [] if x_t_dtype is None else [builder.store_point(geodesic.point, x_t_dtype)]
    if needs_velocity:
        results.append(builder.store_tangent(geodesic.velocity * speed))
    return builder.build("geodesic_path", *results)


def build_residual(builder: ProgramBuilder, path_spec: PathSpec, prediction: str) -> Vector:
    """Returns the error of "pred" as a tangent vector, scaled so that its norm is that of the metric."""
    geometry, data = builder.geometry, builder.load_point("data")
    noise = builder.load_point("noise", is_checked=prediction == "velocity")
    fraction, speed = _build_progress(builder, path_spec)
    if prediction == "data":
        scale = geometry.compute_metric_scale(data) + 0.0 * detach(fraction)  # It is NaN for an invalid time.
        return geometry.log(data, builder.load_point("pred")) * scale
    geodesic = geometry.follow_geodesic(noise, data, fraction)
    # The target is rounded before the subtraction, so that the result of `target_velocity` has a loss of 0.
    residual = builder.load_tangent("pred").apply(lambda a, b: Expr("sub", a, b), geodesic.velocity * speed)
    return residual * geodesic.metric_scale


@formula
def build_residual_program(
    spec: GeometrySpec, path_spec: PathSpec, prediction: str, is_masked: bool
) -> PointProgram:
    builder = ProgramBuilder(spec, is_masked=is_masked)
    residual = build_residual(builder, path_spec, prediction)
    return builder.build("geodesic_residual", builder.store_tangent(residual))


@formula
def build_conversion_program(
    spec: GeometrySpec, path_spec: PathSpec | None, source: str, to: str, dtype: torch.dtype | None
) -> PointProgram:
    """If `path_spec` is None, the conversion weight is an operand. Otherwise the schedule is linear."""
    builder = ProgramBuilder(spec)
    geometry, x_t, weight = builder.geometry, builder.load_point("x_t"), coefficient("weight")
    if path_spec is not None:
        alpha, _, d_alpha, _ = build_schedule(path_spec)
        schedule = Schedule(alpha, build_noise_level(path_spec), d_alpha, -d_alpha)
        (weight,) = Vector(compute_conversion_weights(schedule, source, to)[:1])
    weight = propagate_nan(weight, T)
    if source == "data":
        value = builder.load_point("value")
        value = (value if to == "data" else geometry.log(x_t, value)) * weight
    else:
        value = builder.load_tangent("value")
        value = (
            value * weight
            if to == "velocity"
            else geometry.exp(x_t, geometry.project_tangent(x_t, value) * weight)
        )
    result = (
        builder.store_point(value, dtype or spec.dtype)
        if to == "data"
        else builder.store_tangent(value, dtype)
    )
    return builder.build("geodesic_convert", result)
