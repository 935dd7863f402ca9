"""The categorical draw in torch ops, on a few rows of the logits at a time so that temporaries stay small.

`draw_tokens` has the signature of the function in `backends.triton.categorical_draw`.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels.backends.draw_options import DrawOptions
from fmkernels.discrete.rows import (
    LOG2_E,
    find_rows,
    get_chunk_row_count,
    get_compute_dtype,
    split_rows,
    take_rows,
)

_BLOCK_COLUMNS = 256


def apply_guidance(logits: Tensor, uncond: Tensor, guidance: Tensor | float) -> Tensor:
    """Returns the logits of p^s q^(1 - s), for the conditional p, the unconditional q and the scale s.

    Where p or q is 0 and its exponent is negative or 0, the other probability is used alone. `offset` puts
    that log-probability on the scale of the other columns, so a constant added to a row changes nothing.
    """
    if logits.is_cpu and uncond.max() < math.inf:  # This rules out NaN, which the next line would hide.
        difference = (logits - uncond).nan_to_num_(0, math.inf, -math.inf)
        if difference.sum().isfinite():  # The same columns are -inf in both, as the mask token's is.
            return difference.mul_(guidance - 1).add_(logits)
    guided = (logits - uncond).mul_(guidance - 1).add_(logits)
    is_excluded = logits.isneginf() | uncond.isneginf()
    offset = (logits.logsumexp(-1, keepdim=True) - uncond.logsumexp(-1, keepdim=True)).nan_to_num_(0, 0, 0)
    scale = torch.zeros_like(offset) + guidance
    limit = torch.where(scale <= 0, uncond + scale * offset, -math.inf)
    return torch.where(scale >= 1, logits + (scale - 1) * offset, limit).where(is_excluded, guided)


def invert_cdf(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the first column of each row whose float64 CDF exceeds its quantile, and the CDF."""
    cdf = weights.to(quantiles.device).cumsum(-1, dtype=torch.float64)
    columns = torch.searchsorted(cdf, quantiles * cdf[:, -1:], right=True)
    return columns.clamp_(max=weights.shape[1] - 1), cdf


def _draw_columns(weights: Tensor, quantiles: Tensor) -> Tensor:
    """A long row draws a block and then a column of that block, which saves most of the float64 sums."""
    column_count = weights.shape[1]
    if column_count > 4 * _BLOCK_COLUMNS:
        body, tail = weights.tensor_split([column_count - column_count % _BLOCK_COLUMNS], 1)
        masses = torch.cat([body.unflatten(1, (-1, _BLOCK_COLUMNS)).sum(2), tail.sum(1, keepdim=True)], 1)
        block, cdf = invert_cdf(masses, quantiles)
        low, high = F.pad(cdf, (1, 0)).gather(1, block), cdf.gather(1, block)
        quantiles = ((quantiles * cdf[:, -1:] - low) / (high - low)).clamp_(max=1 - 2**-53)
        columns = block.to(weights.device) * _BLOCK_COLUMNS + torch.arange(
            _BLOCK_COLUMNS, device=weights.device
        )
        block_weights = weights.gather(1, columns.clamp(max=column_count - 1)) * (columns < column_count)
        return (columns[:, :1] + _draw_columns(block_weights, quantiles)).clamp_(max=column_count - 1)
    return invert_cdf(weights, quantiles)[0].to(weights.device)


def _compute_weights(exponents: Tensor, options: DrawOptions, like_quantiles: Tensor) -> Tensor:
    """Returns unnormalized probabilities after the temperature, top-k and top-p. Each row's largest is 1.

    It overwrites `exponents` unless the scores need them.
    """
    out = exponents if options.score == "none" else torch.empty_like(exponents)
    if options.inverse_temperature == math.inf:
        return torch.sign(exponents, out=out).add_(1)
    is_kept = None
    if 0 < options.top_k < exponents.shape[1]:
        is_kept = exponents >= exponents.topk(options.top_k, sorted=False).values.amin(1, keepdim=True)
    weights = torch.mul(exponents, options.inverse_temperature * LOG2_E, out=out).exp2_()
    if is_kept is not None:
        weights *= is_kept
    if options.top_p < 1:
        # NumPy sorts values with SIMD instructions, many times as fast as torch on a CPU.
        ascending = torch.from_numpy(np.sort(weights.numpy())) if weights.is_cpu else weights.sort().values
        index, _ = invert_cdf(ascending, torch.full_like(like_quantiles, 1 - options.required_mass))
        weights *= weights >= ascending.gather(1, index.to(weights.device))
    return weights


