"""The op that computes each token's loss from logits: its choice of backend, autograd and registration."""

from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from fmkernels import _torch_compat, backends
from fmkernels.discrete import chunked_loss
from fmkernels.discrete.rows import get_compute_dtype
from fmkernels.discrete.validation import check_token_range
from fmkernels.ops.library import register_op
from fmkernels.ops.tracing import needs_dispatcher

_TOKEN_PARAMETERS = "Tensor logits, Tensor data, Tensor x_t, Tensor? mask"
_OPTION_PARAMETERS = "bool use_triton, bool is_cross_entropy"


def _get_loss_module(use_triton: bool) -> ModuleType:
    if not use_triton:
        return chunked_loss
    from fmkernels.backends.triton import categorical_loss

    return categorical_loss


def _allocate_losses(logits: Tensor, data: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    dtype = get_compute_dtype(logits)
    return logits.new_empty(data.shape, dtype=dtype), logits.new_empty((*data.shape, 2), dtype=dtype)


def run_forward(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    mask: Tensor | None,
    use_triton: bool,
    is_cross_entropy: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the token losses, and the statistics that `run_backward` takes."""
    if not data.numel():
        return _allocate_losses(logits, data)
    check_token_range("data", data, logits.shape[-1], mask)
    if x_t is not data:
        check_token_range("x_t", x_t, logits.shape[-1], mask)
    tokens = data.contiguous(), x_t.contiguous(), mask if mask is None else mask.contiguous()
    return _get_loss_module(use_triton).compute_losses(logits, *tokens, is_cross_entropy)


def run_backward(
    logits: Tensor,
    data: Tensor,
    x_t: Tensor,
    mask: Tensor | None,
    statistics: Tensor,
    grad_output: Tensor,
    use_triton: bool,
    is_cross_entropy: bool,
    layout: Literal["contiguous", "padded", "in_place"] = "contiguous",
) -> Tensor:
    """Returns the gradient to `logits`. `categorical_loss.compute_logits_gradient` describes the layouts."""
    if not logits.numel():
        return logits.new_empty(logits.shape)
    tokens = data.contiguous(), x_t.contiguous(), mask if mask is None else mask.contiguous()
    return _get_loss_module(use_triton).compute_logits_gradient(
        logits, *tokens, is_cross_entropy, statistics.contiguous(), grad_output.contiguous(), layout
    )


def _save_for_backward(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.use_triton, ctx.is_cross_entropy = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_backward(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    logits, data, x_t, mask, statistics = ctx.saved_tensors
    options = ctx.use_triton, ctx.is_cross_entropy
    if grad_output is None:
        gradient = None
    elif torch.is_grad_enabled() or _torch_compat.is_transform_active():
        _, compute_vjp = torch.func.vjp(
            lambda x: chunked_loss.compute_differentiable_losses(x, data, x_t, mask, ctx.is_cross_entropy),
            logits,
        )[:2]
        (gradient,) = compute_vjp(grad_output)
    elif needs_dispatcher(grad_output):
        gradient = backward_op(logits, data, x_t, mask, statistics, grad_output, *options)
    else:  # No tracer has recorded the gradient's strides, so they may depend on the logits' alignment.
        gradient = run_backward(logits, data, x_t, mask, statistics, grad_output, *options, "padded")
    return gradient, None, None, None, None, None


class _TokenLosses(torch.autograd.Function):
    """The registered op and its autograd, without the dispatcher's host time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = run_forward(*inputs)
        _save_for_backward(ctx, inputs, output)
        return output

    backward = staticmethod(_compute_backward)


forward_op = register_op(
    f"token_losses({_TOKEN_PARAMETERS}, {_OPTION_PARAMETERS}) -> (Tensor, Tensor)",
    run_forward,
    fake=_allocate_losses,
    backward=_compute_backward,
    setup_context=_save_for_backward,
)
backward_op = register_op(
    f"token_losses_backward({_TOKEN_PARAMETERS}, Tensor statistics, Tensor grad_output, "
    f"{_OPTION_PARAMETERS}) -> Tensor",
    run_backward,
    fake=lambda logits, *_: logits.new_empty(logits.shape),
)


def prepare_tokens(data: Tensor, x_t: Tensor | int, vocabulary_size: int) -> tuple[Tensor, Tensor, bool]:
    """Returns the op's arguments `data`, `x_t` and `is_cross_entropy`, from those of `compute_token_losses`.

    The op's cross entropy leaves the column of x_t out of the softmax, unless that is the data token.
    """
    data = data.long()
    if isinstance(x_t, Tensor):
        return data, x_t.long(), False
    return data, torch.full_like(data, x_t) if 0 <= x_t < vocabulary_size else data, True


def compute_token_losses(logits: Tensor, data: Tensor, x_t: Tensor | int, mask: Tensor | None) -> Tensor:
    """Returns the loss of each token of [..., V] logits, or 0 where `mask` is False.

    For [...] tokens `x_t`, the loss is e - p(x_t) - (1 - e) log p(data), where e = [x_t == data]. For an
    integer `x_t`, it is -log p(data), and the softmax leaves out the column `x_t` if there is one.
    """
    data, x_t, is_cross_entropy = prepare_tokens(data, x_t, logits.shape[-1])
    use_triton = backends.should_use_triton(logits)
    if _torch_compat.is_transform_active() or backends.is_tensor_subclass(logits):
        return chunked_loss.compute_differentiable_losses(logits, data, x_t, mask, is_cross_entropy)
    op = forward_op if needs_dispatcher(logits) else _TokenLosses.apply
    return op(logits, data, x_t, mask, use_triton, is_cross_entropy)[0]
