"""Redraws tokens from their logits by inverse transform sampling. A token that stays reads no logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmkernels.backends.triton.online_softmax import round_up_to_power_of_2, select_device
from fmkernels.backends.triton.token_rows import compute_row_offset, view_as_rows

BLOCK_ELEMENTS = 4096


@triton.jit
def load_scores(
    row: tl.tuple, start: tl.tensor, IS_PROBABILITY: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Returns a block of a row's logits after guidance. Columns past the end of the row are -inf."""
    logits_ptr, stride, uncond_ptr, uncond_stride, guidance, column_count = row
    column = (start + tl.arange(0, COLUMNS)).to(tl.int64)
    in_bounds = column < column_count
    scores = tl.load(logits_ptr + column * stride, in_bounds, other=0.0).to(tl.float32)
    if IS_PROBABILITY:
        scores = tl.log(scores)
    if uncond_ptr is not None:
        uncond = tl.load(uncond_ptr + column * uncond_stride, in_bounds, other=0.0).to(tl.float32)
        is_excluded = (scores == -float("inf")) | (uncond == -float("inf"))
        scores = tl.where(is_excluded, scores, scores + (guidance - 1) * (scores - uncond))
    return tl.where(in_bounds, scores, -float("inf"))


@triton.jit
def compute_weights(scores: tl.tensor, maximum: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """The comparison covers a temperature of 0 and a logit of +inf, where the exponent would be NaN."""
    return tl.where(scores == maximum, 1.0, tl.exp((scores - maximum) * inverse_temperature)).to(tl.float64)


@triton.jit
def draw_column(
    row: tl.tuple,
    column_count: tl.tensor,
    quantile: tl.tensor,
    inverse_temperature: tl.tensor,
    IS_PROBABILITY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns the first column whose CDF exceeds `quantile`, or -1 if the row is not a distribution.

    The maximum has a pass of its own, so that both float64 sums add identical weights and no tail is cut.
    """
    lane_max, start = tl.full((COLUMNS,), -float("inf"), tl.float32), 0
    while start < column_count:
        lane_max = tl.maximum(lane_max, load_scores(row, start, IS_PROBABILITY, COLUMNS))
        start += COLUMNS
    maximum = tl.max(lane_max)
    lane_sum, start = tl.zeros((COLUMNS,), tl.float64), 0
    while start < column_count:
        lane_sum += compute_weights(
            load_scores(row, start, IS_PROBABILITY, COLUMNS), maximum, inverse_temperature
        )
        start += COLUMNS
    total = tl.sum(lane_sum)

    # If rounding leaves some of `remaining` after the last block, the last nonempty block is selected.
    remaining = quantile * total
    selected_start, selected_remaining, start = 0, remaining, 0
    while (start < column_count) & (remaining >= 0):
        block_scores = load_scores(row, start, IS_PROBABILITY, COLUMNS)
        mass = tl.sum(compute_weights(block_scores, maximum, inverse_temperature))
        if mass > 0:
            selected_start, selected_remaining = start, remaining
        remaining -= mass
        start += COLUMNS
    scores = load_scores(row, selected_start, IS_PROBABILITY, COLUMNS)
    weights, lane = compute_weights(scores, maximum, inverse_temperature), tl.arange(0, COLUMNS)
    first_above = tl.min(
        tl.where((tl.cumsum(weights, 0) > selected_remaining) & (weights > 0), lane, COLUMNS)
    )
    column = selected_start + tl.minimum(first_above, tl.max(tl.where(weights > 0, lane, 0)))
    return tl.where((total >= 1) & (maximum > -float("inf")), column, -1).to(tl.int64)


@triton.jit(
    debug=True,  # Enables device_assert.
    do_not_specialize=[
        "column_count", "inner_count", "outer_stride", "inner_stride",
        "uncond_inner_count", "uncond_outer_stride", "uncond_inner_stride",
    ],
)  # fmt: skip
def redraw_tokens_kernel(
    x_ptr: tl.tensor,
    quantile_ptr: tl.tensor,
    output_ptr: tl.tensor,
    guidance_ptr: tl.tensor,
    guidance: tl.tensor,
    inverse_temperature: tl.tensor,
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
    IS_PROBABILITY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    result, quantile = tl.load(x_ptr + token), tl.load(quantile_ptr + token)
    result = tl.where((result < column_count) & (quantile >= 0), result, -1)
    if (quantile < 1) & (result >= 0):
        row_ptr = logits_ptr + compute_row_offset(token, inner_count, outer_stride, inner_stride)
        if uncond_ptr is not None:
            offset = compute_row_offset(token, uncond_inner_count, uncond_outer_stride, uncond_inner_stride)
            scale = guidance if guidance_ptr is None else tl.load(guidance_ptr + token)
            row = (row_ptr, column_stride, uncond_ptr + offset, uncond_column_stride, scale, column_count)
        else:
            row = (row_ptr, column_stride, None, 0, 1.0, column_count)
        result = draw_column(row, column_count, quantile, inverse_temperature, IS_PROBABILITY, COLUMNS)
    tl.device_assert(
        result >= 0, "fmkernels.discrete: logits are NaN or all -inf, or a token or a time is out of range"
    )
    tl.store(output_ptr + token, result)


def redraw_tokens(
    x: Tensor,
    quantiles: Tensor,
    logits: Tensor,
    uncond: Tensor | None,
    guidance: Tensor | float,
    inverse_temperature: float,
    is_probability: bool,
) -> Tensor:
    """See `fmkernels.discrete.registered.redraw_tokens`. `x`, `quantiles` and `guidance` are contiguous."""
    output, rows, column_count = torch.empty_like(x), view_as_rows(logits), logits.shape[-1]
    uncond_rows = rows if uncond is None else view_as_rows(uncond)
    columns = min(max(round_up_to_power_of_2(column_count), 32), BLOCK_ELEMENTS)
    guidance_arguments = (guidance, 1.0) if isinstance(guidance, Tensor) else (None, guidance)
    with select_device(x):
        redraw_tokens_kernel[(x.numel(),)](
            x, quantiles, output, *guidance_arguments, inverse_temperature, column_count,
            rows, rows.shape[1], *rows.stride(),
            None if uncond is None else uncond_rows, uncond_rows.shape[1], *uncond_rows.stride(),
            is_probability, columns,
            num_warps=max(columns // 256, 1), enable_fp_fusion=True, sanitize_overflow=False,
        )  # fmt: skip
    return output
