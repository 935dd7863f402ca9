"""The base class of manifolds, and its adapter for those of `fmkernels.manifolds`."""

import abc

from torch import Tensor, nn

from fmkernels import manifolds
from fmkernels.dropin.promotion import promote_dtype, to_dtype

_METHOD_NAMES = ("expmap", "logmap")


class Manifold(nn.Module, metaclass=abc.ABCMeta):
    """Subclass this for a custom manifold. The paths and solvers call only these four methods."""

    @abc.abstractmethod
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """Returns the point that the geodesic from `x` with initial velocity `u` reaches in unit time."""

    @abc.abstractmethod
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Returns the tangent vector at `x` that `expmap` takes to `y`."""

    @abc.abstractmethod
    def projx(self, x: Tensor) -> Tensor:
        """Returns the point of the manifold that is nearest to `x`."""

    @abc.abstractmethod
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Returns the part of `u` that is tangent to the manifold at `x`."""


class BuiltinManifold(Manifold):
    """Delegates to `geometry`, and returns the dtypes that torch's type promotion would give."""

    geometry: manifolds.Manifold

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.geometry.exp(to_dtype(x, promote_dtype(x, u)), u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return to_dtype(self.geometry.log(x, y), promote_dtype(x, y))

    def projx(self, x: Tensor) -> Tensor:
        return self.geometry.project(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u


class Euclidean(BuiltinManifold):
    """Ordinary space."""

    geometry = manifolds.Euclidean()

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def projx(self, x: Tensor) -> Tensor:
        return x


def get_geometry(manifold: Manifold) -> manifolds.Manifold | None:
    """Returns the fmkernels manifold with the same geodesics, or None if a subclass defines its own."""
    base = Euclidean if isinstance(manifold, Euclidean) else BuiltinManifold
    is_builtin = all(getattr(type(manifold), name) is getattr(base, name) for name in _METHOD_NAMES)
    return manifold.geometry if is_builtin and isinstance(manifold, BuiltinManifold) else None


def check_manifold(manifold: object) -> None:
    if not all(callable(getattr(type(manifold), name, None)) for name in (*_METHOD_NAMES, "projx", "proju")):
        raise TypeError(
            f"manifold must be a Manifold with expmap, logmap, projx and proju; got {type(manifold).__name__}"
        )
