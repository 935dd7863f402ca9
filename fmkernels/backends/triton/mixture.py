"""The posterior of a Gaussian mixture in float64, for the rows that float32 products cannot resolve.

The logit of data point j for row i is -|x_i - alpha_i data_j|^2 / (2 variance_i). Tiles are [keys, rows].
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fmkernels.backends.triton import online_softmax
from fmkernels.backends.triton.launcher import get_shared_memory_limit
from fmkernels.backends.triton.online_softmax import (
    compute_exp,
    replace_negative_infinity,
    split_program_index,
)

MAX_UNROLLED_DIMENSION = 4
"""Up to this dimension the kernel needs no tensor cores, and is fast enough to compute every row."""

_MAX_BLOCK_D = 128
_WIDE_TILE_BYTES = 128 * 1024
_MAX_PARTIAL_ELEMENTS = 2**22


class RowSelection(NamedTuple):
    """The rows to compute, all on the device, so that selecting them needs no synchronization.

    Attributes:
        indices: [B], of which the first `row_count` are computed.
        row_count: A scalar tensor.
        center: [D] float64 center of the data.
        needs_differences: [B] booleans, set where float64 products about `center` would cancel too.
    """

    indices: Tensor
    row_count: Tensor
    center: Tensor
    needs_differences: Tensor


@triton.jit
def _reduce_split(
    pointers: tl.tuple,
    data_strides: tl.tuple,
    rows: tl.tensor,
    coordinates: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    DIMENSION: tl.constexpr,
    USE_PRODUCTS: tl.constexpr,
    EXP_DTYPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Returns the maximum logit, the softmax total and the weighted sum of the data, over one split."""
    x_ptr, data_ptr, alpha_ptr, variance_ptr, center_ptr = pointers
    row_stride, column_stride = data_strides
    alpha, logit_scale = tl.load(alpha_ptr + rows), -0.5 / tl.load(variance_ptr + rows)
    is_coordinate = coordinates[:, None] < DIMENSION
    if USE_PRODUCTS:
        center = tl.load(center_ptr + coordinates, mask=coordinates < DIMENSION, other=0.0)
        x = tl.load(x_ptr + rows[None, :] * DIMENSION + coordinates[:, None], mask=is_coordinate, other=0.0)
        x -= center[:, None] * alpha[None, :]
        x_norms = tl.sum(x * x, 0)
    maximum, total = tl.full(rows.shape, -float("inf"), tl.float64), tl.zeros(rows.shape, tl.float64)
    weighted_sum = tl.zeros((coordinates.shape[0], rows.shape[0]), tl.float64)

    for first_column in range(start, end, BLOCK_N):
        columns = first_column + tl.arange(0, BLOCK_N)
        point_ptrs = data_ptr + tl.minimum(columns, end - 1).to(tl.int64)[:, None] * row_stride
        if coordinates.shape[0] >= 16:
            offsets = coordinates[None, :].to(tl.int64) * column_stride
            points = tl.load(point_ptrs + offsets, mask=coordinates[None, :] < DIMENSION, other=0.0)
            points = _to_float64(points)
        if USE_PRODUCTS:
            centered = points - center[None, :]
            distances = tl.sum(centered * centered, 1)[:, None] * alpha[None, :] - 2 * tl.dot(centered, x)
            distances = distances * alpha[None, :] + x_norms[None, :]
        else:
            distances = tl.zeros((BLOCK_N, rows.shape[0]), tl.float64)
            for coordinate in tl.range(DIMENSION, loop_unroll_factor=4):
                difference = tl.load(x_ptr + rows * DIMENSION + coordinate)[None, :]
                difference -= alpha[None, :] * _load_coordinate(point_ptrs, coordinate, column_stride)
                distances += difference * difference
        logits = tl.where(columns[:, None] < end, distances * logit_scale[None, :], -float("inf"))

        new_maximum = tl.maximum(maximum, tl.max(logits, 0))
        shift = replace_negative_infinity(new_maximum)
        weights = compute_exp((logits - shift[None, :]).to(EXP_DTYPE)).to(tl.float64)
        decay = compute_exp((maximum - shift).to(EXP_DTYPE)).to(tl.float64)
        maximum, total = new_maximum, total * decay + tl.sum(weights, 0)
        weighted_sum *= decay[None, :]
        if coordinates.shape[0] >= 16:
            weighted_sum += tl.dot(points.T, weights)
        else:
            for index in tl.static_range(DIMENSION):
                tile_sum = tl.sum(weights * _load_coordinate(point_ptrs, index, column_stride), 0)
                weighted_sum = tl.where(
                    coordinates[:, None] == index, weighted_sum + tile_sum[None, :], weighted_sum
                )
    return maximum, total, weighted_sum


@triton.jit
def _load_coordinate(point_ptrs: tl.tensor, coordinate: tl.tensor, column_stride: int) -> tl.tensor:
    return _to_float64(tl.load(point_ptrs + tl.cast(coordinate, tl.int64) * column_stride))


