"""Attention in ops that every transform can differentiate, which store the scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels.attention.chunked import compute_weights


def _compute_softmax(scores: Tensor) -> Tensor:
    """The forward-mode derivative of torch's softmax works in place, so it has no backward pass."""
    if not scores.shape[-1]:
        return scores
    exponentials = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def draw_dropout_mask(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, options: dict
) -> Tensor | None:
    """Returns the weights that torch's own kernel would keep, and advances the generator as that kernel does.

    A fused kernel does not expose its mask. With equal scores and columns of the identity as the value, its
    output is a block of that mask. Returns None where the generator cannot be rewound between the blocks.
    """
    if torch.compiler.is_compiling() or (query.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    query, key = torch.zeros_like(query), torch.zeros_like(key)
    mask = torch.zeros_like(mask) if mask is not None and mask.is_floating_point() else mask
    key_length, block_size = value.shape[-2:]
    blocks = []
    for start in range(0, key_length, block_size):
        selector = torch.zeros_like(value)
        selector[..., start:, :].diagonal(0, -2, -1).fill_(1)
        with torch.random.fork_rng([query.device] * query.is_cuda, enabled=start + block_size < key_length):
            blocks.append(
                F.scaled_dot_product_attention(query, key, selector, mask, dropout_p, **options) != 0
            )
    return torch.cat(blocks, -1)[..., :key_length]


def attend_unfused(
    inputs: list,
    like: Tensor,
    dropout_p: float,
    dropout_mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """Computes attention from query, key, value and mask. The result has the shape and dtype of `like`."""
    *tensors, mask = inputs
    query, key, value = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)
    key, value = (
        x.repeat_interleave(like.shape[-3] // x.shape[-3], -3)
        if x.ndim > 2 and 1 < x.shape[-3] < like.shape[-3]
        else x
        for x in (key, value)
    )
    with torch.autocast(like.device.type, enabled=False):
        weights = compute_weights(query * scale, key, mask, is_causal, softmax=_compute_softmax)
        if dropout_mask is None or dropout_p == 1:
            weights = F.dropout(weights, dropout_p)
        else:
            weights = weights.where(dropout_mask, 0) / (1 - dropout_p)
        return (weights @ value).to(like.dtype)
