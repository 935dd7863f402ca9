"""Manifolds, with flow_matching's method names."""

from fmkernels.dropin.flow_matching.utils.manifolds.manifold import Euclidean, Manifold
from fmkernels.dropin.flow_matching.utils.manifolds.sphere import Sphere
from fmkernels.dropin.flow_matching.utils.manifolds.torus import FlatTorus
from fmkernels.dropin.flow_matching.utils.manifolds.utils import geodesic

__all__ = ["Euclidean", "FlatTorus", "Manifold", "Sphere", "geodesic"]
