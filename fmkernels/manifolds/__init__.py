"""Riemannian manifolds, for `GeodesicPath`. Each acts on the trailing dimensions of a tensor.

>>> fm.manifolds.Sphere().log(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0]))
tensor([0.0000, 1.5708])
"""

from fmkernels.manifolds.base import Manifold
from fmkernels.manifolds.flat import Euclidean, FlatTorus
from fmkernels.manifolds.poincare import PoincareBall
from fmkernels.manifolds.rotation import SO3
from fmkernels.manifolds.sphere import Sphere

__all__ = ["SO3", "Euclidean", "FlatTorus", "Manifold", "PoincareBall", "Sphere"]
