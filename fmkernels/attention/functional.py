"""`scaled_dot_product_attention` with a forward-mode derivative."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from fmkernels._torch_compat import TRACING_TENSOR_TYPES, get_transform_names, is_forward_ad_active
from fmkernels.attention.chunked import compute_weights
from fmkernels.attention.registered import attention_output, attention_tangent

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, *TRACING_TENSOR_TYPES)


def _materialize_causal_bias(mask: Any, device: torch.device) -> Any:
    """A `torch.nn.attention.bias.CausalBias`, which holds no values, as a boolean tensor."""
    if type(mask).__name__ != "CausalBias":  # Importing the class would import the compiler.
        return mask
    diagonal = mask.seq_len_kv - mask.seq_len_q if mask.variant.name == "LOWER_RIGHT" else 0
    return torch.ones(mask.seq_len_q, mask.seq_len_kv, dtype=torch.bool, device=device).tril(diagonal)


def _cast_like_torch(tensors: list[Any], output: Tensor) -> list[Any]:
    """Query, key, value and mask, or their tangents, in the dtypes that torch computed `output` from."""
    *inputs, mask = tensors
    if mask is not None and mask.is_floating_point() and torch.is_autocast_enabled(output.device.type):
        mask = mask.to(output.dtype)
    return [*[x if x is None or x.dtype == output.dtype else x.to(output.dtype) for x in inputs], mask]


def _to_four_dimensions(tensor: Any, output: Tensor) -> Any:
    """`tensor` with the dimensions before the heads broadcast to those of `output`, and flattened."""
    if tensor is None or tensor.ndim == output.ndim == 4:
        return tensor
    tensor = tensor[(None,) * (max(output.ndim, 4) - tensor.ndim)]
    return tensor.expand(*output.shape[:-3], -1, -1, -1).flatten(0, -4) if output.ndim > 4 else tensor


def _compute_unfused(
    inputs: list[Any], output: Tensor, dropout_p: float, is_causal: bool, scale: float
) -> Tensor:
    """Attention in ops that every transform can differentiate. It stores the scores."""
    *tensors, mask = _cast_like_torch(inputs, output)
    query, key, value = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)
    key, value = (
        x.repeat_interleave(output.shape[-3] // x.shape[-3], -3)
        if x.ndim > 2 and 1 < x.shape[-3] < output.shape[-3]
        else x
        for x in (key, value)
    )
    with torch.autocast(output.device.type, enabled=False):
        weights = F.dropout(compute_weights(query * scale, key, mask, is_causal), dropout_p)
        return (weights @ value).to(output.dtype)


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
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if not is_forward_ad_active() or not all(
        isinstance(x, Tensor) and not x.is_nested for x in (query, key, value)
    ):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)

    inputs = [query, key, value, _materialize_causal_bias(attn_mask, query.device)]
    transform_names = get_transform_names()
    is_fused = False
    if transform_names in ((), ("Jvp",)):  # unpack_dual sees only the tangents of the innermost transform.
        pairs: list[Any] = [forward_ad.unpack_dual(x) if isinstance(x, Tensor) else (x, None) for x in inputs]
        primals, tangents = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        is_fused = dropout_p == 0 and all(x is None or type(x) in _PLAIN_TYPES for x in primals)
        if all(x is None for x in tangents):
            if is_fused and transform_names:
                return attention_output(*primals, **options)
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)
    if not is_fused:
        primals = [x.detach() if isinstance(x, Tensor) else x for x in inputs]

    if key.shape[-2:-1] != value.shape[-2:-1]:  # Not all of torch's kernels check this.
        raise RuntimeError(
            f"key and value must have the same length; got shapes {list(key.shape)} and {list(value.shape)}"
        )
    # This also validates the other arguments, so the unfused route raises the same errors.
    attend: Callable = attention_output if is_fused and transform_names else F.scaled_dot_product_attention
    output = attend(*primals, **options)
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)
    if not is_fused or 0 in (output.numel(), key.numel()):
        return _compute_unfused(inputs, output, dropout_p, is_causal, scale)
    operands = [*_cast_like_torch(primals, output), *_cast_like_torch(tangents, output), output.detach()]
    tangent = attention_tangent(*[_to_four_dimensions(x, output) for x in operands], is_causal, scale)
    return forward_ad.make_dual(output, tangent if output.ndim == 4 else tangent.reshape(output.shape))
