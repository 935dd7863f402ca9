"""The torch.library ops for the output and the tangent of attention.

The dispatcher unwraps torch.func's tensors for a registered op, and torch.compile can trace one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmkernels._torch_compat import is_functorch_active
from fmkernels.attention import chunked
from fmkernels.attention.chunked import AttentionOperands
from fmkernels.backends import should_use_triton
from fmkernels.ops.library import register_op

# A larger head does not fit in the kernel's registers, and is computed in chunks.
_MAX_KERNEL_HEAD_BYTES = 512


def _compute_output(keyset: Any, *arguments: Any) -> Tensor:
    """Calls torch's function only below the transform, whose wrappers hide `requires_grad`.

    torch reads that flag to select a kernel, and to decide whether to save what its backward pass needs.
    """
    if is_functorch_active():
        return attention_output.redispatch(keyset.remove(keyset.highestPriorityTypeId()), *arguments)
    query, key, value, mask, is_causal, scale, enable_gqa = arguments
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _launch_tangent(*arguments: Any) -> Tensor:
    operands, (output, is_causal, scale) = AttentionOperands(*arguments[:8]), arguments[8:]
    query, head_size = operands.query, max(operands.query.shape[3], operands.value.shape[3])
    is_too_large = head_size * query.itemsize > _MAX_KERNEL_HEAD_BYTES
    if not should_use_triton(query, f"a {query.dtype} head of size {head_size}" if is_too_large else None):
        return chunked.compute_tangent(operands, output, is_causal, scale)
    from fmkernels.backends.triton.attention import launch_attention_tangent

    with torch.cuda.device(output.get_device()):
        return launch_attention_tangent(operands, output, is_causal, scale)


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
    _launch_tangent,
    fake=lambda *arguments: torch.empty_like(arguments[8]),
    backward=_compute_gradients,
    setup_context=_save_operands,
)
"""The differentiable tangent of `output`. The tensors have four dimensions, as in `AttentionOperands`."""

attention_output = register_op(
    "attention_output(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, "
    "bool enable_gqa) -> Tensor",
    _compute_output,
    dispatch_keys=["Autograd"],
    with_keyset=True,
)
"""torch's attention, for use inside torch.func.jvp."""
