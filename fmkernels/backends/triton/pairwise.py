"""Launches the kernels of the pairwise reductions."""

from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.backends.pairwise import PairwiseResult, PairwiseScores, allocate_result
from fmkernels.backends.triton import online_softmax, pairwise_kernels
from fmkernels.backends.triton.launcher import get_shared_memory_limit

_TENSOR_CORE_TILE_BYTES = 99 * 1024


class TileConfig(NamedTuple):
    block_queries: int
    block_keys: int
    block_coordinates: int
    warp_count: int
    stage_count: int


def select_tile_config(dimension: int, mode: str) -> TileConfig:
    """Returns a tile that fits the current GPU's shared memory."""
    padded_dimension = max(online_softmax.round_up_to_power_of_2(dimension), 16)
    if get_shared_memory_limit() < _TENSOR_CORE_TILE_BYTES:
        return TileConfig(32, 16 if dimension > 64 else 32, 32 if dimension > 128 else padded_dimension, 4, 1)
    if dimension > 128:
        return TileConfig(128, 64, 32, 8, 2)
    if mode == "mean":
        return (
            TileConfig(64, 32, 128, 4, 2) if dimension > 64 else TileConfig(128, 64, padded_dimension, 8, 2)
        )
    if dimension <= 32:  # Each block of queries splits the keys again, so larger blocks do less work.
        return TileConfig(256, 64, padded_dimension, 8, 2)
    return TileConfig(128, 32 if dimension > 64 else 64, padded_dimension, 4, 2)


def _to_dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()


def reduce_by_kernel(scores: PairwiseScores, mode: str, seed: Tensor | None) -> PairwiseResult:
    """Reduces over float32, bfloat16 or float16 keys on the queries' device, in place and in any layout."""
    queries, keys = scores.queries, scores.keys
    (query_count, dimension), key_count = queries.shape, keys.shape[0]
    with online_softmax.select_device(queries):
        config = select_tile_config(dimension, mode)
    query_block_count = -(-query_count // config.block_queries)
    split_count, keys_per_split = online_softmax.split_keys(key_count, config.block_keys, query_block_count)
    operands = (
        (queries, *queries.stride(), None),
        (keys, *keys.stride(), _to_dense(scores.center, torch.float32)),
        (
            _to_dense(scores.bias, torch.float32),
            _to_dense(scores.bias_scale, torch.float32),
            _to_dense(scores.query_groups, torch.int64),
            _to_dense(scores.key_groups, torch.int64),
        ),
        seed,
    )
    selects_key = mode in ("argmax", "draw")
    maxima = queries.new_empty((split_count, query_count), dtype=torch.float32)
    partials = torch.empty_like(maxima, dtype=torch.int32 if selects_key else torch.float32)
    sums = maxima.new_empty(split_count, query_count, dimension) if mode == "mean" else None
    with online_softmax.select_device(queries):
        pairwise_kernels.pairwise_reduce_kernel[query_block_count, split_count](
            *operands,
            maxima,
            partials,
            sums,
            query_count,
            key_count,
            keys_per_split // config.block_keys,
            dimension,
            mode,
            config.block_queries,
            config.block_keys,
            config.block_coordinates,
            num_warps=config.warp_count,
            num_stages=config.stage_count,
            enable_fp_fusion=True,
        )
        result = allocate_result(queries, mode)
        if not selects_key:
            outputs = result.maximum, result.log_sum_exp, None if sums is None else result.mean
            online_softmax.merge_softmax_splits((maxima, partials, sums), outputs)
            return result
        pairwise_kernels.pairwise_select_kernel[(query_count,)](
            *operands,
            maxima,
            partials,
            result.maximum,
            result.key_index,
            query_count,
            key_count,
            split_count,
            dimension,
            online_softmax.MAX_SPLITS,
            config.block_keys,
            min(config.block_coordinates, 32),
            enable_fp_fusion=True,
        )
    return result
