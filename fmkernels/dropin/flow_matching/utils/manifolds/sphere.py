"""The unit sphere."""

import torch
from torch import Tensor

from fmkernels import manifolds
from fmkernels.dropin.flow_matching.utils.manifolds.manifold import BuiltinManifold
from fmkernels.dropin.promotion import promote_dtype


class Sphere(BuiltinManifold):
    """Unit vectors [..., D]."""

    geometry = manifolds.Sphere()

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        # A solver with projx=False calls this off the sphere, where `project_tangent` raises.
        return torch.addcmul(u, (x * u).sum(-1, keepdim=True), x, value=-1)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Returns the angle between `x` and `y`."""
        return torch.linalg.vector_norm(self.geometry.log(x, y), dim=-1, keepdim=keepdim).to(
            promote_dtype(x, y)
        )
