"""Keeps the times that a loss mask excludes away from the singularities of a path.

Autograd multiplies an excluded element's zero gradient by the path's derivative, which may be infinite at an
endpoint. The resulting NaN would reach `t` and every parameter of a learned path.
"""

import torch
from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.operands import align_left, to_saveable


def to_mask_tensor(mask: Tensor | bool, like: Tensor) -> Tensor:
    """Returns `mask` as a boolean tensor on `like`'s device, with `like`'s number of dimensions."""
    if not (mask.dtype is torch.bool if isinstance(mask, Tensor) else isinstance(mask, bool)):
        raise TypeError(
            f"mask must be boolean; got {validation.describe_type(mask)}. Pass a soft mask as weight."
        )
    if not isinstance(mask, Tensor):
        mask = torch.full((), mask, device=like.device)
    validation.check_alignment("mask", mask.shape, "data", like.shape)
    if mask.ndim and mask.device != like.device:
        raise ValueError(f"mask is on device {mask.device}, but data is on {like.device}")
    return align_left(to_saveable(mask).to(like.device), like)


def replace_masked_times(t: Tensor, mask: Tensor | bool, like: Tensor, replacement: Tensor | float) -> Tensor:
    """Returns `t`, with `replacement` for each time that applies to no selected element of `like`."""
    validation.check_alignment("t", t.shape, "data", like.shape)
    is_selected = to_mask_tensor(mask, like)
    for dim, size in enumerate(align_left(t, like).shape):
        if size == 1 and is_selected.shape[dim] != 1:
            is_selected = is_selected.any(dim, keepdim=True)
    return torch.where(is_selected.reshape(is_selected.shape[: t.ndim]), t, replacement)
