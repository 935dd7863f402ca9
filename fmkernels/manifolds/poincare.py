"""Hyperbolic space, in the coordinates of the Poincaré ball.

For the curvature -c, the gap of a point x is 1 - c |x|^2, and the metric multiplies lengths at x by 2 / gap.
The formulas are rearranged so that nothing but the gap cancels near the boundary, and the gap is computed in
extended precision.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmkernels.formula import Expr, coefficient, expm1, less, log1p, maximum, minimum, round_to_integer, sqrt
from fmkernels.manifolds.base import Manifold, get_vector_size
from fmkernels.manifolds.geometry import Geodesic, Geometry
from fmkernels.manifolds.vectors import Vector, compute_norm
from fmkernels.ops import validation
from fmkernels.ops.scalars import nan_where

_CURVATURE, _QUANTUM = coefficient("curvature"), coefficient("quantum")
_SQUARED_RADIUS_HIGH, _SQUARED_RADIUS_LOW = coefficient("radius2_high"), coefficient("radius2_low")

_MAX_MAGNITUDE = 1e9
"""A longer vector, in units of the radius, is shortened before it is squared. That changes no result."""

_MAX_HALF_ANGLE = 30.0
"""The hyperbolic tangent of a larger number is 1 in float64."""


class _Separation(NamedTuple):
    """Two points' gaps, and functions of h: half their distance, in units of the radius."""

    x_gap: Expr
    y_gap: Expr
    squared_sinh: Expr
    sinh: Expr
    cosh: Expr
    half_angle: Expr


def _compute_asinh(sinh: Expr, cosh: Expr) -> Expr:
    return log1p(sinh + sinh * (sinh / (1 + cosh)))


def _compute_sinh_and_cosh(angle: Expr) -> tuple[Expr, Expr]:
    growth = expm1(angle)
    sinh = 0.5 * (growth + growth / (growth + 1))
    return sinh, (growth + 1) - sinh


class BallGeometry(Geometry):
    def _split_squared_norm(self, x: Vector) -> tuple[Expr, Expr]:
        """Returns |x|^2 in two parts. The first sums squares of multiples of the quantum, so it is exact."""
        high = (x * (1 / _QUANTUM)).apply(round_to_integer) * _QUANTUM
        return high.dot(high), (x - high).dot(x + high)

    def _compute_signed_gap(self, x: Vector) -> Expr:
        high, low = self._split_squared_norm(x)
        return _CURVATURE * ((_SQUARED_RADIUS_HIGH - high) + (_SQUARED_RADIUS_LOW - low))

    def _compute_gap(self, x: Vector) -> Expr:
        """The result is NaN unless `x` is inside the ball."""
        gap = self._compute_signed_gap(x)
        return gap + nan_where(less(gap, self.limits.tiny))

    def _limit_magnitude(self, x: Vector) -> Vector:
        return x * (1 / maximum(self.compute_magnitude(x) * (sqrt(_CURVATURE) * (1 / _MAX_MAGNITUDE)), 1))

    def _measure_separation(self, x: Vector, y: Vector) -> _Separation:
        x_gap, y_gap = self._compute_gap(x), self._compute_gap(y)
        squared_sinh = _CURVATURE * (y - x).dot(y - x) / (x_gap * y_gap)
        sinh, cosh = self.compute_smooth_norm(squared_sinh), sqrt(1 + squared_sinh)
        return _Separation(x_gap, y_gap, squared_sinh, sinh, cosh, _compute_asinh(sinh, cosh))

    def exp(self, x: Vector, u: Vector) -> Vector:
        """Returns the Möbius sum of `x` and `step`, as x plus a displacement."""
        u, gap = self._limit_magnitude(u), self._compute_gap(x)
        norm = self.compute_smooth_norm(_CURVATURE * u.dot(u))
        sinh, cosh = _compute_sinh_and_cosh(minimum(norm / gap, _MAX_HALF_ANGLE))
        tanh = sinh / cosh
        step = u * (tanh / norm)
        denominator = _CURVATURE * (step + x).dot(step + x) + gap / cosh / cosh
        return x + (step + x * (tanh * tanh)) * (gap / denominator)

    def log(self, x: Vector, y: Vector) -> Vector:
        x_gap, y_gap, squared_sinh, sinh, cosh, half_angle = self._measure_separation(x, y)
        scale = x_gap * (half_angle / sinh / cosh)
        return (y - x) * (scale / y_gap) - x * (scale * squared_sinh)

    def compute_distance(self, x: Vector, y: Vector) -> Expr:
        separation = self._measure_separation(x, y)
        return 2 / sqrt(_CURVATURE) * _compute_asinh(compute_norm(separation.squared_sinh), separation.cosh)

    def follow_geodesic(self, x: Vector, y: Vector, fraction: Expr) -> Geodesic:
        """Interpolates on the hyperboloid. In the ball, that is a weighted mean of x, y and the origin."""
        x_gap, y_gap, _, sinh, cosh, half_angle = self._measure_separation(x, y)
        x_sinh, x_cosh = _compute_sinh_and_cosh((1 - fraction) * half_angle)
        y_sinh, y_cosh = _compute_sinh_and_cosh(fraction * half_angle)
        x_weight = (x_sinh / sinh) * (x_cosh / cosh) / x_gap
        y_weight = (y_sinh / sinh) * (y_cosh / cosh) / y_gap
        gap = 1 / (x_weight + y_weight + x_sinh * y_sinh / cosh)  # It is the gap of the new point.
        scale = gap * (gap * (half_angle / sinh / cosh))
        velocity = (
            (y - x) * (scale / x_gap / y_gap)
            - x * (scale * x_sinh * x_sinh / x_gap)
            + y * (scale * y_sinh * y_sinh / y_gap)
        )
        return Geodesic(x * (gap * x_weight) + y * (gap * y_weight), velocity, 2 / gap)

    def project(self, x: Vector) -> Vector:
        """`prepare_rounding` completes the projection, with the margin that the result's dtype needs."""
        return self._limit_magnitude(x)

    def prepare_rounding(self, x: Vector, dtype: torch.dtype) -> Vector:
        max_norm = 1 - torch.finfo(dtype).eps / 2 - 4 * self.limits.eps
        return x * (1 / sqrt(maximum(_CURVATURE * (1 / max_norm**2) * x.dot(x), 1)))

    def compute_metric_scale(self, x: Vector) -> Expr:
        return 2 / self._compute_gap(x)

    def is_invalid(self, x: Vector) -> Expr:
        is_far = less(2 * _SQUARED_RADIUS_HIGH, self._split_squared_norm(x)[0])  # The gap may then be NaN.
        return maximum(less(self._compute_signed_gap(x), self.limits.tiny), is_far)


