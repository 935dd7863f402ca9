"""The posterior over the data given x_t, with derivatives of any order and without a [B, N] matrix.

See mixture.py for the logits and the shapes. `x`, `alpha` and `variance` are float64, except on MPS.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels._torch_compat import is_forward_ad_active, is_functorch_active
from fmkernels.field import cpu, mixture
from fmkernels.field.precision import FLOAT32_TOLERANCE, estimate_logit_scale, is_resolved
from fmkernels.ops.centering import estimate_center
from fmkernels.ops.library import register_op
from fmkernels.ops.routing import needs_gradient
from fmkernels.ops.tracing import get_readable_values, needs_dispatcher

# Up to this dimension, a center for each row costs little more than a shared one.
_MAX_ROW_CENTER_DIMENSION = 4


def _select_centers(x: Tensor, data: Tensor, alpha: Tensor, variance: Tensor) -> Tensor:
    """Returns a shared center [D], or centers [B, D] if a row may be too far for float64 products."""
    x, data, alpha, variance = x.detach(), data.detach(), alpha.detach(), variance.detach()
    center = estimate_center(data).to(x.dtype)
    if get_readable_values(x) is None and x.shape[1] > _MAX_ROW_CENTER_DIMENSION:
        return center
    query_norms = ((x - alpha * center) * (alpha / variance)).norm(dim=1, keepdim=True)
    logit_scale = estimate_logit_scale(query_norms, alpha.square() / variance, (data - center).norm(dim=1))
    uses_shared_center = is_resolved(logit_scale, x.dtype, FLOAT32_TOLERANCE, 1.0)
    if (flags := get_readable_values(uses_shared_center)) is not None and flags.all():
        return center
    return center.where(uses_shared_center, x / alpha)


def _compute_forward(
    x: Tensor, data: Tensor, alpha: Tensor, variance: Tensor, tolerance: float, for_density: bool
) -> tuple[Tensor, Tensor]:
    if x.numel() and backends.select_backend(x.device, kernels=("triton",)) == "triton":
        from fmkernels.field import gpu

        return gpu.compute_posterior(x, data, alpha, variance, tolerance, for_density)
    if x.is_cpu and len(x):
        return cpu.compute_posterior(x, data, alpha, variance, tolerance, for_density)
    return mixture.compute_posterior(x, data, alpha, variance, _select_centers(x, data, alpha, variance))


def _compute_backward(
    x: Tensor, data: Tensor, alpha: Tensor, variance: Tensor, grad_mean: Tensor, grad_log_sum_exp: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    center = _select_centers(x, data, alpha, variance)
    grad_x, grad_data, grad_alpha, grad_variance = mixture.compute_gradients(
        x, data, alpha, variance, center, grad_mean, grad_log_sum_exp
    )
    return grad_x, grad_data.to(data.dtype), grad_alpha, grad_variance


def _save_inputs(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:4])


# Tracers see one opaque op, because the precision of each row depends on its values.
_INPUTS = "Tensor x, Tensor data, Tensor alpha, Tensor variance"
_backward_op = register_op(
    f"mixture_posterior_backward({_INPUTS}, Tensor grad_mean, Tensor grad_log_sum_exp) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _compute_backward,
    fake=lambda *tensors: tuple(x.new_empty(x.shape) for x in tensors[:4]),
)
_forward_op = register_op(
    f"mixture_posterior({_INPUTS}, float tolerance, bool for_density) -> (Tensor, Tensor)",
    _compute_forward,
    fake=lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape[0], 1)),
    backward=lambda ctx, *grad_outputs: (*_backward_op(*ctx.saved_tensors, *grad_outputs), None, None),
    setup_context=_save_inputs,
)


def compute_posterior(
    x: Tensor, data: Tensor, alpha: Tensor, variance: Tensor, tolerance: float, for_density: bool
) -> tuple[Tensor, ...]:
    """Returns the posterior mean of the data [B, D] and the log-sum-exp of the logits [B, 1].

    `tolerance` bounds the relative error of the softmax weights. It applies to the log-sum-exp only if
    `for_density` is set.
    """
    inputs = x, data, alpha, variance
    if is_functorch_active() or is_forward_ad_active():
        return mixture.compute_posterior(*inputs, _select_centers(*inputs))
    forward: Callable = _forward_op if needs_dispatcher(*inputs) else _compute_forward
    if not needs_gradient(inputs) or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return forward(*inputs, tolerance, for_density)
    with torch.no_grad():
        outputs = forward(*inputs, tolerance, for_density)
    return mixture.compute_posterior(*inputs, _select_centers(*inputs), outputs)
