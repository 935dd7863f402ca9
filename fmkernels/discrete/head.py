"""The `head` option: an output layer that runs only on the rows whose logits are needed."""

from collections.abc import Callable
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmkernels import _torch_compat, backends
from fmkernels.backends.sharding import is_sharded
from fmkernels.discrete.linear_losses import compute_linear_losses, resolve_logits_dtype
from fmkernels.discrete.rows import find_rows
from fmkernels.discrete.token_losses import compute_token_losses
from fmkernels.discrete.validation import check_logits
from fmkernels.model.call import ModelCall
from fmkernels.ops import validation
from fmkernels.ops.tracing import can_read_values

# For this few rows, a CPU's BLAS computes weight @ hidden.T faster than hidden @ weight.T, and fastest
# for a multiple of 16 rows.
_MAX_TRANSPOSED_ROW_COUNT = 64

type Head = Callable[[Tensor], Tensor]
"""Maps [N, H] hidden states to [N, V] logits, each row on its own."""


def check_head(head: Head, hidden: Tensor) -> None:
    validation.check_callable("head", head)
    if (width := getattr(head, "in_features", hidden.shape[-1])) != hidden.shape[-1]:
        raise ValueError(
            f"head takes hidden states of width {width}; got shape {list(hidden.shape)}. "
            "With head=, pass the input of the head, not its logits."
        )
    if not _is_unwrapped_linear(head):
        return
    if is_sharded(head.weight) and not backends.is_tensor_subclass(hidden):
        raise ValueError(
            "head's weight is sharded here, outside the forward pass of the module that owns it. Compute the "
            "loss inside that forward pass, or apply fully_shard to head itself."
        )
    if head.weight.device != hidden.device:
        raise ValueError(f"head is on device {head.weight.device}, but its input is on {hidden.device}")
    if _can_fuse(head, hidden):
        resolve_logits_dtype(hidden, head.weight)


def _is_unwrapped_linear(head: Head) -> TypeGuard[nn.Linear]:
    """Whether calling `head` is F.linear of its weight and bias. LoRA, FSDP and hooks all change the call."""
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return False
    return "forward" not in head.__dict__ and not _torch_compat.has_hooks(head)


def _can_fuse(head: Head, hidden: Tensor) -> TypeGuard[nn.Linear]:
    if not _is_unwrapped_linear(head) or _torch_compat.is_transform_active():
        return False
    return not (backends.is_tensor_subclass(hidden) or backends.is_tensor_subclass(head.weight))


def apply_head(head: Head, hidden: Tensor) -> Tensor:
    """Returns the validated [N, V] logits of [N, H] hidden states."""
    if hidden.is_cpu and len(hidden) <= _MAX_TRANSPOSED_ROW_COUNT and _can_fuse(head, hidden):
        weight, bias, columns = head.weight, head.bias, F.pad(hidden, (0, 0, 0, -len(hidden) % 16)).T
        logits = weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)
        return logits.T[: len(hidden)].contiguous()

    def check_output(_: str, logits: Tensor, __: str, rows: Tensor) -> None:
        check_logits("head's output", logits, "its input", rows[:, 0])

    call = ModelCall(head, hidden, check_output=check_output, output_attributes=("logits", "sample"))
    return call.evaluate([hidden], (), False)[0][0]


def compute_head_losses(
    hidden: Tensor,
    head: Head,
    data: Tensor,
    x_t: Tensor | int,
    mask: Tensor | None,
    scale: Tensor | None,
) -> Tensor:
    """Returns `compute_token_losses` of head(hidden), or their sum weighted by `scale`.

    `head` is called even if no row is selected, so that every rank takes part in the backward pass.
    """
    shape, hidden, rows = data.shape, hidden.flatten(0, -2), None
    if mask is not None and can_read_values(mask, hidden, allow_synchronization=True):
        rows, mask = find_rows(mask), None
        hidden = hidden.index_select(0, rows)
    elif mask is not None:  # A graph needs static shapes. NaN padding must not reach the weight's gradient.
        mask = mask.flatten()
        hidden = hidden.where(mask[:, None], 0)

    def select(values: Tensor) -> Tensor:
        return values.flatten() if rows is None else values.take(rows)

    data, x_t = select(data), select(x_t) if isinstance(x_t, Tensor) else x_t
    scale = scale if scale is None else select(scale)
    if _can_fuse(head, hidden):
        result = compute_linear_losses(hidden, head.weight, head.bias, data, x_t, mask, scale)
    else:
        result = compute_token_losses(apply_head(head, hidden), data, x_t, mask)
        result = result if scale is None else (result * scale).sum()
    if scale is not None:
        return result
    return (result if rows is None else result.new_zeros(shape.numel()).index_copy(0, rows, result)).view(
        shape
    )
