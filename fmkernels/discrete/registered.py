"""The categorical ops: their choice of backend, their autograd, and their torch.library registration."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fmkernels import _torch_compat, backends
from fmkernels.discrete import chunked
from fmkernels.discrete.validation import check_token_range
from fmkernels.ops.library import register_op
from fmkernels.ops.tracing import needs_dispatcher

_TOKEN_PARAMETERS = "Tensor logits, Tensor data, Tensor x_t, Tensor? mask"


def _get_loss_module(use_triton: bool) -> ModuleType:
    if not use_triton:
        return chunked
    from fmkernels.backends.triton import categorical_loss

    return categorical_loss


def _make_contiguous(*tensors: Tensor | None) -> list[Any]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


def _allocate_losses(logits: Tensor, data: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return logits.new_empty(data.shape, dtype=dtype), logits.new_empty((*data.shape, 2), dtype=dtype)


def _run_forward(
    logits: Tensor, data: Tensor, x_t: Tensor, mask: Tensor | None, use_triton: bool
) -> tuple[Tensor, Tensor]:
    if not data.numel():
        return _allocate_losses(logits, data)
    check_token_range("data", data, logits.shape[-1], mask)
    check_token_range("x_t", x_t, logits.shape[-1], mask)
    return _get_loss_module(use_triton).compute_losses(logits, *_make_contiguous(data, x_t, mask))


def _run_backward(logits: Tensor, *arguments: Any, allow_padding: bool = False) -> Tensor:
    *tensors, use_triton = arguments
    if not logits.numel():
        return logits.new_empty(logits.shape)
    module = _get_loss_module(use_triton)
    return module.compute_logits_gradient(logits, *_make_contiguous(*tensors), allow_padding)


def _save_for_backward(ctx: Any, inputs: tuple, output: tuple) -> None:
    *tensors, ctx.use_triton = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_backward(ctx: Any, grad_output: Tensor | None, _: Any) -> tuple:
    logits, data, x_t, mask, statistics = ctx.saved_tensors
    arguments = logits, data, x_t, mask, statistics, grad_output, ctx.use_triton
    if grad_output is None:
        gradient = None
    elif torch.is_grad_enabled() or _torch_compat.is_transform_active():
        _, compute_vjp = torch.func.vjp(
            lambda logits: chunked.compute_differentiable_losses(logits, data, x_t, mask), logits
        )[:2]
        (gradient,) = compute_vjp(grad_output)
    elif needs_dispatcher(grad_output):
        gradient = _generalized_kl_backward_op(*arguments)
    else:  # No tracer has recorded the gradient's strides, so they may depend on the logits' alignment.
        gradient = _run_backward(*arguments, allow_padding=True)
    return gradient, None, None, None, None


class _GeneralizedKL(torch.autograd.Function):
    """The registered op and its autograd, for eager mode."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _run_forward(*inputs)
        _save_for_backward(ctx, inputs, output)
        return output

    backward = staticmethod(_compute_backward)


def _run_redraw(
    x: Tensor,
    quantiles: Tensor,
    logits: Tensor,
    uncond: Tensor | None,
    guidance: Tensor | None,
    scalar_guidance: float,
    temperature: float,
    is_probability: bool,
    use_triton: bool,
) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape)
    check_token_range("x", x, logits.shape[-1])
    module = chunked
    if use_triton:
        from fmkernels.backends.triton import categorical_draw as module  # type: ignore[no-redef]
    scale = scalar_guidance if guidance is None else guidance.contiguous()
    # The reciprocal must not underflow in fp32, since -inf times 0 is NaN. Where it would overflow, the draw
    # is an argmax.
    inverse_temperature = 1 / min(temperature, 1e37) if temperature > 1e-38 else math.inf
    output = module.redraw_tokens(
        x.contiguous(), quantiles.contiguous(), logits, uncond, scale, inverse_temperature, is_probability
    )
    if quantiles.is_cpu and (output < 0).any():
        position = (output < 0).nonzero()[0].tolist()
        if quantiles[tuple(position)].isnan():
            raise ValueError(f"t and t_next must lie in [0, 1] and step toward the data, also at {position}")
        if is_probability:
            raise ValueError(f"the probabilities at {position} are NaN, negative or all 0")
        raise ValueError(f"logits must have a finite entry and no NaN; those at {position} do not")
    return output


_generalized_kl_op = register_op(
    f"generalized_kl({_TOKEN_PARAMETERS}, bool use_triton) -> (Tensor, Tensor)",
    _run_forward,
    fake=_allocate_losses,
    backward=_compute_backward,
    setup_context=_save_for_backward,
)
_generalized_kl_backward_op = register_op(
    f"generalized_kl_backward({_TOKEN_PARAMETERS}, Tensor statistics, Tensor grad_output, bool use_triton) "
    "-> Tensor",
    _run_backward,
    fake=lambda logits, *_: logits.new_empty(logits.shape),
)
_redraw_tokens_op = register_op(
    "redraw_tokens(Tensor x, Tensor quantiles, Tensor logits, Tensor? uncond, Tensor? guidance, "
    "float scalar_guidance, float temperature, bool is_probability, bool use_triton) -> Tensor",
    _run_redraw,
    fake=lambda x, *_: x.new_empty(x.shape),
)


def compute_token_losses(logits: Tensor, data: Tensor, x_t: Tensor, mask: Tensor | None) -> Tensor:
    """Returns e - p(x_t) - (1 - e) log p(data) for each token, where e = [x_t == data]; 0 where masked.

    `logits` is [..., V], and the other tensors are [...].
    """
    use_triton = backends.should_use_triton(logits)
    if _torch_compat.is_transform_active() or backends.is_tensor_subclass(logits):
        return chunked.compute_differentiable_losses(logits, data.long(), x_t.long(), mask)
    op = _generalized_kl_op if needs_dispatcher(logits) else _GeneralizedKL.apply
    return op(logits, data.long(), x_t.long(), mask, use_triton)[0]


def redraw_tokens(
    x: Tensor,
    quantiles: Tensor,
    logits: Tensor,
    uncond: Tensor | None = None,
    guidance: Tensor | float = 1.0,
    temperature: float = 1.0,
    is_probability: bool = False,
) -> Tensor:
    """Returns int64 `x`, with the inverse CDF of softmax(logits) at each float64 quantile that is below 1.

    `logits` and `uncond` are [..., V], and the other tensors are [...]. With `is_probability`, `logits`
    holds unnormalized probabilities. A NaN quantile marks an invalid time. Call this under
    torch.no_grad.
    """
    scales = (guidance.float(), 1.0) if isinstance(guidance, Tensor) else (None, guidance)
    op = _redraw_tokens_op if needs_dispatcher(logits) else _run_redraw
    use_triton = backends.should_use_triton(logits)
    return op(x.long(), quantiles, logits, uncond, *scales, temperature, is_probability, use_triton)
