"""Samples x_t from the mixture path of a discrete flow."""

import torch
from torch import Tensor

from fmkernels.discrete import schedule
from fmkernels.discrete.validation import check_matching, check_token_value, check_tokens
from fmkernels.ops import validation
from fmkernels.ops.tracing import can_read_values
from fmkernels.paths import LINEAR, LinearPath, Path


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
    like = data.new_empty(data.shape, dtype=torch.float32)
    time = schedule.prepare_time("t", t, path, "data", data, like)
    kappa = (
        time
        if type(path) is LinearPath and not path.is_reversed
        else schedule.compute_kappa(path, time).value
    )
    kappa = kappa.detach().float() if isinstance(kappa, Tensor) else kappa
    if not can_read_values(data, kappa):
        # On a GPU, bernoulli fails a device-side assertion where kappa is NaN.
        return data.where(torch.bernoulli(like.zero_() + kappa, generator=generator).bool(), noise)
    # This draws the numbers of bernoulli in a third of its time, and avoids the branches of `where`.
    is_data = like.uniform_(generator=generator).lt_(kappa).to(data.dtype)
    return is_data.mul_(data - noise).add_(noise)
