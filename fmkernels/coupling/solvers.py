"""Pairs the blocks of a batch exactly, by the fastest route for their costs and device."""

import functools
import itertools
import math

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels.backends.cpu import assign as native_solver
from fmkernels.coupling import conditions, costs
from fmkernels.coupling.batch import Factor, PairingBatch
from fmkernels.coupling.geodesic_costs import compute_factor_costs
from fmkernels.coupling.matrices import AssignmentSolver, assign_with_scipy
from fmkernels.coupling.validation import check_finite
from fmkernels.manifolds import SO3, Euclidean, FlatTorus, Manifold, Sphere

# Up to this dimension, GPU points are copied to the host, because they are far smaller than their costs.
_MAX_HOST_COPY_DIMENSION = 64

_NATIVE_GEOMETRIES: dict[type[Manifold], str] = {
    Euclidean: "euclidean",
    FlatTorus: "torus",
    Sphere: "sphere",
    SO3: "rotation",
}


def select_assignment_solver() -> AssignmentSolver:
    return native_solver.assign if backends.should_use_native_library() else assign_with_scipy


def solve_blocks(batch: PairingBatch, offsets: list[int]) -> Tensor:
    """This is the `BlockSolver` of `ot_permutation`."""
    factors, is_native = batch.factors, _should_pass_points(batch)
    if all(factor.is_point_cloud for factor in factors):
        noise, data = join_factors(batch)
        if not batch.conditions and is_native:
            return native_solver.pair_blocks(*_copy_to_host(noise, data), offsets)
        if not batch.conditions:
            return pair_by_matmul(select_assignment_solver(), noise, data, offsets)
        factors = [Factor("", factors[0].manifold, noise, data, None)]

    native_factors = [_make_native_factor(factor) for factor in factors] if is_native else []
    features = batch.conditions[0].cpu().contiguous() if batch.conditions and is_native else None
    indices = []
    for start, end in itertools.pairwise(offsets):
        index = None
        if is_native:
            eligible_count = conditions.count_eligible_pairs(end - start, batch.eligible_fraction)
            index = native_solver.pair_factors(native_factors, features, range(start, end), eligible_count)
        if index is None:
            index = select_assignment_solver()(_compute_block_costs(batch, slice(start, end)))
        indices.append(index + start if start else index)
    return indices[0] if len(indices) == 1 else torch.cat(indices)


def _should_pass_points(batch: PairingBatch) -> bool:
    """Whether the native solver computes the costs itself. A GPU is faster for wide Euclidean points."""
    geometries = {_NATIVE_GEOMETRIES.get(type(factor.manifold)) for factor in batch.factors}
    if None in geometries or not backends.should_use_native_library():
        return False
    if batch.first_data.is_cpu or batch.first_data.is_mps or geometries != {"euclidean"}:
        return True
    tensors = [*(factor.data for factor in batch.factors), *batch.conditions]
    return sum(tensor.shape[1:].numel() for tensor in tensors) <= _MAX_HOST_COPY_DIMENSION


def _make_native_factor(factor: Factor) -> native_solver.NativeFactor:
    manifold, mask, shape = factor.manifold, factor.mask, factor.data.shape
    batch_ndim = len(manifold.get_batch_shape("data", shape))
    if type(manifold) is Euclidean:  # The dimensions that the mask does not distinguish form one wide point.
        while batch_ndim > 2 and (mask is None or mask.shape[batch_ndim - 1] == 1):
            batch_ndim -= 1
    native_shape = (shape[0], math.prod(shape[1:batch_ndim]), math.prod(shape[batch_ndim:]))
    if mask is not None:
        mask = mask.cpu().reshape(mask.shape[:batch_ndim]).expand(shape[:batch_ndim]).contiguous()
    noise, data = (x.contiguous().view(native_shape) for x in _copy_to_host(factor.noise, factor.data))
    period = manifold.period if isinstance(manifold, FlatTorus) else 0.0
    return native_solver.NativeFactor(_NATIVE_GEOMETRIES[type(manifold)], period, noise, data, mask)


def join_factors(batch: PairingBatch) -> tuple[Tensor, Tensor]:
    """Returns the noise and the data as point clouds [B, D]."""
    noises = [costs.flatten_points(factor.noise) for factor in batch.factors]
    datas = [costs.flatten_points(factor.data) for factor in batch.factors]
    return (noises[0], datas[0]) if len(datas) == 1 else (torch.cat(noises, 1), torch.cat(datas, 1))


def _copy_to_host(noise: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.float64 if torch.float64 in (noise.dtype, data.dtype) else torch.float32
    if data.is_cpu and noise.dtype is data.dtype is dtype:
        return noise, data
    return noise.to("cpu", dtype), data.to("cpu", dtype)


def _compute_block_costs(batch: PairingBatch, rows: slice) -> Tensor:
    """Returns the float64 costs of one block on the CPU, with the data as rows."""
    block = batch.map_tensors(lambda tensor: tensor.detach()[rows])
    cost = functools.reduce(Tensor.add_, map(compute_factor_costs, block.factors))
    for features in block.conditions:
        distances = conditions.compute_condition_distances(features)
        cost.addcmul_(
            distances, conditions.compute_condition_weight(cost, distances, batch.eligible_fraction)
        )
    return cost.cpu()


def pair_by_matmul(solve: AssignmentSolver, noise: Tensor, data: Tensor, offsets: list[int]) -> Tensor:
    """Computes the costs on the points' device. Blocks of one size share a matmul and a copy to the host."""
    check_finite("noise", noise)
    check_finite("data", data)
    noise, data = costs.to_float64(noise), costs.to_float64(data)
    index = torch.empty(len(data), dtype=torch.int64, device=data.device)
    blocks = sorted((end - start, start) for start, end in itertools.pairwise(offsets))
    for block_size, equal_size_blocks in itertools.groupby(blocks, key=lambda block: block[0]):
        starts = torch.tensor([start for _, start in equal_size_blocks], device=data.device)[:, None]
        rows = starts + torch.arange(block_size, device=data.device)
        sources, targets = _normalize_extreme_scale(noise[rows]), _normalize_extreme_scale(data[rows])
        columns = solve(costs.compute_product_costs(targets, sources).cpu()).to(data.device)
        if costs.has_cancellation(targets, sources.take_along_dim(columns[..., None], dim=1)):
            columns = solve(costs.compute_squared_distances(targets, sources).cpu()).to(data.device)
        index[rows] = starts + columns
    return index


def _normalize_extreme_scale(point_clouds: Tensor) -> Tensor:
    """Prevents overflow and underflow in float64 products. The optimal pairing is invariant to scale."""
    max_magnitude = point_clouds.abs().amax(dim=(1, 2), keepdim=True)
    is_extreme = (max_magnitude > 1e140) | ((max_magnitude > 0) & (max_magnitude < 1e-100))
    return point_clouds / max_magnitude.where(is_extreme, 1)
