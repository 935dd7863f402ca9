"""The ops that torch.export programs of format 2 call. Each decomposes into the op that has replaced it."""

from typing import Any

import torch
from torch import Tensor

from fmkernels.backends.draw_options import DrawOptions
from fmkernels.discrete.draw import draw_op
from fmkernels.discrete.token_losses import backward_op, forward_op
from fmkernels.ops.library import register_op


def _compute_losses(
    logits: Tensor, data: Tensor, x_t: Tensor, mask: Tensor | None, use_triton: bool
) -> tuple[Tensor, Tensor]:
    """The statistics are the maximum and the sum of exponentials over all columns but the data token's."""
    losses, statistics = forward_op(logits, data, x_t, mask, use_triton, False)
    if use_triton:
        return losses, statistics
    others = (
        logits.detach()
        .to(losses.dtype)
        .scatter(-1, data.clamp(0, logits.shape[-1] - 1)[..., None], -torch.inf)
    )
    maximum = others.amax(-1, keepdim=True).clamp_(min=torch.finfo(losses.dtype).min)
    return losses, torch.cat([maximum, others.sub_(maximum).exp_().sum(-1, keepdim=True)], -1)


def _compute_gradient(*arguments: Any) -> Tensor:
    *inputs, _, grad_output, use_triton = arguments
    return backward_op(*inputs, forward_op(*inputs, use_triton, False)[1], grad_output, use_triton, False)


def _redraw_tokens(*arguments: Any) -> Tensor:
    *inputs, temperature, is_probability, use_triton = arguments
    return draw_op(*inputs, use_triton, *DrawOptions(temperature, is_probability=is_probability))[0]


register_op(
    "generalized_kl(Tensor logits, Tensor data, Tensor x_t, Tensor? mask, bool use_triton) "
    "-> (Tensor, Tensor)",
    _compute_losses,
)
register_op(
    "generalized_kl_backward(Tensor logits, Tensor data, Tensor x_t, Tensor? mask, Tensor statistics, "
    "Tensor grad_output, bool use_triton) -> Tensor",
    _compute_gradient,
)
register_op(
    "redraw_tokens(Tensor x, Tensor quantiles, Tensor logits, Tensor? uncond, Tensor? guidance, "
    "float scalar_guidance, float temperature, bool is_probability, bool use_triton) -> Tensor",
    _redraw_tokens,
)
