"""Detects in-place writes to tensors by their version counters."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, is_inference_mode_enabled
from torch.compiler import is_compiling

from fmkernels._torch_compat import get_version, is_transform_active


def is_traced() -> bool:
    """Whether torch.compile or a transform is active. Version counters and buffer reuse then do not work."""
    return is_compiling() or is_transform_active()


def call_outside_inference_mode[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Calls `function` so that its results have version counters, which inference tensors lack."""
    if is_compiling() or not is_inference_mode_enabled():
        return function(*arguments)
    with torch.inference_mode(False):
        torch.set_grad_enabled(False)  # The context manager restores it.
        return function(*arguments)


def copy_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a copy of `tensor` in `dtype` that has a version counter."""
    return call_outside_inference_mode(lambda: tensor.to(dtype, copy=True))


def check_versions(
    names: Sequence[str], tensors: Sequence[Tensor], versions: Sequence[int], explanation: str
) -> None:
    """Raises a ValueError that names the first of `tensors` whose version differs from that in `versions`."""
    for name, tensor, version in zip(names, tensors, versions):
        if get_version(tensor) != version:
            raise ValueError(f"{name} was modified in place {explanation}")
