"""The couplings from dense float64 cost matrices and SciPy's solver."""

import functools
import itertools
import math

import torch
from torch import Tensor

from fmkernels.backends import use_backend
from fmkernels.coupling import solvers, validation
from fmkernels.coupling.batch import Factor, Manifolds, PairingBatch, make_pairing_batch
from fmkernels.coupling.blocks import pair_within_blocks
from fmkernels.coupling.conditions import ELIGIBLE_FRACTION, Conditions, embed_conditions, validate_conditions
from fmkernels.coupling.distributed import ProcessGroup, pair_across_ranks
from fmkernels.coupling.matrices import assign_with_scipy, solve_assignments
from fmkernels.model.structure import State


def assign(cost: Tensor) -> Tensor:
    """`fmkernels.assign` by SciPy."""
    validation.check_cost(cost)
    return solve_assignments(assign_with_scipy, cost)


def ot_permutation(
    noise: State,
    data: State,
    *,
    groups: Tensor | None = None,
    conditions: Conditions = None,
    eligible_fraction: float = ELIGIBLE_FRACTION,
    manifold: Manifolds = None,
    mask: State = None,
    chunk: int | None = None,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """`fmkernels.ot_permutation` by plain PyTorch and SciPy."""
    arguments = noise, data, groups, conditions, eligible_fraction, manifold, mask, chunk
    pair = functools.partial(pair_within_blocks, _solve_blocks)
    if process_group is not None:
        return pair_across_ranks(pair, functools.partial(make_pairing_batch, *arguments), process_group)
    return pair(make_pairing_batch(*arguments))


def _solve_blocks(batch: PairingBatch, offsets: list[int]) -> Tensor:
    if not batch.conditions and all(factor.is_point_cloud for factor in batch.factors):
        return solvers.pair_by_matmul(assign_with_scipy, *solvers.join_factors(batch), offsets)
    indices = []
    for start, end in itertools.pairwise(offsets):
        cost = torch.stack([_compute_geodesic_costs(x, slice(start, end)) for x in batch.factors]).sum(0)
        for features in batch.conditions:
            cost += _compute_condition_costs(cost, features[start:end].cpu(), batch.eligible_fraction)
        indices.append(start + assign(cost))
    return torch.cat(indices)


def _compute_geodesic_costs(factor: Factor, rows: slice) -> Tensor:
    noise, data = (points[rows].detach().cpu().double() for points in (factor.noise, factor.data))
    noise, data = torch.broadcast_tensors(noise[None], data[:, None])
    if factor.mask is not None:
        mask = factor.mask[rows, None].cpu()
        mask, placeholder = mask[(..., *[None] * (data.ndim - mask.ndim))], factor.manifold.make_point(data)
        noise, data = noise.where(mask, placeholder), data.where(mask, placeholder)
    with use_backend("reference"):
        return factor.manifold.distance(noise, data).square()[..., None].flatten(2).sum(2)


def _compute_condition_costs(cost: Tensor, features: Tensor, eligible_fraction: float) -> Tensor:
    """Returns the weighted distances of the conditions, for a `cost` with the data as rows."""
    distances = (features[:, None] - features).square().sum(2)
    ratios = ((cost.diagonal()[:, None] - cost) / distances).where(distances > 0, 0)
    rank = max(math.ceil(eligible_fraction * (len(cost) * (len(cost) - 1))), 1)
    return ratios.flatten().sort().values[-rank].clamp(min=0) * distances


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
    max_iterations: int = 10_000,
) -> Tensor:
    """`fmkernels.sinkhorn_pairs` by the textbook log-domain iteration on a dense float64 matrix."""
    noise, data = (points.detach().double()[..., None].flatten(1) for points in (noise, data))
    cost = (data[:, None] - noise).square().sum(2)
    if condition_list := validate_conditions(conditions, eligible_fraction, data):
        features = embed_conditions(condition_list)
        is_equal = (features[:, None] == features).all(2)
        is_in_class = is_equal.sum(1) > 1 + eligible_fraction * len(data)
        if len(rows := (~is_in_class).nonzero()):
            cost[rows, rows.T] += _compute_condition_costs(
                cost[rows, rows.T], features[rows[:, 0]], eligible_fraction
            )
        cost[~is_equal & (is_in_class | is_in_class[:, None])] = math.inf
    log_plan = -cost.T / reg
    for _ in range(iterations or max_iterations):
        log_plan = log_plan.log_softmax(1).log_softmax(0)
        if iterations is None and (log_plan.logsumexp(1).expm1().abs() <= tolerance).all():
            break
    return torch.multinomial(log_plan.exp().T, 1, generator=generator)[:, 0]
