"""The token losses in torch ops, on a few rows of the logits at a time so that temporaries stay small.

`compute_losses` and `compute_logits_gradient` have the signatures of those in
`backends.triton.categorical_loss`. The statistics of a row are its maximum, and the sum of
exp(logit - maximum) over all columns but the data token's, which keeps a small 1 - p(data) accurate.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels.discrete.rows import (
    LOG2_E,
    Rows,
    find_rows,
    get_chunk_row_count,
    get_compute_dtype,
    split_rows,
    take_rows,
)
from fmkernels.ops.tracing import can_read_values


def _exponentiate(logits: Tensor, maximum: Tensor, out: Tensor) -> Tensor:
    """Returns exp(logits - maximum)."""
    if logits.dtype != maximum.dtype:  # On a CPU, an op on mixed dtypes allocates a converted copy.
        logits = out.copy_(logits)
    return torch.sub(logits, maximum, out=out).mul_(LOG2_E).exp2_()


def _compute_chunk_losses(
    logits: Tensor, data: Tensor, x_t: Tensor, is_cross_entropy: bool, scratch: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the losses and both statistics of [n, V] logits. The tokens and the results are [n, 1]."""
    if is_cross_entropy or logits.dtype != scratch.dtype:
        logits = scratch.copy_(logits)
    data_logit = logits.gather(1, data)
    if is_cross_entropy:
        logits.scatter_(1, x_t, -math.inf).scatter_(1, data, data_logit)
    maximum = logits.amax(1, keepdim=True)
    weights = _exponentiate(logits, maximum, scratch)
    data_weight = weights.gather(1, data)
    other_sum = weights.scatter_(1, data, 0).sum(1, keepdim=True)
    # The largest weight is exactly 1, so the argument of log1p does not cancel.
    losses = (data_weight - 1).add_(other_sum).log1p_().sub_(data_logit.sub_(maximum))
    if not is_cross_entropy:
        total = data_weight.add_(other_sum)
        losses = (other_sum / total).where(
            data == x_t, losses.addcdiv_(weights.gather(1, x_t), total, value=-1)
        )
    return losses, maximum, other_sum


def _compute_chunk_gradient(
    logits: Tensor, columns: Sequence[Tensor], is_cross_entropy: bool, out: Tensor
) -> None:
    """Writes the gradient of [n, V] logits to `out`, which may be `logits`. Each of `columns` is [n, 1]."""
    data, x_t, maximum, other_sum, grad_output = columns
    weights = _exponentiate(logits, maximum, out)
    data_weight = weights.gather(1, data)
    total = data_weight + other_sum
    scale = grad_output / total
    if is_cross_entropy:
        weights.mul_(scale).scatter_(1, x_t, 0)
        weights.scatter_(1, data, scale.mul_(other_sum).neg_())
        return
    # With the data's weight zeroed, `x_t_weight` is 0 where x_t is the data token.
    x_t_weight = weights.scatter_(1, data, 0).gather(1, x_t)
    x_t_term = x_t_weight * scale
    scale.mul_(data_weight.where(data == x_t, total + x_t_weight).div_(total))
    weights.mul_(scale).scatter_(1, x_t, x_t_weight.div_(total).mul_(x_t_term))
    # A row's gradient sums to 0, which gives the data column from the others without cancellation.
    weights.scatter_(1, data, x_t_term.addcmul_(scale, other_sum, value=-1))


def _plan_chunks(logits: Tensor, mask: Tensor | None) -> tuple[Sequence[Rows], int]:
    """Returns the rows of each chunk, and the largest row count. On a CPU it skips the masked rows."""
    row_count, max_row_count = logits.numel() // logits.shape[-1], get_chunk_row_count(logits)
    rows = find_rows(mask) if mask is not None and can_read_values(mask) else row_count
    return split_rows(rows, max_row_count), min(row_count, max_row_count)


