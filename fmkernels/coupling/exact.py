"""Exact minibatch optimal transport, and the linear assignment problem that it reduces to."""

import functools

import torch
from torch import Tensor

from fmkernels import manifolds
from fmkernels.backends.sharding import broadcast_from_first_rank, to_full_tensor
from fmkernels.coupling import solvers, validation
from fmkernels.coupling.batch import Factor, Manifolds, PairingBatch, make_pairing_batch
from fmkernels.coupling.blocks import pair_within_blocks
from fmkernels.coupling.conditions import ELIGIBLE_FRACTION, Conditions
from fmkernels.coupling.distributed import ProcessGroup, find_device_mesh, pair_across_ranks
from fmkernels.coupling.matrices import solve_assignments
from fmkernels.model.structure import State
from fmkernels.ops.library import register_op
from fmkernels.ops.tracing import needs_dispatcher

# A registered op takes a manifold as its class name and the value of this attribute.
_MANIFOLD_PARAMETERS = {
    "Euclidean": None,
    "Sphere": None,
    "SO3": None,
    "FlatTorus": "period",
    "PoincareBall": "curvature",
}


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
    """Finds the permutation `index` that minimizes sum_i |noise[index[i]] - data[i]|^2.

    Data keeps its order. A conditional model needs `groups` or `conditions`, or its samples are biased. On a
    GPU this function synchronizes.

    Args:
        noise: [B, ...], floating point, or a tuple or dict of such tensors, whose costs are summed.
        data: The same structure, shapes and device as `noise`.
        groups: [B] integer labels. Only samples with equal labels are paired.
        conditions: [B, ...] conditions of the data, of any scale, or a tuple of such tensors. Their squared
            distance is added to the cost, so that only samples with similar conditions are paired.
        eligible_fraction: Sets the weight of the conditions, so that this fraction of all pairs costs no more
            than the data's own noise does. A larger value pairs more freely, with more bias.
        manifold: A manifold from `fm.manifolds`, or a tuple or dict of them with data's structure. The cost
            is then the sum of the squared geodesic distances.
        mask: Selects the elements of `data` that enter the cost, as in `flow_matching_loss`. With several
            tensors of data, it is one mask for all, or a container with data's structure.
        chunk: Pairs within blocks of this many consecutive samples (of each group), in time and memory
            linear in B.
        process_group: Pairs the batches of all ranks together. Every rank must call the function, and
            `index` then refers to `gather_batch(noise, process_group)`.

    Returns:
        [B] int64 indices into `noise`, on the inputs' device.

    Raises:
        ValueError: If shapes or devices differ, a value is not finite, a point is off its manifold, or a
            block exceeds 16,384 points.
        TypeError: If the points are not floating point, or `groups` is not an integer tensor.

    >>> noise, data = torch.tensor([0.0, 10.0, 20.0]), torch.tensor([21.0, 1.0, 11.0])
    >>> fm.ot_permutation(noise, data)
    tensor([2, 0, 1])
    """
    arguments = noise, data, groups, conditions, eligible_fraction, manifold, mask, chunk
    if process_group is not None:
        return pair_across_ranks(
            _pair_batch, functools.partial(make_pairing_batch, *arguments), process_group
        )
    return _pair_batch(make_pairing_batch(*arguments))


def assign(cost: Tensor) -> Tensor:
    """Finds the permutation `columns` that minimizes sum_i cost[i, columns[i]].

    Integer costs are solved exactly over their whole range. On a GPU this function synchronizes.

    Args:
        cost: [..., n, n], real.

    Returns:
        [..., n] int64 column indices, on the device of `cost`.

    Raises:
        ValueError: If `cost` is not square or not finite, or n exceeds 16,384.
        TypeError: If `cost` is not a real tensor.

    >>> fm.assign(torch.tensor([[4.0, 1.0, 3.0], [2.0, 0.0, 5.0], [3.0, 2.0, 2.0]]))
    tensor([1, 0, 2])
    """
    validation.check_cost(cost)
    if (device_mesh := find_device_mesh(cost)) is not None:
        return broadcast_from_first_rank(assign(to_full_tensor(cost)), device_mesh)
    return _assign_op(cost.detach()) if needs_dispatcher(cost) else _compute_assignment(cost)


