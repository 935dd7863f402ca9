"""Exact minibatch optimal transport, and the linear assignment problem that it reduces to."""

from typing import Any

import torch
from torch import Tensor

from fmkernels.backends import should_use_native_library
from fmkernels.backends.cpu import assign as native_solver
from fmkernels.backends.sharding import broadcast_from_first_rank, to_full_tensor
from fmkernels.coupling import blocks, numpy_solver, validation
from fmkernels.coupling.distributed import find_device_mesh, pair_across_ranks
from fmkernels.coupling.matrices import solve_assignments
from fmkernels.ops.library import register_op
from fmkernels.ops.tracing import needs_dispatcher

# Up to this dimension, GPU points are copied to the host, because they are far smaller than their costs.
_MAX_HOST_COPY_DIMENSION = 64


def ot_permutation(
    noise: Tensor,
    data: Tensor,
    *,
    groups: Tensor | None = None,
    chunk: int | None = None,
    process_group: Any = None,
) -> Tensor:
    """Finds the permutation `index` that minimizes sum_i |noise[index[i]] - data[i]|^2.

    Data keeps its order, so its labels still match. On a GPU this synchronizes.

    Args:
        noise: [B, ...], floating point.
        data: The same shape and device as `noise`.
        groups: [B] integer labels. Only samples with equal labels are paired.
        chunk: Pairs within blocks of this many consecutive samples (of each group), in time and memory
            linear in B.
        process_group: Pairs the batches of all ranks together. Every rank must call the function, and
            `index` then refers to `gather_batch(noise, process_group)`.

    Returns:
        [B] int64 indices into `noise`, on the inputs' device.

    Raises:
        ValueError: If shapes or devices differ, a value is not finite, or a block exceeds 16,384 points.
        TypeError: If the points are not floating point, or `groups` is not an integer tensor.

    >>> noise, data = torch.tensor([0.0, 10.0, 20.0]), torch.tensor([21.0, 1.0, 11.0])
    >>> fm.ot_permutation(noise, data)
    tensor([2, 0, 1])
    """
    if process_group is not None:
        return pair_across_ranks(ot_permutation, noise, data, groups, chunk, process_group)
    validation.check_pairing_arguments(noise, data, groups, chunk)
    if (device_mesh := find_device_mesh(noise, data, groups)) is not None:
        noise, data, groups = to_full_tensor(noise), to_full_tensor(data), to_full_tensor(groups)
        index = ot_permutation(noise, data, groups=groups, chunk=chunk)
        return broadcast_from_first_rank(index, device_mesh)  # Ranks may break ties differently.
    if needs_dispatcher(noise, data, groups):
        return _ot_permutation_op(noise.detach(), data.detach(), groups, chunk)
    return _compute_ot_permutation(noise, data, groups, chunk)


def assign(cost: Tensor) -> Tensor:
    """Finds the permutation `columns` that minimizes sum_i cost[i, columns[i]].

    Integer costs are solved exactly over their whole range. On a GPU this synchronizes.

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


def _solve_blocks(noise: Tensor, data: Tensor, offsets: list[int]) -> Tensor:
    if not should_use_native_library():
        return blocks.pair_by_matmul(numpy_solver.assign, noise, data, offsets)
    if not (data.is_cpu or data.is_mps) and data.shape[1] > _MAX_HOST_COPY_DIMENSION:
        return blocks.pair_by_matmul(native_solver.assign, noise, data, offsets)
    dtype = torch.float64 if torch.float64 in (noise.dtype, data.dtype) else torch.float32
    return native_solver.pair_blocks(noise.to("cpu", dtype), data.to("cpu", dtype), offsets)


def _compute_ot_permutation(noise: Tensor, data: Tensor, groups: Tensor | None, chunk: int | None) -> Tensor:
    return blocks.pair_within_blocks(_solve_blocks, noise, data, groups, chunk)


def _compute_assignment(cost: Tensor) -> Tensor:
    return solve_assignments(
        native_solver.assign if should_use_native_library() else numpy_solver.assign, cost
    )


_ot_permutation_op = register_op(
    "ot_permutation(Tensor noise, Tensor data, Tensor? groups, SymInt? chunk) -> Tensor",
    _compute_ot_permutation,
    fake=lambda noise, data, *_: data.new_empty(data.shape[0], dtype=torch.int64),
    tags=[torch.Tag.cudagraph_unsafe],
)
_assign_op = register_op(
    "assign(Tensor cost) -> Tensor",
    _compute_assignment,
    fake=lambda cost: cost.new_empty(cost.shape[:-1], dtype=torch.int64),
    tags=[torch.Tag.cudagraph_unsafe],
)
