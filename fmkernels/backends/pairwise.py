"""The types of the pairwise reductions, and their implementation by tiled torch matmuls."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fmkernels.backends.hashing import hash_int64

Mode = Literal["argmax", "logsumexp", "mean", "draw"]

_CPU_TILE_ELEMENTS, _GPU_TILE_ELEMENTS = 2**21, 2**23
_CPU_TILE_KEYS, _GPU_TILE_KEYS = 2**11, 2**13
_ARGMAX_SEGMENT = 128
_SMALL_TILE_ELEMENTS = 2**15
_MIN_EXPONENT = -120.0  # exp2 is slow where its result is subnormal.


class PairwiseScores(NamedTuple):
    """The implicit matrix scores[i, j] = <queries[i], keys[j] - center> + bias_scale[i] bias[j].

    Attributes:
        queries: [B, D]. Their device runs the reduction, in float64 if they are float64 and else in float32.
        keys: [N, D] with N >= 1, in any real dtype and layout, on any device.
        bias: [N]. A key whose bias is -inf is excluded.
        center: [D], or None for 0.
        bias_scale: [B], or None for 1.
        query_groups: [B] integers. A score is -inf unless the query's group equals the key's.
        key_groups: [N] integers, given together with `query_groups`.
        key_rows: [N] indices on the keys' device, to reduce over keys[key_rows] without gathering them all.
    """

    queries: Tensor
    keys: Tensor
    bias: Tensor
    center: Tensor | None = None
    bias_scale: Tensor | None = None
    query_groups: Tensor | None = None
    key_groups: Tensor | None = None
    key_rows: Tensor | None = None

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.queries.dtype, torch.float32)


class PairwiseResult(NamedTuple):
    """The reduction of each row of scores. An attribute that the mode does not compute is empty.

    Attributes:
        maximum: [B] largest score. For "draw", it is the largest score plus Gumbel noise.
        key_index: [B] int64, for "argmax" and "draw". It is N for a row of NaN or without a finite score.
        log_sum_exp: [B], for "logsumexp" and "mean".
        mean: [B, D] softmax mean of keys - center, for "mean".
    """

    maximum: Tensor
    key_index: Tensor
    log_sum_exp: Tensor
    mean: Tensor


def allocate_result(queries: Tensor, mode: str) -> PairwiseResult:
    (query_count, dimension), selects_key = queries.shape, mode in ("argmax", "draw")
    dtype = torch.promote_types(queries.dtype, torch.float32)
    return PairwiseResult(
        queries.new_empty(query_count, dtype=dtype),
        queries.new_empty(query_count if selects_key else 0, dtype=torch.int64),
        queries.new_empty(0 if selects_key else query_count, dtype=dtype),
        queries.new_empty((query_count if mode == "mean" else 0, dimension), dtype=dtype),
    )


def get_keys_per_tile(queries: Tensor) -> int:
    if queries.is_cpu:
        return max(_CPU_TILE_KEYS, _CPU_TILE_ELEMENTS // max(queries.shape[0], queries.shape[1], 1))
    return _GPU_TILE_KEYS


def get_matmul_dtype(queries: Tensor) -> torch.dtype:
    """float64 where a global setting would let a float32 matmul round its inputs to TF32 or bfloat16."""
    library: Any = torch.backends.cuda if queries.is_cuda else torch.backends.mkldnn
    is_reduced = library.matmul.fp32_precision in ("tf32", "bf16") and not queries.is_mps
    return torch.promote_types(queries.dtype, torch.float64 if is_reduced else torch.float32)


def _find_argmax(tile: Tensor, result: PairwiseResult) -> None:
    """amax is vectorized and argmax is not, so only the segment with the maximum is searched."""
    segments = tile.view(len(tile), -1, min(tile.shape[1], _ARGMAX_SEGMENT))
    maximum, segment_index = segments.amax(2).max(1)
    offset = segments[torch.arange(len(tile), device=tile.device), segment_index].argmax(1)
    result.maximum.copy_(maximum)
    torch.add(offset, segment_index, alpha=segments.shape[2], out=result.key_index)


def _reduce_softmax(tile: Tensor, keys: Tensor, uniforms: Tensor, mode: str, result: PairwiseResult) -> None:
    maximum = tile.amax(1)
    tile -= maximum.nan_to_num(math.nan, math.inf, 0.0)[:, None]
    tile *= math.log2(math.e)  # On the CPU, exp2 takes half the time of exp.
    weights = (tile if mode == "mean" else tile.clamp_(min=_MIN_EXPONENT)).exp2_()
    if mode == "draw":
        cumulative = weights.cumsum_(1)
        total = cumulative[:, -1]
        thresholds = (total * uniforms[:, 0]).to(tile.dtype)
        result.key_index.copy_(torch.searchsorted(cumulative, thresholds[:, None])[:, 0])
        result.maximum.copy_(maximum + total.log() - (-torch.log1p(-uniforms[:, 1])).log())
        return
    total = weights.sum(1)
    result.maximum.copy_(maximum)
    result.log_sum_exp.copy_(maximum + total.log())
    if mode == "mean":
        result.mean.copy_(weights @ keys / total.clamp(min=1)[:, None])


def _generate_uniforms(seed: Tensor, query_count: int) -> Tensor:
    """[query_count, 2] float32 values in (0, 1), with a resolution of 2^-32 near 0."""
    counters = torch.arange(2 * query_count, device=seed.device).view(-1, 2)
    bits = hash_int64(hash_int64(seed) + counters) & (2**32 - 1)
    return ((bits + 0.5).float() * 2.0**-32).clamp_(max=1 - 2.0**-24)


def _reduce_one_tile(scores: PairwiseScores, mode: str, seed: Tensor | None) -> PairwiseResult:
    """Reads the keys in place. For few queries, a copy with the bias appended costs more than the scores."""
    keys, result = scores.keys, allocate_result(scores.queries, mode)
    tile = torch.addmm(scores.bias.to(keys.dtype), scores.queries.to(keys.dtype), keys.T)
    if scores.query_groups is not None and scores.key_groups is not None:
        tile.masked_fill_(scores.query_groups[:, None] != scores.key_groups, -math.inf)
    if mode == "argmax":
        maximum, key_index = tile.max(1)
        return result._replace(maximum=maximum.to(result.maximum.dtype), key_index=key_index)
    _reduce_softmax(tile, keys, tile if seed is None else _generate_uniforms(seed, len(tile)), mode, result)
    return result


def reduce_by_matmul(scores: PairwiseScores, mode: str, seed: Tensor | None) -> PairwiseResult:
    """Reduces over one chunk of keys, already centered and in the matmul's dtype, in tiles of queries."""
    queries, keys = scores.queries, scores.keys
    key_count, dimension = keys.shape
    is_small = len(queries) <= dimension or len(queries) * key_count <= _SMALL_TILE_ELEMENTS
    if is_small and scores.bias_scale is None:
        return _reduce_one_tile(scores, mode, seed)
    # The bias is one more column of the matmul.
    padding = -key_count % _ARGMAX_SEGMENT if mode == "argmax" and key_count > _ARGMAX_SEGMENT else 0
    extended_keys = keys.new_zeros(key_count + padding, dimension + 1)
    extended_keys[:key_count, :-1], extended_keys[:key_count, -1] = keys, scores.bias
    bias_scale = keys.new_ones(len(queries)) if scores.bias_scale is None else scores.bias_scale
    uniforms = bias_scale if seed is None else _generate_uniforms(seed, len(queries))

    result = allocate_result(queries, mode)
    tile_elements = _CPU_TILE_ELEMENTS if queries.is_cpu else _GPU_TILE_ELEMENTS
    tile_rows = max(tile_elements // max(len(extended_keys), dimension), 1)
    buffer = keys.new_empty(min(tile_rows, len(queries)), len(extended_keys))
    for start in range(0, len(queries), tile_rows):
        rows = slice(start, start + tile_rows)
        extended_queries = torch.cat([queries[rows], bias_scale[rows, None]], dim=1).to(keys.dtype)
        tile = torch.mm(extended_queries, extended_keys.T, out=buffer[: len(extended_queries)])
        if padding:
            tile[:, key_count:] = -math.inf
        if scores.query_groups is not None and scores.key_groups is not None:
            tile[:, :key_count].masked_fill_(scores.query_groups[rows, None] != scores.key_groups, -math.inf)
        tile_result = PairwiseResult(*[output[rows] for output in result])
        if mode == "argmax":
            _find_argmax(tile, tile_result)
        else:
            _reduce_softmax(tile, keys, uniforms[rows], mode, tile_result)
    return result
