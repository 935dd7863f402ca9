"""The generalized KL loss or cross entropy of each token, and its gradient. A kernel reads the logits once.

A row of an odd vocabulary, or of a slice, does not start at a 16-byte boundary. So each row is split into an
aligned body, which is accessed in 128-bit vectors, and the few edge columns before and after it.
The forward kernel saves the log-sum-exp over all columns but the data token's, as a maximum and a sum.
Leaving that column out keeps 1 - p(data) accurate when p(data) rounds to 1.
The cross entropy leaves the column of x_t out of the softmax, unless x_t is the data token.
"""

import functools
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmkernels.backends.triton.launcher import Launcher
from fmkernels.backends.triton.online_softmax import compute_exp, round_up_to_power_of_2, select_device
from fmkernels.backends.triton.token_rows import FLOAT32_MIN, compute_row_offset, view_as_rows

BLOCK_ELEMENTS, WARP_COUNT = 4096, 8
ALIGNMENT = 8  # In elements. A row's body starts at a multiple of this, and its length is one too.
VECTOR_WIDTH = tl.constexpr(8)
_LAYOUT_ARGUMENTS = ["token_count", "column_count", "inner_count", "offset", "outer_stride", "inner_stride"]


@triton.jit
def load_tokens(
    data_ptr: tl.tensor,
    x_t_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    token: tl.tensor,
    token_count: tl.tensor,
    column_count: tl.tensor,
) -> tl.tuple:
    """Returns (data, x_t, is_selected, is_valid). Only a valid token may be used as an offset."""
    is_selected = token < token_count
    if mask_ptr is not None:
        is_selected &= tl.load(mask_ptr + token, is_selected, other=0) != 0
    data, x_t = (
        tl.load(data_ptr + token, is_selected, other=0),
        tl.load(x_t_ptr + token, is_selected, other=0),
    )
    is_valid = is_selected & (data >= 0) & (data < column_count) & (x_t >= 0) & (x_t < column_count)
    return data.to(tl.int32), x_t.to(tl.int32), is_selected, is_valid


