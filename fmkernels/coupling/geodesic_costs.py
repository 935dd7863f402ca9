"""The cost matrix of one factor in torch ops: squared geodesic distances, summed over its selected points."""

import math

from torch import Tensor

from fmkernels import backends
from fmkernels.coupling import costs
from fmkernels.coupling.batch import Factor
from fmkernels.manifolds import Euclidean, Manifold, PoincareBall
from fmkernels.ops.operands import align_left

_CPU_TILE_ELEMENTS, _GPU_TILE_ELEMENTS = 2**18, 2**23

# Costs from inner products lose the distances that are this far below the points' squared norms.
_PRODUCT_RESOLUTION = 1e-8


def compute_factor_costs(factor: Factor) -> Tensor:
    """Checks the points that count, and returns the float64 costs [B, B] with the data as rows."""
    manifold, mask = factor.manifold, factor.mask
    batch_shape = manifold.get_batch_shape("data", factor.data.shape)
    shape = (batch_shape[0], math.prod(batch_shape[1:]), *factor.data.shape[len(batch_shape) :])
    noise = _prepare_points(
        "noise", factor, factor.noise, None if mask is None else mask.any(0, keepdim=True)
    )
    noise, data = noise.reshape(shape), _prepare_points("data", factor, factor.data, mask).reshape(shape)
    mask = None if mask is None else mask.expand(batch_shape).reshape(shape[:2]).to(data.device)
    if type(manifold) is Euclidean:
        cost, magnitude = costs.compute_expanded_distances(data, noise, mask)
        if cost.amin(1).median() >= _PRODUCT_RESOLUTION * magnitude:
            return cost
    return _compute_costs_in_tiles(manifold, noise, data, mask)


def _prepare_points(name: str, factor: Factor, points: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the points in float64, with valid points in place of the padding."""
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
    return costs.to_float64(points)


def _compute_costs_in_tiles(manifold: Manifold, noise: Tensor, data: Tensor, mask: Tensor | None) -> Tensor:
    """Takes points [B, P, ...] and a mask [B, P], and works for any manifold."""
    size, tile_elements = len(data), _CPU_TILE_ELEMENTS if data.is_cpu else _GPU_TILE_ELEMENTS
    row_elements = noise.shape[:2].numel() if type(manifold) is PoincareBall else noise.numel()
    tile_rows = max(tile_elements // max(row_elements, 1), 1)
    cost = data.new_empty(size, size)
    for start in range(0, size, tile_rows):
        rows = slice(start, start + tile_rows)
        squares = _compute_distances(manifold, data[rows], noise).square_()
        cost[rows] = (squares if mask is None else squares.mul_(mask[rows, None])).sum(2)
    return cost


def _compute_distances(manifold: Manifold, rows: Tensor, columns: Tensor) -> Tensor:
    """Returns the distances [n, m, P] between float64 points [n, P, ...] and [m, P, ...]."""
    if type(manifold) is not PoincareBall:
        with backends.use_backend("reference"):  # No other backend has float64.
            return manifold.distance(rows[:, None], columns[None])
    # This closed form builds no [n, m, P, D] temporaries, which makes it many times faster than `distance`.
    curvature = manifold.curvature
    row_gaps, column_gaps = (1 - curvature * x.square().sum(2) for x in (rows, columns))
    squares = costs.compute_squared_distances(rows.transpose(0, 1), columns.transpose(0, 1)).permute(1, 2, 0)
    excess = squares.mul_(2 * curvature / row_gaps[:, None]).div_(column_gaps)  # It is cosh(angle) - 1.
    return (excess + 2).mul_(excess).sqrt_().add_(excess).log1p_().div_(math.sqrt(curvature))
