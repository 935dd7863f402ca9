"""The timestep shift of SD3 and FLUX."""

import torch
from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.operands import to_saveable
from fmkernels.ops.scalars import get_math_module
from fmkernels.paths.base import Coefficient, Path, check_path


def shift_time(t: Tensor | float, shift: Tensor | float, path: Path | None) -> Coefficient:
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
    progress, noise_level = path.compute_progress(to_saveable(t))
    if not isinstance(shift, Tensor):
        scaled_level = noise_level * validation.validate_number("shift", shift, 0, strict=True)
    else:
        if shift.ndim and isinstance(t, Tensor) and shift.shape != t.shape:
            raise ValueError(f"shift must have shape [] or {list(t.shape)}; got {list(shift.shape)}")
        scaled_level = noise_level * torch.where(shift > 0, shift, torch.nan)  # Raising would synchronize.
    shifted = (scaled_level if path.is_reversed else progress) / (progress + scaled_level)
    return torch.where((t >= 0) & (t <= 1), shifted, torch.nan) if isinstance(t, Tensor) else shifted


def flux_shift(tokens: Tensor | int) -> Coefficient:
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
