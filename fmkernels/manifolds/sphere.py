"""The unit sphere.

The vector arithmetic runs as fused programs over [N, D] rows. Trigonometry, on [N] scalars, uses torch ops.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels.formula import (
    Expr,
    Program,
    Result,
    coefficient,
    field,
    formula,
    less,
    minimum,
    program,
    reduce_sum,
    sqrt,
    store,
    where,
)
from fmkernels.manifolds.base import Manifold
from fmkernels.manifolds.numerics import compute_smooth_sqrt, get_squared_norm_offset, project_to_unit_norm
from fmkernels.ops import run

_X, _Y = field("x"), field("y")


def _sum_products(a: Expr, b: Expr) -> Result:
    return reduce_sum(a * b, per_sample=True)


@formula
def _build_dot_program() -> Program:
    return program(_sum_products(_X, _Y), name="sphere_dot")


@formula
def _build_combination_program() -> Program:
    return program(
        store(coefficient("x_weight") * _X + coefficient("y_weight") * _Y, _X), name="sphere_combine"
    )


@formula
def _build_dots_program() -> Program:
    return program(*[_sum_products(v, _X) for v in (_X, _Y, _Y - _X, _Y + _X)], name="sphere_dots")


@formula
def _build_tangent_program() -> Program:
    """The part of y orthogonal to x, from y - x or y + x: one is exact where y is near x or its antipode."""
    is_obtuse = less(coefficient("dot"), 0)
    x_dot = where(is_obtuse, coefficient("sum_dot")) + where(1 - is_obtuse, coefficient("difference_dot"))
    tangent = (_Y + (2 * is_obtuse - 1) * _X) - (x_dot / coefficient("squared_norm")) * _X
    return program(store(tangent, _X), _sum_products(tangent, tangent), name="sphere_tangent")


def _build_antipode_test(dot: Expr, squared_sine: Expr, dtype: torch.dtype) -> Expr:
    return less(dot, 0) * less(squared_sine, torch.finfo(dtype).eps ** 2)


@formula
def _build_direction_program(dtype: torch.dtype) -> Program:
    """Every direction leads to an antipode. Take coordinate axis 0, or axis 1 if x is near that."""
    is_antipode = _build_antipode_test(coefficient("dot"), coefficient("squared_sine"), dtype)
    use_axis_1 = is_antipode * less(0.7, abs(coefficient("x_0")))
    direction = _Y + (is_antipode - use_axis_1) * coefficient("axis_0") + use_axis_1 * coefficient("axis_1")
    sums = _sum_products(direction, direction), _sum_products(direction, _X)
    return program(store(direction, _X), *sums, name="sphere_direction")


@formula
def _build_basis_program(dtype: torch.dtype) -> Program:
    """On [N] fields: the scalars of a `_GreatCircle`, then the sine and cosine of its angle, times |y|."""
    dot, squared_norm, direction_dot = field("dot"), field("squared_norm"), field("direction_dot")
    x_scale, projection = 1 / sqrt(squared_norm), direction_dot / squared_norm
    squared_tangent_norm = -minimum(projection * direction_dot - field("squared_length"), 0)
    tangent_norm = sqrt(squared_tangent_norm + get_squared_norm_offset(dtype))
    sine = where(1 - _build_antipode_test(dot, field("squared_sine"), dtype), tangent_norm)
    results = x_scale, projection, 1 / tangent_norm, sine, dot * x_scale
    return program(*[store(result, dot) for result in results], name="sphere_basis")


@formula
def _build_geodesic_program(needs_point: bool, needs_velocity: bool) -> Program:
    radial = coefficient("x_scale") * _X
    tangential = coefficient("tangent_scale") * (_Y - coefficient("projection") * _X)
    sine, cosine = coefficient("sine"), coefficient("cosine")
    results = [cosine * radial + sine * tangential] if needs_point else []
    if needs_velocity:
        results.append((coefficient("speed") * coefficient("angle")) * (cosine * tangential - sine * radial))
    return program(*[store(result, _X) for result in results], name="sphere_geodesic")


def _compute_dot(x: Tensor, y: Tensor) -> Tensor:
    """The inner products over the last dimension."""
    operands = {"x": x.reshape(-1, x.shape[-1]), "y": y.reshape(-1, x.shape[-1])}
    return run(_build_dot_program(), operands)[0].reshape(x.shape[:-1])


def _combine(x: Tensor, x_weight: Any, y: Tensor, y_weight: Any) -> Tensor:
    return run(_build_combination_program(), {"x": x, "y": y, "x_weight": x_weight, "y_weight": y_weight})[0]


class _GreatCircle(NamedTuple):
    """An orthonormal basis of the plane of x and y: x_scale x, tangent_scale (direction - projection x)."""

    direction: Tensor
    x_scale: Tensor
    projection: Tensor
    tangent_scale: Tensor
    angle: Tensor


def _find_great_circle(x: Tensor, y: Tensor) -> _GreatCircle:
    """Orthogonalizes y against x twice. The angle does not depend on their norms, which rounding changes."""
    shape = x.shape
    x, y = x.reshape(-1, shape[-1]), y.reshape(-1, shape[-1])
    squared_norm, dot, difference_dot, sum_dot = run(_build_dots_program(), {"x": x, "y": y})

    # The second orthogonalization removes any multiple of x, so the first one's weights need no gradient.
    operands = {"x": x, "y": y, "dot": dot.detach(), "squared_norm": squared_norm.detach()}
    operands["difference_dot"], operands["sum_dot"] = difference_dot.detach(), sum_dot.detach()
    tangent, squared_sine = run(_build_tangent_program(), operands)

    squared_sine, axes = squared_sine.detach(), torch.eye(2, shape[-1], dtype=x.dtype, device=x.device)
    operands = {"x": x, "y": tangent, "dot": operands["dot"], "squared_sine": squared_sine}
    operands["x_0"], operands["axis_0"], operands["axis_1"] = x.detach()[:, 0], axes[:1], axes[1:]
    direction, squared_length, direction_dot = run(_build_direction_program(x.dtype), operands)

    operands = {"dot": dot, "squared_norm": squared_norm, "squared_sine": squared_sine}
    operands["squared_length"], operands["direction_dot"] = squared_length, direction_dot
    *scalars, sine, cosine = run(_build_basis_program(x.dtype), operands)
    scalars.append(torch.atan2(sine, cosine))
    return _GreatCircle(direction.reshape(shape), *[value.reshape(shape[:-1]) for value in scalars])


class Sphere(Manifold):
    """Unit vectors [..., D], for any D >= 2. A tangent vector at x is a vector [..., D] orthogonal to x.

    >>> sphere = fm.manifolds.Sphere()
    >>> sphere.exp(torch.tensor([1.0, 0.0]), torch.tensor([0.0, torch.pi / 6]))
    tensor([0.8660, 0.5000])
    """

    def get_batch_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        if not len(shape) or shape[-1] < 2:
            raise ValueError(f"{name} must have shape [..., D] with D >= 2 on Sphere(); got {list(shape)}")
        return tuple(shape[:-1])

    def compute_geodesic(
        self, x: Tensor, y: Tensor, fraction: Any, speed: Any, needs_point: bool, needs_velocity: bool
    ) -> tuple[Any, Any]:
        circle = _find_great_circle(x, y)
        partial_angle = circle.angle * fraction
        operands = {
            "x": x,
            "y": circle.direction,
            "x_scale": circle.x_scale,
            "projection": circle.projection,
            "tangent_scale": circle.tangent_scale,
            "angle": circle.angle,
            "speed": speed,
            "sine": partial_angle.sin(),
            "cosine": partial_angle.cos(),
        }
        results = run(_build_geodesic_program(needs_point, needs_velocity), operands)
        return results[0] if needs_point else None, results[-1] if needs_velocity else None

    def retract(self, x: Tensor, stepped: Tensor) -> Tensor:
        return self._project(self._exp(x, self._project_tangent(x, stepped - x)))

    def make_point(self, like: Tensor) -> Tensor:
        return like.new_full((), like.shape[-1] ** -0.5)

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        angle = compute_smooth_sqrt(_compute_dot(u, u))
        return _combine(x, angle.cos(), u, angle.sin() / angle)

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        circle = _find_great_circle(x, y)
        weight = circle.angle * circle.tangent_scale
        return _combine(x, -weight * circle.projection, circle.direction, weight)

    def _project(self, x: Tensor) -> Tensor:
        return project_to_unit_norm(x)

    def _project_tangent(self, x: Tensor, u: Tensor) -> Tensor:
        return _combine(x, -_compute_dot(x, u) / _compute_dot(x, x), u, 1.0)

    def _sample_uniform(self, shape: tuple[int, ...], options: dict[str, Any]) -> Tensor:
        return self._project(torch.randn(shape, **options))

    def _compute_deviation(self, x: Tensor) -> Tensor:
        return (_compute_dot(x, x).sqrt() - 1).abs()
