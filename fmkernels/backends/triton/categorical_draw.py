"""Draws tokens from their logits by inverse transform sampling. A token that stays reads no logits.

One program handles one row. It reads the row from memory once and from the cache afterward, and stores only
the token and its score. `row` is the tuple that `load_logits` unpacks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmkernels.backends.draw_options import DrawOptions
from fmkernels.backends.triton.online_softmax import round_up_to_power_of_2, select_device
from fmkernels.backends.triton.token_rows import FLOAT32_MIN, compute_row_offset, view_as_rows

BLOCK_ELEMENTS = 4096


@triton.jit
def load_columns(
    pointer: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    is_included: tl.tensor,
    IS_PROBABILITY: tl.constexpr,
) -> tl.tensor:
    values = tl.load(pointer + column.to(tl.int64) * stride, is_included, other=0.0).to(tl.float32)
    return tl.where(is_included, tl.log(values) if IS_PROBABILITY else values, -float("inf"))


@triton.jit
def compute_log_sum_exp(
    pointer: tl.tensor,
    stride: tl.tensor,
    column_count: tl.tensor,
    mask_token: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    lane_max = tl.full((COLUMNS,), FLOAT32_MIN, tl.float32)
    lane_sum, start = tl.zeros((COLUMNS,), tl.float32), 0
    while start < column_count:
        column = start + tl.arange(0, COLUMNS)
        logits = load_columns(
            pointer, stride, column, (column < column_count) & (column != mask_token), False
        )
        new_max = tl.maximum(lane_max, logits)
        lane_sum = lane_sum * tl.exp(lane_max - new_max) + tl.exp(logits - new_max)
        lane_max = new_max
        start += COLUMNS
    maximum = tl.max(lane_max)
    return maximum + tl.log(tl.sum(lane_sum * tl.exp(lane_max - maximum)))


@triton.jit
def load_logits(
    row: tl.tuple, start: tl.tensor, IS_PROBABILITY: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Returns a block of a row's logits after guidance. The mask token and columns past the end are -inf.

    `fmkernels.discrete.chunked_draw.apply_guidance` describes the guidance of columns that are -inf.
    """
    logits_ptr, stride, column_count, mask_token, uncond_ptr, uncond_stride, guidance, offset = row
    column = start + tl.arange(0, COLUMNS)
    is_included = (column < column_count) & (column != mask_token)
    logits = load_columns(logits_ptr, stride, column, is_included, IS_PROBABILITY)
    if uncond_ptr is not None:
        uncond = load_columns(uncond_ptr, uncond_stride, column, is_included, False)
        limit = tl.where(guidance <= 0, uncond + guidance * offset, -float("inf"))
        limit = tl.where(guidance >= 1, logits + (guidance - 1) * offset, limit)
        is_excluded = (logits == -float("inf")) | (uncond == -float("inf"))
        logits = tl.where(is_excluded, limit, logits + (guidance - 1) * (logits - uncond))
    return logits


