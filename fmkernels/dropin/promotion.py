"""Adapts the ops to the original libraries' semantics: torch's broadcasting and type promotion."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.paths import Path
from fmkernels.training.interpolation import build_path_program


def broadcast_pair(a: Tensor, b: Tensor, names: tuple[str, str]) -> tuple[Tensor, Tensor]:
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


def promote_dtype(a: Tensor, b: Tensor, t: Tensor | float | None = None) -> torch.dtype:
    """Returns the dtype of torch arithmetic on `a`, `b` and `t`, which ignores a number or a 0-dim `t`."""
    dtype = a.dtype if a.dtype is b.dtype else torch.promote_types(a.dtype, b.dtype)
    if isinstance(t, Tensor) and t.dtype is not dtype and t.ndim:
        return torch.promote_types(dtype, t.dtype)
    return dtype


def to_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x.to(dtype)`. That call takes a microsecond even if it has nothing to convert."""
    return x if x.dtype is dtype else x.to(dtype)


def evaluate_path(
    path: Path,
    noise: Tensor | LazyNoise,
    data: Tensor,
    t: Tensor | float,
    z: Tensor | LazyNoise | None,
    x_t_dtype: torch.dtype | None,
    velocity_dtype: torch.dtype | None,
) -> Sequence[Tensor]:
    """Returns x_t and the velocity from one pass, each in its dtype. A dtype of None omits that result."""
    spec, operands = path.lower(noise, data, t, z, None, x_t_dtype is not None, velocity_dtype is not None)
    return run(build_path_program(spec, x_t_dtype, velocity_dtype), operands)
