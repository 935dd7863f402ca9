"""The timestep shift of SD3 and FLUX."""

from typing import overload

import torch
from torch import Tensor

from fmkernels.formula import Expr, Program, coefficient, field, formula, less, program, store
from fmkernels.ops import run, validation
from fmkernels.ops.operands import to_saveable
from fmkernels.ops.scalars import get_math_module, nan_where
from fmkernels.paths.base import Coefficient, Path, check_path


def _compute_shifted_time(t: Coefficient, shift: Coefficient, is_reversed: bool) -> Coefficient:
    """Computes on numbers, tensors or expressions. It gives NaN for invalid values, without synchronizing."""
    progress, noise_level = (1.0 - t, t) if is_reversed else (t, 1.0 - t)
    scaled_level = noise_level * shift
    shifted = (scaled_level if is_reversed else progress) / (progress + scaled_level)
    if isinstance(shifted, Expr):
        return shifted + nan_where(less(t, 0) + less(1, t) + (1 - less(0, shift)))
    if isinstance(shifted, Tensor):
        return torch.where((t >= 0) & (t <= 1) & (shift > 0), shifted, torch.nan)
    return shifted


@formula
def _build_program(is_reversed: bool) -> Program:
    t = field("t")
    return program(store(_compute_shifted_time(t, coefficient("shift"), is_reversed), t), name="shift_time")


@overload
def shift_time(t: float, shift: float, path: Path | None) -> float: ...
@overload
def shift_time(t: Tensor, shift: Tensor | float, path: Path | None) -> Tensor: ...
@overload
def shift_time(t: float, shift: Tensor, path: Path | None) -> Tensor: ...
def shift_time(t: Tensor | float, shift: Tensor | float, path: Path | None) -> Tensor | float:
    """Maps the noise level s to shift s / (1 + (shift - 1) s). Both endpoints are exact fixed points.

    Args:
        t: A float or a tensor of any shape, in [0, 1].
        shift: A positive number, or a tensor of shape [] or t's. Above 1 it moves t toward the noise.
        path: Gives the direction of time: s is 1 - t, or t on a reversed path.

    Returns:
        The shifted times: a float for two numbers, and otherwise a tensor in fp32 or float64. It is NaN where
        a tensor `t` or `shift` is out of range.

    Raises:
        ValueError: If `path` is None, a number is out of range, or the shapes differ.

    >>> fm.shift_time(0.5, 3.0, fm.LinearPath().reversed()), fm.shift_time(0.5, 3.0, fm.LinearPath())
    (0.75, 0.25)
    """
    if path is None:
        raise ValueError("shift needs path=, which determines whether the noise is at t=0 or t=1")
    check_path(path)
    validation.check_time_type("t", t)
    if not isinstance(shift, Tensor):
        shift = validation.validate_number("shift", shift, 0, strict=True)
    elif shift.ndim and isinstance(t, Tensor) and shift.shape != t.shape:
        raise ValueError(f"shift must have shape [] or {list(t.shape)}; got {list(shift.shape)}")
    if isinstance(t, Tensor) and t.ndim and torch.float64 not in (t.dtype, getattr(shift, "dtype", None)):
        return run(_build_program(path.is_reversed), {"t": t, "shift": shift})[0]
    time = to_saveable(t).to(torch.promote_types(t.dtype, torch.float32)) if isinstance(t, Tensor) else t
    return _compute_shifted_time(time, shift, path.is_reversed)


@overload
def flux_shift(tokens: int) -> float: ...
@overload
def flux_shift(tokens: Tensor) -> Tensor: ...
def flux_shift(tokens: Tensor | int) -> Tensor | float:
    """Returns FLUX's shift exp(mu), where mu is linear in the token count: 0.5 at 256 and 1.15 at 4096.

    Args:
        tokens: The number of tokens in an image: an integer, or a tensor such as [B].

    Returns:
        A float, or a tensor of the same shape as `tokens`.

    Raises:
        ValueError: If an integer `tokens` is less than 1.

    >>> round(fm.flux_shift(4096), 4)
    3.1582
    """
    if not isinstance(tokens, Tensor):
        validation.check_count("tokens", tokens, 1)
    return get_math_module(tokens).exp(0.5 + (tokens - 256) * ((1.15 - 0.5) / (4096 - 256)))
