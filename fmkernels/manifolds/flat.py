"""The manifolds with no curvature. Each element of a tensor is a coordinate of its own."""

import math
from typing import Any

import torch
from torch import Tensor

from fmkernels.manifolds.base import Manifold
from fmkernels.ops import validation


class Euclidean(Manifold):
    """Ordinary space, as a factor of a product such as SE(3).

    >>> fm.manifolds.Euclidean().log(torch.tensor([1.0]), torch.tensor([5.0]))
    tensor([4.])
    """

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def _project(self, x: Tensor) -> Tensor:
        return x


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

    def round_points(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        # The remainder of a tiny negative number rounds up to the period, and so may a 16-bit result.
        is_period = x.detach().to(dtype).to(x.dtype) >= self.period
        return torch.where(is_period, x - x.detach(), x).to(dtype)

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        return self._project(x + u)

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        difference = y - x
        return torch.sub(difference, (difference.detach() / self.period).round(), alpha=self.period)

    def _project(self, x: Tensor) -> Tensor:
        return x.remainder(self.period)

    def _sample_uniform(self, shape: tuple[int, ...], options: dict[str, Any]) -> Tensor:
        return torch.rand(shape, **options) * self.period

    def __repr__(self) -> str:
        return f"FlatTorus(period={self.period})"
