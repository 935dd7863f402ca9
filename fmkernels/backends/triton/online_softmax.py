"""Online softmax over tiles of keys, and the merge of partial results from splits of the keys.

A kernel's grid has one axis for blocks of queries and one for splits of the keys, so that a small batch
still fills the GPU. Each split writes partial results [splits, B], which a second kernel merges in a fixed
order.
"""

import contextlib
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_SPLITS = 128
_TARGET_PROGRAM_COUNT = 1056  # Eight for each multiprocessor of an H100.
_MERGE_BLOCK_D = 32


class KeySplits(NamedTuple):
    split_count: int
    keys_per_split: int


def split_keys(
    key_count: int, block_keys: int, programs_per_split: int, max_split_count: int = MAX_SPLITS
) -> KeySplits:
    split_count = min(max(_TARGET_PROGRAM_COUNT // programs_per_split, 1), max_split_count, MAX_SPLITS)
    keys_per_split = -(-key_count // (block_keys * split_count)) * block_keys
    return KeySplits(-(-key_count // keys_per_split), keys_per_split)


def round_up_to_power_of_2(value: int) -> int:
    """As `triton.next_power_of_2`, without the host time of its constexpr wrapper."""
    return 1 << (value - 1).bit_length()


def select_device(tensor: Tensor) -> contextlib.AbstractContextManager:
    """Makes the tensor's GPU current. A negative index is a no-op, for CPU tensors in the interpreter."""
    return torch.cuda.device(tensor.get_device())


@triton.jit
def compute_exp(values: tl.tensor) -> tl.tensor:
    """exp2 flushes subnormal results to 0, which saves three of tl.exp's five float32 instructions."""
    return tl.exp(values) if values.dtype == tl.float64 else tl.exp2(values * 1.4426950408889634)


@triton.jit
def replace_negative_infinity(maximum: tl.tensor) -> tl.tensor:
    """The value to subtract before exp, which avoids -inf - -inf while a row has no finite score."""
    return tl.where(maximum == -float("inf"), 0.0, maximum)


@triton.jit
def split_program_index(DIMENSION: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    """Returns a program's row and block of coordinates. Only the first grid axis can exceed 65,535."""
    block_count: tl.constexpr = (DIMENSION + BLOCK_D - 1) // BLOCK_D
    return tl.program_id(0) // block_count, tl.program_id(0) % block_count


@triton.jit(do_not_specialize=["query_count", "split_count"])
def merge_softmax_splits_kernel(
    partial_maximum_ptr: tl.tensor,
    partial_total_ptr: tl.tensor,
    partial_sum_ptr: tl.tensor,
    maximum_ptr: tl.tensor,
    log_sum_exp_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    row_index_ptr: tl.tensor,
    row_count_ptr: tl.tensor,
    query_count: int,
    split_count: int,
    DIMENSION: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program per query and block of coordinates."""
    query, coordinate_block = split_program_index(DIMENSION, BLOCK_D)
    query = query.to(tl.int64)
    row = query
    if row_index_ptr is not None:
        if query >= tl.load(row_count_ptr):
            return
        row = tl.load(row_index_ptr + query)
    splits = tl.arange(0, BLOCK_SPLITS)
    offsets, mask = splits.to(tl.int64) * query_count + query, splits < split_count
    maxima = tl.load(partial_maximum_ptr + offsets, mask=mask, other=-float("inf"))
    maximum = tl.max(maxima, 0)
    weights = tl.exp(maxima - replace_negative_infinity(maximum))
    total = tl.sum(weights * tl.load(partial_total_ptr + offsets, mask=mask, other=0.0), 0)
    if coordinate_block == 0:
        tl.store(log_sum_exp_ptr + row, maximum + tl.log(total))
        if maximum_ptr is not None:
            tl.store(maximum_ptr + row, maximum)
    if mean_ptr is not None:
        coordinates = coordinate_block * BLOCK_D + tl.arange(0, BLOCK_D)
        sums = tl.load(
            partial_sum_ptr + offsets[:, None] * DIMENSION + coordinates[None, :],
            mask=mask[:, None] & (coordinates[None, :] < DIMENSION),
            other=0.0,
        )
        mean = tl.sum(weights[:, None] * sums, 0) / tl.where(total == 0, 1.0, total)
        tl.store(mean_ptr + row * DIMENSION + coordinates, mean, mask=coordinates < DIMENSION)


def merge_softmax_splits(
    partials: tuple[Tensor, Tensor, Tensor | None],
    outputs: tuple[Tensor | None, Tensor, Tensor | None],
    row_indices: Tensor | None = None,
    row_count: Tensor | None = None,
) -> None:
    """Merges partial (maxima, totals, weighted sums) into (maximum, log-sum-exp, mean).

    With `row_indices`, only the first `row_count` queries are merged, into those rows of the outputs.
    """
    split_count, query_count = partials[0].shape
    dimension = 1 if outputs[2] is None else outputs[2].shape[1]
    block_d = min(round_up_to_power_of_2(dimension), _MERGE_BLOCK_D)
    merge_softmax_splits_kernel[(query_count * -(-dimension // block_d),)](
        *partials,
        *outputs,
        row_indices,
        row_count,
        query_count,
        split_count,
        dimension,
        MAX_SPLITS,
        block_d,
        num_warps=1 if block_d <= 4 else 4,
        enable_fp_fusion=True,
    )
