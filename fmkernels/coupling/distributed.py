"""Pairing across the ranks of a process group. An error on any rank is raised on all of them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from fmkernels.coupling import costs, validation
from fmkernels.coupling.batch import PairingBatch
from fmkernels.ops.validation import check_batch_dimension

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

type ProcessGroup = dist.ProcessGroup
"""The alias is evaluated lazily, because a build of torch may lack torch.distributed."""


def find_device_mesh(*tensors: object) -> "DeviceMesh | None":
    """Returns the mesh of the first DTensor, or None if there is none."""
    for tensor in tensors:
        if hasattr(tensor, "device_mesh"):
            return tensor.device_mesh
    return None


def check_process_group(process_group: ProcessGroup | None) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("process_group requires torch.distributed.init_process_group to have been called")
    if not isinstance(process_group, dist.ProcessGroup | None):
        raise TypeError(f"process_group must be a ProcessGroup; got {type(process_group).__name__}")


def gather_objects[T](value: T, process_group: ProcessGroup | None) -> list[T]:
    values = [value] * dist.get_world_size(process_group)
    dist.all_gather_object(values, value, process_group)
    return values


@contextlib.contextmanager
def propagate_errors(process_group: ProcessGroup | None) -> Iterator[None]:
    """This collective raises on every rank if the body raises on any, so that no rank blocks afterward."""
    check_process_group(process_group)
    try:
        yield
    except Exception as error:
        error_type = type(error) if type(error) in (ValueError, TypeError) else RuntimeError
        gather_objects((error_type, str(error)), process_group)
        raise
    failures: list[tuple[type[Exception], str] | None] = gather_objects(None, process_group)
    for rank, failure in enumerate(failures):
        if failure is not None:
            raise failure[0](f"rank {rank} failed: {failure[1]}")


def _gather_batch_sizes(batch_size: int, signature: object, process_group: ProcessGroup | None) -> list[int]:
    """Returns each rank's batch size. `signature` describes the arguments, and must match across ranks."""
    ranks = gather_objects((batch_size, signature), process_group)
    for _, other in ranks:
        if other != signature:
            raise ValueError(f"every rank must pass matching arguments; got {signature} and {other}")
    return [size for size, _ in ranks]


def _describe_samples(tensor: Tensor | None) -> str | None:
    if tensor is None:
        return None
    return f"{tensor.dtype} samples of shape {list(tensor.shape[1:])} on {tensor.device.type}"


def _gather_rows(tensor: Tensor, batch_sizes: list[int], process_group: ProcessGroup | None) -> Tensor:
    padded = tensor.new_zeros(max(batch_sizes), *tensor.shape[1:])
    padded[: len(tensor)] = tensor.detach()
    shards = [torch.empty_like(padded) for _ in batch_sizes]
    dist.all_gather(shards, padded, process_group)
    return torch.cat([shard[:size] for shard, size in zip(shards, batch_sizes)])


def gather_batch(tensor: Tensor, process_group: ProcessGroup | None = None) -> Tensor:
    """Concatenates every rank's batch in rank order. Every rank must call it.

    Args:
        tensor: [B, ...]. B may differ between ranks.
        process_group: A `torch.distributed` process group. None is the default group.

    Returns:
        [sum of B, ...], detached.

    Raises:
        ValueError: On every rank, if the ranks' dtypes or sample shapes differ.

    >>> index = fm.ot_permutation(noise, data, process_group=group)  # doctest: +SKIP
    >>> noise = fm.gather_batch(noise, group)[index]  # doctest: +SKIP
    """
    with propagate_errors(process_group):
        validation.check_tensor("tensor", tensor)
        check_batch_dimension("tensor", tensor)
    batch_sizes = _gather_batch_sizes(len(tensor), {"tensor": _describe_samples(tensor)}, process_group)
    return _gather_rows(tensor, batch_sizes, process_group)


def pair_across_ranks(
    pair: Callable[[PairingBatch], Tensor],
    make_batch: Callable[[], PairingBatch],
    process_group: ProcessGroup,
) -> Tensor:
    """Pairs the global batch on rank 0, and returns this rank's slice of the result.

    One rank solves because ties are broken differently on different instruction sets.
    """
    with propagate_errors(process_group):
        batch = make_batch()
        batch.conditions = [costs.to_float64(condition) for condition in batch.conditions]
    signature = {
        "tensors": [_describe_samples(tensor) for tensor in batch.list_tensors()],
        "manifolds": [f"data{factor.subscript} on {factor.manifold!r}" for factor in batch.factors],
        "chunk": batch.chunk,
        "eligible_fraction": batch.eligible_fraction,
    }
    batch_sizes = _gather_batch_sizes(len(batch.first_data), signature, process_group)
    global_batch = batch.map_tensors(lambda tensor: _gather_rows(tensor, batch_sizes, process_group))
    rank = dist.get_rank(process_group)
    index = batch.first_data.new_empty(sum(batch_sizes), dtype=torch.int64)
    with propagate_errors(process_group):
        if rank == 0:
            index = pair(global_batch)
    dist.broadcast(index, group=process_group, group_src=0)
    return index.split(batch_sizes)[rank]
