"""The flat torus."""

from fmkernels import manifolds
from fmkernels.dropin.flow_matching.utils.manifolds.manifold import BuiltinManifold


class FlatTorus(BuiltinManifold):
    """Angles in [0, 2 pi)."""

    geometry = manifolds.FlatTorus()
