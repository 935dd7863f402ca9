"""The interface through which a manifold states its geometry as formulas."""

from typing import NamedTuple

import torch

from fmkernels.formula import Expr, detach, field, less, maximum, minimum, sqrt
from fmkernels.formula.expression import to_expr
from fmkernels.manifolds.vectors import RowVector, Vector
from fmkernels.ops.scalars import is_zero, nan_where

TOLERANCE = 0.02
"""The largest deviation of a valid point from its manifold: about five times the rounding error of bf16."""

MAX_COMPONENT_COUNT = 16
"""A longer vector is processed as a row, in several passes, which keeps the programs short."""

MAX_FLOAT64_COMPONENT_COUNT = 8
"""The limit is lower in float64, where each operation on each component is a separate torch op."""

ROWS = -1
"""The `size` of a geometry whose vectors are rows."""

AXIS_NAMES = ("axis_0", "axis_1")
"""The names of the fields whose rows are the first two coordinate axes."""

ONE = to_expr(1)


class Geodesic(NamedTuple):
    """The state of a geodesic at some fraction of its length."""

    point: Vector
    velocity: Vector  # The derivative of `point` in the fraction.
    metric_scale: Expr = ONE  # The value of `Geometry.compute_metric_scale` at `point`.


class Geometry:
    """The formulas of one representation of a manifold. A program includes only those that it reads.

    Args:
        size: The length of a point's last axis, ROWS, or 0 if each element is a point.
        dtype: The dtype of the arithmetic.
    """

    has_constraint = True
    """Whether some finite tensors are not points of the manifold."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.size, self.limits = size, torch.finfo(dtype)
        self.vector_type = RowVector if size == ROWS else Vector
        self.point_shape: tuple[int, ...] = (size,) if size > 0 else ()
        self.tangent_shape = self.random_shape = self.point_shape

    def exp(self, x: Vector, u: Vector) -> Vector:
        raise NotImplementedError

    def log(self, x: Vector, y: Vector) -> Vector:
        raise NotImplementedError

    def compute_distance(self, x: Vector, y: Vector) -> Expr:
        raise NotImplementedError

    def project(self, x: Vector) -> Vector:
        raise NotImplementedError

    def follow_geodesic(self, x: Vector, y: Vector, fraction: Expr) -> Geodesic:
        """This default holds where the velocity of a geodesic has constant coordinates."""
        u = self.log(x, y)
        return Geodesic(self.exp(x, u * fraction), u)

    def project_tangent(self, x: Vector, u: Vector) -> Vector:
        return u

    def to_ambient(self, x: Vector, u: Vector) -> Vector:
        """Returns dx/dt, with the shape of a point, for the tangent vector `u`."""
        return u

    def compute_metric_scale(self, x: Vector) -> Expr:
        """Returns the length, in the metric, of a tangent vector at `x` whose coordinates have norm 1."""
        return ONE

    def is_invalid(self, x: Vector) -> Expr:
        """Returns 1 if `x` is off the manifold, and 0 if it is on it or is NaN."""
        return to_expr(0)

    def make_placeholder(self) -> Vector:
        """Returns the valid point that replaces a masked one."""
        return self.vector_type([0.0] * max(self.size, 1))

    def prepare_rounding(self, x: Vector, dtype: torch.dtype) -> Vector:
        """Moves `x` slightly if rounding it to `dtype` would give an invalid point."""
        return x

    def to_uniform_point(self, random: Vector) -> Vector:
        """Maps the result of `Manifold._draw_random` to a uniformly distributed point."""
        return self.project(random)

    # The remaining methods are shared by the subclasses.

    def make_axis(self, index: int) -> Vector:
        """Returns the unit vector of the coordinate axis `index`, which is 0 or 1."""
        if self.size == ROWS:
            return RowVector([field(AXIS_NAMES[index])])
        return Vector([1 - index, index, *[0.0] * (self.size - 2)])

    def compute_smooth_norm(self, squared_norm: Expr) -> Expr:
        """Adds a constant far below the precision to n^2, and returns its square root.

        sin(n)/n and atan(n)/n then have the right values and gradients at 0, with no series expansion.
        """
        return sqrt(squared_norm + (1e-48 if self.limits.bits == 64 else 1e-24))

    def compute_magnitude(self, x: Vector) -> Expr:
        """Returns a detached estimate of the norm of `x`, with no squares and a normal reciprocal."""
        return minimum(x.apply(detach).apply(abs).sum(), self.limits.max / 8)

    def scale_to_unit_magnitude(self, x: Vector) -> Vector:
        """Returns a multiple of `x` whose squares neither overflow nor underflow. A zero vector gives NaN."""
        magnitude = self.compute_magnitude(x)
        return x * (1 / maximum(magnitude, self.limits.tiny) + nan_where(is_zero(magnitude)))


class UnitVectorGeometry(Geometry):
    """The formulas that the sphere and unit quaternions share."""

    def project(self, x: Vector) -> Vector:
        x = self.scale_to_unit_magnitude(x)
        return x * (1 / sqrt(x.dot(x)))

    def is_invalid(self, x: Vector) -> Expr:
        return is_off_unit_norm(x)

    def make_placeholder(self) -> Vector:
        return self.make_axis(0)


def is_off_unit_norm(x: Vector) -> Expr:
    """Returns 1 if the norm of `x` is outside [1 - TOLERANCE, 1 + TOLERANCE]."""
    return less(2 * TOLERANCE, abs(x.dot(x) - (1 + TOLERANCE**2)))
