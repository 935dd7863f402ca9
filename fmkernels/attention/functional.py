"""`scaled_dot_product_attention` with a forward-mode derivative."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from fmkernels._torch_compat import (
    PLAIN_TENSOR_TYPES,
    TRACING_TENSOR_TYPES,
    call_below_transform,
    get_transform_names,
    is_forward_ad_active,
)
from fmkernels.attention.chunked import AttentionOperands
from fmkernels.attention.registered import attention_output, compute_tangent
from fmkernels.attention.unfused import attend_unfused, draw_dropout_mask
from fmkernels.ops.operands import to_saveable

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

_FUSED_TYPES = (*PLAIN_TENSOR_TYPES, *TRACING_TENSOR_TYPES, type(None))


def _materialize_causal_bias(mask: Tensor | None, device: torch.device) -> Tensor | None:
    """Converts a `torch.nn.attention.bias.CausalBias`, which holds no values, to a boolean tensor."""
    if type(mask).__name__ != "CausalBias":  # Importing the class would import the compiler.
        return mask
    bias = cast("CausalBias", mask)
    diagonal = bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0
    return torch.ones(bias.seq_len_q, bias.seq_len_kv, dtype=torch.bool, device=device).tril(diagonal)


def _cast_like_torch(tensors: Sequence[Tensor | None], output: Tensor) -> list:
    """Casts query, key, value and mask, or their tangents, as torch did to compute `output`."""
    *inputs, mask = tensors
    dtype = output.dtype
    if mask is not None and mask.is_floating_point() and torch.is_autocast_enabled(output.device.type):
        mask = mask.to(dtype)
    return [*[x if x is None or x.dtype == dtype else x.to(dtype) for x in inputs], mask]


def _to_four_dimensions(tensor: Tensor, output: Tensor) -> Tensor:
    """Broadcasts the dimensions before the heads to those of `output`, and flattens them."""
    tensor = tensor[(None,) * (max(output.ndim, 4) - tensor.ndim)]
    return tensor.expand(*output.shape[:-3], -1, -1, -1).flatten(0, -4) if output.ndim > 4 else tensor


def _check_lengths(key: Tensor, value: Tensor) -> None:
    if key.shape[-2:-1] != value.shape[-2:-1]:  # Not all of torch's kernels check this.
        raise RuntimeError(
            f"key and value must have the same length; got shapes {list(key.shape)} and {list(value.shape)}"
        )


def _get_scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)


def _attend_fused(
    attend: Callable[..., Tensor], options: dict, *tensors: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and its tangent. `tensors` are query, key, value, mask and their four tangents."""
    primals, tangents = tensors[:4], tensors[4:]
    _check_lengths(*primals[1:3])
    output = attend(*primals, **options)
    if all(x is None for x in tangents):
        return output, None
    if not (output.numel() and primals[2].numel()):
        return output, torch.zeros_like(output)
    operands = [*_cast_like_torch(primals, output), *_cast_like_torch(tangents, output), output.detach()]
    if any(x is not None and x.ndim != 4 for x in operands):
        operands = [x if x is None else _to_four_dimensions(x, output) for x in operands]
    scale = _get_scale(primals[0], options["scale"])
    tangent = compute_tangent(
        AttentionOperands(*operands[:8]), operands[8], bool(options["is_causal"]), scale
    )
    return output, tangent if output.ndim == 4 else tangent.reshape(output.shape)


def _attend_unfused(inputs: list, dropout_p: float, options: dict, is_only_jvp: bool) -> Tensor:
    query, key, value, mask = (x.detach() if isinstance(x, Tensor) else x for x in inputs)
    _check_lengths(key, value)
    # This call also validates the arguments as torch does.
    output = F.scaled_dot_product_attention(query, key, value, mask, **options)
    dropout_mask = None
    if dropout_p and output.is_cuda and is_only_jvp and output.numel() and key.numel():
        dropout_mask = draw_dropout_mask(query, key, value, mask, dropout_p, options)
    inputs, scale = _cast_like_torch(inputs, output), _get_scale(query, options["scale"])
    return attend_unfused(inputs, output, dropout_p, dropout_mask, options["is_causal"], scale)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with a JVP that does not store the scores.

    Without tangents it calls torch's function. Under `torch.func.jvp` or `torch.autograd.forward_ad`, torch's
    fused kernel computes the output, and a second kernel its tangent. Both support a backward pass. With
    `dropout_p` above 0, or under further `torch.func` transforms, the JVP is correct but stores the scores.

    Args:
        query: [..., heads, L, E].
        key: [..., heads, S, E].
        value: [..., heads, S, Ev].
        attn_mask: Broadcastable to [..., heads, L, S]. It is boolean (true where a query attends to a key),
            or is added to the scores.
        dropout_p: The dropout probability of the attention weights.
        is_causal: Whether query i attends only to keys up to i.
        scale: The factor of the scores. The default is 1/sqrt(E).
        enable_gqa: Whether key and value may have fewer heads than query.

    Returns:
        [..., heads, L, Ev]. The tangent of a fully masked row is 0.

    Raises:
        RuntimeError: As torch's function does, if shapes, dtypes or devices do not match.

    >>> query, key, value = torch.zeros(3, 1, 2, 5, 8)
    >>> attend = lambda value: fm.scaled_dot_product_attention(query, key, value)
    >>> torch.func.jvp(attend, (value,), (torch.ones_like(value),))[1].mean()
    tensor(1.)
    """
    options: dict = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if not is_forward_ad_active() or not all(
        isinstance(x, Tensor) and not x.is_nested for x in (query, key, value)
    ):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)

    attn_mask = to_saveable(attn_mask)
    inputs = [query, key, value, _materialize_causal_bias(attn_mask, query.device)]
    transform_names = get_transform_names()
    # unpack_dual sees only the tangents of the innermost transform.
    if transform_names not in ((), ("Jvp",)):
        return _attend_unfused(inputs, dropout_p, options, False)
    primals, tangents = zip(
        *[forward_ad.unpack_dual(x) if isinstance(x, Tensor) else (x, None) for x in inputs]
    )
    is_fused = dropout_p == 0 and all(type(x) in _FUSED_TYPES for x in primals)
    if all(x is None for x in tangents) and not (is_fused and transform_names):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)
    if not is_fused:
        return _attend_unfused(inputs, dropout_p, options, True)

    # torch's function must run below torch.func.jvp, whose wrappers hide `requires_grad` from it.
    arguments: tuple = options, *primals, *tangents
    if not transform_names:
        output, tangent = _attend_fused(F.scaled_dot_product_attention, *arguments)
    elif torch.compiler.is_compiling():
        output, tangent = _attend_fused(attention_output, *arguments)
    else:
        output, tangent = call_below_transform(_attend_fused, F.scaled_dot_product_attention, *arguments)
    return output if tangent is None else forward_ad.make_dual(output, tangent)
