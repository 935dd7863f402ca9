"""Runs a floating-point assignment solver on cost matrices of any dtype, batch shape and device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fmkernels.coupling.validation import check_finite, check_point_count

type AssignmentSolver = Callable[[Tensor], Tensor]
"""Maps float32 or float64 costs [..., n, n] on the CPU to the column of each row [..., n]."""

# A float64 solver is exact on integers of this many bits: its rounding error over all rows stays below 1.
_EXACT_BITS = 32


def assign_with_scipy(cost: Tensor) -> Tensor:
    """This is the `AssignmentSolver` of the reference backend, and of installs without the native library."""
    check_finite("cost", cost)
    matrices = cost.double().reshape(cost.shape[:-2].numel(), *cost.shape[-2:]).numpy()
    columns = np.array([_solve_with_outliers(matrix) for matrix in matrices], dtype=np.int64)
    return torch.from_numpy(columns).reshape(cost.shape[:-1])


def _solve_with_outliers(cost: np.ndarray) -> np.ndarray:
    """An outlier's costs absorb the others in path lengths, so the inlier rows are solved a second time."""
    from scipy.optimize import linear_sum_assignment

    if len(cost) == 0:
        return np.arange(0)
    cost = cost / 2.0**64 if np.abs(cost).max() > 1e280 else cost
    column_of_row = linear_sum_assignment(cost)[1]
    row_medians, column_medians = (np.median(np.abs(cost), axis=axis) for axis in (1, 0))
    magnitudes = np.maximum(row_medians, column_medians[column_of_row])
    inlier_rows = np.flatnonzero(magnitudes <= 1e6 * np.median(magnitudes))
    if len(inlier_rows) < len(cost):
        columns = column_of_row[inlier_rows]
        column_of_row[inlier_rows] = columns[_solve_with_outliers(cost[np.ix_(inlier_rows, columns)])]
    return column_of_row


def solve_assignments(solve: AssignmentSolver, cost: Tensor) -> Tensor:
    """Computes `assign` for a validated argument."""
    check_point_count("cost", cost.shape[-1])
    if cost.is_cpu and cost.dtype in (torch.float32, torch.float64):
        return solve(cost.detach() if cost.requires_grad else cost)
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
    """Subtracts optimal duals, found by Bellman-Ford. The result is non-negative, and 0 on the assignment."""
    cost = cost - cost.gather(1, optimal_columns[:, None])
    prices = cost.new_zeros(len(cost))
    active_rows = torch.arange(len(cost), device=cost.device)
    while len(active_rows):
        lower_bounds = (prices[optimal_columns[active_rows], None] - cost[active_rows]).amax(0)
        active_rows = (lower_bounds > prices)[optimal_columns].nonzero()[:, 0]
        prices = torch.maximum(prices, lower_bounds)
    return cost + prices - prices[optimal_columns, None]
