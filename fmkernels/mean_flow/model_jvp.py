"""A model's output and its detached Jacobian-vector product, with fused attention."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fmkernels._torch_compat import is_functorch_active
from fmkernels.attention import enable_attention_jvp

type Tensors = tuple[Tensor, ...]


def _compute_jvp(model: Callable[..., Tensor], inputs: Tensors, tangents: Tensors) -> tuple[Tensor, Tensor]:
    with enable_attention_jvp():
        if is_functorch_active():
            output, tangent = torch.func.jvp(model, inputs, tangents)[:2]
        else:
            # Unlike torch.func.jvp, dual tensors allow DistributedDataParallel and in-place buffer updates.
            with forward_ad.dual_level():
                duals = [forward_ad.make_dual(x, direction) for x, direction in zip(inputs, tangents)]
                output, tangent = forward_ad.unpack_dual(model(*duals))
    if tangent is None:
        raise ValueError("the model's output has no tangent: it must be a differentiable function of x or t")
    return output, tangent.detach()


def _compute_jvp_eagerly(
    model: Callable[..., Tensor], inputs: Tensors, tangents: Tensors
) -> tuple[Tensor, Tensor]:
    """Compiled modules have no forward-mode derivative, and torch 2.11 silently drops their tangents."""
    with torch.compiler.set_stance("force_eager"):
        return _compute_jvp(model, inputs, tangents)


@functools.cache
def _get_untraced_jvp() -> Callable[..., tuple[Tensor, Tensor]]:
    """The stance cannot be set inside a compiled region. This is lazy because it imports the compiler."""
    return torch.compiler.disable(_compute_jvp_eagerly)


def compute_model_jvp(
    model: Callable[..., Tensor], inputs: Tensors, tangents: Tensors, separate_jvp: bool
) -> tuple[Tensor, Tensor]:
    """model(*inputs), and its detached derivative along `tangents`.

    With `separate_jvp`, the derivative comes from an earlier call without gradients, whose random draws the
    second call repeats. Under torch.compile that first call is a graph break.
    """
    compute_jvp = _compute_jvp if torch.compiler.is_compiling() and not separate_jvp else _get_untraced_jvp()
    if not separate_jvp:
        return compute_jvp(model, inputs, tangents)
    device = inputs[0].device
    with (
        torch.no_grad(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        tangent = compute_jvp(model, inputs, tangents)[1]
    return model(*inputs), tangent
