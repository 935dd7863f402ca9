"""Splits a batch into blocks that are paired independently, and pairs blocks from cost matrices."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.coupling import costs
from fmkernels.coupling.matrices import AssignmentSolver
from fmkernels.coupling.validation import check_finite, check_point_count

BlockSolver = Callable[[Tensor, Tensor, list[int]], Tensor]
"""Maps noise [B, D], data [B, D] and the blocks' row offsets to the noise index of each data row [B]."""


def pair_within_blocks(
    solve_blocks: BlockSolver, noise: Tensor, data: Tensor, groups: Tensor | None, chunk: int | None
) -> Tensor:
    """`ot_permutation` on validated arguments. A block is up to `chunk` consecutive members of one group."""
    batch_size, device = len(data), data.device
    block_size = chunk or batch_size
    if groups is None:
        check_point_count("data", min(batch_size, block_size))
    noise, data = costs.flatten_points(noise), costs.flatten_points(data)
    if data.numel() == 0:
        return torch.arange(batch_size, device=device)
    if groups is None:
        return solve_blocks(noise, data, [*range(0, batch_size, block_size), batch_size]).to(device)

    labels, order = groups.to(device, torch.int64).sort(stable=True)
    group_sizes = labels.unique_consecutive(return_counts=True)[1].tolist()
    check_point_count("the largest of groups", min(max(group_sizes), block_size))
    group_ranges = itertools.pairwise(itertools.accumulate(group_sizes, initial=0))
    offsets = [offset for start, end in group_ranges for offset in range(start, end, block_size)]
    index = solve_blocks(noise.index_select(0, order), data.index_select(0, order), [*offsets, batch_size])
    return torch.empty_like(order).index_copy_(0, order, order[index.to(device)])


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