class PoincareBall(Manifold):
    """Hyperbolic space of curvature -`curvature`: vectors [..., D] with a norm below 1 / sqrt(curvature).

    A tangent vector at x has the coordinates of dx/dt. Its length in the metric, which the loss uses, is its
    norm times 2 / (1 - curvature |x|^2). Returned points are strictly inside the ball, also in 16 bits.

    Args:
        curvature: The magnitude of the negative curvature.

    Raises:
        ValueError: If `curvature` is not positive and finite.

    >>> path = fm.GeodesicPath(fm.manifolds.PoincareBall())
    >>> fm.interpolate(torch.zeros(2), torch.tensor([0.0, 0.8]), 0.5, path=path)
    tensor([0.0000, 0.5000])
    """

    def __init__(self, curvature: float = 1.0) -> None:
        self.curvature = validation.validate_number("curvature", curvature, 0, strict=True)

    def _select_geometry(self, name: str, shape: Sequence[int]) -> tuple[type[Geometry], int, int]:
        if not len(shape) or shape[-1] < 1:
            raise ValueError(f"{name} must have shape [..., D] with D >= 1 on {self!r}; got {list(shape)}")
        return BallGeometry, get_vector_size(shape[-1]), 1

    def _get_parameters(self, dtype: torch.dtype) -> dict[str, float]:
        # The quantum is a power of two. A coordinate is a multiple of it with half of the dtype's digits.
        digit_count = 25 if dtype is torch.float64 else 11
        quantum = 2.0 ** (math.ceil(-0.5 * math.log2(self.curvature)) - digit_count)
        high = math.floor(1 / self.curvature / quantum**2) * quantum**2
        low = 1 / self.curvature - high
        return {"curvature": self.curvature, "quantum": quantum, "radius2_high": high, "radius2_low": low}

    def _describe_invalid_points(self) -> str:
        return f"have a norm of at least its radius {self.curvature**-0.5:g}"

    def __repr__(self) -> str:
        return f"PoincareBall(curvature={self.curvature})"
