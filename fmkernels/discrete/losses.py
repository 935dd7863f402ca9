"""The losses of a discrete flow: the generalized KL divergence, and the cross entropy of masked diffusion."""

import torch
from torch import Tensor

from fmkernels import _torch_compat
from fmkernels.discrete import schedule
from fmkernels.discrete.head import Head, check_head, compute_head_losses
from fmkernels.discrete.reduction import TokenReduction
from fmkernels.discrete.rows import get_compute_dtype
from fmkernels.discrete.small_batch import compute_row_weights
from fmkernels.discrete.token_losses import compute_token_losses
from fmkernels.discrete.validation import (
    align_coefficient,
    check_logits,
    check_matching,
    check_token_value,
    check_tokens,
    expand_mask,
)
from fmkernels.ops import validation
from fmkernels.ops.operands import to_saveable
from fmkernels.ops.reduction import check_reduction
from fmkernels.paths import LINEAR, Path
from fmkernels.paths.base import is_endpoint


def _validate_arguments(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    path: Path,
    weight: Tensor | float | None,
    mask: Tensor | None,
    reduction: str,
    denominator: Tensor | float | None,
    mask_token: int | None = None,
) -> TokenReduction:
    check_tokens("data", data)
    check_tokens("x_t", x_t)
    check_matching("x_t", x_t, "data", data)
    check_logits("logits", logits, "data", data)
    check_reduction(reduction, denominator)
    path = schedule.validate_mixture_path(path)
    mask = selection = expand_mask("mask", to_saveable(mask), "data", data)
    if mask_token is not None:
        check_token_value("mask_token", mask_token, x_t.dtype)
        selection = x_t == mask_token if mask is None else (x_t == mask_token) & mask
    if weight is not None:
        weight = align_coefficient("weight", weight, "data", data)
    validation.check_time_type("t", t)
    if isinstance(t, Tensor):
        validation.check_alignment("t", t.shape, "data", data.shape)
    elif is_endpoint(t) and not schedule.compute_jump_rate(path, float(t)) < torch.inf:
        raise ValueError(f"the jump rate of {path!r} is infinite at t={t}; use t in (0, 1)")
    return TokenReduction(to_saveable(t), path, weight, selection, mask, reduction, denominator)


def _compute_loss(
    logits: Tensor, head: Head | None, data: Tensor, x_t: Tensor | int, options: TokenReduction
) -> Tensor:
    """`x_t` selects the loss, as in `compute_token_losses`."""
    data, x_t = to_saveable(data), to_saveable(x_t)
    if head is None:
        if row_weights := compute_row_weights(logits, data, x_t, options.selection):
            return options.reduce_row_weights(row_weights)
        # The large kernel is launched first, so that it runs while the host queues the small ones.
        return options.reduce(compute_token_losses(logits, data, x_t, options.selection))
    check_head(head, logits)
    logits = to_saveable(logits)
    if options.reduction in ("mean", "sum") and not _torch_compat.is_transform_active():
        scale = options.compute_scale(data, get_compute_dtype(logits))
        if not scale.requires_grad:
            total = compute_head_losses(logits, head, data, x_t, options.selection, scale)
            return options.divide_total(total, data)
    return options.reduce(compute_head_losses(logits, head, data, x_t, options.selection, None))


def generalized_kl_loss(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    *,
    path: Path = LINEAR,
    head: Head | None = None,
    weight: Tensor | float | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    """Computes the generalized KL divergence between the model's jump rates and those of the mixture path.

    With p = softmax(logits), w = |kappa'| / (1 - kappa) and e = [x_t == data], the loss of a token is
    w (e - p(x_t) - (1 - e) log p(data)). The logits are read once in each pass, and are never modified.

    Args:
        logits: [B, ..., V] logits of the posterior over the data token. Entries may be -inf. With `head`,
            the [B, ..., H] hidden states instead.
        data: [B, ...] integer tokens from 0 to V - 1.
        x_t: [B, ...] tokens from `interpolate`, from 0 to V - 1.
        t: A time in [0, 1], or a tensor of times aligned from the left. w is infinite at the data endpoint.
        path: The path whose alpha is kappa.
        head: The output layer, which then runs only on the tokens that count. An `nn.Linear` is fused with
            the loss, a chunk of rows at a time. Any other module, such as a LoRA layer, is called once.
        weight: A factor on each token's loss, aligned from the left. It does not change the divisor.
        mask: A boolean tensor aligned from the left. Tokens where it is False are not read, so they may hold
            any value, and their gradient is 0.
        reduction: "mean" over the selected tokens, "sum", "sample" for [B] means, or "none".
        denominator: Replaces the divisor of "mean", for gradient accumulation.

    Returns:
        The loss in fp32, or in float64 if `logits` is float64.

    Raises:
        TypeError: If the tokens are not integers, or the logits are not floating-point.
        ValueError: If a shape or device does not match, `head` has another width, or a token or `t` is out of
            range. On a GPU, a value in a tensor that is out of range gives NaN.

    >>> logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    >>> fm.discrete.generalized_kl_loss(logits, torch.tensor([0]), torch.tensor([1]), 0.5)
    tensor(0.7863)
    """
    options = _validate_arguments(logits, data, x_t, t, path, weight, mask, reduction, denominator)
    return _compute_loss(logits, head, data, x_t, options)


def masked_cross_entropy(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    *,
    mask_token: int,
    path: Path = LINEAR,
    head: Head | None = None,
    exclude_mask_token: bool = False,
    weight: Tensor | float | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    denominator: Tensor | float | None = None,
) -> Tensor:
    """Computes the loss of masked diffusion language models, such as LLaDA, Dream and MDLM.

    With p = softmax(logits) and w = |kappa'| / (1 - kappa), the loss of a token is -w log p(data) where
    `x_t` is the mask token, and 0 elsewhere. A mean divides by the number of all tokens that `mask` selects.

    Args:
        logits: [B, ..., V] logits. Only those of masked tokens are read. With `head`, the [B, ..., H] hidden
            states instead.
        data: [B, ...] integer tokens from 0 to V - 1.
        x_t: [B, ...] tokens from `interpolate`.
        t: A time in [0, 1], or a tensor of times aligned from the left.
        mask_token: The token that `interpolate` used as the noise. It needs no column in the logits.
        exclude_mask_token: Whether the softmax leaves out the mask token's column, as MDLM's does.
        path, head, weight, mask, reduction, denominator: As in `generalized_kl_loss`.

    Returns:
        The loss in fp32, or in float64 if `logits` is float64. Without a masked token it is 0.

    Raises:
        TypeError: If the tokens are not integers, or the logits are not floating-point.
        ValueError: If a shape or device does not match, `head` has another width, or a token or `t` is out of
            range. On a GPU, a value in a tensor that is out of range gives NaN.

    >>> logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    >>> fm.discrete.masked_cross_entropy(logits, torch.tensor([0]), torch.tensor([2]), 0.5, mask_token=2)
    tensor(1.3863)
    """
    validation.check_count("mask_token", mask_token, 0)
    options = _validate_arguments(
        logits, data, x_t, t, path, weight, mask, reduction, denominator, mask_token
    )
    return _compute_loss(logits, head, data, mask_token if exclude_mask_token else -1, options)
