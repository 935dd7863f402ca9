"""Sinkhorn's iteration with epsilon scaling and over-relaxation, for stored and matrix-free problems."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.coupling.sinkhorn_problems import MatrixFreeProblem, TransportProblem

_REG_DECAY_FACTOR = 4  # Each stage divides the regularization by this, and starts from the last potential.
_STAGE_TOLERANCE = 0.03
_MAX_LOG_SCALING = 50


class SinkhornSolution(NamedTuple):
    column_potential: Tensor
    error: float  # The largest relative error of a marginal; infinite if the requested reg was not reached.
    iteration_count: int


def solve_to_tolerance(
    problem: TransportProblem, reg: float, tolerance: float, max_iterations: int
) -> SinkhornSolution:
    """Iterates until the marginals are within `tolerance`. Evaluating their error synchronizes."""
    cost_range = problem.get_cost_range()
    if not math.isfinite(cost_range / reg):
        raise ValueError(f"cost / reg overflows: the costs span {cost_range:g}, and reg is {reg:g}")
    stage_reg = max(reg, cost_range / 64)
    potential, iteration_count = problem.make_initial_potential(), 0
    while True:
        is_last_stage = stage_reg == reg
        stage_tolerance = tolerance if is_last_stage else _STAGE_TOLERANCE
        stage = _run_stage(problem, potential, stage_reg, stage_tolerance, max_iterations - iteration_count)
        potential, iteration_count = stage.column_potential, iteration_count + stage.iteration_count
        if iteration_count >= max_iterations or (is_last_stage and stage.error <= tolerance):
            return SinkhornSolution(potential, stage.error if is_last_stage else math.inf, iteration_count)
        if stage.error <= stage_tolerance:
            stage_reg = max(reg, stage_reg / _REG_DECAY_FACTOR)


def _run_stage(
    problem: TransportProblem, potential: Tensor, reg: float, tolerance: float, max_iterations: int
) -> SinkhornSolution:
    """Iterates on log scalings of a fixed kernel, and returns early if they grow enough to lose precision."""
    kernel, potential = problem.make_kernel(potential - potential.median(), reg)
    log_row_mass = potential.new_full((), math.log(problem.shape[1] / problem.shape[0]))
    row_scaling, column_scaling = potential.new_zeros(problem.shape[0]), torch.zeros_like(potential)
    exact_scaling = column_scaling  # This scaling makes each column sum to 1, as the kernel's do.
    iteration_count, momentum, previous_error, interval = 1, 0.0, math.inf, problem.check_interval
    while True:
        log_row_sums = kernel.multiply(exact_scaling)
        error = float((log_row_sums + row_scaling - log_row_mass).expm1().abs().max())
        is_done = error <= tolerance / 2 or iteration_count >= max_iterations
        if is_done or float(column_scaling.abs().max()) > _MAX_LOG_SCALING:
            return SinkhornSolution(potential + reg * exact_scaling, 2 * error, iteration_count)
        rate = (error / previous_error) ** (1 / interval)
        momentum, previous_error = _estimate_momentum(momentum, rate), error
        interval = min(problem.check_interval, max_iterations - iteration_count)
        if 0 < rate < 1:  # The next check comes sooner if this rate reaches the tolerance sooner.
            interval = min(interval, math.ceil(math.log(tolerance / 2 / error, rate)))
        for index in range(interval):
            if index or column_scaling is not exact_scaling:
                log_row_sums = kernel.multiply(column_scaling)
            row_scaling = _overrelax(row_scaling, log_row_mass - log_row_sums, momentum)
            exact_scaling = kernel.multiply_transposed(row_scaling).neg_()
            column_scaling = _overrelax(column_scaling, exact_scaling, momentum)
        iteration_count += interval


def _overrelax(previous: Tensor, updated: Tensor, momentum: float) -> Tensor:
    """Extrapolates past `updated`. Damping positive steps by log1p keeps the dual objective monotonic."""
    if not momentum:
        return updated
    step = updated - previous
    return updated.add(torch.minimum(step, step.abs().log1p_()), alpha=momentum)


def _estimate_momentum(momentum: float, rate: float) -> float:
    """Applies Young's formula for successive over-relaxation to the convergence `rate` at `momentum`."""
    if not momentum < rate < 1:
        return momentum
    unrelaxed_rate = (rate + momentum) ** 2 / (rate * (1 + momentum) ** 2)
    return min(2 / (1 + math.sqrt(max(1 - unrelaxed_rate, 0))) - 1, (1 + momentum) / 2, 0.98)


def solve_fixed_iterations(problem: MatrixFreeProblem, reg: float, iteration_count: int) -> Tensor:
    """Returns the row potential, without synchronizing. The first half of the iterations anneals `reg`."""
    annealed_count = iteration_count // 2
    reg_ratio = (problem.estimate_cost_std() / (4 * reg)).clamp(min=1)
    row_potential = problem.update_rows(
        problem.make_initial_potential(), reg * reg_ratio if annealed_count else reg
    )
    for iteration in range(1, iteration_count):
        is_annealed = iteration < annealed_count
        stage_reg = reg * reg_ratio ** (1 - iteration / annealed_count) if is_annealed else reg
        row_potential = problem.update_rows(problem.update_columns(row_potential, stage_reg), stage_reg)
    return row_potential


def warn_if_not_converged(error: float, tolerance: float, iteration_count: int) -> None:
    if not error <= tolerance:
        warnings.warn(
            f"Sinkhorn's iteration has not converged: after {iteration_count} iterations a marginal has a "
            f"relative error of {error:.2g}, and tolerance is {tolerance:g}. Increase reg or max_iterations.",
            RuntimeWarning,
            stacklevel=4,
        )
