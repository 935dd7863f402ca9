"""Shape and autograd helpers."""

import torch
from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.operands import align_left


def unsqueeze_to_match(source: Tensor, target: Tensor, how: str = "suffix") -> Tensor:
    """Appends dimensions of size 1 to `source`, or prepends them for "prefix", up to `target.ndim`."""
    validation.check_option("how", how, ("suffix", "prefix"))
    new_dims = (None,) * (target.ndim - source.ndim)
    return source[(..., *new_dims)] if how == "suffix" else source[new_dims]


def expand_tensor_like(input_tensor: Tensor, expand_to: Tensor) -> Tensor:
    """Returns a copy of `input_tensor`, [B], expanded to the shape of `expand_to`, [B, ...]."""
    if input_tensor.ndim != 1 or input_tensor.shape != expand_to.shape[:1]:
        raise ValueError(
            f"input_tensor must have one value for each sample of expand_to {list(expand_to.shape)}; "
            f"got shape {list(input_tensor.shape)}"
        )
    return align_left(input_tensor.clone(), expand_to).expand_as(expand_to)


def gradient(
    output: Tensor, x: Tensor, grad_outputs: Tensor | None = None, create_graph: bool = False
) -> Tensor:
    """Returns the vector-Jacobian product of `output` in `x`. `grad_outputs` defaults to ones."""
    grad_outputs = torch.ones_like(output) if grad_outputs is None else grad_outputs
    return torch.autograd.grad(output, x, grad_outputs, create_graph=create_graph)[0]
