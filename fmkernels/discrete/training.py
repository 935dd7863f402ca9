"""The training ops of a discrete flow: a sample from the mixture path, and the generalized KL loss."""

import torch
from torch import Tensor

from fmkernels.discrete import schedule
from fmkernels.discrete.reduction import reduce_token_losses
from fmkernels.discrete.registered import compute_token_losses
from fmkernels.discrete.validation import (
    align_coefficient,
    check_logits,
    check_matching,
    check_token_value,
    check_tokens,
    expand_mask,
)
from fmkernels.ops import validation
from fmkernels.ops.reduction import check_reduction
from fmkernels.paths import LINEAR, Path
from fmkernels.paths.base import is_endpoint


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
        path: Its alpha is kappa.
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
    zeros = torch.zeros_like(data, dtype=torch.float32, memory_format=torch.contiguous_format)
    with torch.no_grad():
        kappa = schedule.compute_kappa(path, schedule.prepare_time("t", t, path, "data", data, zeros)).value
        return torch.where(torch.bernoulli((zeros + kappa).float(), generator=generator).bool(), data, noise)


def generalized_kl_loss(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    weight: Tensor | float | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    """Computes the generalized KL divergence between the model's jump rates and those of the mixture path.

    With p = softmax(logits), w = |kappa'| / (1 - kappa) and e = [x_t == data], the loss of a token is
    w (e - p(x_t) - (1 - e) log p(data)). The logits are read once in each pass, and are never modified.

    Args:
        logits: [B, ..., V] logits of the posterior over the data token. Entries may be -inf.
        data: [B, ...] integer tokens from 0 to V - 1.
        x_t: [B, ...] tokens from `interpolate`, from 0 to V - 1.
        t: A time in [0, 1], or a tensor of times aligned from the left. w is infinite at the data endpoint.
        path: Its alpha is kappa.
        weight: A factor on each token's loss, aligned from the left. It does not change the divisor.
        mask: A boolean tensor aligned from the left. Tokens where it is False are not read, so they may hold
            any value, and their gradient is 0.
        reduction: "mean" over the selected tokens, "sum", "sample" for [B] means, or "none".
        denominator: Replaces the divisor of "mean", for gradient accumulation.

    Returns:
        The loss in fp32, or in float64 if `logits` is float64.

    Raises:
        TypeError: If the tokens are not integers, or the logits are not floating-point.
        ValueError: If a shape or device does not match, or a token or `t` is out of range. On a GPU, a value
            in a tensor that is out of range gives NaN.

    >>> logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    >>> fm.discrete.generalized_kl_loss(logits, torch.tensor([0]), torch.tensor([1]), 0.5)
    tensor(0.7863)
    """
    check_tokens("data", data)
    check_tokens("x_t", x_t)
    check_matching("x_t", x_t, "data", data)
    check_logits("logits", logits, "data", data)
    check_reduction(reduction, denominator)
    path = schedule.validate_mixture_path(path)
    mask = expand_mask("mask", mask, "data", data)
    if weight is not None:
        weight = align_coefficient("weight", weight, "data", data)
    validation.check_time_type("t", t)
    if is_endpoint(t) and not schedule.compute_jump_rate(path, float(t)) < torch.inf:
        raise ValueError(f"the jump rate of {path!r} is infinite at t={t}; use t in (0, 1)")

    # The large kernel is launched first, so that it runs while the host queues the small ones.
    losses = compute_token_losses(logits, data, x_t, mask)
    return reduce_token_losses(losses, t, path, weight, mask, reduction, denominator)
