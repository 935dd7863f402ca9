"""The rotation group SO(3)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.formula import Expr, atan2, cos, less, minimum, sin, sqrt
from fmkernels.manifolds import quaternions
from fmkernels.manifolds.base import Manifold
from fmkernels.manifolds.geometry import TOLERANCE, Geodesic, Geometry, UnitVectorGeometry, is_off_unit_norm
from fmkernels.manifolds.vectors import Vector, compute_norm

# The power iteration's exponent is then over 4,000. That converges unless two rotations are nearly tied.
_PROJECTION_SQUARING_COUNT = 11


class QuaternionGeometry(UnitVectorGeometry):
    """No result depends on the norms of the quaternions."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        super().__init__(4, dtype)
        self.tangent_shape = (3,)

    def to_quaternion(self, x: Vector, squaring_count: int = 0) -> Vector:
        return x

    def to_point(self, q: Vector) -> Vector:
        return q * (1 / sqrt(q.dot(q)))

    def _rotate(self, q: Vector, half_angle: Expr, axis: Vector, axis_norm: Expr) -> Vector:
        turn = quaternions.multiply_by_vector(q, axis * (sin(half_angle) / axis_norm))
        return self.to_point(turn + q * cos(half_angle))

    def exp(self, x: Vector, u: Vector) -> Vector:
        angle = self.compute_smooth_norm(u.dot(u))
        return self._rotate(self.to_quaternion(x, 1), 0.5 * angle, u, angle)

    def log(self, x: Vector, y: Vector) -> Vector:
        return self.follow_geodesic(x, y, 0.0).velocity

    def compute_distance(self, x: Vector, y: Vector) -> Expr:
        cosine, axis = quaternions.compute_relative_rotation(self.to_quaternion(x), self.to_quaternion(y))
        return 2 * atan2(compute_norm(axis.dot(axis)), cosine)

    def follow_geodesic(self, x: Vector, y: Vector, fraction: Expr | float) -> Geodesic:
        start = self.to_quaternion(x)
        cosine, axis = quaternions.compute_relative_rotation(start, self.to_quaternion(y))
        sine = self.compute_smooth_norm(axis.dot(axis))
        half_angle = atan2(sine, cosine)
        return Geodesic(
            self._rotate(start, fraction * half_angle, axis, sine), axis * (2 * half_angle / sine)
        )

    def to_ambient(self, x: Vector, u: Vector) -> Vector:
        return quaternions.multiply_by_vector(x, u * 0.5)


class MatrixGeometry(QuaternionGeometry):
    def __init__(self, size: int, dtype: torch.dtype) -> None:
        super().__init__(size, dtype)
        self.point_shape = (3, 3)

    def to_quaternion(self, x: Vector, squaring_count: int = 0) -> Vector:
        return quaternions.from_matrix(x, squaring_count)

    def to_point(self, q: Vector) -> Vector:
        return quaternions.to_matrix(q)

    def project(self, x: Vector) -> Vector:
        return self.to_point(self.to_quaternion(self.scale_to_unit_magnitude(x), _PROJECTION_SQUARING_COUNT))

    def to_ambient(self, x: Vector, u: Vector) -> Vector:
        """Returns R hat(u), row by row."""
        return Vector(entry for row in quaternions.split_rows(x) for entry in row.cross(u))

    def is_invalid(self, x: Vector) -> Expr:
        """The rows of a rotation are unit vectors, and each is the cross product of the next two."""
        rows = quaternions.split_rows(x)
        errors = [error for i in range(3) for error in rows[i - 2].cross(rows[i - 1]) - rows[i]]
        flags = Vector([*map(is_off_unit_norm, rows), *[less(TOLERANCE, abs(error)) for error in errors]])
        return minimum(flags.sum(), 1)

    def make_placeholder(self) -> Vector:
        return Vector(float(row == column) for row in range(3) for column in range(3))

    def to_uniform_point(self, random: Vector) -> Vector:
        return self.to_point(random)


class SO3(Manifold):
    """3D rotations, as unit quaternions [..., 4] in the order (w, x, y, z), or as matrices [..., 3, 3].

    The shape selects the representation. In both, a tangent vector is a rotation vector [..., 3] in the body
    frame, in radians: exp(R, u) = R Exp(u). So a model outputs three numbers for each rotation.

    >>> identity, half_turn_about_z = torch.tensor([[1.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]])
    >>> fm.manifolds.SO3().log(identity, half_turn_about_z)
    tensor([0.0000, 0.0000, 3.1416])
    """

    def _select_geometry(self, name: str, shape: Sequence[int]) -> tuple[type[Geometry], int, int]:
        if len(shape) and shape[-1] == 4:
            return QuaternionGeometry, 4, 1
        if tuple(shape[-2:]) == (3, 3):
            return MatrixGeometry, 3, 2
        raise ValueError(f"{name} must have shape [..., 4] or [..., 3, 3] on SO3(); got {list(shape)}")

    def get_tangent_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*self.get_batch_shape("x", shape), 3)

    def _draw_random(self, shape: Sequence[int], like: Tensor, generator: torch.Generator | None) -> Tensor:
        # The components are drawn first, so that a seed gives the same rotations in every release.
        draw_shape = (4, *self.get_batch_shape("x", shape))
        components = torch.randn(draw_shape, generator=generator, dtype=like.dtype, device=like.device)
        return components.movedim(0, -1).contiguous()