def _compute_scores(exponents: Tensor, columns: Tensor, score: str, device: torch.device) -> Tensor:
    """Returns the drawn token's probability, the gap between the two largest, or the negative entropy.

    It overwrites `exponents`.
    """

    def to_float64(values: Tensor) -> Tensor:
        return values.to(device).double()

    weights = (exponents * LOG2_E if score == "entropy" else exponents.mul_(LOG2_E)).exp2_()
    numerator, rounded_total = to_float64(weights.gather(1, columns)[:, 0]), weights.sum(1)
    # The weights that equal 1 are counted apart, since an fp32 sum would round a high confidence to 1.
    other_sum = weights.frac_().sum(1)
    maximum_count = (rounded_total - other_sum).round_()
    total = to_float64(maximum_count) + to_float64(other_sum)
    if score == "entropy":
        moment = weights.mul_(exponents.clamp_(min=torch.finfo(exponents.dtype).min)).sum(1)
        return to_float64(moment) / total - total.log()
    if score == "margin":
        numerator = 1 - to_float64(weights.amax(1).masked_fill_(maximum_count > 1, 1))
    return numerator / total


def _load_logits(logits: Tensor, rows: Tensor, options: DrawOptions) -> Tensor:
    values = take_rows(logits, rows).to(get_compute_dtype(logits))
    if options.is_probability:
        values.log_()
    if 0 <= options.mask_token < values.shape[1]:
        values[:, options.mask_token] = -math.inf
    return values


def draw_tokens(
    x: Tensor,
    quantiles: Tensor,
    logits: Tensor,
    uncond: Tensor | None,
    guidance: Tensor | float,
    options: DrawOptions,
) -> tuple[Tensor, Tensor]:
    """See `fmkernels.discrete.draw.draw_tokens`. `x`, `quantiles` and `guidance` are contiguous."""
    output, scores, is_drawn = x.clone(), torch.full_like(quantiles, -math.inf), quantiles < 1
    # Selecting the tokens that jump reads `quantiles` on the host. On a GPU that would synchronize.
    all_rows = find_rows(is_drawn) if quantiles.is_cpu else torch.arange(x.numel(), device=x.device)
    for rows in split_rows(all_rows, get_chunk_row_count(logits)):
        assert isinstance(rows, Tensor)
        row_quantiles, device_rows = quantiles.take(rows)[:, None], rows.to(x.device)
        values = _load_logits(logits, device_rows, options)
        if uncond is not None:
            scale = guidance.view(-1, 1)[device_rows] if isinstance(guidance, Tensor) else guidance
            values = apply_guidance(values, _load_logits(uncond, device_rows, options), scale)
        maximum = values.amax(1, keepdim=True)
        exponents = values.sub_(maximum)
        # NaN arises where a logit equals an infinite maximum.
        if not (is_finite := x.is_cpu and math.isfinite(maximum.sum())):
            exponents.nan_to_num_(0, neginf=-math.inf)
        columns = _draw_columns(_compute_weights(exponents, options, row_quantiles), row_quantiles)
        output.view(-1)[device_rows] = (columns if is_finite else columns.where(maximum > -math.inf, -1))[
            :, 0
        ]
        if options.score != "none":
            scores.view(-1)[rows] = _compute_scores(exponents, columns, options.score, quantiles.device)
    if x.is_cpu:  # The op has checked the tokens, and it checks the quantiles next.
        return output.masked_fill_(quantiles.isnan(), -1), scores
    is_valid = (x >= 0) & ((x < logits.shape[-1]) | (x == options.mask_token)) & (quantiles >= 0).to(x.device)
    return output.where(is_drawn.to(x.device), x).where(is_valid, -1), scores.where(is_drawn, -math.inf)
