"""The Triton kernel for the tangent of attention, which never stores the scores.

With P = softmax(scale Q K^T + mask), O = P V and the scores' tangent T = scale (dQ K^T + Q dK^T) + dmask,

    dO = P dV + (P * T) V - rowsum(P * T) O.

One program computes a block of queries, with an online softmax over blocks of keys as in FlashAttention.
"""

# A tuple grows as a static loop unrolls, and Triton cannot compile an annotation that says so.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _offset_head(
    pointer: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, ALIGNMENT: tl.constexpr,
) -> tuple:  # fmt: skip
    """Returns the head's address and row stride. Rounding proves the strides' alignment to the compiler."""
    offset = batch * (strides[0] // ALIGNMENT * ALIGNMENT) + head * (strides[1] // ALIGNMENT * ALIGNMENT)
    return pointer + offset, strides[2] // ALIGNMENT * ALIGNMENT


@triton.jit
def _get_tile_addresses(
    matrix: tl.tuple, first_row: tl.tensor, row_count: tl.tensor, ROW_BLOCK: tl.constexpr,
    HEAD_SIZE: tl.constexpr, WIDTHS: tl.constexpr, PART: tl.constexpr, CHECK_ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Returns the addresses and validity of ROW_BLOCK rows, in the columns of one part of the head."""
    rows = tl.arange(0, ROW_BLOCK)[:, None]
    columns = PART * WIDTHS[0] + tl.arange(0, WIDTHS[PART])[None, :]
    is_valid = columns < HEAD_SIZE
    if CHECK_ROWS:
        is_valid = is_valid & (first_row + rows < row_count)
    return matrix[0] + tl.cast(first_row, tl.int64) * matrix[1] + (rows * matrix[1] + columns), is_valid


@triton.jit
def _load_tiles(
    matrix: tl.tuple, first_row: tl.tensor, row_count: tl.tensor, ROW_BLOCK: tl.constexpr,
    HEAD_SIZE: tl.constexpr, WIDTHS: tl.constexpr, CHECK_ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Returns a tuple with a zero-padded tile for each part of the head."""
    tiles = ()
    for part in tl.static_range(len(WIDTHS)):
        addresses, is_valid = _get_tile_addresses(
            matrix, first_row, row_count, ROW_BLOCK, HEAD_SIZE, WIDTHS, part, CHECK_ROWS
        )
        tiles += (tl.load(addresses, mask=is_valid, other=0.0),)
    return tiles


@triton.jit
def _load_mask_tile(
    pointer: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, first_query: tl.tensor,
    first_key: tl.tensor, lengths: tl.tuple, QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """If QUERY_BLOCK is 1, the mask is broadcast over the queries. `lengths` counts queries and keys."""
    queries, keys = tl.arange(0, QUERY_BLOCK)[:, None], tl.arange(0, KEY_BLOCK)[None, :]
    pointer += batch * strides[0] + head * strides[1]
    pointer += tl.cast(first_query, tl.int64) * strides[2] + tl.cast(first_key, tl.int64) * strides[3]
    is_valid = (first_query + queries < lengths[0]) & (first_key + keys < lengths[1])
    if QUERY_BLOCK == 1:
        is_valid = first_key + keys < lengths[1]
    return tl.load(pointer + (queries * strides[2] + keys * strides[3]), mask=is_valid, other=0)


@triton.jit
def _add_row_products(
    total: tl.tensor, left_tiles: tl.tuple, right_tiles: tl.tuple, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns total + left right^T."""
    for part in tl.static_range(len(left_tiles)):
        total = tl.dot(left_tiles[part], right_tiles[part].T, total, input_precision=PRECISION)
    return total


@triton.jit
def _add_weighted_rows(
    totals: tl.tuple, weights: tl.tensor, tiles: tl.tuple, PRECISION: tl.constexpr,
) -> tuple:  # fmt: skip
    """Returns totals + weights tiles, for each part of the head."""
    results = ()
    for part in tl.static_range(len(tiles)):
        results += (tl.dot(weights.to(tiles[0].dtype), tiles[part], totals[part], input_precision=PRECISION),)
    return results


@triton.jit
def _wait_for_products(totals: tl.tuple) -> tuple:
    """This identity emits no instruction, but ends the asynchronous products within their iteration.

    If one stays in flight across iterations, the ptxas of Triton 3.6 serializes every wgmma of the kernel.
    """
    results = ()
    for part in tl.static_range(len(totals)):
        results += (tl.inline_asm_elementwise("", "=f,0", [totals[part]], tl.float32, True, 1),)
    return results


@triton.jit
def attention_tangent_kernel(
    query_ptr: tl.tensor, key_ptr: tl.tensor, value_ptr: tl.tensor, mask_ptr: tl.tensor,
    d_query_ptr: tl.tensor, d_key_ptr: tl.tensor, d_value_ptr: tl.tensor, d_mask_ptr: tl.tensor,
    output_ptr: tl.tensor, d_output_ptr: tl.tensor, scale: tl.tensor, query_strides: tl.tuple,
    key_strides: tl.tuple, value_strides: tl.tuple, mask_strides: tl.tuple, d_query_strides: tl.tuple,
    d_key_strides: tl.tuple, d_value_strides: tl.tuple, d_mask_strides: tl.tuple, output_strides: tl.tuple,
    d_output_strides: tl.tuple, head_count: tl.tensor, key_group_size: tl.tensor,
    value_group_size: tl.tensor, query_length: tl.tensor, key_length: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEY_WIDTHS: tl.constexpr, VALUE_WIDTHS: tl.constexpr,
    IS_CAUSAL: tl.constexpr, MASK_ROWS: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr,
    IS_HOPPER: tl.constexpr, QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A `d_` prefix marks a tangent. An absent mask or tangent has the strides None, and any pointer."""
    query_block_count = (query_length + QUERY_BLOCK - 1) // QUERY_BLOCK
    # The order is reversed, so that with a causal mask the longest programs start first.
    first_query = (query_block_count - 1 - tl.program_id(0) % query_block_count) * QUERY_BLOCK
    head_index = tl.program_id(0) // query_block_count
    batch, head = (head_index // head_count).to(tl.int64), head_index % head_count
    key_head, value_head = (head // key_group_size).to(tl.int64), (head // value_group_size).to(tl.int64)
    head, lengths = head.to(tl.int64), (query_length, key_length)

    query = _offset_head(query_ptr, query_strides, batch, head, ALIGNMENT)
    key = _offset_head(key_ptr, key_strides, batch, key_head, ALIGNMENT)
    value = _offset_head(value_ptr, value_strides, batch, value_head, ALIGNMENT)
    q = _load_tiles(query, first_query, query_length, QUERY_BLOCK, KEY_SIZE, KEY_WIDTHS, True)
    if d_query_strides is not None:
        d_query = _offset_head(d_query_ptr, d_query_strides, batch, head, ALIGNMENT)
        dq = _load_tiles(d_query, first_query, query_length, QUERY_BLOCK, KEY_SIZE, KEY_WIDTHS, True)
    if d_key_strides is not None:
        d_key = _offset_head(d_key_ptr, d_key_strides, batch, key_head, ALIGNMENT)
    if d_value_strides is not None:
        d_value = _offset_head(d_value_ptr, d_value_strides, batch, value_head, ALIGNMENT)

    row_max = tl.full((QUERY_BLOCK,), -float("inf"), tl.float32)
    weight_sum = tl.zeros((QUERY_BLOCK,), tl.float32)
    d_weight_sum = tl.zeros((QUERY_BLOCK,), tl.float32)
    # dO does not change if a constant is subtracted from a row of T. Subtracting the row's mean over the
    # first block keeps a shared offset, such as a time embedding adds to dK, out of the 16-bit products.
    center = tl.zeros((QUERY_BLOCK,), tl.float32)
    totals = ()
    for part in tl.static_range(len(VALUE_WIDTHS)):
        totals += (tl.zeros((QUERY_BLOCK, tl.constexpr(VALUE_WIDTHS[part])), tl.float32),)

    # Boundary blocks (the last one, and those on the causal diagonal) come first. The rest need no checks.
    key_end = key_length
    boundary_start = (key_length - 1) // KEY_BLOCK * KEY_BLOCK
    if IS_CAUSAL:
        key_end = tl.minimum(key_length, first_query + QUERY_BLOCK)
        boundary_start = tl.minimum(boundary_start, first_query // KEY_BLOCK * KEY_BLOCK)
    for is_boundary in tl.static_range(1, -1, -1):
        for first_key in tl.range(
            boundary_start if is_boundary else 0, key_end if is_boundary else boundary_start, KEY_BLOCK,
            num_stages=1 if is_boundary else None,
        ):  # fmt: skip
            k = _load_tiles(key, first_key, key_length, KEY_BLOCK, KEY_SIZE, KEY_WIDTHS, is_boundary)
            zeros = tl.zeros((QUERY_BLOCK, KEY_BLOCK), tl.float32)
            scores, d_scores = _add_row_products(zeros, q, k, PRECISION), zeros
            if d_query_strides is not None:
                d_scores = _add_row_products(d_scores, dq, k, PRECISION)
            if d_key_strides is not None:
                dk = _load_tiles(d_key, first_key, key_length, KEY_BLOCK, KEY_SIZE, KEY_WIDTHS, is_boundary)
                d_scores = _add_row_products(d_scores, q, dk, PRECISION)
            d_scores = d_scores * scale - center[:, None]
            if d_mask_strides is not None:
                d_scores += _load_mask_tile(
                    d_mask_ptr, d_mask_strides, batch, head, first_query, first_key, lengths, MASK_ROWS,
                    KEY_BLOCK,
                )  # fmt: skip

            # Scores are in base 2, except with an additive mask: finfo.min times LOG2_E would overflow.
            to_base_2 = 1.0
            if mask_strides is None:
                scores *= scale * LOG2_E
            else:
                mask = _load_mask_tile(
                    mask_ptr, mask_strides, batch, head, first_query, first_key, lengths, MASK_ROWS, KEY_BLOCK
                )
                if mask.dtype.is_floating():
                    scores, to_base_2 = scores * scale + mask.to(tl.float32), LOG2_E
                else:
                    scores = tl.where(mask != 0, scores * (scale * LOG2_E), -float("inf"))
            if is_boundary:
                keys = first_key + tl.arange(0, KEY_BLOCK)[None, :]
                is_visible = keys < key_length
                if IS_CAUSAL:
                    is_visible = is_visible & (keys <= first_query + tl.arange(0, QUERY_BLOCK)[:, None])
                scores = tl.where(is_visible, scores, -float("inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            finite_max = tl.where(new_max == -float("inf"), 0.0, new_max)
            weights = tl.exp2((scores - finite_max[:, None]) * to_base_2)
            rescale = tl.exp2((row_max - finite_max) * to_base_2)
            block_sum = tl.sum(weights, 1)
            if is_boundary:
                block_mean = tl.sum(weights * d_scores, 1) / block_sum
                shift = tl.where((weight_sum == 0) & (block_sum > 0), block_mean, 0.0)
                center, d_scores = center + shift, d_scores - shift[:, None]
            d_weights = weights * d_scores
            row_max, weight_sum = new_max, weight_sum * rescale + block_sum
            d_weight_sum = d_weight_sum * rescale + tl.sum(d_weights, 1)

            rescaled = ()
            for part in tl.static_range(len(VALUE_WIDTHS)):
                rescaled += (totals[part] * rescale[:, None],)
            if d_value_strides is not None:
                dv = _load_tiles(
                    d_value, first_key, key_length, KEY_BLOCK, VALUE_SIZE, VALUE_WIDTHS, is_boundary
                )
                rescaled = _add_weighted_rows(rescaled, weights, dv, PRECISION)
            v = _load_tiles(value, first_key, key_length, KEY_BLOCK, VALUE_SIZE, VALUE_WIDTHS, is_boundary)
            totals = _add_weighted_rows(rescaled, d_weights, v, PRECISION)
            if IS_HOPPER:
                totals = _wait_for_products(totals)

    output = _offset_head(output_ptr, output_strides, batch, head, ALIGNMENT)
    d_output = _offset_head(d_output_ptr, d_output_strides, batch, head, ALIGNMENT)
    o = _load_tiles(output, first_query, query_length, QUERY_BLOCK, VALUE_SIZE, VALUE_WIDTHS, True)
    normalizer = tl.where(weight_sum == 0, 0.0, 1 / weight_sum)  # A fully masked row has the tangent 0.
    for part in tl.static_range(len(VALUE_WIDTHS)):
        tangent = (totals[part] - d_weight_sum[:, None] * o[part].to(tl.float32)) * normalizer[:, None]
        addresses, is_valid = _get_tile_addresses(
            d_output, first_query, query_length, QUERY_BLOCK, VALUE_SIZE, VALUE_WIDTHS, part, True
        )
        tl.store(addresses, tangent.to(d_output_ptr.dtype.element_ty), mask=is_valid)