def _clamp_tokens(logits: Tensor, data: Tensor, x_t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns both tokens clamped to the vocabulary, and a factor: NaN where either changed, or else 1."""
    clamped_data, clamped_x_t = (tokens.clamp(0, logits.shape[-1] - 1) for tokens in (data, x_t))
    is_valid = ((clamped_data == data) & (clamped_x_t == x_t)).to(get_compute_dtype(logits))
    return clamped_data, clamped_x_t, is_valid / is_valid


def compute_losses(
    logits: Tensor, data: Tensor, x_t: Tensor, mask: Tensor | None, is_cross_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Returns the [...] losses and the statistics. The op has checked the tokens that the host can read."""
    factor = None
    if not can_read_values(data):
        data, x_t, factor = _clamp_tokens(logits, data, x_t)
    (chunks, max_row_count), shape = _plan_chunks(logits, mask), data.shape
    scratch = logits.new_empty((max_row_count, logits.shape[-1]), dtype=get_compute_dtype(logits))
    data, x_t = data.view(-1, 1), x_t.view(-1, 1)
    if mask is None and len(chunks) == 1:  # A small batch spends most of its time in the calls below.
        matrix = logits.flatten(0, -2)
        losses, *columns = _compute_chunk_losses(matrix, data, x_t, is_cross_entropy, scratch)
        statistics = torch.stack(columns)
    else:
        losses, statistics = scratch.new_zeros(data.shape), scratch.new_zeros((2, *data.shape))
        for rows in chunks:
            chunk = take_rows(logits, rows)
            losses[rows], statistics[0, rows], statistics[1, rows] = _compute_chunk_losses(
                chunk, data[rows], x_t[rows], is_cross_entropy, scratch[: len(chunk)]
            )
    losses = losses.view(shape)
    if factor is not None:
        losses = losses * factor if mask is None else (losses * factor).where(mask, 0)
    # The op declares the shape [..., 2]. The memory holds all maxima and then all sums, which is faster.
    return losses, statistics.view(*shape, 2)


def compute_logits_gradient(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    mask: Tensor | None,
    is_cross_entropy: bool,
    statistics: Tensor,
    grad_output: Tensor,
    layout: Literal["contiguous", "padded", "in_place"],
) -> Tensor:
    """Returns the gradient to `logits`. It is contiguous, or for "in_place" it overwrites the matrix."""
    is_checked = can_read_values(data)
    if not is_checked:
        data, x_t, factor = _clamp_tokens(logits, data, x_t)
        grad_output = grad_output * factor
    gradient = logits if layout == "in_place" else logits.new_empty(logits.shape)
    (chunks, max_row_count), matrix = _plan_chunks(logits, mask), gradient.flatten(0, -2)
    columns = data.view(-1, 1), x_t.view(-1, 1), *statistics.view(2, -1, 1), grad_output.view(-1, 1)
    if mask is None and len(chunks) == 1 and logits.dtype == statistics.dtype:
        _compute_chunk_gradient(logits.flatten(0, -2), columns, is_cross_entropy, matrix)
        return gradient
    scratch = statistics.new_empty((max_row_count, logits.shape[-1]))
    for rows in chunks:
        chunk = take_rows(logits, rows)
        is_direct = isinstance(rows, slice) and logits.dtype == scratch.dtype
        out = matrix[rows] if is_direct else scratch[: len(chunk)]
        _compute_chunk_gradient(chunk, [column[rows] for column in columns], is_cross_entropy, out)
        if isinstance(rows, Tensor):
            matrix.index_copy_(0, rows, out.to(matrix.dtype))
        elif not is_direct:
            matrix[rows] = out
    if mask is not None and is_checked:
        matrix.index_fill_(0, find_rows(~mask), 0)
    elif mask is not None:
        gradient.masked_fill_(~mask[..., None], 0)
    return gradient


def compute_differentiable_losses(
    logits: Tensor, data: Tensor, x_t: Tensor, mask: Tensor | None, is_cross_entropy: bool
) -> Tensor:
    """Returns the losses from out-of-place ops, for torch.func, double backward and tensor subclasses."""
    logits = logits.to(get_compute_dtype(logits))
    logits = logits if mask is None else logits.where(mask[..., None], 0)
    data, x_t, factor = _clamp_tokens(logits, data, x_t)
    others = logits.scatter(-1, data[..., None], -math.inf)
    others = others.scatter(-1, x_t[..., None], -math.inf) if is_cross_entropy else others
    other_max = others.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
    weights = (others - other_max).exp()
    # The sum is at least 1, or 0 if all other logits are -inf. There relu discards the gradient of log.
    other_sum = weights.sum(-1).relu()
    # A logit that has overflowed must not give a loss of 0.
    data_logit = logits.gather(-1, data[..., None]).nan_to_num(math.nan, math.nan, -math.inf)
    log_odds = (data_logit - other_max)[..., 0] - other_sum.log()
    losses = F.softplus(-log_odds, threshold=40)
    if not is_cross_entropy:
        complement = (-log_odds).sigmoid()
        x_t_share = weights.gather(-1, x_t[..., None])[..., 0] / (other_sum + (1 - other_sum.detach().sign()))
        losses = complement.where(data == x_t, losses - complement * x_t_share)
    return losses * factor if mask is None else (losses * factor).where(mask, 0)
