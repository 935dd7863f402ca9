"""Entropic optimal transport within a batch, and pairs drawn from its transport plan."""

import math

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels.backends.sharding import broadcast_from_first_rank, to_full_tensor
from fmkernels.coupling import costs, validation
from fmkernels.coupling.conditions import (
    ELIGIBLE_FRACTION,
    ConditionCost,
    Conditions,
    embed_conditions,
    make_condition_cost,
    validate_conditions,
)
from fmkernels.coupling.distributed import find_device_mesh
from fmkernels.coupling.sinkhorn_iteration import (
    solve_fixed_iterations,
    solve_to_tolerance,
    warn_if_not_converged,
)
from fmkernels.coupling.sinkhorn_problems import DenseProblem, MatrixFreeProblem, SmallProblem
from fmkernels.ops.tracing import can_read_values
from fmkernels.ops.validation import check_count, check_generator, validate_number

TOLERANCE, MAX_ITERATIONS = 1e-4, 10_000

MAX_DENSE_PAIRS_POINTS = 2048
"""Up to this batch size, `sinkhorn_pairs` converges faster with a stored matrix, which takes 32 MiB."""

_MAX_SMALL_PROBLEM_POINTS = 384
_MAX_WEIGHT_SAMPLES = 1024  # Without a stored matrix, this many rows decide the conditions' weight.


def _check_options(reg: float, tolerance: float, max_iterations: int) -> None:
    validate_number("reg", reg, 0, strict=True)
    validate_number("tolerance", tolerance, 0, strict=True)
    check_count("max_iterations", max_iterations, 1)


def compute_entropic_plan(
    cost: Tensor,
    reg: float,
    tolerance: float,
    max_iterations: int,
    warn: bool = True,
    condition_cost: ConditionCost | None = None,
) -> Tensor:
    """Computes `sinkhorn_plan` for any float64 cost matrix [n, m]."""
    problem = DenseProblem(cost, condition_cost)
    solution = solve_to_tolerance(problem, reg, tolerance, max_iterations)
    transport_plan = problem.compute_plan(solution.column_potential, reg)[0].div_(cost.shape[1])
    if warn:
        error = float((transport_plan.sum(1) * len(cost) - 1).abs().max())
        warn_if_not_converged(error, tolerance, solution.iteration_count)
    return transport_plan


def sinkhorn_plan(
    noise: Tensor,
    data: Tensor,
    *,
    reg: float,
    conditions: Conditions = None,
    eligible_fraction: float = ELIGIBLE_FRACTION,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
) -> Tensor:
    """Finds the P with uniform marginals that minimizes sum_ij P_ij (|noise_i - data_j|^2 + reg log P_ij).

    It has no gradient, and on a GPU it synchronizes.

    Args:
        noise: [B, ...], floating point.
        data: The same shape and device as `noise`.
        reg: The entropic regularization. A Schrödinger bridge of noise level sigma uses 2 sigma^2.
        conditions, eligible_fraction: The conditions of a conditional model, as in `ot_permutation`.
        tolerance: The largest relative error of a marginal.
        max_iterations: If it is reached before `tolerance`, a RuntimeWarning reports the remaining error.

    Returns:
        The transport plan [B, B], with a row for each noise sample. It sums to 1, and is float32 (float64 if
        an input is).

    Raises:
        ValueError: If shapes or devices differ, a value is not finite, B exceeds 16,384, or an option is not
            positive.

    >>> fm.sinkhorn_plan(torch.tensor([0.0, 100.0]), torch.tensor([110.0, 10.0]), reg=0.05)
    tensor([[0.0000, 0.5000],
            [0.5000, 0.0000]])
    """
    validation.check_noise_and_data(noise, data)
    noise, data = costs.flatten_points(to_full_tensor(noise)), costs.flatten_points(to_full_tensor(data))
    condition_list = validate_conditions(conditions, eligible_fraction, data)
    validation.check_point_count("data", len(data))
    _check_options(reg, tolerance, max_iterations)
    validation.check_finite("noise", noise)
    validation.check_finite("data", data)
    dtype = torch.float64 if torch.float64 in (noise.dtype, data.dtype) else torch.float32
    if len(data) == 0:
        return data.new_empty(0, 0, dtype=dtype)
    condition_cost = _prepare_conditions(noise, data, condition_list, eligible_fraction, len(data), True)
    cost = costs.compute_entropic_costs(noise, data, reg)
    plan = compute_entropic_plan(cost, reg, tolerance, max_iterations, condition_cost=condition_cost)
    return plan.to(data.device, dtype)


def _prepare_conditions(
    noise: Tensor,
    data: Tensor,
    conditions: list[Tensor],
    eligible_fraction: float,
    max_sample_count: int,
    allow_synchronization: bool,
) -> ConditionCost | None:
    if not conditions:
        return None
    features = embed_conditions([to_full_tensor(x) for x in conditions], allow_synchronization)
    return make_condition_cost(noise, data, features, eligible_fraction, max_sample_count)