@triton.jit
def split_row(row_offset: tl.tensor, column_count: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tuple:
    """Returns the body's offset, first column and length, and the edge columns with their mask."""
    body_offset = (row_offset + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
    head_length = tl.minimum((body_offset - row_offset).to(tl.int32), column_count)
    body_length = (column_count - head_length) // ALIGNMENT * ALIGNMENT
    lane = tl.arange(0, 2 * ALIGNMENT)[None, :]
    edge_column = tl.where(lane < ALIGNMENT, lane, head_length + body_length + lane - ALIGNMENT)
    is_edge = tl.where(lane < ALIGNMENT, lane < head_length, edge_column < column_count)
    return body_offset, head_length, body_length, edge_column, is_edge


@triton.jit
def load_logits(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=-float("inf")).to(tl.float32)


@triton.jit
def compute_softmax_terms(other_max: tl.tensor, other_sum: tl.tensor, data_logit: tl.tensor) -> tl.tuple:
    """Returns the row's maximum, the softmax denominator relative to it, and 1 - p(data)."""
    row_max = tl.maximum(other_max, data_logit)
    other_mass = other_sum * tl.exp(other_max - row_max)
    total_mass = other_mass + tl.exp(data_logit - row_max)
    return row_max, total_mass, other_mass / total_mass


@triton.jit(do_not_specialize=_LAYOUT_ARGUMENTS)
def generalized_kl_forward_kernel(
    logits_ptr: tl.tensor,
    data_ptr: tl.tensor,
    x_t_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    token_count: tl.tensor,
    column_count: tl.tensor,
    inner_count: tl.tensor,
    offset: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    IS_CROSS_ENTROPY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    data, x_t, is_selected, is_valid = load_tokens(
        data_ptr, x_t_ptr, mask_ptr, token, token_count, column_count
    )
    row_offset = offset + compute_row_offset(token, inner_count, outer_stride, inner_stride)
    body_offset, head_length, body_length, edge_column, is_edge = split_row(
        row_offset, column_count, ALIGNMENT
    )
    row_ptr = logits_ptr + row_offset
    data_logit = load_logits(row_ptr + data, is_valid)
    if IS_CROSS_ENTROPY:
        is_edge &= edge_column != x_t
    edge_logits = load_logits(row_ptr + edge_column, is_valid & is_edge & (edge_column != data))

    # Each vector has its own running maximum and sum, so the loop needs no communication between threads.
    running_max = tl.full((ROWS, COLUMNS // VECTOR_WIDTH), FLOAT32_MIN, tl.float32)
    running_sum = tl.zeros((ROWS, COLUMNS // VECTOR_WIDTH), tl.float32)
    block_index = 0
    while block_index * COLUMNS < column_count:
        index = block_index * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        logits = load_logits(logits_ptr + body_offset + index, is_valid & (index < body_length))
        logits = tl.where(index == data - head_length, -float("inf"), logits)
        if IS_CROSS_ENTROPY:
            logits = tl.where(index == x_t - head_length, -float("inf"), logits)
        vectors = tl.reshape(logits, (ROWS, COLUMNS // VECTOR_WIDTH, VECTOR_WIDTH))
        new_max = tl.maximum(running_max, tl.max(vectors, 2))
        running_sum *= compute_exp(running_max - new_max)
        running_sum += tl.sum(compute_exp(vectors - new_max[:, :, None]), 2)
        running_max = new_max
        block_index += 1
    other_max = tl.maximum(tl.max(running_max, 1, keep_dims=True), tl.max(edge_logits, 1, keep_dims=True))
    other_sum = tl.sum(running_sum * tl.exp(running_max - other_max), 1, keep_dims=True)
    other_sum += tl.sum(tl.exp(edge_logits - other_max), 1, keep_dims=True)

    row_max, total_mass, complement = compute_softmax_terms(other_max, other_sum, data_logit)
    # -log1p(-complement): dividing by the rounded difference cancels its rounding error.
    rounded = 1 - complement
    small_nll = tl.where(rounded == 1, complement, tl.log(rounded) * complement / (rounded - 1))
    loss = tl.where(complement < 0.5, small_nll, (row_max - data_logit) + tl.log(total_mass))
    if not IS_CROSS_ENTROPY:
        p_x_t = tl.exp(load_logits(row_ptr + x_t, is_valid) - row_max) / total_mass
        loss = tl.where(data == x_t, complement, loss - p_x_t)
    tl.store(
        loss_ptr + token,
        tl.where(is_valid, loss, tl.where(is_selected, float("nan"), 0.0)),
        token < token_count,
    )
    tl.store(statistics_ptr + 2 * token, other_max, token < token_count)
    tl.store(statistics_ptr + 2 * token + 1, other_sum, token < token_count)


@triton.jit
def compute_gradient(
    logits: tl.tensor,
    column: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    data: tl.tensor,
    data_gradient: tl.tensor,
    x_t: tl.tensor,
    x_t_gradient: tl.tensor,
) -> tl.tensor:
    gradient = tl.where(column == x_t, x_t_gradient, scale * compute_exp(logits - row_max))
    return tl.where(column == data, data_gradient, gradient)


@triton.jit(do_not_specialize=[*_LAYOUT_ARGUMENTS, "gradient_outer_stride", "gradient_inner_stride"])
def generalized_kl_backward_kernel(
    logits_ptr: tl.tensor,
    data_ptr: tl.tensor,
    x_t_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    token_count: tl.tensor,
    column_count: tl.tensor,
    inner_count: tl.tensor,
    offset: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    gradient_outer_stride: tl.tensor,
    gradient_inner_stride: tl.tensor,
    SAME_ALIGNMENT: tl.constexpr,
    IS_CROSS_ENTROPY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    in_bounds = token < token_count
    data, x_t, is_selected, is_valid = load_tokens(
        data_ptr, x_t_ptr, mask_ptr, token, token_count, column_count
    )
    row_offset = offset + compute_row_offset(token, inner_count, outer_stride, inner_stride)
    body_offset, head_length, body_length, edge_column, is_edge = split_row(
        row_offset, column_count, ALIGNMENT
    )
    gradient_offset = compute_row_offset(token, inner_count, gradient_outer_stride, gradient_inner_stride)
    if SAME_ALIGNMENT:
        gradient_offset += offset
        gradient_body_offset = (gradient_offset + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
    else:
        gradient_body_offset = gradient_offset + head_length

    # A row that is not read has the logits (-inf, ...), and these defaults make its softmax terms finite.
    row_ptr = logits_ptr + row_offset
    data_logit = load_logits(row_ptr + data, is_valid)
    other_max = tl.load(statistics_ptr + 2 * token, is_valid, other=0.0)
    other_sum = tl.load(statistics_ptr + 2 * token + 1, is_valid, other=1.0)
    grad_output = tl.load(grad_output_ptr + token, is_valid, other=0.0)
    grad_output = tl.where(is_selected & ~is_valid, float("nan"), grad_output)
    row_max, total_mass, complement = compute_softmax_terms(other_max, other_sum, data_logit)
    if IS_CROSS_ENTROPY:
        scale, data_gradient, x_t_gradient = (
            grad_output / total_mass,
            -grad_output * complement,
            0 * grad_output,
        )
    else:
        p_data = tl.exp(data_logit - row_max) / total_mass
        p_x_t = tl.exp(load_logits(row_ptr + x_t, is_valid) - row_max) / total_mass
        scale = grad_output * tl.where(data == x_t, p_data, 1 + p_x_t) / total_mass
        data_gradient = grad_output * tl.where(data == x_t, -p_data * complement, p_x_t * p_data - complement)
        x_t_gradient = grad_output * p_x_t * p_x_t

    logits = load_logits(row_ptr + edge_column, is_valid & is_edge)
    # The gradient may overwrite the logits, and several threads load each of the values above.
    tl.debug_barrier()
    gradient = compute_gradient(logits, edge_column, row_max, scale, data, data_gradient, x_t, x_t_gradient)
    tl.store(gradient_ptr + gradient_offset + edge_column, gradient, in_bounds & is_edge)
    data_index, x_t_index, block_index = data - head_length, x_t - head_length, 0
    while block_index * COLUMNS < column_count:
        index = block_index * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        body_logits = load_logits(logits_ptr + body_offset + index, is_valid & (index < body_length))
        body_gradient = compute_gradient(
            body_logits, index, row_max, scale, data_index, data_gradient, x_t_index, x_t_gradient
        )
        tl.store(
            gradient_ptr + gradient_body_offset + index, body_gradient, in_bounds & (index < body_length)
        )
        block_index += 1


def _view_with_contiguous_columns(logits: Tensor) -> Tensor:
    return view_as_rows(logits if logits.stride(-1) == 1 else logits.contiguous())


@functools.lru_cache(maxsize=256)
def get_launcher(
    kernel: triton.JITFunction,
    device: torch.device,
    dtype: torch.dtype,
    has_mask: bool,
    token_count: int,
    column_count: int,
    *layout: int,
) -> Launcher:
    """`device` and `dtype` are only cache keys. `layout` is the kernel's arguments after `column_count`."""
    columns = min(max(round_up_to_power_of_2(column_count), 32), BLOCK_ELEMENTS)
    row_count = min(BLOCK_ELEMENTS // columns, 32)
    constants = token_count, column_count, *layout, row_count, columns, ALIGNMENT
    return Launcher(
        kernel, -(-token_count // row_count), constants if has_mask else (None, *constants), WARP_COUNT
    )


def _launch(
    kernel: triton.JITFunction,
    rows: Tensor,
    tensors: tuple[Tensor, ...],
    mask: Tensor | None,
    *constants: int,
) -> None:
    """Passes the logits as an aligned base and an offset: the JIT vectorizes only an aligned pointer."""
    (outer_count, inner_count, column_count), strides = rows.shape, rows.stride()[:2]
    base, offset = rows, rows.storage_offset() % ALIGNMENT
    if offset:
        base_shape = outer_count, inner_count, offset + column_count
        base = rows.as_strided(base_shape, (*strides, 1), rows.storage_offset() - offset)
    layout = outer_count * inner_count, column_count, inner_count, offset, *strides, *constants
    launcher = get_launcher(kernel, rows.device, rows.dtype, mask is not None, *layout)
    with select_device(rows):
        launcher.launch((base, *tensors) if mask is None else (base, *tensors, mask))


def compute_losses(
    logits: Tensor, data: Tensor, x_t: Tensor, mask: Tensor | None, is_cross_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Returns the [...] losses and the [..., 2] statistics. All but `logits` must be contiguous."""
    losses = torch.empty(data.shape, dtype=torch.float32, device=data.device)
    statistics = losses.new_empty((*data.shape, 2))
    rows = _view_with_contiguous_columns(logits)
    _launch(generalized_kl_forward_kernel, rows, (data, x_t, losses, statistics), mask, is_cross_entropy)
    return losses, statistics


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
    """Returns the gradient to `logits`.

    The "padded" layout gives each row the alignment of the logits' row, so that sliced logits get vector
    stores too. "in_place" overwrites the logits, which must be a matrix with aligned, contiguous rows.
    """
    rows = _view_with_contiguous_columns(logits)
    outer_count, inner_count, column_count = rows.shape
    offset = rows.storage_offset() % ALIGNMENT
    inner_stride = column_count + (rows.stride(1) - column_count) % ALIGNMENT * (inner_count > 1)
    outer_stride = inner_count * inner_stride
    outer_stride += (rows.stride(0) - outer_stride) % ALIGNMENT * (outer_count > 1)
    same_alignment = layout != "contiguous" or (offset == 0 and outer_stride == inner_count * column_count)
    if not same_alignment:
        offset, outer_stride, inner_stride = 0, inner_count * column_count, column_count
    if layout == "in_place":
        buffer, (outer_stride, inner_stride, _) = rows, rows.stride()
    else:
        buffer = rows.new_empty(offset + outer_count * outer_stride)
    tensors = data, x_t, statistics, grad_output, buffer
    constants = outer_stride, inner_stride, bool(same_alignment), is_cross_entropy
    _launch(generalized_kl_backward_kernel, rows, tensors, mask, *constants)
    return buffer.as_strided(rows.shape, (outer_stride, inner_stride, 1), offset).view(logits.shape)
