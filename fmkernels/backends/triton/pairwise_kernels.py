"""The kernels of the pairwise reductions.

Products run on the float16 tensor cores with float32 accuracy. Each row of an operand is scaled by a power of
two into float16's range and split into a high and a low half, and three of the four products are summed.

Finding an index inside the main loop would cost more than the products. So "argmax" and "draw" only select
a tile of keys there, and a second kernel recomputes the scores of that one tile.
"""

import triton
import triton.language as tl

from fmkernels.backends.triton.online_softmax import compute_exp, replace_negative_infinity


@triton.jit
def _load_points(
    points: tl.tuple, rows: tl.tensor, row_count: int, coordinates: tl.tensor, DIMENSION: tl.constexpr
) -> tl.tensor:
    """Loads a float32 tile. `points` is (pointer, row stride, column stride, pointer to a center or None)."""
    pointer, row_stride, column_stride, center_ptr = points
    offsets = rows[:, None].to(tl.int64) * row_stride + coordinates[None, :].to(tl.int64) * column_stride
    mask = (rows[:, None] < row_count) & (coordinates[None, :] < DIMENSION)
    tile = tl.load(pointer + offsets, mask=mask, other=0.0).to(tl.float32)
    if center_ptr is not None:
        tile -= tl.load(center_ptr + coordinates, mask=coordinates < DIMENSION, other=0.0)[None, :]
    return tile


