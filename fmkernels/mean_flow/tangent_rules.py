"""Replaces torch's forward-mode derivatives of common layers, where they are slow or have the wrong dtype.

torch represents the tangent of a constant, such as a weight, by a zero tensor. Each op on one costs further
passes over the activations, and in torch 2.11 about 200 microseconds on the host.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from fmkernels._torch_compat import PLAIN_TENSOR_TYPES, is_functorch_active

type Rule = Callable[..., Tensor]
"""Maps (function, primal, tangent, *constants) to a dual tensor."""


def _is_constant(value: object) -> bool:
    if not isinstance(value, Tensor):
        return True
    return type(value) in PLAIN_TENSOR_TYPES and not value.is_nested and unpack_dual(value).tangent is None


def _apply_rule(
    rule: Rule, function: Callable[..., Tensor], is_commutative: bool, /, *args: object, **kwargs: object
) -> Tensor:
    """Applies `rule` if only the first argument has a tangent, and otherwise torch's own derivative."""
    if args and not is_functorch_active():
        x, *others = args[::-1] if is_commutative and not kwargs and _is_constant(args[0]) else args
        if type(x) is Tensor and not x.is_nested and all(map(_is_constant, (*others, *kwargs.values()))):
            primal, tangent = unpack_dual(x)
            if tangent is not None:
                return rule(function, primal, tangent, *others, **kwargs)
    return function(*args, **kwargs)


def _add(function: Callable, primal: Tensor, tangent: Tensor, other: object, **options: object) -> Tensor:
    output = function(primal, other, **options)
    return make_dual(output, torch.empty_like(output).copy_(tangent))


def _scale(function: Callable, primal: Tensor, tangent: Tensor, other: object, **options: object) -> Tensor:
    if options.get("rounding_mode"):
        return function(make_dual(primal, tangent), other, **options)
    return make_dual(function(primal, other), function(tangent, other))


def _linear(
    function: Callable, primal: Tensor, tangent: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return make_dual(function(primal, weight, bias), function(tangent, weight))


def _layer_norm(
    function: Callable,
    primal: Tensor,
    tangent: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """The Jacobian of the normalization is symmetric, so the fused backward kernel computes its JVP."""
    output, mean, inverse_std = torch.native_layer_norm(primal, normalized_shape, weight, bias, eps)
    # The CPU kernel infers the dtype of the statistics from that of the weight.
    ones = torch.ones_like(weight) if weight is not None and weight.itemsize > output.itemsize else None
    primal, tangent = primal.to(output.dtype), tangent.to(output.dtype).contiguous()
    d_output = torch.ops.aten.native_layer_norm_backward.default(
        tangent, primal, normalized_shape, mean, inverse_std, ones, None, [True, False, False]
    )[0]
    return make_dual(output, d_output if weight is None else (d_output * weight).to(output.dtype))


def _normalize(function: Callable[..., Tensor], input: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Under autocast torch gives a 16-bit output an fp32 tangent, which the next layer rejects."""
    # The derivative of group_norm views its input, which fails for the channels-last format.
    output = function(input.contiguous() if function is F.group_norm else input, *args, **kwargs)
    if is_functorch_active():
        return output
    primal, tangent = unpack_dual(output)
    is_mismatched = tangent is not None and tangent.dtype != primal.dtype
    return make_dual(primal, tangent.to(primal.dtype)) if is_mismatched else output


# Each entry holds a function, its rule, and whether its two operands commute.
_RULES: list[tuple[Callable, Rule, bool]] = [
    (Tensor.add, _add, True),
    (Tensor.sub, _add, False),
    (Tensor.mul, _scale, True),
    (Tensor.div, _scale, False),
    (F.linear, _linear, False),
    (F.layer_norm, _layer_norm, False),
]
REPLACEMENTS: dict[Callable, Callable] = {
    **{f: functools.partial(_apply_rule, rule, f, is_commutative) for f, rule, is_commutative in _RULES},
    **{
        f: functools.partial(_normalize, f) for f in (F.group_norm, F.batch_norm, F.instance_norm, F.rms_norm)
    },
}
