"""Converts the ops' arguments for plain PyTorch arithmetic."""

from typing import overload

import torch
from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.operands import align_left, to_compute_dtype

__all__ = ["align_coefficient", "align_time", "to_compute_dtype"]


@overload
def align_coefficient(name: str, value: Tensor, like: Tensor) -> Tensor: ...
@overload
def align_coefficient(name: str, value: Tensor | float, like: Tensor) -> Tensor | float: ...
def align_coefficient(name: str, value: Tensor | float, like: Tensor) -> Tensor | float:
    """A number unchanged, or a tensor aligned from the left with `like` and at least as precise."""
    if not isinstance(value, Tensor):
        return value
    validation.check_alignment(name, value.shape, "the input", like.shape)
    return align_left(value, like).to(torch.promote_types(value.dtype, like.dtype))


def align_time(t: Tensor | float, like: Tensor) -> Tensor:
    """`t` as a tensor on like's device, aligned from the left with it and at least as precise."""
    validation.check_time_type("t", t)
    t = t.to(like.device) if isinstance(t, Tensor) else like.new_full((), t)
    return align_coefficient("t", t, like)