@triton.jit
def compute_weights(
    logits: tl.tensor, maximum: tl.tensor, inverse_temperature: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """The test for the maximum covers a temperature of 0 and a logit of +inf, where the exponent is NaN."""
    weights = tl.where(logits == maximum, 1.0, tl.exp((logits - maximum) * inverse_temperature))
    return tl.where(logits < threshold, 0.0, weights).to(tl.float64)


@triton.jit
def find_maximum(
    row: tl.tuple, column_count: tl.tensor, IS_PROBABILITY: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    lane_max, start = tl.full((COLUMNS,), -float("inf"), tl.float32), 0
    while start < column_count:
        lane_max = tl.maximum(lane_max, load_logits(row, start, IS_PROBABILITY, COLUMNS))
        start += COLUMNS
    return tl.max(lane_max)


@triton.jit
def sum_weights(
    row: tl.tuple,
    column_count: tl.tensor,
    maximum: tl.tensor,
    inverse_temperature: tl.tensor,
    threshold: tl.tensor,
    IS_PROBABILITY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    lane_sum, start = tl.zeros((COLUMNS,), tl.float64), 0
    while start < column_count:
        logits = load_logits(row, start, IS_PROBABILITY, COLUMNS)
        lane_sum += compute_weights(logits, maximum, inverse_temperature, threshold)
        start += COLUMNS
    return tl.sum(lane_sum)


@triton.jit
def find_threshold(
    row: tl.tuple,
    column_count: tl.tensor,
    maximum: tl.tensor,
    inverse_temperature: tl.tensor,
    low: tl.tensor,
    required: tl.tensor,
    COUNTS_COLUMNS: tl.constexpr,
    IS_PROBABILITY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns the largest threshold, at least `low`, that keeps the `required` weight or number of columns.

    The search is a bisection whose bounds move to the nearest logits, so it needs no sort and ends exactly.
    """
    high = maximum
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, tl.minimum(pivot, high), high)
        min_kept = tl.full((COLUMNS,), float("inf"), tl.float32)
        max_dropped = tl.full((COLUMNS,), -float("inf"), tl.float32)
        lane_sum, start = tl.zeros((COLUMNS,), tl.float64), 0
        while start < column_count:
            logits = load_logits(row, start, IS_PROBABILITY, COLUMNS)
            if COUNTS_COLUMNS:
                lane_sum += tl.where(logits >= pivot, 1.0, 0.0).to(tl.float64)
            else:
                lane_sum += compute_weights(logits, maximum, inverse_temperature, pivot)
            min_kept = tl.where(logits >= pivot, tl.minimum(min_kept, logits), min_kept)
            max_dropped = tl.where(logits < pivot, tl.maximum(max_dropped, logits), max_dropped)
            start += COLUMNS
        is_enough = tl.sum(lane_sum) >= required
        low = tl.where(is_enough, tl.min(min_kept), low)
        high = tl.where(is_enough, high, tl.max(max_dropped))
    return low


@triton.jit
def invert_cdf(
    row: tl.tuple,
    column_count: tl.tensor,
    maximum: tl.tensor,
    inverse_temperature: tl.tensor,
    threshold: tl.tensor,
    remaining: tl.tensor,
    IS_PROBABILITY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Returns the first column whose cumulative weight exceeds `remaining`, and its logit."""
    # If rounding leaves some of `remaining` after the last block, the last nonempty block is selected.
    selected_start, selected_remaining, start = 0, remaining, 0
    while (start < column_count) & (remaining >= 0):
        block_logits = load_logits(row, start, IS_PROBABILITY, COLUMNS)
        mass = tl.sum(compute_weights(block_logits, maximum, inverse_temperature, threshold))
        if mass > 0:
            selected_start, selected_remaining = start, remaining
        remaining -= mass
        start += COLUMNS
    logits, lane = load_logits(row, selected_start, IS_PROBABILITY, COLUMNS), tl.arange(0, COLUMNS)
    weights = compute_weights(logits, maximum, inverse_temperature, threshold)
    is_above = (tl.cumsum(weights, 0) > selected_remaining) & (weights > 0)
    index = tl.minimum(tl.min(tl.where(is_above, lane, COLUMNS)), tl.max(tl.where(weights > 0, lane, 0)))
    return selected_start + index, tl.max(tl.where(lane == index, logits, -float("inf")))


@triton.jit
def compute_score(
    row: tl.tuple,
    column_count: tl.tensor,
    maximum: tl.tensor,
    drawn_logit: tl.tensor,
    SCORE: tl.constexpr,
    IS_PROBABILITY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns the drawn token's probability, the gap between the two largest, or the negative entropy."""
    lane_sum, lane_moment, start = tl.zeros((COLUMNS,), tl.float64), tl.zeros((COLUMNS,), tl.float32), 0
    lane_max, lane_second = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    while start < column_count:
        logits = load_logits(row, start, IS_PROBABILITY, COLUMNS)
        exponents = tl.where(logits == maximum, 0.0, tl.maximum(logits - maximum, FLOAT32_MIN))
        weights = tl.exp(exponents)
        lane_sum += weights.to(tl.float64)
        if SCORE == "entropy":
            lane_moment += weights * exponents
        if SCORE == "margin":
            lane_second = tl.maximum(lane_second, tl.minimum(lane_max, weights))
            lane_max = tl.maximum(lane_max, weights)
        start += COLUMNS
    total = tl.sum(lane_sum)
    if SCORE == "entropy":
        score = tl.sum(lane_moment).to(tl.float64) / total - tl.log(total)
    elif SCORE == "margin":
        is_first = tl.arange(0, COLUMNS) == tl.argmax(lane_max, 0)
        score = (1 - tl.max(tl.where(is_first, lane_second, lane_max)).to(tl.float64)) / total
    else:
        score = tl.where(drawn_logit == maximum, 1.0, tl.exp(drawn_logit - maximum)).to(tl.float64) / total
    return score


@triton.jit(
    debug=True,  # This enables device_assert.
    do_not_specialize=[
        "top_k", "mask_token", "column_count", "inner_count", "outer_stride", "inner_stride",
        "uncond_inner_count", "uncond_outer_stride", "uncond_inner_stride",
    ],
)  # fmt: skip
def draw_tokens_kernel(
    x_ptr: tl.tensor,
    quantile_ptr: tl.tensor,
    output_ptr: tl.tensor,
    score_ptr: tl.tensor,
    guidance_ptr: tl.tensor,
    guidance: tl.tensor,
    inverse_temperature: tl.tensor,
    top_k: tl.tensor,
    required_mass: tl.tensor,
    mask_token: tl.tensor,
    column_count: tl.tensor,
    logits_ptr: tl.tensor,
    inner_count: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    column_stride: tl.tensor,
    uncond_ptr: tl.tensor,
    uncond_inner_count: tl.tensor,
    uncond_outer_stride: tl.tensor,
    uncond_inner_stride: tl.tensor,
    uncond_column_stride: tl.tensor,
    SCORE: tl.constexpr,
    IS_PROBABILITY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`top_k` and `required_mass` are None if they keep every token."""
    token = tl.program_id(0)
    result, quantile = tl.load(x_ptr + token), tl.load(quantile_ptr + token)
    result = tl.where(((result < column_count) | (result == mask_token)) & (quantile >= 0), result, -1)
    score = tl.full((), -float("inf"), tl.float64)
    if (quantile < 1) & (result >= 0):
        row_ptr = logits_ptr + compute_row_offset(token, inner_count, outer_stride, inner_stride)
        if uncond_ptr is not None:
            uncond_row_ptr = uncond_ptr + compute_row_offset(
                token, uncond_inner_count, uncond_outer_stride, uncond_inner_stride
            )
            scale = guidance if guidance_ptr is None else tl.load(guidance_ptr + token)
            offset = compute_log_sum_exp(row_ptr, column_stride, column_count, mask_token, COLUMNS)
            offset -= compute_log_sum_exp(
                uncond_row_ptr, uncond_column_stride, column_count, mask_token, COLUMNS
            )
            offset = tl.where(tl.abs(offset) < float("inf"), offset, 0.0)
            row = (
                row_ptr, column_stride, column_count, mask_token,
                uncond_row_ptr, uncond_column_stride, scale, offset,
            )  # fmt: skip
        else:
            row = (row_ptr, column_stride, column_count, mask_token, None, 0, 1.0, 0.0)

        # The maximum has a pass of its own, so that all float64 sums add identical weights.
        maximum = find_maximum(row, column_count, IS_PROBABILITY, COLUMNS)
        threshold = tl.full((), FLOAT32_MIN, tl.float32)
        if top_k is not None:
            threshold = find_threshold(
                row,
                column_count,
                maximum,
                inverse_temperature,
                threshold,
                top_k,
                True,
                IS_PROBABILITY,
                COLUMNS,
            )
        total = sum_weights(
            row, column_count, maximum, inverse_temperature, threshold, IS_PROBABILITY, COLUMNS
        )
        if required_mass is not None:
            threshold = find_threshold(
                row, column_count, maximum, inverse_temperature, threshold, required_mass * total,
                False, IS_PROBABILITY, COLUMNS,
            )  # fmt: skip
            total = sum_weights(
                row, column_count, maximum, inverse_temperature, threshold, IS_PROBABILITY, COLUMNS
            )
        column, logit = invert_cdf(
            row, column_count, maximum, inverse_temperature, threshold, quantile * total,
            IS_PROBABILITY, COLUMNS,
        )  # fmt: skip
        result = tl.where((total >= 1) & (maximum > -float("inf")), column, -1).to(tl.int64)
        if SCORE != "none":
            score = compute_score(row, column_count, maximum, logit, SCORE, IS_PROBABILITY, COLUMNS)
    tl.device_assert(
        result >= 0, "fmkernels.discrete: logits are NaN or all -inf, or a token or a time is out of range"
    )
    tl.store(output_ptr + token, result)
    tl.store(score_ptr + token, score)


def draw_tokens(
    x: Tensor,
    quantiles: Tensor,
    logits: Tensor,
    uncond: Tensor | None,
    guidance: Tensor | float,
    options: DrawOptions,
) -> tuple[Tensor, Tensor]:
    """See `fmkernels.discrete.draw.draw_tokens`. `x`, `quantiles` and `guidance` are contiguous."""
    output, scores = torch.empty_like(x), torch.empty_like(quantiles)
    rows, column_count = view_as_rows(logits), logits.shape[-1]
    uncond_rows = rows if uncond is None else view_as_rows(uncond)
    columns = min(max(round_up_to_power_of_2(column_count), 32), BLOCK_ELEMENTS)
    guidance_arguments = (guidance, 1.0) if isinstance(guidance, Tensor) else (None, guidance)
    top_k = options.top_k if 0 < options.top_k < column_count else None
    with select_device(x):
        draw_tokens_kernel[(x.numel(),)](
            x, quantiles, output, scores, *guidance_arguments, options.inverse_temperature,
            top_k, options.required_mass if options.top_p < 1 else None, options.mask_token, column_count,
            rows, rows.shape[1], *rows.stride(),
            None if uncond is None else uncond_rows, uncond_rows.shape[1], *uncond_rows.stride(),
            options.score, options.is_probability, columns,
            num_warps=max(columns // 256, 1), enable_fp_fusion=True, sanitize_overflow=False,
        )  # fmt: skip
    return output, scores
