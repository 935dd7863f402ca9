"""The rotation group SO(3)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.manifolds import quaternions
from fmkernels.manifolds.base import Manifold
from fmkernels.manifolds.numerics import project_to_unit_norm
from fmkernels.manifolds.quaternions import from_components, normalize, to_components

# The power iteration's exponent is then over 4,000. That converges unless two rotations are nearly tied.
_PROJECTION_SQUARING_COUNT = 11


def _is_matrix(shape: Sequence[int]) -> bool:
    return shape[-1] == 3


def _to_quaternion(x: Tensor) -> Tensor:
    return quaternions.from_matrix(x) if _is_matrix(x.shape) else to_components(x)


def _from_quaternion(q: Tensor, shape: Sequence[int]) -> Tensor:
    return quaternions.to_matrix(q) if _is_matrix(shape) else from_components(q)


class SO3(Manifold):
    """3D rotations, as unit quaternions [..., 4] in the order (w, x, y, z), or as matrices [..., 3, 3].

    The shape selects the representation. In both, a tangent vector is a rotation vector [..., 3] in the body
    frame, in radians: exp(R, u) = R Exp(u). So a model outputs three numbers for each rotation.

    >>> identity, half_turn_about_z = torch.tensor([[1.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]])
    >>> fm.manifolds.SO3().log(identity, half_turn_about_z)
    tensor([0.0000, 0.0000, 3.1416])
    """

    def get_batch_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        if tuple(shape[-1:]) != (4,) and tuple(shape[-2:]) != (3, 3):
            raise ValueError(f"{name} must have shape [..., 4] or [..., 3, 3] on SO3(); got {list(shape)}")
        return tuple(shape[: -2 if _is_matrix(shape) else -1])

    def get_tangent_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*self.get_batch_shape("x", shape), 3)

    def compute_geodesic(
        self, x: Tensor, y: Tensor, fraction: Any, speed: Any, needs_point: bool, needs_velocity: bool
    ) -> tuple[Any, Any]:
        start = _to_quaternion(x)
        u = quaternions.compute_rotation_vector(start, _to_quaternion(y))
        point = (
            _from_quaternion(quaternions.apply_rotation_vector(start, fraction * u), x.shape)
            if needs_point
            else None
        )
        return point, from_components(speed * u) if needs_velocity else None

    def retract(self, x: Tensor, stepped: Tensor) -> Tensor:
        if not _is_matrix(x.shape):
            u = 2 * quaternions.compute_relative_vector(to_components(x), to_components(stepped - x))
            return self._exp(x, from_components(u))
        return self._exp(x, torch.linalg.cross(stepped - x, x).sum(-2) / 2)  # The inverse of `_to_ambient`.

    def make_point(self, like: Tensor) -> Tensor:
        if _is_matrix(like.shape):
            return torch.eye(3, dtype=like.dtype, device=like.device)
        return like.new_full((), 0.5)

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        return _from_quaternion(
            quaternions.apply_rotation_vector(_to_quaternion(x), to_components(u)), x.shape
        )

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        return from_components(quaternions.compute_rotation_vector(_to_quaternion(x), _to_quaternion(y)))

    def _project(self, x: Tensor) -> Tensor:
        if _is_matrix(x.shape):
            return quaternions.to_matrix(quaternions.from_matrix(x, _PROJECTION_SQUARING_COUNT))
        return project_to_unit_norm(x)

    def _to_ambient(self, x: Tensor, u: Tensor) -> Tensor:
        if _is_matrix(x.shape):
            return torch.linalg.cross(x, u[..., None, :])  # R hat(u), row by row.
        return from_components(quaternions.multiply_by_vector(to_components(x), to_components(u) / 2))

    def _sample_uniform(self, shape: tuple[int, ...], options: dict[str, Any]) -> Tensor:
        return _from_quaternion(
            normalize(torch.randn((4, *self.get_batch_shape("x", shape)), **options)), shape
        )

    def _compute_deviation(self, x: Tensor) -> Tensor:
        if not _is_matrix(x.shape):
            return (torch.linalg.vector_norm(x, dim=-1) - 1).abs()
        # The rows of a rotation are unit vectors, and each is the cross product of the next two.
        rows = to_components(x.flatten(-2)).unflatten(0, (3, 3))
        cross_error = torch.linalg.cross(rows.roll(-1, 0), rows.roll(1, 0), dim=1) - rows
        norm_error = (rows * rows).sum(1).sqrt() - 1
        return torch.maximum(cross_error.abs().amax((0, 1)), norm_error.abs().amax(0))
