"""Runs a floating-point assignment solver on cost matrices of any dtype, batch shape and device."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.coupling.validation import check_point_count

AssignmentSolver = Callable[[Tensor], Tensor]
"""Maps float32 or float64 costs [batch, n, n] on the CPU to the column of each row [batch, n]."""

# A float64 solver is exact on integers of this many bits: its rounding error over all rows stays below 1.
_EXACT_BITS = 32


def solve_assignments(solve: AssignmentSolver, cost: Tensor) -> Tensor:
    """`assign` on a validated argument."""
    check_point_count("cost", cost.shape[-1])
    matrices = cost.detach().reshape(cost.shape[:-2].numel(), *cost.shape[-2:]).cpu()
    if cost.is_floating_point():
        columns = solve(matrices if cost.dtype == torch.float64 else matrices.float())
    elif cost.itemsize < 8 or cost.numel() == 0:
        columns = solve(matrices.double())
    else:
        # Flipping the sign bit maps uint64 to int64 by subtracting a constant.
        is_unsigned = cost.dtype == torch.uint64
        columns = _solve_int64(solve, matrices.view(torch.int64) ^ -(2**63) if is_unsigned else matrices)
    return columns.reshape(cost.shape[:-1]).to(cost.device)


def _solve_int64(solve: AssignmentSolver, cost: Tensor) -> Tensor:
    """Cost scaling: solves the high bits exactly, and uses their reduced costs to shrink the range."""
    while True:
        minimum, maximum = cost.amin((1, 2), keepdim=True), cost.amax((1, 2), keepdim=True)
        ranges = zip(minimum.flatten().tolist(), maximum.flatten().tolist())
        shift = max(max(high - low for low, high in ranges).bit_length() - _EXACT_BITS, 0)
        high_bits = (cost >> shift) - (minimum >> shift)
        columns = solve(high_bits.double())
        if shift == 0:
            return columns
        reduced = torch.stack([_compute_reduced_costs(*problem) for problem in zip(high_bits, columns)])
        # `columns` now costs less than n << shift in total, so no optimal assignment has a clamped entry.
        cost = (reduced.clamp_(max=cost.shape[-1]) << shift) + (cost & (2**shift - 1))


def _compute_reduced_costs(cost: Tensor, optimal_columns: Tensor) -> Tensor:
    """`cost` minus optimal dual variables, found by Bellman-Ford: non-negative, and 0 on the assignment."""
    cost = cost - cost.gather(1, optimal_columns[:, None])
    prices = cost.new_zeros(len(cost))
    active_rows = torch.arange(len(cost), device=cost.device)
    while len(active_rows):
        lower_bounds = (prices[optimal_columns[active_rows], None] - cost[active_rows]).amax(0)
        active_rows = (lower_bounds > prices)[optimal_columns].nonzero()[:, 0]
        prices = torch.maximum(prices, lower_bounds)
    return cost + prices - prices[optimal_columns, None]
