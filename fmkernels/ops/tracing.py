"""Detects tensors whose values Python code and native code must not read."""

import torch

from fmkernels._torch_compat import get_dispatch_mode_count, is_fake, is_functorch_active, is_tracing


def is_symbolic(*tensors: torch.Tensor | None) -> bool:
    """Whether a graph is being recorded or a tensor may have no values, so code cannot branch on them."""
    if torch.compiler.is_compiling() or is_tracing():
        return True
    return any(
        type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or is_fake(tensor)
        for tensor in tensors
        if tensor is not None
    )


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether an operation that reads pointers must run as a registered op, through the dispatcher."""
    return is_symbolic(*tensors) or is_functorch_active() or get_dispatch_mode_count() > 0
