"""Geodesics as functions of time."""

from collections.abc import Callable

from torch import Tensor

from fmkernels.dropin.flow_matching.utils.manifolds.manifold import Manifold, check_manifold


def geodesic(manifold: Manifold, start_point: Tensor, end_point: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns the geodesic between points [..., D], as a function from K times to points [..., K, D]."""
    check_manifold(manifold)
    velocity = manifold.logmap(start_point, end_point)
    return lambda t: manifold.expmap(start_point[..., None, :], t[:, None] * velocity[..., None, :])
