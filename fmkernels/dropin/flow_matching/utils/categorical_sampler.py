"""Sampling from categorical distributions."""

import torch
from torch import Tensor

from fmkernels.discrete.draw import draw_from_probabilities
from fmkernels.discrete.steps import draw_uniform
from fmkernels.discrete.validation import check_logits
from fmkernels.ops import validation


@torch.no_grad()
def categorical(probs: Tensor) -> Tensor:
    """Draws one int64 index for each row of [..., V] nonnegative weights, which need not sum to 1."""
    validation.check_field("probs", probs)
    tokens = probs.new_zeros(probs.shape[:-1], dtype=torch.int64)
    check_logits("probs", probs, "the result", tokens)
    if probs.ndim == 1:
        return categorical(probs[None])[0]
    return draw_from_probabilities(tokens, draw_uniform(tokens, None), probs)
