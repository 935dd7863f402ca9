"""Attention and its tangent in differentiable torch ops, for any device and dtype."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._torch_compat import apply_softmax_jacobian

# The number of scores in a chunk. On a CPU a chunk should stay in the cache; elsewhere launches cost more.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2**19, 2**25


class AttentionOperands(NamedTuple):
    """[batch, heads, length, head size] tensors, and a [batch, heads, queries, keys] mask.

    Dimensions of size 1 are broadcast, and key and value may have fewer heads. `d_` marks a tangent.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    d_query: Tensor | None
    d_key: Tensor | None
    d_value: Tensor | None
    d_mask: Tensor | None


type ChunkIndex = tuple[slice, slice, slice]


def compute_weights(
    scaled_query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    first_query: int = 0,
    softmax: Callable[[Tensor], Tensor] = lambda scores: scores.softmax(-1),
) -> Tensor:
    """Returns the softmax of the scores, or 0 in a fully masked row. `first_query` offsets a causal mask."""
    scores = scaled_query @ key.mT
    if is_causal:
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(
            first_query + 1
        )
        scores = scores.masked_fill(is_future, -math.inf)
    if mask is None:
        return softmax(scores)
    scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    is_fully_masked = (scores == -math.inf).all(-1, keepdim=True)
    return softmax(scores.masked_fill(is_fully_masked, 0)).masked_fill(is_fully_masked, 0)


def _iterate_chunks(operands: AttentionOperands, output_shape: torch.Size) -> Iterator[ChunkIndex]:
    budget = _CPU_CHUNK_SIZE if operands.query.is_cpu else _ACCELERATOR_CHUNK_SIZE
    row_count = max(budget // operands.key.shape[2], 16)
    slices: list[list[slice]] = []
    for size in reversed(output_shape[:3]):
        step = max(row_count, 1)
        slices.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        row_count //= size
    return itertools.product(*slices)  # type: ignore[return-value]


def _select_heads(tensor: Tensor, index: ChunkIndex, head_count: int) -> Tensor:
    batches, heads, _ = index
    tensor = tensor[batches] if tensor.shape[0] > 1 else tensor
    if tensor.shape[1] in (1, head_count):
        return tensor[:, heads] if tensor.shape[1] > 1 else tensor
    group_size = head_count // tensor.shape[1]
    return tensor[:, torch.arange(heads.start, heads.stop, device=tensor.device) // group_size]


def _slice_operands(
    operands: AttentionOperands, index: ChunkIndex, head_count: int, is_causal: bool
) -> AttentionOperands:
    """Returns the parts of `operands` that one chunk reads, in the compute dtype."""
    queries, keys = index[2], slice(index[2].stop if is_causal else None)
    dtype = torch.promote_types(operands.query.dtype, torch.float32)
    chunks: list = []
    for tensor, role in zip(operands, ("query", "key", "key", "mask") * 2):
        if tensor is not None:
            tensor = _select_heads(tensor, index, head_count)
            if tensor.shape[2] > 1:
                tensor = tensor[:, :, keys if role == "key" else queries]
            tensor = tensor[..., keys] if role == "mask" else tensor
            tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
        chunks.append(tensor)
    return AttentionOperands(*chunks)


def _compute_chunk(
    operands: AttentionOperands, index: ChunkIndex, head_count: int, is_causal: bool, scale: float
) -> Tensor:
    query, key, value, mask, d_query, d_key, d_value, d_mask = _slice_operands(
        operands, index, head_count, is_causal
    )
    query = query * scale
    weights = compute_weights(query, key, mask, is_causal, index[2].start)
    d_score_terms = [] if d_mask is None else [d_mask]
    if d_query is not None and d_key is not None:  # One product saves a pass over the scores.
        d_score_terms.append(torch.cat([d_query * scale, query], -1) @ torch.cat([key, d_key], -1).mT)
    elif d_query is not None:
        d_score_terms.append((d_query * scale) @ key.mT)
    elif d_key is not None:
        d_score_terms.append(query @ d_key.mT)
    terms = [] if d_value is None else [weights @ d_value]
    if d_score_terms:
        d_scores = sum(d_score_terms[1:], d_score_terms[0]).to(weights.dtype).expand_as(weights)
        terms.append(apply_softmax_jacobian(d_scores, weights, -1, weights.dtype) @ value)
    return sum(terms[1:], terms[0])


def compute_tangent(operands: AttentionOperands, output: Tensor, is_causal: bool, scale: float) -> Tensor:
    """Computes the tangent of attention's `output`, in memory linear in the lengths."""
    tangent = torch.empty_like(output)
    with torch.autocast(output.device.type, enabled=False):
        for index in _iterate_chunks(operands, output.shape):
            tangent[index] = _compute_chunk(operands, index, output.shape[1], is_causal, scale)
    return tangent


def compute_tangent_gradients(
    operands: AttentionOperands,
    needs_gradient: tuple[bool, ...],
    grad_tangent: Tensor,
    is_causal: bool,
    scale: float,
) -> list[Tensor | None]:
    """Runs the backward pass of `compute_tangent`, by recomputing one chunk at a time."""
    create_graph = torch.is_grad_enabled()
    dtype = torch.promote_types(grad_tangent.dtype, torch.float32)
    gradients: list[Tensor | None] = [None] * len(operands)
    positions = [position for position, is_needed in enumerate(needs_gradient) if is_needed]
    with torch.enable_grad(), torch.autocast(grad_tangent.device.type, enabled=False):
        # The views are distinct, so a tensor that is passed twice gets each of its two gradients once.
        leaves: list = [
            x.to(dtype).view_as(x) if is_needed and x is not None else x
            for x, is_needed in zip(operands, needs_gradient)
        ]
        for index in _iterate_chunks(operands, grad_tangent.shape):
            chunk = _compute_chunk(AttentionOperands(*leaves), index, grad_tangent.shape[1], is_causal, scale)
            if not chunk.requires_grad:  # Only the value needs a gradient, and only it has a tangent.
                break
            chunk_gradients = torch.autograd.grad(
                chunk,
                [leaves[i] for i in positions],
                grad_tangent[index].to(dtype),
                create_graph=create_graph,
                allow_unused=True,
            )
            for position, gradient in zip(positions, chunk_gradients):
                total = gradients[position]
                gradients[position] = gradient if total is None else total + gradient
    return gradients
