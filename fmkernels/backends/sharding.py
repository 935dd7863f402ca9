"""DTensor support. A plain tensor that is combined with a DTensor counts as replicated."""

from typing import Any

from torch import Tensor


def is_sharded(value: object) -> bool:
    """Whether `value` is a DTensor. Importing that class takes longer than importing all of fmkernels."""
    return hasattr(value, "device_mesh")


def to_full_tensor(value: Any) -> Any:
    """A DTensor's full value, on every rank. Any other value is returned unchanged."""
    return value.full_tensor() if is_sharded(value) else value


def replicate_like(tensor: Tensor, other: Any) -> Tensor:
    """`tensor`, as a replicated DTensor if `other` is a DTensor."""
    if is_sharded(tensor) or not is_sharded(other):
        return tensor
    return type(other).from_local(tensor, other.device_mesh, run_check=False)


def broadcast_from_first_rank(tensor: Tensor, device_mesh: Any) -> Tensor:
    """The first rank's `tensor`, on each rank of `device_mesh`."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, device_mesh).to_local()