def sample_pairs(plan: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    """Draws a noise sample for each data sample: `index[j] = i` with probability P_ij / sum_i P_ij.

    Every data sample is used once, and a noise sample may be drawn several times.

    Args:
        plan: A transport plan P, of shape [noise samples, data samples].
        generator: The source of randomness. The default is torch's global generator.

    Returns:
        int64 indices, one for each column, so that `noise[index]` is paired with `data`.

    Raises:
        ValueError: If `plan` is not a finite, non-negative matrix with some mass in every column.

    >>> fm.sample_pairs(torch.tensor([[0.0, 0.5], [0.5, 0.0]]))
    tensor([1, 0])
    """
    validation.check_tensor("plan", plan)
    check_generator(generator)
    if not plan.is_floating_point():
        raise TypeError(f"plan must have a floating-point dtype; got {plan.dtype}")
    if plan.ndim != 2:
        raise ValueError(f"plan must be a matrix; got shape {tuple(plan.shape)}")
    if plan.shape[1] == 0:
        return plan.new_empty(0, dtype=torch.int64)
    cumulative = costs.to_float64(plan.detach().T.contiguous()).cumsum(1)
    total = cumulative[:, -1:]
    if len(plan) == 0 or not (plan.min() >= 0 and ((total > 0) & (total < math.inf)).all()):
        raise ValueError("plan must be finite and non-negative, with some mass in every column")
    device = plan.device if generator is None else generator.device
    uniform = 1 - torch.rand(total.shape, generator=generator, device=device, dtype=torch.float32)
    return torch.searchsorted(cumulative, total * uniform.to(total.device))[:, 0].to(plan.device)


def sinkhorn_pairs(
    noise: Tensor,
    data: Tensor,
    *,
    reg: float,
    conditions: Conditions = None,
    eligible_fraction: float = ELIGIBLE_FRACTION,
    generator: torch.Generator | None = None,
    iterations: int | None = None,
    tolerance: float = 1e-3,
    max_iterations: int = MAX_ITERATIONS,
) -> Tensor:
    """Draws from the distribution of `sample_pairs(sinkhorn_plan(...))`, in memory linear in the batch.

    Args:
        noise: [B, ...], floating point.
        data: The same shape and device as `noise`.
        reg: The entropic regularization, as in `sinkhorn_plan`.
        conditions, eligible_fraction: The conditions of a conditional model, as in `ot_permutation`.
        generator: The source of randomness. The default is torch's global generator.
        iterations: Runs exactly this many iterations, without a convergence check. The call then does not
            synchronize, and can be compiled or captured in a CUDA graph.
        tolerance: Without `iterations`, the largest relative error of a marginal.
        max_iterations: If it is reached before `tolerance`, a RuntimeWarning reports the remaining error.

    Returns:
        [B] int64 indices, so that `noise[index]` is paired with `data`.

    Raises:
        ValueError: If shapes or devices differ, an option is not positive, or a value is not finite. With
            `iterations` on a GPU, a non-finite value gives the out-of-range index B instead.

    >>> fm.sinkhorn_pairs(torch.tensor([0.0, 100.0]), torch.tensor([110.0, 10.0]), reg=0.05)
    tensor([1, 0])
    """
    validation.check_noise_and_data(noise, data)
    _check_options(reg, tolerance, max_iterations)
    check_generator(generator)
    if iterations is not None:
        check_count("iterations", iterations, 1)
    condition_list = validate_conditions(conditions, eligible_fraction, data)
    device_mesh = find_device_mesh(noise, data)
    noise, data = costs.flatten_points(to_full_tensor(noise)), costs.flatten_points(to_full_tensor(data))
    if data.numel() == 0:
        return torch.arange(data.shape[0], device=data.device)

    dtype = torch.promote_types(torch.promote_types(noise.dtype, data.dtype), torch.float32)
    if dtype == torch.float64:  # This raises if Triton is forced, on the route with a stored matrix too.
        backends.select_backend(data.device, unsupported_reason="float64", kernels=("triton",))
    is_readable = iterations is None or can_read_values(noise, data, *condition_list)
    if is_readable:
        validation.check_finite("noise", noise)
        validation.check_finite("data", data)
    is_dense = iterations is None and len(data) <= MAX_DENSE_PAIRS_POINTS
    sample_count = MAX_DENSE_PAIRS_POINTS if is_dense else _MAX_WEIGHT_SAMPLES
    condition_cost = _prepare_conditions(
        noise, data, condition_list, eligible_fraction, sample_count, is_readable
    )
    if is_dense:
        cost = costs.compute_entropic_costs(noise, data, reg)
        plan = compute_entropic_plan(cost, reg, tolerance, max_iterations, condition_cost=condition_cost)
        index = sample_pairs(plan, generator=generator).to(data.device)
    else:
        # An extreme reg would overflow float32, and an unchecked weight of the conditions may exhaust it.
        if not 1e-30 < reg < 1e30 or (condition_list and not is_readable):
            dtype = torch.float64
        is_small = is_readable and data.is_cpu and len(data) <= _MAX_SMALL_PROBLEM_POINTS
        is_small = is_small and iterations is not None and backends.get_forced_backend() != "triton"
        make_problem = SmallProblem if is_small else MatrixFreeProblem
        problem = make_problem(noise, data, dtype, condition_cost)
        if is_readable and not problem.estimate_rounding_error() / reg <= tolerance / 2:
            problem = make_problem(noise, data, torch.float64, condition_cost)
        if iterations is None:
            row_potential = _converge_matrix_free(problem, reg, tolerance, max_iterations)
        else:
            row_potential = solve_fixed_iterations(problem, reg, iterations)
        index = problem.draw_rows(row_potential, reg, generator)
    return index if device_mesh is None else broadcast_from_first_rank(index, device_mesh)


def _converge_matrix_free(
    problem: MatrixFreeProblem, reg: float, tolerance: float, max_iterations: int
) -> Tensor:
    solution = solve_to_tolerance(problem, reg, tolerance, max_iterations)
    warn_if_not_converged(solution.error, tolerance, solution.iteration_count)
    return problem.update_rows(solution.column_potential, reg)
