"""Pairs the blocks of a batch exactly, by the fastest route for their costs and device."""

import dataclasses
import functools
import itertools

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels.backends.cpu import assign as native_solver
from fmkernels.coupling import conditions, costs
from fmkernels.coupling.batch import PairingBatch
from fmkernels.coupling.geodesic_costs import compute_factor_costs, prepare_factor
from fmkernels.coupling.matrices import AssignmentSolver, assign_with_scipy
from fmkernels.coupling.validation import check_finite

# Up to this dimension, GPU points are copied to the host, because they are far smaller than their costs.
_MAX_HOST_COPY_DIMENSION = 64


def select_assignment_solver() -> AssignmentSolver:
    return native_solver.assign if backends.should_use_native_library() else assign_with_scipy


def solve_blocks(batch: PairingBatch, offsets: list[int]) -> Tensor:
    """This is the `BlockSolver` of `ot_permutation`."""
    solve = select_assignment_solver()
    is_point_cloud = all(factor.is_point_cloud for factor in batch.factors)
    dimension = sum(x.shape[1:].numel() for x in [*(f.data for f in batch.factors), *batch.conditions])
    is_on_host = batch.first_data.is_cpu or batch.first_data.is_mps or dimension <= _MAX_HOST_COPY_DIMENSION
    uses_point_solver = is_point_cloud and is_on_host and solve is native_solver.assign
    if is_point_cloud and not batch.conditions:
        if uses_point_solver:
            return native_solver.pair_blocks(*_copy_points_to_host(batch), offsets)
        return pair_by_matmul(solve, *join_factors(batch), offsets)

    if uses_point_solver:
        (noise, data), features = _copy_points_to_host(batch), batch.conditions[0].cpu()
    indices = []
    for start, end in itertools.pairwise(offsets):
        rows, index = slice(start, end), None
        if uses_point_solver:
            eligible_count = conditions.count_eligible_pairs(end - start, batch.eligible_fraction)
            index = native_solver.pair_with_conditions(
                noise[rows], data[rows], features[rows], eligible_count
            )
        if index is None:
            index = solve(_compute_block_costs(batch, rows)[None])[0]
        indices.append(index + start)
    return torch.cat(indices)


def join_factors(batch: PairingBatch) -> tuple[Tensor, Tensor]:
    """Returns the noise and the data as point clouds [B, D]."""
    noises = [costs.flatten_points(factor.noise) for factor in batch.factors]
    datas = [costs.flatten_points(factor.data) for factor in batch.factors]
    return (noises[0], datas[0]) if len(datas) == 1 else (torch.cat(noises, 1), torch.cat(datas, 1))


def _copy_points_to_host(batch: PairingBatch) -> tuple[Tensor, Tensor]:
    noise, data = join_factors(batch)
    dtype = torch.float64 if torch.float64 in (noise.dtype, data.dtype) else torch.float32
    return noise.to("cpu", dtype), data.to("cpu", dtype)


def _compute_block_costs(batch: PairingBatch, rows: slice) -> Tensor:
    """Returns the float64 costs of one block on the CPU, with the data as rows."""
    block = batch.map_tensors(lambda tensor: tensor.detach()[rows])
    block = dataclasses.replace(block, factors=[prepare_factor(factor) for factor in block.factors])
    cost = functools.reduce(Tensor.add_, map(compute_factor_costs, block.factors))
    if not block.conditions:
        return cost
    distances = conditions.compute_condition_distances(block.conditions[0])
    cost = cost.to(distances.device)
    weight = conditions.compute_condition_weight(cost, distances, batch.eligible_fraction)
    return cost.addcmul_(distances, weight).cpu()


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
