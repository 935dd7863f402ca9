"""The op that fuses a linear head with the token losses. The logits exist only a chunk of rows at a time.

For a weighted sum of the losses, the forward pass also computes the gradients, so each chunk's logits are
computed once. The gradients stay in fp32 until the backward pass has multiplied them by grad_output. Losses
that are not summed have one grad_output for each token, so their backward pass computes the logits again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels import _torch_compat, backends
from fmkernels.discrete import token_losses
from fmkernels.discrete.chunked_loss import compute_differentiable_losses
from fmkernels.discrete.rows import get_compute_dtype, split_rows
from fmkernels.ops.library import register_op
from fmkernels.ops.tracing import needs_dispatcher

# Each chunk reads and writes the weight's whole gradient, so a chunk needs many rows.
CHUNK_ELEMENTS = {"cpu": 1 << 24}
DEFAULT_CHUNK_ELEMENTS = 1 << 28
_ROW_ALIGNMENT = 8  # Tensor cores need rows that start at multiples of 16 bytes.
_FP16_MAX_SCALE = 2.0**14


def _add_product(accumulator: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left @ right to `accumulator`, without rounding the product to the dtype of its factors."""
    if left.is_cuda and left.dtype != accumulator.dtype:
        torch.addmm(accumulator, left, right, out_dtype=accumulator.dtype, out=accumulator)
    else:
        accumulator.addmm_(left.to(accumulator.dtype), right.to(accumulator.dtype))


def _allocate_results(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    data: Tensor,
    x_t: Tensor,
    mask: Tensor | None,
    scale: Tensor | None,
    needs_gradients: Sequence[bool],
    *_: object,
) -> tuple[Tensor, ...]:
    shapes = [hidden.shape, weight.shape, weight.shape[:1]]
    shapes = [shape if is_needed else torch.Size([0]) for shape, is_needed in zip(shapes, needs_gradients)]
    result_shape = data.shape if scale is None else ()
    return tuple(
        hidden.new_zeros(shape, dtype=get_compute_dtype(hidden)) for shape in [result_shape, *shapes]
    )


