"""The categorical ops: their choice of backend, their autograd, and their torch.library registration."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fmkernels import _torch_compat, backends
from fmkernels.discrete import chunked
from fmkernels.discrete.validation import check_token_range
from fmkernels.ops.routing import PLAIN_TENSOR_TYPES

_TOKEN_PARAMETERS = "Tensor logits, Tensor data, Tensor x_t, Tensor? mask"
_library = torch.library.Library("fmkernels", "FRAGMENT")
_library.define(f"generalized_kl({_TOKEN_PARAMETERS}, bool use_triton) -> (Tensor, Tensor)")
_library.define(
    f"generalized_kl_backward({_TOKEN_PARAMETERS}, Tensor statistics, Tensor grad_output, bool use_triton) "
    "-> Tensor"
)
_library.define(
    "redraw_tokens(Tensor x, Tensor quantiles, Tensor logits, Tensor? uncond, Tensor? guidance, "
    "float scalar_guidance, float temperature, bool is_probability, bool use_triton) -> Tensor"
)


def _is_subclass(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN_TENSOR_TYPES + _torch_compat.TRACING_TENSOR_TYPES


def _is_eager(tensor: Tensor) -> bool:
    """Whether no tracer or dispatch mode must see the op, so that it can skip the dispatcher's host time."""
    if torch.compiler.is_compiling() or _torch_compat.get_dispatch_mode_count():
        return False
    return type(tensor) in PLAIN_TENSOR_TYPES and not tensor.is_meta and _torch_compat.has_storage(tensor)


def _should_use_triton(logits: Tensor) -> bool:
    """The "cpu" backend has no native categorical kernel, so it runs the chunked torch ops."""
    unsupported_reason = "float64" if logits.dtype == torch.float64 else None
    if _is_subclass(logits):
        unsupported_reason = f"a {type(logits).__name__}"
    return backends.select_backend(logits.device, unsupported_reason) == "triton"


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
    elif not _is_eager(grad_output):
        gradient = torch.ops.fmkernels.generalized_kl_backward(*arguments)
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


for _name, _function, _fake in [
    ("generalized_kl", _run_forward, _allocate_losses),
    ("generalized_kl_backward", _run_backward, lambda logits, *_: logits.new_empty(logits.shape)),
    ("redraw_tokens", _run_redraw, lambda x, *_: x.new_empty(x.shape)),
]:
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fmkernels::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "fmkernels::generalized_kl", _compute_backward, setup_context=_save_for_backward, lib=_library
)


def compute_token_losses(logits: Tensor, data: Tensor, x_t: Tensor, mask: Tensor | None) -> Tensor:
    """Returns e - p(x_t) - (1 - e) log p(data) for each token, where e = [x_t == data]; 0 where masked.

    `logits` is [..., V], and the other tensors are [...].
    """
    use_triton = _should_use_triton(logits)
    if _torch_compat.is_transform_active() or _is_subclass(logits):
        return chunked.compute_differentiable_losses(logits, data.long(), x_t.long(), mask)
    op = _GeneralizedKL.apply if _is_eager(logits) else torch.ops.fmkernels.generalized_kl.default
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
    is_eager = _is_eager(logits) and not _torch_compat.is_transform_active()
    op: Any = _run_redraw if is_eager else torch.ops.fmkernels.redraw_tokens.default
    return op(
        x.long(), quantiles, logits, uncond, *scales, temperature, is_probability, _should_use_triton(logits)
    )
