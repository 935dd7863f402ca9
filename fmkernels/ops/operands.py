"""Conversions of operands for code that computes with torch ops."""

from typing import cast

import torch
from torch import Tensor

from fmkernels.ops.lazy import Field, LazyNoise


def align_left(value: Tensor, like: Field) -> Tensor:
    """Appends dimensions of size 1 to `value`, until it has the rank of `like`."""
    return value.reshape(value.shape + (1,) * (like.ndim - value.ndim))


def is_unsaveable(value: object) -> bool:
    """Whether `value` is an inference tensor, or has one as its seed, and autograd may try to save it."""
    tensor = value.seed if isinstance(value, LazyNoise) else value
    return (
        isinstance(tensor, Tensor)
        and not torch.compiler.is_compiling()
        and tensor.is_inference()
        and torch.is_grad_enabled()
        and not torch.is_inference_mode_enabled()
    )


def to_saveable[Value](value: Value) -> Value:
    """Returns `value`, or a normal copy of an inference tensor, such as the latents of a frozen encoder.

    Autograd refuses to save an inference tensor, since it cannot detect a later write to one.
    """
    if not is_unsaveable(value):
        return value
    if isinstance(value, LazyNoise):
        return cast(Value, LazyNoise(value.seed.clone(), value.shape))
    return cast(Value, cast(Tensor, value).clone())


def to_compute_dtype(*fields: Tensor | LazyNoise) -> list[Tensor]:
    """Returns the fields as tensors in fp32, or in float64 if any field is float64."""
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in fields) else torch.float32
    return [(x.tensor() if isinstance(x, LazyNoise) else x).to(dtype) for x in fields]
