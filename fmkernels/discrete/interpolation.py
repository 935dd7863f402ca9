"""Samples x_t from the mixture path of a discrete flow."""

import numpy as np
import torch
from torch import Tensor

from fmkernels import _torch_compat
from fmkernels.discrete import schedule
from fmkernels.discrete.validation import check_matching, check_token_value, check_tokens
from fmkernels.ops import validation
from fmkernels.ops.tracing import can_read_values
from fmkernels.paths import LINEAR, Path
from fmkernels.paths.base import ScheduledPath

_BITS_OF_ONE = 0x3F800000  # The bits of a negative float, a NaN or a float above 1 are a larger integer.


def _compute_threshold(
    t: Tensor | float, path: ScheduledPath, data: Tensor, like: Tensor
) -> np.ndarray | float:
    """Returns kappa on the host. NumPy validates the usual [B] times in a fifth of the time of torch ops."""
    if path is LINEAR and isinstance(t, Tensor) and t.dtype is torch.float32 and t.shape == data.shape[:1]:
        times = t.numpy(force=True)
        if times.view(np.uint32).max(initial=0) <= _BITS_OF_ONE:
            return times.reshape(len(times), *[1] * (data.ndim - 1))
    kappa = schedule.compute_kappa(path, schedule.prepare_time("t", t, path, "data", data, like)).value
    return kappa.float().numpy(force=True) if isinstance(kappa, Tensor) else kappa


def _select_tokens(noise: Tensor | int, data: Tensor, is_data: np.ndarray) -> Tensor:
    """Computes `where` without its unpredictable branches. An overflow wraps around and cancels."""
    source = noise.numpy() if isinstance(noise, Tensor) else int(noise)
    x_t = torch.empty_like(data)
    tokens = np.subtract(data.numpy(), source, out=x_t.numpy())
    tokens *= is_data
    tokens += source
    return x_t


def interpolate(
    noise: Tensor | int,
    data: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Samples x_t: each token is the data's with probability kappa(t), and otherwise the noise's.

    Args:
        noise: Source tokens with the shape of `data`, or one mask token.
        data: [B, ...] integer tokens.
        t: A time in [0, 1], or a tensor of times aligned from the left.
        path: The path whose alpha is kappa.
        generator: The source of randomness, on the device of `data`.

    Returns:
        Tokens with the shape and dtype of `data`.

    Raises:
        TypeError: If the tokens are not integers.
        ValueError: If a shape or device does not match, or `t` is outside [0, 1]. On a GPU, such a tensor `t`
            fails a device-side assertion.

    >>> fm.discrete.interpolate(9, torch.tensor([[1, 2], [3, 4]]), torch.tensor([0.0, 1.0]))
    tensor([[9, 9],
            [3, 4]])
    """
    check_tokens("data", data)
    if isinstance(noise, Tensor):
        noise = noise if noise.ndim else noise.to(data.device).expand(data.shape)
        check_tokens("noise", noise)
        check_matching("noise", noise, "data", data)
        if torch.promote_types(noise.dtype, data.dtype) != data.dtype:
            raise TypeError(f"data's dtype {data.dtype} cannot hold every token of noise's {noise.dtype}")
    else:
        check_token_value("noise", noise, data.dtype)
    validation.check_generator(generator)
    path = schedule.validate_mixture_path(path)
    uniform = data.new_empty(data.shape, dtype=torch.float32)
    if can_read_values(uniform, t, noise) and not _torch_compat.is_transform_active():
        threshold = _compute_threshold(t, path, data, uniform)
        return _select_tokens(noise, data, uniform.uniform_(generator=generator).numpy() < threshold)
    kappa = schedule.compute_kappa(path, schedule.prepare_time("t", t, path, "data", data, uniform)).value
    # On a GPU, bernoulli fails a device-side assertion where kappa is NaN. On a CPU it draws the numbers of
    # uniform_, in three times the time.
    is_data = torch.bernoulli((uniform.zero_() + kappa).detach().float(), generator=generator)
    return data.where(is_data.bool(), noise)
