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

_BITS_OF_ONE = 0x3F800000  # The bits of a negative float, a NaN or a float above 1 are a larger integer.


def _draw_in_pairs(t: Tensor | float, data: Tensor, generator: torch.Generator | None) -> np.ndarray | None:
    """Returns torch.rand(data.shape) < t in half the time, for valid [B] fp32 times and rows of even length.

    For any other input it returns None. A 64-bit integer costs little more than one float, and its two words
    hold the 24 random bits of two consecutive floats, in swapped order.
    """
    if not isinstance(t, Tensor) or t.dtype is not torch.float32 or t.shape != data.shape[:1]:
        return None
    times, count = t.numpy(force=True), data.numel()
    if not count or count // len(times) % 2 or times.view(np.uint32).max() > _BITS_OF_ONE:
        return None
    words = data.new_empty(count // 2, dtype=torch.int64).random_(generator=generator).numpy().view(np.int32)
    words &= 2**24 - 1
    is_below = words.reshape(len(times), -1) < np.ceil(times * 2**24).astype(np.int32)[:, None]
    return is_below.view(np.uint16).byteswap().view(bool).reshape(data.shape)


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
    is_readable = can_read_values(data, t, noise) and not _torch_compat.is_transform_active()
    if is_readable and path is LINEAR and (is_data := _draw_in_pairs(t, data, generator)) is not None:
        return _select_tokens(noise, data, is_data)
    like = data.new_empty(data.shape, dtype=torch.float32)
    kappa = schedule.compute_kappa(path, schedule.prepare_time("t", t, path, "data", data, like)).value
    kappa = kappa.detach().float() if isinstance(kappa, Tensor) else kappa
    if is_readable:  # On a CPU, bernoulli draws the same numbers in three times the time.
        return _select_tokens(noise, data, (like.uniform_(generator=generator) < kappa).numpy())
    # On a GPU, bernoulli fails a device-side assertion where kappa is NaN.
    return data.where(torch.bernoulli(like.zero_() + kappa, generator=generator).bool(), noise)
