"""The manifolds with no curvature. Each element of a tensor is a point of its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.backends import forced_backend
from fmkernels.formula import Expr, coefficient, detach, less, remainder, round_to_integer
from fmkernels.manifolds.base import Manifold
from fmkernels.manifolds.geometry import Geometry
from fmkernels.manifolds.vectors import Vector
from fmkernels.ops import validation

_PERIOD = coefficient("period")


class EuclideanGeometry(Geometry):
    has_constraint = False

    def exp(self, x: Vector, u: Vector) -> Vector:
        return self.project(x + u)

    def log(self, x: Vector, y: Vector) -> Vector:
        return y - x

    def compute_distance(self, x: Vector, y: Vector) -> Expr:
        return self.log(x, y).apply(abs).sum()

    def project(self, x: Vector) -> Vector:
        return x


class TorusGeometry(EuclideanGeometry):
    def log(self, x: Vector, y: Vector) -> Vector:
        return (y - x).apply(lambda difference: difference - _PERIOD * round_to_integer(difference / _PERIOD))

    def project(self, x: Vector) -> Vector:
        return x.apply(lambda coordinate: remainder(coordinate, _PERIOD))

    def prepare_rounding(self, x: Vector, dtype: torch.dtype) -> Vector:
        """A coordinate that could round up to the period becomes 0, and keeps its gradient."""
        limit = _PERIOD * (1 / (1 + torch.finfo(dtype).eps / 2))
        return x.apply(lambda coordinate: coordinate + (less(coordinate, limit) - 1) * detach(coordinate))

    def to_uniform_point(self, random: Vector) -> Vector:
        return random * _PERIOD


def _has_nothing_to_fuse(x: Tensor, other: Tensor) -> bool:
    """Whether the tensors are valid, and need no broadcast or conversion, so that one torch op suffices."""
    return (
        type(x) is type(other) is Tensor
        and x.dtype is other.dtype in (torch.float32, torch.float64)
        and x.layout is other.layout is torch.strided
        and not (x.is_nested or other.is_nested or forced_backend.name)
        and x.shape == other.shape
        and x.device == other.device
    )


class Euclidean(Manifold):
    """Ordinary space, as a factor of a product such as SE(3).

    >>> fm.manifolds.Euclidean().log(torch.tensor([1.0]), torch.tensor([5.0]))
    tensor([4.])
    """

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """Returns x + u."""
        return x + u if _has_nothing_to_fuse(x, u) else super().exp(x, u)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """Returns y - x."""
        return y - x if _has_nothing_to_fuse(x, y) else super().log(x, y)

    def _select_geometry(self, name: str, shape: Sequence[int]) -> tuple[type[Geometry], int, int]:
        return EuclideanGeometry, 0, 0


class FlatTorus(Manifold):
    """Periodic coordinates, such as torsion angles or fractional positions in a crystal.

    Any real number is a valid input. Returned points lie in [0, period), also after rounding to 16 bits.

    Args:
        period: The period of every coordinate.

    Raises:
        ValueError: If `period` is not positive and finite.

    >>> fm.manifolds.FlatTorus(period=1.0).log(torch.tensor([0.875]), torch.tensor([0.125]))
    tensor([0.2500])
    """

    def __init__(self, period: float = 2 * math.pi) -> None:
        self.period = validation.validate_number("period", period, 0, strict=True)

    def _select_geometry(self, name: str, shape: Sequence[int]) -> tuple[type[Geometry], int, int]:
        return TorusGeometry, 0, 0

    def _get_parameters(self, dtype: torch.dtype) -> dict[str, float]:
        return {"period": self.period}

    def _draw_random(self, shape: Sequence[int], like: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=like.dtype, device=like.device)

    def __repr__(self) -> str:
        return f"FlatTorus(period={self.period})"