def _run(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    data: Tensor,
    x_t: Tensor,
    mask: Tensor | None,
    scale: Tensor | None,
    needs_gradients: Sequence[bool],
    dtype: torch.dtype,
    use_triton: bool,
    is_cross_entropy: bool,
) -> tuple[Tensor, ...]:
    """Returns the [N] losses or, given `scale`, their weighted sum; then the sum's three gradients."""
    result, *gradients = _allocate_results(hidden, weight, bias, data, x_t, mask, scale, needs_gradients)
    if not len(hidden):
        return result, *gradients
    (grad_hidden, grad_weight, grad_bias), options = gradients, (use_triton, is_cross_entropy)
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)
    losses, grad_losses, unscale = result if scale is None else torch.empty_like(scale), scale, None
    if scale is not None and dtype == torch.float16:
        # The loss scale is not known yet. This one keeps the gradient of the logits from underflowing.
        unscale = scale.abs().amax().div_(_FP16_MAX_SCALE).clamp_(min=torch.finfo(scale.dtype).tiny)
        grad_losses = scale / unscale

    vocabulary_size = len(weight)
    chunk_elements = CHUNK_ELEMENTS.get(hidden.device.type, DEFAULT_CHUNK_ELEMENTS)
    chunks = split_rows(len(hidden), max(chunk_elements // vocabulary_size, 1))
    buffer = hidden.new_empty(
        -(-len(hidden) // len(chunks)), vocabulary_size + -vocabulary_size % _ROW_ALIGNMENT
    )
    for rows in chunks:
        chunk, tokens = hidden[rows], (data[rows], x_t[rows], mask if mask is None else mask[rows])
        logits = buffer[: len(chunk), :vocabulary_size]
        if bias is None:
            torch.mm(chunk, weight.T, out=logits)
        else:
            torch.addmm(bias, chunk, weight.T, out=logits)
        losses[rows], statistics = token_losses.run_forward(logits, *tokens, *options)
        if grad_losses is None or not any(needs_gradients):
            continue
        grad_logits = token_losses.run_backward(
            logits, *tokens, statistics, grad_losses[rows], *options, "in_place"
        )
        if needs_gradients[0]:
            _add_product(grad_hidden[rows], grad_logits, weight)
        if needs_gradients[1]:
            _add_product(grad_weight, grad_logits.T, chunk)
        if needs_gradients[2]:
            grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)
    if unscale is not None:
        gradients = [gradient.mul_(unscale) for gradient in gradients]
    return result if scale is None else (losses * scale).sum(), *gradients


def _save_inputs(ctx: Any, inputs: tuple, gradients: Sequence[Tensor]) -> None:
    *tensors, ctx.has_gradients, ctx.dtype, ctx.use_triton, ctx.is_cross_entropy = inputs
    ctx.save_for_backward(*tensors, *gradients)
    ctx.set_materialize_grads(False)


def _set_up_op_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    _save_inputs(ctx, inputs, output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.owned_gradients = None


def _differentiate_with_graph(ctx: Any, tensors: Sequence[Any], grad_losses: Tensor) -> list[Tensor | None]:
    """Returns gradients that are differentiable themselves, from the logits of all rows."""

    def compute_losses(*parameters: Tensor) -> Tensor:
        logits = F.linear(*[parameter.to(ctx.dtype) for parameter in parameters])
        data, x_t, mask = tensors[3:]
        return compute_differentiable_losses(logits, data, x_t, mask, ctx.is_cross_entropy)

    compute_vjp = torch.func.vjp(compute_losses, *[x for x in tensors[:3] if x is not None])[1]
    return [*compute_vjp(grad_losses), None][:3]


def _compute_backward(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * 11
    saved, needs_gradients = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    tensors, scale, stored = saved[:6], saved[6], saved[7:]
    # The first eager backward pass scales the gradients in place, so that the weight's is never held twice.
    owned, ctx.owned_gradients = ctx.owned_gradients, None
    is_precomputed = all(has or not needs for has, needs in zip(ctx.has_gradients, needs_gradients))
    grad_losses = grad_output if scale is None else grad_output * scale
    if torch.is_grad_enabled() or _torch_compat.is_transform_active():
        gradients = _differentiate_with_graph(ctx, tensors, grad_losses)
    elif is_precomputed and owned and not needs_dispatcher(grad_output):
        gradients = [gradient.mul_(grad_output) for gradient in owned]
    elif is_precomputed and (owned or stored):
        gradients = [gradient * grad_output for gradient in owned or stored]
    else:
        run: Callable[..., tuple[Tensor, ...]] = _op if needs_dispatcher(grad_output) else _run
        options = ctx.dtype, ctx.use_triton, ctx.is_cross_entropy
        gradients = [*run(*tensors, grad_losses.contiguous(), needs_gradients, *options)[1:]]
    return *[x if is_needed else None for x, is_needed in zip(gradients, needs_gradients)], *[None] * 8


class _LinearLosses(torch.autograd.Function):
    """The registered op and its autograd for eager mode, where the backward pass owns the gradients."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        result, *ctx.owned_gradients = _run(*inputs)
        _save_inputs(ctx, inputs, ())
        return result

    backward = staticmethod(_compute_backward)


_op = register_op(
    "linear_token_losses(Tensor hidden, Tensor weight, Tensor? bias, Tensor data, Tensor x_t, Tensor? mask, "
    "Tensor? scale, bool[] needs_gradients, ScalarType dtype, bool use_triton, bool is_cross_entropy) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    fake=_allocate_results,
    backward=_compute_backward,
    setup_context=_set_up_op_context,
)


def resolve_logits_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """Returns the dtype of F.linear(hidden, weight), and raises if that call would reject their dtypes."""
    device_type = hidden.device.type
    if weight.dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    if hidden.dtype != weight.dtype:
        raise TypeError(f"head has dtype {weight.dtype}, but the hidden states have {hidden.dtype}")
    return weight.dtype


def compute_linear_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    data: Tensor,
    x_t: Tensor | int,
    mask: Tensor | None,
    scale: Tensor | None,
) -> Tensor:
    """Returns `compute_token_losses` of F.linear(hidden, weight, bias), or their sum weighted by `scale`.

    `hidden` is [N, H] and must be finite where `mask` is False. `scale` is [N] and gets no gradient.
    """
    dtype = resolve_logits_dtype(hidden, weight)
    data, x_t, is_cross_entropy = token_losses.prepare_tokens(data, x_t, len(weight))
    is_summed = scale is not None and torch.is_grad_enabled()
    needs_gradients = [is_summed and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    options = needs_gradients, dtype, backends.should_use_triton(hidden), is_cross_entropy
    if needs_dispatcher(hidden, weight):
        return _op(hidden, weight, bias, data, x_t, mask, scale, *options)[0]
    return _LinearLosses.apply(hidden, weight, bias, data, x_t, mask, scale, *options)
