"""The programs with which a sampler turns a model's output into motion on a manifold.

An output is a "velocity", a "data" point, or a "direction": a tangent vector whose coordinates are scaled so
that their norm is that of the metric. The sampler's state is not checked, since a callback may have moved it.
"""

import torch

from fmkernels.formula import coefficient, formula, mask
from fmkernels.manifolds.builder import GeometrySpec, PointProgram, ProgramBuilder
from fmkernels.manifolds.vectors import Vector


def _load_output(builder: ProgramBuilder, x: Vector, name: str, output_type: str) -> Vector:
    geometry = builder.geometry
    if output_type == "data":
        return geometry.log(x, builder.load_point(name))
    u = geometry.project_tangent(x, builder.load_tangent(name))
    return u if output_type == "velocity" else u / geometry.compute_metric_scale(x)


def _load_guided_output(builder: ProgramBuilder, x: Vector, output_type: str, is_guided: bool) -> Vector:
    """Returns the guided tangent vector, multiplied by the operand "weight"."""
    u = _load_output(builder, x, "model_output", output_type)
    if is_guided:
        uncond = _load_output(builder, x, "uncond_output", output_type)
        u = uncond + (u - uncond) * coefficient("guidance")
    return u * coefficient("weight")


@formula
def build_direction_program(spec: GeometrySpec, name: str, output_type: str) -> PointProgram:
    builder = ProgramBuilder(spec)
    x = builder.load_point("x", is_checked=False)
    direction = _load_output(builder, x, name, output_type) * builder.geometry.compute_metric_scale(x)
    return builder.build("tangent_direction", builder.store_tangent(direction))


@formula
def build_ambient_program(spec: GeometrySpec, output_type: str, is_guided: bool) -> PointProgram:
    """Stores dx/dt, with the shape of x."""
    builder = ProgramBuilder(spec)
    geometry, x = builder.geometry, builder.load_point("x", is_checked=False)
    velocity = geometry.to_ambient(x, _load_guided_output(builder, x, output_type, is_guided))
    return builder.build("ambient_velocity", builder.store(velocity, geometry.point_shape))


@formula
def build_euler_program(
    spec: GeometrySpec, output_type: str, is_guided: bool, has_frozen: bool, dtypes: tuple[torch.dtype, ...]
) -> PointProgram:
    """Follows the exponential map, and stores the new state once in each of `dtypes`."""
    builder = ProgramBuilder(spec)
    geometry, x = builder.geometry, builder.load_point("x", is_checked=False)
    moved = geometry.exp(x, _load_guided_output(builder, x, output_type, is_guided))
    results = []
    for dtype in dtypes:
        point = geometry.prepare_rounding(moved, dtype)
        point = x.select(mask("frozen"), point) if has_frozen else point
        results.append(builder.store(point, geometry.point_shape, dtype))
    return builder.build("geodesic_euler_step", *results)
