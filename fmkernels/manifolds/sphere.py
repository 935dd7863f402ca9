"""The unit sphere."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.formula import Expr, atan2, cos, detach, less, maximum, select, sin, sqrt, where
from fmkernels.manifolds.base import Manifold, get_vector_size
from fmkernels.manifolds.geometry import Geodesic, Geometry, UnitVectorGeometry
from fmkernels.manifolds.vectors import Vector, compute_norm


class _GreatCircle(NamedTuple):
    """An orthonormal basis of the plane of x and y: x_scale x, tangent_scale (direction - projection x)."""

    x: Vector
    direction: Vector
    x_scale: Expr
    projection: Expr
    tangent_scale: Expr
    angle: Expr

    def combine(self, radial: Expr | float, tangential: Expr) -> Vector:
        """Returns the vector that has these coordinates in the basis."""
        weight = tangential * self.tangent_scale
        return self.x * (self.x_scale * radial - weight * self.projection) + self.direction * weight


class SphereGeometry(UnitVectorGeometry):
    """No result depends on the norms of the points, which rounding changes."""

    def _find_great_circle(self, x: Vector, y: Vector) -> _GreatCircle:
        """Orthogonalizes `y` against `x` twice."""
        # The first time starts from y - x or y + x, which is exact where y is near x or near its antipode.
        squared_norm, difference_dot = x.dot(x), (y - x).dot(x)
        dot = difference_dot + squared_norm
        is_obtuse = less(dot, 0)
        # The second time removes any multiple of x, so this weight needs no gradient and can be inexact.
        weight = detach(difference_dot / squared_norm + 2 * is_obtuse)
        tangent = (y + x * (2 * is_obtuse - 1)) - x * weight
        tangent_dot = x.dot(tangent)
        squared_sine = tangent.dot(tangent) - tangent_dot / squared_norm * tangent_dot

        # Every direction leads to an antipode. The choice is coordinate axis 0, or axis 1 if x is near that.
        is_antipode = is_obtuse * less(squared_sine, self.limits.eps**2)
        uses_axis_1 = is_antipode * less(0.7, abs(x.get_component(0)))
        uses_axis_0, uses_tangent = is_antipode - uses_axis_1, 1 - is_antipode
        direction = tangent * uses_tangent + self.make_axis(0) * uses_axis_0 + self.make_axis(1) * uses_axis_1
        axis_dot = uses_axis_0 * x.get_component(0) + uses_axis_1 * x.get_component(1)
        projection = (uses_tangent * tangent_dot + axis_dot) / squared_norm
        squared_length = maximum(select(is_antipode, 1 - projection * axis_dot, squared_sine), 0)

        x_scale, length = 1 / sqrt(squared_norm), self.compute_smooth_norm(squared_length)
        angle = atan2(where(uses_tangent, length), dot * x_scale)
        return _GreatCircle(x, direction, x_scale, projection, 1 / length, angle)

    def exp(self, x: Vector, u: Vector) -> Vector:
        angle = self.compute_smooth_norm(u.dot(u))
        return x * (cos(angle) / sqrt(x.dot(x))) + u * (sin(angle) / angle)

    def log(self, x: Vector, y: Vector) -> Vector:
        circle = self._find_great_circle(x, y)
        return circle.combine(0, circle.angle)

    def compute_distance(self, x: Vector, y: Vector) -> Expr:
        """Uses |y - x|^2 = (|y| - |x|)^2 + 4 |x| |y| sin(angle / 2)^2, and likewise |y + x|^2."""
        difference, total = y - x, y + x
        norm_difference = difference.dot(total) / (sqrt(x.dot(x)) + sqrt(y.dot(y)))
        chords = [maximum(v.dot(v) - norm_difference * norm_difference, 0) for v in (difference, total)]
        return 2 * atan2(*map(compute_norm, chords))

    def follow_geodesic(self, x: Vector, y: Vector, fraction: Expr) -> Geodesic:
        circle = self._find_great_circle(x, y)
        sine, cosine = sin(fraction * circle.angle), cos(fraction * circle.angle)
        return Geodesic(
            circle.combine(cosine, sine), circle.combine(-circle.angle * sine, circle.angle * cosine)
        )

    def project_tangent(self, x: Vector, u: Vector) -> Vector:
        return u - x * (x.dot(u) / x.dot(x))


class Sphere(Manifold):
    """Unit vectors [..., D], for any D >= 2. A tangent vector at x is a vector [..., D] orthogonal to x.

    >>> sphere = fm.manifolds.Sphere()
    >>> sphere.exp(torch.tensor([1.0, 0.0]), torch.tensor([0.0, torch.pi / 6]))
    tensor([0.8660, 0.5000])
    """

    def _select_geometry(self, name: str, shape: Sequence[int]) -> tuple[type[Geometry], int, int]:
        if not len(shape) or shape[-1] < 2:
            raise ValueError(f"{name} must have shape [..., D] with D >= 2 on Sphere(); got {list(shape)}")
        return SphereGeometry, get_vector_size(shape[-1]), 1

    def _draw_random(self, shape: Sequence[int], like: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)
