"""The unit sphere."""

from torch import Tensor

from fmkernels import manifolds
from fmkernels.dropin.flow_matching.utils.manifolds.manifold import BuiltinManifold
from fmkernels.dropin.promotion import promote_dtype, to_dtype


class Sphere(BuiltinManifold):
    """Unit vectors [..., D]."""

    geometry = manifolds.Sphere()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        # A solver with projx=False calls this off the sphere, where `project_tangent` raises.
        return u - (x * u).sum(-1, keepdim=True) * x

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Returns the angle between `x` and `y`."""
        distance = to_dtype(self.geometry.distance(x, y), promote_dtype(x, y))
        return distance[..., None] if keepdim else distance
