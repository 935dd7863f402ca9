"""The couplings in plain PyTorch and NumPy."""

import functools
from typing import Any

import torch
from torch import Tensor

from fmkernels.coupling import blocks, numpy_solver, validation
from fmkernels.coupling.distributed import pair_across_ranks
from fmkernels.coupling.matrices import solve_assignments


def assign(cost: Tensor) -> Tensor:
    """`fmkernels.assign` in NumPy."""
    validation.check_cost(cost)
    return solve_assignments(numpy_solver.assign, cost)


def ot_permutation(
    noise: Tensor,
    data: Tensor,
    *,
    groups: Tensor | None = None,
    chunk: int | None = None,
    process_group: Any = None,
) -> Tensor:
    """`fmkernels.ot_permutation` in plain PyTorch and NumPy."""
    if process_group is not None:
        return pair_across_ranks(ot_permutation, noise, data, groups, chunk, process_group)
    validation.check_pairing_arguments(noise, data, groups, chunk)
    solve_blocks = functools.partial(blocks.pair_by_matmul, numpy_solver.assign)
    return blocks.pair_within_blocks(solve_blocks, noise, data, groups, chunk)


def sinkhorn_pairs(
    noise: Tensor,
    data: Tensor,
    *,
    reg: float,
    generator: torch.Generator | None = None,
    iterations: int | None = None,
    tolerance: float = 1e-3,
    max_iterations: int = 10_000,
) -> Tensor:
    """`fmkernels.sinkhorn_pairs` by the textbook log-domain iteration on a dense float64 matrix."""
    noise, data = (points.detach().double()[..., None].flatten(1) for points in (noise, data))
    log_plan = -(noise[:, None] - data).square().sum(2) / reg
    for _ in range(iterations or max_iterations):
        log_plan = log_plan.log_softmax(1).log_softmax(0)
        if iterations is None and (log_plan.logsumexp(1).expm1().abs() <= tolerance).all():
            break
    return torch.multinomial(log_plan.exp().T, 1, generator=generator)[:, 0]
