"""Reduces the scores <query, key> + bias over the keys without storing them, on any device.

The reductions are deterministic, never synchronize, have no gradient, and are as accurate as float32
matmuls whatever the autocast and TF32 settings.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels.backends import pairwise as matmul_backend
from fmkernels.backends.pairwise import Mode, PairwiseResult, PairwiseScores, allocate_result
from fmkernels.ops.library import register_op
from fmkernels.ops.noise import draw_seed
from fmkernels.ops.tracing import needs_dispatcher

KEY_CHUNK_ELEMENTS = 2**24
"""The most key elements that are converted, gathered or copied between devices at once."""

MAX_TRITON_MEAN_DIMENSION = 128
"""Above this, the accumulator of the mean does not fit in registers, and matmuls are faster."""

_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SCORE_FIELDS = PairwiseScores._fields  # torch 2.11 cannot compile the unpacking of a NamedTuple.


def iterate_key_chunks(
    scores: PairwiseScores, dtype: torch.dtype, max_keys: int = KEY_CHUNK_ELEMENTS
) -> Iterator[tuple[slice, Tensor]]:
    """Yields ranges of keys, and those keys centered and in `dtype` on the queries' device."""
    keys, center, device = scores.keys, scores.center, scores.queries.device
    chunk_size = max(min(max_keys, KEY_CHUNK_ELEMENTS // max(keys.shape[1], 1)), 1)
    for start in range(0, len(scores.bias), chunk_size):
        columns = slice(start, start + chunk_size)
        chunk = keys[columns] if scores.key_rows is None else keys[scores.key_rows[columns]]
        chunk = chunk.to(device, non_blocking=chunk.is_cpu)
        if center is not None:
            chunk = chunk.to(torch.promote_types(center.dtype, dtype)) - center
        yield columns, chunk.to(dtype)


def _merge_results(left: PairwiseResult, right: PairwiseResult, key_offset: int, mode: str) -> PairwiseResult:
    """Combines the results of two ranges of keys. Ties go to the lower index."""
    maximum = torch.maximum(left.maximum, right.maximum)
    if mode in ("argmax", "draw"):
        index = torch.where(right.maximum > left.maximum, right.key_index + key_offset, left.key_index)
        return left._replace(maximum=maximum, key_index=index)
    mean = left.mean
    if mode == "mean":
        right_weight = (right.log_sum_exp - left.log_sum_exp).nan_to_num(0.0).sigmoid()
        mean = mean.lerp(right.mean, right_weight[:, None])
    return PairwiseResult(maximum, left.key_index, left.log_sum_exp.logaddexp(right.log_sum_exp), mean)


def _reduce(scores: PairwiseScores, mode: str, seed: Tensor | None) -> PairwiseResult:
    queries, keys = scores.queries, scores.keys
    if len(queries) == 0:
        return allocate_result(queries, mode)
    dimension = queries.shape[1]
    is_too_wide = mode == "mean" and dimension > MAX_TRITON_MEAN_DIMENSION
    reason = f"a softmax mean of dimension {dimension}" if is_too_wide else None
    if dimension and backends.should_use_triton(queries, reason):
        from fmkernels.backends.triton.pairwise import reduce_by_kernel as reduce_chunk

        if keys.device == queries.device and keys.dtype in _TRITON_DTYPES and scores.key_rows is None:
            return reduce_chunk(scores, mode, seed)
        chunks = iterate_key_chunks(scores, torch.float32)
    else:
        reduce_chunk, max_keys = matmul_backend.reduce_by_matmul, matmul_backend.get_keys_per_tile(queries)
        chunks = iterate_key_chunks(scores, matmul_backend.get_matmul_dtype(queries), max_keys)

    result = None
    with torch.autocast(queries.device.type, enabled=False):
        for columns, chunk in chunks:
            key_groups = None if scores.key_groups is None else scores.key_groups[columns]
            chunk_scores = PairwiseScores(
                queries, chunk, scores.bias[columns], None, scores.bias_scale, scores.query_groups, key_groups
            )
            chunk_result = reduce_chunk(chunk_scores, mode, None if seed is None else seed ^ columns.start)
            result = _merge_results(result, chunk_result, columns.start, mode) if result else chunk_result
    assert result is not None
    if mode in ("argmax", "draw"):
        result.key_index.masked_fill_(~result.maximum.isfinite(), len(scores.bias))
    return result


_reduce_op = register_op(
    "pairwise_reduce(Tensor?[] scores, str mode, Tensor? seed) -> Tensor[]",
    lambda scores, mode, seed: list(_reduce(PairwiseScores._make(scores), mode, seed)),
    fake=lambda scores, mode, seed: list(allocate_result(scores[0], mode)),
)


def reduce_pairwise(
    scores: PairwiseScores, mode: Mode, generator: torch.Generator | None = None
) -> PairwiseResult:
    """Reduces each row of `scores`, none of whose tensors may require a gradient.

    Args:
        scores: The implicit [B, N] matrix.
        mode: "argmax", "logsumexp", "mean" for the softmax mean of the keys, or "draw" for a sample of the
            key index from the softmax.
        generator: The source of the seed for "draw".
    """
    seed = draw_seed(scores.queries.device, generator) if mode == "draw" else None
    if needs_dispatcher(scores.queries, scores.keys, scores.bias):
        return PairwiseResult(*_reduce_op([getattr(scores, name) for name in _SCORE_FIELDS], mode, seed))
    return _reduce(scores, mode, seed)
