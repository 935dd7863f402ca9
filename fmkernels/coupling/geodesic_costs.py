"""The cost matrix of one factor: squared geodesic distances, summed over the points that its mask selects."""

import math

from torch import Tensor

from fmkernels import backends
from fmkernels.backends.cpu import assign as native_solver
from fmkernels.coupling import costs
from fmkernels.coupling.batch import Factor
from fmkernels.manifolds import SO3, Euclidean, FlatTorus, Manifold, Sphere
from fmkernels.ops.operands import align_left

_NATIVE_GEOMETRIES: dict[type[Manifold], str] = {FlatTorus: "torus", Sphere: "sphere", SO3: "rotation"}
_CPU_TILE_ELEMENTS, _GPU_TILE_ELEMENTS = 2**18, 2**23

# Costs from inner products lose the distances that are this far below the points' squared norms.
_PRODUCT_RESOLUTION = 1e-8


def prepare_factor(factor: Factor) -> Factor:
    """Checks the points that enter the cost, and replaces the padding with valid points."""
    noise_mask = None if factor.mask is None else factor.mask.any(0, keepdim=True)
    noise = _prepare_points("noise", factor, factor.noise, noise_mask)
    data = _prepare_points("data", factor, factor.data, factor.mask)
    return Factor(factor.subscript, factor.manifold, noise, data, factor.mask)


def _prepare_points(name: str, factor: Factor, points: Tensor, mask: Tensor | None) -> Tensor:
    manifold = factor.manifold
    if mask is not None:
        points = points.where(align_left(mask, points), manifold.make_point(points))
    with backends.use_backend(None):  # A forced backend may have no float64.
        is_valid = manifold.is_valid(points).all()
    if not is_valid:
        requirement = "finite" if type(manifold) is Euclidean else f"finite and lie on {manifold!r}"
        if mask is not None:
            requirement += f" wherever the mask of {'any' if name == 'noise' else 'its'} sample is true"
        raise ValueError(f"{name}{factor.subscript} must be {requirement}")
    return points


def compute_factor_costs(factor: Factor) -> Tensor:
    """Returns the float64 costs [B, B] of a prepared factor, with the data as rows, on the CPU."""
    manifold, size = factor.manifold, len(factor.data)
    batch_shape = manifold.get_batch_shape("data", factor.data.shape)
    shape = (size, math.prod(batch_shape[1:]), *factor.data.shape[len(batch_shape) :])
    noise, data = (costs.to_float64(points).reshape(shape) for points in (factor.noise, factor.data))
    mask = None if factor.mask is None else factor.mask.expand(batch_shape).reshape(shape[:2]).to(data.device)

    if type(manifold) is Euclidean:
        cost, magnitude = costs.compute_expanded_distances(data, noise, mask)
    elif type(manifold) in _NATIVE_GEOMETRIES and backends.should_use_native_library():
        period = manifold.period if isinstance(manifold, FlatTorus) else 0.0
        cost = native_solver.compute_geodesic_costs(
            _NATIVE_GEOMETRIES[type(manifold)], period, noise.cpu(), data.cpu(), mask
        )
        magnitude = cost.new_full((), 0 if period else shape[1])
    else:
        return _compute_costs_in_tiles(manifold, noise, data, mask).cpu()
    is_resolved = cost.amin(1).median() >= _PRODUCT_RESOLUTION * magnitude
    return (cost if is_resolved else _compute_costs_in_tiles(manifold, noise, data, mask)).cpu()


def _compute_costs_in_tiles(manifold: Manifold, noise: Tensor, data: Tensor, mask: Tensor | None) -> Tensor:
    """Takes points [B, P, ...] and a mask [B, P], and works for any manifold."""
    size, tile_elements = len(data), _CPU_TILE_ELEMENTS if data.is_cpu else _GPU_TILE_ELEMENTS
    tile_rows = max(tile_elements // max(noise.numel(), 1), 1)
    cost = data.new_empty(size, size)
    for start in range(0, size, tile_rows):
        rows = slice(start, start + tile_rows)
        with backends.use_backend("reference"):  # No other backend has float64.
            squares = manifold.distance(data[rows, None], noise[None]).square_()
        cost[rows] = (squares if mask is None else squares.mul_(mask[rows, None])).sum(2)
    return cost