def _pair_batch(batch: PairingBatch) -> Tensor:
    tensors = batch.list_tensors()
    if (device_mesh := find_device_mesh(*tensors)) is not None:
        index = _pair_batch(batch.map_tensors(to_full_tensor))
        return broadcast_from_first_rank(index, device_mesh)  # Ranks may break ties differently.
    if needs_dispatcher(*tensors):
        return _call_registered_op(batch.map_tensors(lambda tensor: tensor.detach()))
    return pair_within_blocks(solvers.solve_blocks, batch)


def _call_registered_op(batch: PairingBatch) -> Tensor:
    factors = batch.factors
    if len(factors) == 1 and factors[0].is_point_cloud and not batch.conditions:
        return _pair_points_op(factors[0].noise, factors[0].data, batch.groups, batch.chunk)
    names, parameters = [], []
    for factor in factors:
        name = type(factor.manifold).__name__
        if name not in _MANIFOLD_PARAMETERS or type(factor.manifold) is not getattr(manifolds, name):
            raise TypeError(f"ot_permutation can be traced only on those of fm.manifolds; got a {name}")
        attribute = _MANIFOLD_PARAMETERS[name]
        names.append(name)
        parameters.append(0.0 if attribute is None else getattr(factor.manifold, attribute))
    return _pair_factors_op(
        [factor.noise for factor in factors],
        [factor.data for factor in factors],
        [factor.mask for factor in factors],
        " ".join(names),
        parameters,
        batch.conditions,
        batch.groups,
        batch.chunk,
        batch.eligible_fraction,
    )


def _pair_factors(
    noises: list[Tensor],
    datas: list[Tensor],
    masks: list[Tensor | None],
    manifold_names: str,
    manifold_parameters: list[float],
    conditions: list[Tensor],
    groups: Tensor | None,
    chunk: int | None,
    eligible_fraction: float,
) -> Tensor:
    factors = []
    for name, parameter, noise, data, mask in zip(
        manifold_names.split(), manifold_parameters, noises, datas, masks
    ):
        manifold = getattr(manifolds, name)(*[parameter] if _MANIFOLD_PARAMETERS[name] else [])
        factors.append(Factor("", manifold, noise, data, mask))
    batch = PairingBatch(factors, conditions, groups, chunk, eligible_fraction)
    return pair_within_blocks(solvers.solve_blocks, batch)


def _pair_points(noise: Tensor, data: Tensor, groups: Tensor | None, chunk: int | None) -> Tensor:
    batch = make_pairing_batch(noise, data, groups, None, ELIGIBLE_FRACTION, None, None, chunk)
    return pair_within_blocks(solvers.solve_blocks, batch)


def _compute_assignment(cost: Tensor) -> Tensor:
    return solve_assignments(solvers.select_assignment_solver(), cost)


_TAGS = (torch.Tag.cudagraph_unsafe,)
_pair_points_op = register_op(
    "ot_permutation(Tensor noise, Tensor data, Tensor? groups, SymInt? chunk) -> Tensor",
    _pair_points,
    fake=lambda noise, data, *_: data.new_empty(data.shape[0], dtype=torch.int64),
    tags=_TAGS,
)
_pair_factors_op = register_op(
    "ot_permutation_of_factors(Tensor[] noises, Tensor[] datas, Tensor?[] masks, str manifold_names, "
    "float[] manifold_parameters, Tensor[] conditions, Tensor? groups, SymInt? chunk, "
    "float eligible_fraction) -> Tensor",
    _pair_factors,
    fake=lambda noises, datas, *_: datas[0].new_empty(datas[0].shape[0], dtype=torch.int64),
    tags=_TAGS,
)
_assign_op = register_op(
    "assign(Tensor cost) -> Tensor",
    _compute_assignment,
    fake=lambda cost: cost.new_empty(cost.shape[:-1], dtype=torch.int64),
    tags=_TAGS,
)