@triton.jit
def _split_rows(tile: tl.tensor) -> tl.tuple:
    """Returns float16 (high, low) and a scale per row, with tile = (high + low) * scale to 22 bits."""
    exponent = tl.maximum(tl.max(tl.abs(tile), 1).to(tl.int32, bitcast=True) >> 23 & 255, 15)
    scaled = tile * ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]  # Below 2^15.
    high = scaled.to(tl.float16)
    low = (scaled - high.to(tl.float32)).to(tl.float16)
    return high, low, ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _multiply_halves(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """The small products come first, because the tensor cores truncate as they accumulate."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def _generate_gumbel(
    seed_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, STREAM: tl.constexpr
) -> tl.tensor:
    zero = (rows * 0 + columns * 0).to(tl.uint32)
    counters = zero + rows.to(tl.uint32), zero + columns.to(tl.uint32), zero + STREAM, zero
    bits, _, _, _ = tl.philox(tl.load(seed_ptr), counters[0], counters[1], counters[2], counters[3])
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The upper tail comes from small uniforms, where -log(1 - uniform) needs its series.
    return -tl.log(tl.where(uniform < 1e-3, uniform + 0.5 * uniform * uniform, -tl.log(1 - uniform)))


@triton.jit
def _add_bias(
    products: tl.tensor,
    terms: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    query_count: int,
    key_count: int,
) -> tl.tensor:
    """Completes a tile of scores. `terms` points to (bias, bias_scale, query_groups, key_groups)."""
    bias_ptr, bias_scale_ptr, query_group_ptr, key_group_ptr = terms
    is_query, is_key = rows < query_count, columns < key_count
    if bias_scale_ptr is None:
        scores = products + tl.load(bias_ptr + columns, mask=is_key, other=-float("inf"))[None, :]
    else:
        bias_scale = tl.load(bias_scale_ptr + rows, mask=is_query, other=0.0)
        scores = products + bias_scale[:, None] * tl.load(bias_ptr + columns, mask=is_key, other=0.0)[None, :]
        scores = tl.where(is_key[None, :], scores, -float("inf"))
    if query_group_ptr is not None:
        query_groups = tl.load(query_group_ptr + rows, mask=is_query, other=0)
        key_groups = tl.load(key_group_ptr + columns, mask=is_key, other=0)
        scores = tl.where(query_groups[:, None] == key_groups[None, :], scores, -float("inf"))
    return scores


@triton.jit(do_not_specialize=["query_count", "tiles_per_split"])
def pairwise_reduce_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    terms: tl.tuple,
    seed_ptr: tl.tensor,
    partial_maximum_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    partial_sum_ptr: tl.tensor,
    query_count: int,
    key_count: int,
    tiles_per_split: int,
    DIMENSION: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Writes each split's maximum, and to `partial_ptr` its softmax total or its selected tile."""
    rows, coordinates = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    if DIMENSION <= BLOCK_D:
        query_tile = _load_points(queries, rows, query_count, coordinates, DIMENSION)
        query_high, query_low, query_scale = _split_rows(query_tile)
    maximum, total = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    best_tile, weighted_sum = tl.zeros((BLOCK_M,), tl.int32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)

    first_tile = tl.program_id(1) * tiles_per_split
    for tile in range(first_tile, tl.minimum(first_tile + tiles_per_split, tl.cdiv(key_count, BLOCK_N))):
        columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        if DIMENSION <= BLOCK_D:
            key_high, key_low, key_scale = _split_rows(
                _load_points(keys, columns, key_count, coordinates, DIMENSION)
            )
            products = _multiply_halves(query_high, query_low, key_high.T, key_low.T)
            products *= query_scale[:, None] * key_scale[None, :]
        else:
            products = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for offset in range(0, DIMENSION, BLOCK_D):
                query_tile = _load_points(queries, rows, query_count, offset + coordinates, DIMENSION)
                key_tile = _load_points(keys, columns, key_count, offset + coordinates, DIMENSION)
                a_high, a_low, a_scale = _split_rows(query_tile)
                b_high, b_low, b_scale = _split_rows(key_tile)
                products += _multiply_halves(a_high, a_low, b_high.T, b_low.T) * (
                    a_scale[:, None] * b_scale[None, :]
                )
        scores = _add_bias(products, terms, rows, columns, query_count, key_count)

        tile_maximum = tl.max(scores, 1)
        if MODE == "draw":  # The Gumbel-max trick, on the log-sum-exp of each tile.
            tile_total = tl.sum(compute_exp(scores - replace_negative_infinity(tile_maximum)[:, None]), 1)
            tile_maximum += tl.log(tile_total) + _generate_gumbel(seed_ptr, rows, tile + 0 * rows, 0)
        if MODE == "argmax" or MODE == "draw":
            best_tile = tl.where(tile_maximum > maximum, tile, best_tile)
            maximum = tl.where(tile_maximum > maximum, tile_maximum, maximum)
        else:
            new_maximum = tl.maximum(maximum, tile_maximum)
            shift = replace_negative_infinity(new_maximum)
            weights, decay = compute_exp(scores - shift[:, None]), compute_exp(maximum - shift)
            maximum, total = new_maximum, total * decay + tl.sum(weights, 1)
            if MODE == "mean":
                weight_high, weight_low, weight_scale = _split_rows(weights * key_scale[None, :])
                tile_sum = _multiply_halves(weight_high, weight_low, key_high, key_low)
                weighted_sum = weighted_sum * decay[:, None] + tile_sum * weight_scale[:, None]

    offsets, mask = tl.program_id(1).to(tl.int64) * query_count + rows, rows < query_count
    tl.store(partial_maximum_ptr + offsets, maximum, mask=mask)
    if MODE == "argmax" or MODE == "draw":
        tl.store(partial_ptr + offsets, best_tile, mask=mask)
    else:
        tl.store(partial_ptr + offsets, total, mask=mask)
    if MODE == "mean":
        sum_ptr = partial_sum_ptr + offsets[:, None] * DIMENSION + coordinates[None, :]
        tl.store(sum_ptr, weighted_sum, mask=mask[:, None] & (coordinates[None, :] < DIMENSION))


@triton.jit(do_not_specialize=["query_count", "key_count", "split_count"])
def pairwise_select_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    terms: tl.tuple,
    seed_ptr: tl.tensor,
    partial_maximum_ptr: tl.tensor,
    partial_tile_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    index_ptr: tl.tensor,
    query_count: int,
    key_count: int,
    split_count: int,
    DIMENSION: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program per query: finds the best split, and then the best key in that split's selected tile."""
    row, splits = tl.program_id(0), tl.arange(0, BLOCK_SPLITS)
    offsets = splits.to(tl.int64) * query_count + row
    maxima = tl.load(partial_maximum_ptr + offsets, mask=splits < split_count, other=-float("inf"))
    maximum, split = tl.max(maxima, 0), tl.argmax(maxima, 0)
    first_column = tl.load(partial_tile_ptr + split.to(tl.int64) * query_count + row) * BLOCK_N
    rows, columns = row + tl.arange(0, 1), first_column + tl.arange(0, BLOCK_N)

    partial_products = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for offset in range(0, DIMENSION, BLOCK_D):
        coordinates = offset + tl.arange(0, BLOCK_D)
        query = _load_points(queries, rows, query_count, coordinates, DIMENSION)
        partial_products += query * _load_points(keys, columns, key_count, coordinates, DIMENSION)
    scores = _add_bias(tl.sum(partial_products, 1)[None, :], terms, rows, columns, query_count, key_count)
    if seed_ptr is not None:
        scores += _generate_gumbel(seed_ptr, rows[:, None], columns[None, :], 1)
    index = first_column + tl.argmax(tl.where(scores == scores, scores, -float("inf")), 1)
    tl.store(maximum_ptr + row, maximum)
    tl.store(index_ptr + rows, tl.where(tl.abs(maximum) < float("inf"), index, key_count))
