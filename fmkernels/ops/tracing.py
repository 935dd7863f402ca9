"""Decides whether the host may read a tensor's values, and whether a kernel may read its pointer."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fmkernels._torch_compat import (
    PLAIN_TENSOR_TYPES,
    get_dispatch_mode_count,
    has_storage,
    is_cpp_fake,
    is_functional,
    is_functorch_active,
    is_functorch_wrapper,
    is_tracing,
    is_zero_tensor,
    unwrap_functorch,
)
from fmkernels.ops.lazy import LazyNoise


def has_memory(value: object) -> bool:
    """Whether `value` is a plain tensor with storage of its own: not wrapped, subclassed, meta or fake."""
    return (
        type(value) in PLAIN_TENSOR_TYPES
        and isinstance(value, Tensor)
        and has_storage(value)
        and not (value.is_meta or is_cpp_fake(value) or is_functional(value) or is_functorch_wrapper(value))
    )


def is_addressable(value: object) -> bool:
    """Whether a kernel can read `value`, or its seed, from a pointer. This is true of any non-tensor."""
    value = value.seed if isinstance(value, LazyNoise) else value
    if not isinstance(value, Tensor):
        return True
    return has_memory(value) and not (value.is_neg() or is_zero_tensor(value))


def _is_recording() -> bool:
    """Whether a compiler, a tracer or a dispatch mode must see each op."""
    return is_compiling() or get_dispatch_mode_count() > 0 or is_tracing()


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a kernel that reads the pointers of `tensors` must be called as a registered op."""
    if _is_recording() or is_functorch_active():
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator would double the host time)
        if tensor is not None and not has_memory(tensor):
            return True
    return False


def can_read_values(*values: object, allow_synchronization: bool = False) -> bool:
    """Whether Python code can branch on `values` without breaking a trace or a CUDA graph capture.

    A value that is not a tensor is always readable. A tensor must be on the CPU, unless
    `allow_synchronization` is set.
    """
    if _is_recording():
        return False
    for value in values:
        if isinstance(value, Tensor):
            if not ((value.is_cpu or allow_synchronization) and has_memory(value)):
                return False
            if value.is_cuda and torch.cuda.is_current_stream_capturing():
                return False
    return True


def get_readable_values(tensor: Tensor) -> Tensor | None:
    """Returns the tensor inside all torch.func wrappers if `can_read_values` holds for it, or else None."""
    if not tensor.is_cpu or is_compiling():
        return None
    unwrapped = unwrap_functorch(tensor)
    return unwrapped if can_read_values(unwrapped) else None
