"""Argument validation for tokens, logits and per-token coefficients."""

import torch
from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.operands import align_left
from fmkernels.ops.tracing import can_read_values

TOKEN_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tokens(name: str, tokens: Tensor) -> None:
    if not isinstance(tokens, Tensor) or tokens.dtype not in TOKEN_DTYPES:
        raise TypeError(f"{name} must be a tensor of integer tokens; got {validation.describe_type(tokens)}")
    validation.check_batch_dimension(name, tokens)


def check_matching(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.shape != other.shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but {other_name} has {list(other.shape)}")
    _check_device(name, tensor, other_name, other)


def _check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on device {tensor.device}, but {other_name} is on {other.device}")


def check_logits(name: str, logits: Tensor, tokens_name: str, tokens: Tensor) -> None:
    if not isinstance(logits, Tensor):
        raise TypeError(f"{name} must be a tensor; got {validation.describe_type(logits)}")
    validation.check_field(name, logits)
    if logits.shape[:-1] != tokens.shape or not 0 < logits.shape[-1] < 2**30:
        raise ValueError(
            f"{name} must have {tokens_name}'s shape {list(tokens.shape)}, followed by one dimension "
            f"of size 1 to 2^30 - 1; got {list(logits.shape)}"
        )
    _check_device(name, logits, tokens_name, tokens)


def check_token_value(name: str, token: int, dtype: torch.dtype, vocabulary_size: int | None = None) -> None:
    """Checks one token that is given as a Python integer."""
    validation.check_count(name, token, 0)
    maximum = torch.iinfo(dtype).max if vocabulary_size is None else vocabulary_size - 1
    if token > maximum:
        raise ValueError(f"{name} must be a token from 0 to {maximum}; got {token}")


def check_token_range(name: str, tokens: Tensor, vocabulary_size: int, mask: Tensor | None = None) -> None:
    """Only CPU tensors are checked: elsewhere, reading a value would synchronize."""
    if tokens.is_cpu and tokens.numel():
        low, high = (bound.item() for bound in (tokens if mask is None else tokens * mask).aminmax())
        if low < 0 or high >= vocabulary_size:
            raise ValueError(
                f"{name} must hold tokens from 0 to {vocabulary_size - 1}, one for each column of the logits "
                f"(a mask token needs a column too, unless it is passed as mask_token); "
                f"got values from {low} to {high}"
            )


def check_source(
    name: str, source: Tensor | int, device: torch.device, vocabulary_size: int | None = None
) -> None:
    """Checks a source distribution: one token, or [V] probabilities. The vocabulary size may be unknown."""
    if not isinstance(source, Tensor):
        return check_token_value(name, source, torch.int64, vocabulary_size)
    validation.check_field(name, source)
    if source.shape != (vocabulary_size or max(source.numel(), 1),) or source.device != device:
        raise ValueError(
            f"{name} must have shape [{vocabulary_size or 'V'}] on device {device}; "
            f"got {list(source.shape)} on {source.device}"
        )
    if can_read_values(source) and not (source.min() >= 0 and 0 < source.sum() < torch.inf):
        raise ValueError(f"{name} must hold finite, nonnegative probabilities that are not all 0")


def align_coefficient(name: str, value: Tensor | float, tokens_name: str, tokens: Tensor) -> Tensor | float:
    """Checks a number, or a real tensor aligned from the left, and returns it in a shape that broadcasts."""
    if not isinstance(value, Tensor):
        return validation.validate_number(name, value)
    if value.is_complex():
        raise TypeError(f"{name} must be a real number or tensor; got {validation.describe_type(value)}")
    return align_tensor(name, value, tokens_name, tokens)


def align_tensor(name: str, value: Tensor, tokens_name: str, tokens: Tensor) -> Tensor:
    if value.ndim == 0 and value.is_cpu:  # As in torch, a CPU scalar combines with tensors on any device.
        return value
    validation.check_alignment(name, value.shape, tokens_name, tokens.shape)
    _check_device(name, value, tokens_name, tokens)
    return align_left(value, tokens)


def expand_mask(name: str, mask: Tensor | None, tokens_name: str, tokens: Tensor) -> Tensor | None:
    """Checks an optional boolean tensor aligned from the left, and expands it to the shape of `tokens`."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"{name} must be a boolean tensor; got {validation.describe_type(mask)}")
    return align_tensor(name, mask, tokens_name, tokens).to(tokens.device).expand(tokens.shape)
