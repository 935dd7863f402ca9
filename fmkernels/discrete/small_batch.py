"""The losses of a batch whose logits fit in a CPU's cache, where the number of torch calls is the cost.

Torch ops reduce each row to three weights, and one formula does all the arithmetic on tokens. The weights are
exp(logit) with no maximum subtracted, so a batch with extreme or invalid values uses the general op instead.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmkernels import _torch_compat, backends
from fmkernels.discrete.rows import CHUNK_ELEMENTS
from fmkernels.formula import Expr, field, less, log1p, mask, select
from fmkernels.ops.tracing import can_read_values

# Within this range, the ratios of weights and their gradients stay normal fp32 numbers.
_MIN_WEIGHT, _MAX_WEIGHT = math.exp(-25), math.exp(25)


def build_token_losses(is_cross_entropy: bool) -> Expr:
    """Returns each token's loss, as a formula of the operands from `compute_row_weights`."""
    data_weight, other_sum = field("data_weight"), field("other_sum")
    odds = other_sum / data_weight
    if is_cross_entropy:
        return log1p(odds)
    # Each form of 1 - p(data) is used where neither its value nor its derivative cancels.
    complement = select(less(odds, 1), odds / (1 + odds), 1 - 1 / (1 + odds))
    return select(mask("is_data"), complement, log1p(odds) - field("x_t_weight") / (data_weight + other_sum))


class _RowWeights(torch.autograd.Function):
    """Returns the other tokens' weights, their sum, the data token's weight, and for a tensor x_t its weight.

    It saves its results in place of the logits. They are all differentiable, so double backward works.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, data: Tensor, x_t: Tensor | int) -> tuple[Tensor, ...]:
        weights = logits.float().exp()
        indices, token_weights = [data], [weights.gather(-1, data)]
        # Scattering a tensor takes a third of the time of scattering a number.
        weights.scatter_(-1, data, torch.zeros_like(token_weights[0]))
        if isinstance(x_t, Tensor):
            indices.append(x_t)
            token_weights.append(weights.gather(-1, x_t))
        elif 0 <= x_t < logits.shape[-1]:
            weights.select(-1, x_t).zero_()
        ctx.save_for_backward(weights, *indices, *token_weights)
        ctx.set_materialize_grads(False)
        return weights, weights.sum(-1, keepdim=True), *token_weights

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor, None, None]:
        (weights, *saved), count = ctx.saved_tensors, len(grad_outputs) - 2
        dense_grads = [grad for grad in grad_outputs[:2] if grad is not None] or [weights.new_zeros(())]
        gradient = weights * functools.reduce(torch.add, dense_grads)
        for index, token_weight, grad in zip(saved[:count], saved[count:], grad_outputs[2:]):
            if grad is not None:
                gradient.scatter_add_(-1, index, grad * token_weight)
        return gradient, None, None


def compute_row_weights(
    logits: Tensor, data: Tensor, x_t: Tensor | int, selection: Tensor | None
) -> dict[str, Tensor] | None:
    """Returns the [..., 1] operands of `build_token_losses`, or None if the batch needs the general op.

    The arguments are those of `compute_token_losses`.
    """
    if not can_read_values(logits) or _torch_compat.is_transform_active():
        return None
    if not 0 < logits.numel() <= CHUNK_ELEMENTS["cpu"] or logits.dtype == torch.float64:
        return None
    if backends.get_forced_backend() not in (None, "cpu"):
        return None

    def to_index(tokens: Tensor) -> Tensor:
        return (tokens if selection is None else tokens * selection).long().unsqueeze(-1)

    data, x_t = to_index(data), to_index(x_t) if isinstance(x_t, Tensor) else x_t
    try:
        _, *weights = _RowWeights.apply(logits, data, x_t)
    except (IndexError, RuntimeError):  # A token is out of range. The general op's error names it.
        return None
    other_sum, data_weight = weights[0].detach().numpy(), weights[1].detach().numpy()
    if not (data_weight.min() > _MIN_WEIGHT and np.maximum(data_weight, other_sum).max() < _MAX_WEIGHT):
        return None
    operands = dict(zip(("other_sum", "data_weight", "x_t_weight"), weights))
    return operands | {"is_data": data == x_t} if isinstance(x_t, Tensor) else operands