@triton.jit
def _to_float64(values: tl.tensor) -> tl.tensor:
    """16-bit floats convert only through float32."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values.to(tl.float64)


@triton.jit(do_not_specialize=["query_count", "key_count", "keys_per_split"])
def mixture_posterior_kernel(
    pointers: tl.tuple,
    data_strides: tl.tuple,
    row_index_ptr: tl.tensor,
    row_count_ptr: tl.tensor,
    needs_differences_ptr: tl.tensor,
    partial_ptrs: tl.tuple,
    query_count: int,
    key_count: int,
    keys_per_split: int,
    DIMENSION: tl.constexpr,
    EXP_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The grid is (blocks of rows times blocks of the mean's coordinates, splits of the data)."""
    row_block, coordinate_block = split_program_index(DIMENSION, BLOCK_D)
    queries = row_block.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    if row_index_ptr is None:
        mask, rows = queries < query_count, tl.minimum(queries, query_count - 1)
    else:
        row_count = tl.load(row_count_ptr)
        if row_block * BLOCK_M >= row_count:
            return
        mask, rows = queries < row_count, tl.load(row_index_ptr + tl.minimum(queries, row_count - 1))
    coordinates = coordinate_block * BLOCK_D + tl.arange(0, BLOCK_D)
    start = tl.program_id(1) * keys_per_split
    end = tl.minimum(start + keys_per_split, key_count)

    use_products = False
    if needs_differences_ptr is not None:
        use_products = tl.max(tl.load(needs_differences_ptr + rows).to(tl.int32), 0) == 0
    if needs_differences_ptr is not None and use_products:
        maximum, total, weighted_sum = _reduce_split(
            pointers, data_strides, rows, coordinates, start, end, DIMENSION, True, EXP_DTYPE, BLOCK_N
        )
    else:
        maximum, total, weighted_sum = _reduce_split(
            pointers, data_strides, rows, coordinates, start, end, DIMENSION, False, EXP_DTYPE, BLOCK_N
        )

    maximum_ptr, total_ptr, sum_ptr = partial_ptrs
    offsets = tl.program_id(1).to(tl.int64) * query_count + queries
    if coordinate_block == 0:
        tl.store(maximum_ptr + offsets, maximum, mask=mask)
        tl.store(total_ptr + offsets, total, mask=mask)
    sum_mask = mask[None, :] & (coordinates[:, None] < DIMENSION)
    tl.store(sum_ptr + offsets[None, :] * DIMENSION + coordinates[:, None], weighted_sum, mask=sum_mask)


def _select_tile_config(dimension: int) -> tuple[int, int, int, int]:
    """Returns the rows, keys and coordinates of a tile, and the number of warps."""
    padded_dimension = online_softmax.round_up_to_power_of_2(dimension)
    if dimension <= MAX_UNROLLED_DIMENSION:
        return 128, 8, padded_dimension, 2
    if dimension > 64 and get_shared_memory_limit() < _WIDE_TILE_BYTES:
        return 16, 16, _MAX_BLOCK_D, 4
    return 32, 32, min(max(padded_dimension, 16), _MAX_BLOCK_D), 4


def compute_posterior(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor],
    outputs: tuple[Tensor, Tensor],
    has_float64_result: bool,
    selection: RowSelection | None = None,
) -> None:
    """Writes the selected rows, or all rows, of the contiguous float64 `outputs`.

    Args:
        inputs: x [B, D], data [N, D], alpha [B, 1] and variance [B, 1]. All but the data are float64.
        outputs: The posterior mean [B, D] and the log-sum-exp [B, 1].
        has_float64_result: Whether the softmax weights need float64 accuracy, like the logits.
    """
    x, data, alpha, variance = inputs
    (query_count, dimension), key_count = x.shape, data.shape[0]
    if dimension > MAX_UNROLLED_DIMENSION and data.itemsize < 4:
        data = data.float()  # Triton 3.6 cannot compile a float64 dot of values that were loaded as 16 bits.
    with online_softmax.select_device(x):
        block_m, block_n, block_d, warp_count = _select_tile_config(dimension)
    row_block_count = -(-query_count // block_m)
    # Few rows are usually selected, so the number of splits is limited only by the partial results' memory.
    min_programs = row_block_count if selection is None else 1
    max_split_count = max(_MAX_PARTIAL_ELEMENTS // x.numel(), 1)
    split_count, keys_per_split = online_softmax.split_keys(key_count, block_n, min_programs, max_split_count)
    maxima, totals = x.new_empty(2, split_count, query_count)
    partials = maxima, totals, x.new_empty(split_count, query_count, dimension)
    indices, row_count, center, needs_differences = selection or (None,) * 4
    with online_softmax.select_device(x):
        mixture_posterior_kernel[row_block_count * -(-dimension // block_d), split_count](
            (x.contiguous(), data, alpha.contiguous(), variance.contiguous(), center),
            data.stride(),
            indices,
            row_count,
            needs_differences if dimension <= _MAX_BLOCK_D else None,
            partials,
            query_count,
            key_count,
            keys_per_split,
            dimension,
            tl.float64 if has_float64_result else tl.float32,
            block_m,
            block_n,
            block_d,
            num_warps=warp_count,
            num_stages=1,
            enable_fp_fusion=True,
        )
        online_softmax.merge_softmax_splits(partials, (None, outputs[1], outputs[0]), indices, row_count)
