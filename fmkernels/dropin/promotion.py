"""Adapts the ops to the original libraries' semantics: torch's broadcasting and type promotion."""

from typing import Any

import torch
from torch import Tensor

from fmkernels.ops import run, validation
from fmkernels.paths import Path
from fmkernels.training.interpolation import build_path_program


def broadcast_pair(a: Any, b: Any, names: tuple[str, str]) -> tuple[Tensor, Tensor]:
    """Broadcasts two tensors to one shape. `names` are their names in error messages."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        raise TypeError(
            f"{names[0]} and {names[1]} must be tensors; "
            f"got {validation.describe_type(a)} and {validation.describe_type(b)}"
        )
    if a.shape == b.shape:
        return a, b
    try:
        return torch.broadcast_tensors(a, b)
    except RuntimeError:
        raise ValueError(
            f"{names[0]} has shape {list(a.shape)}, but {names[1]} has {list(b.shape)}"
        ) from None


def promote_dtype(a: Tensor, b: Tensor, t: Any = None) -> torch.dtype:
    """The dtype of torch arithmetic on the three. As in torch, a number or 0-dim `t` does not affect it."""
    dtype = a.dtype if a.dtype is b.dtype else torch.promote_types(a.dtype, b.dtype)
    if isinstance(t, Tensor) and t.dtype is not dtype and t.ndim:
        return torch.promote_types(dtype, t.dtype)
    return dtype


def evaluate_path(
    path: Path,
    noise: Any,
    data: Tensor,
    t: Any,
    z: Any,
    x_t_dtype: torch.dtype | None,
    velocity_dtype: torch.dtype | None,
) -> Any:
    """x_t and the velocity from one pass, each in its dtype. A dtype of None omits that result."""
    spec, operands = path.lower(noise, data, t, z, None, x_t_dtype is not None, velocity_dtype is not None)
    return run(build_path_program(spec, x_t_dtype, velocity_dtype), operands)
