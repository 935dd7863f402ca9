"""The torch.library ops for the output and the tangent of attention.

The dispatcher unwraps torch.func's tensors for a registered op, and torch.compile can trace one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels._torch_compat import is_functorch_active
from fmkernels.attention import chunked
from fmkernels.attention.chunked import AttentionOperands
from fmkernels.backends import get_forced_backend, should_use_triton
from fmkernels.ops.library import register_op
from fmkernels.ops.plan_cache import find_plan, store_plan
from fmkernels.ops.tracing import is_addressable, needs_dispatcher

# A larger head does not fit in the kernel's registers, and is computed in chunks.
_MAX_KERNEL_HEAD_BYTES = 512


def _compute_output(
    keyset: torch.DispatchKeySet,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Calls torch's function only below the transform, whose wrappers hide `requires_grad`.

    torch reads that flag to select a kernel, and to decide whether to save what its backward pass needs.
    """
    if is_functorch_active():
        keyset = keyset.remove(keyset.highestPriorityTypeId())
        return attention_output.redispatch(keyset, query, key, value, mask, is_causal, scale, enable_gqa)
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _plan_tangent(operands: AttentionOperands, output: Tensor, is_causal: bool) -> Callable[..., Tensor]:
    """Returns a function with the parameters of `compute_tangent`, for tensors with this signature."""
    query, head_size = operands.query, max(operands.query.shape[3], operands.value.shape[3])
    is_too_large = head_size * query.itemsize > _MAX_KERNEL_HEAD_BYTES
    if not should_use_triton(query, f"a {query.dtype} head of size {head_size}" if is_too_large else None):
        return chunked.compute_tangent
    from fmkernels.backends.triton.attention import AttentionTangentKernel

    kernel = AttentionTangentKernel([*operands, output], is_causal)
    return lambda operands, output, _, scale: kernel.launch([*operands, output], scale)


def compute_tangent(
    operands: AttentionOperands, output: Tensor, is_causal: bool, scale: float, *, is_dispatched: bool = False
) -> Tensor:
    """Computes the op `attention_tangent`, and bypasses the dispatcher if nothing has to record the call."""
    tensors = *operands, output
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    if not is_dispatched and (needs_gradient or torch.compiler.is_compiling()):
        return attention_tangent(*tensors, is_causal, scale)
    key = "attention_tangent", is_causal, get_forced_backend()
    if (plan := find_plan(key, tensors)) is None:
        if not is_dispatched and (needs_dispatcher(*tensors) or not all(map(is_addressable, tensors))):
            return attention_tangent(*tensors, is_causal, scale)
        plan = store_plan(key, tensors, _plan_tangent(operands, output, is_causal))
    return plan.launch(operands, output, is_causal, scale)


def _save_operands(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:8])
    ctx.is_causal, ctx.scale = inputs[9:]


def _compute_gradients(ctx: Any, grad_tangent: Tensor) -> tuple:
    """The recomputation does not read the attention's output, so that input gets no gradient."""
    operands, needs_gradient = AttentionOperands(*ctx.saved_tensors), ctx.needs_input_grad[:8]
    gradients = chunked.compute_tangent_gradients(
        operands, needs_gradient, grad_tangent, ctx.is_causal, ctx.scale
    )
    return *gradients, None, None, None


attention_tangent = register_op(
    "attention_tangent(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? d_query, Tensor? d_key, "
    "Tensor? d_value, Tensor? d_mask, Tensor output, bool is_causal, float scale) -> Tensor",
    lambda *arguments: compute_tangent(AttentionOperands(*arguments[:8]), *arguments[8:], is_dispatched=True),
    fake=lambda *arguments: torch.empty_like(arguments[8]),
    backward=_compute_gradients,
    setup_context=_save_operands,
)
"""This op computes the differentiable tangent of `output`. The tensors are as in `AttentionOperands`."""

attention_output = register_op(
    "attention_output(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, "
    "bool enable_gqa) -> Tensor",
    _compute_output,
    dispatch_keys=["Autograd", "CompositeExplicitAutograd"],  # Inference mode skips the first.
    with_keyset=True,
)
"""This op is torch's attention, for a compiled torch.func.jvp."""
