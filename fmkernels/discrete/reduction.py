"""Multiplies the token losses by the jump rate and the weight, and reduces them, in one fused pass."""

from typing import Any

import torch
from torch import Tensor

from fmkernels.discrete import schedule
from fmkernels.discrete.validation import align_coefficient
from fmkernels.formula import Program, coefficient, field, formula, program, where
from fmkernels.formula import mask as mask_input
from fmkernels.ops import run
from fmkernels.ops.reduction import build_reduction, compute_denominator
from fmkernels.ops.scalars import reciprocal
from fmkernels.paths import LinearPath
from fmkernels.paths.base import ScheduledPath
from fmkernels.paths.masking import replace_masked_times
from fmkernels.paths.terms import T


@formula
def _build_program(
    rate_kind: str, has_weight: bool, has_mask: bool, reduction: str, has_tensor_denominator: bool
) -> Program:
    """`rate_kind` is "linear" or "reversed" to compute the rate from t, or else "coefficient"."""
    losses, is_selected = field("losses"), mask_input("mask")
    if rate_kind == "coefficient":
        scale = coefficient("rate")
    else:
        complement = T if rate_kind == "reversed" else 1.0 - T
        scale = reciprocal(where(is_selected, complement) + (1 - is_selected) if has_mask else complement)
    if has_weight:
        scale *= where(is_selected, coefficient("weight")) if has_mask else coefficient("weight")
    result = build_reduction(losses, [scale], losses, reduction, has_tensor_denominator)
    return program(result, name="reduce_token_losses")


def reduce_token_losses(
    losses: Tensor,
    t: Any,
    path: ScheduledPath,
    weight: Tensor | float | None,
    mask: Tensor | None,
    reduction: str,
    denominator: Tensor | float | None,
) -> Tensor:
    """`losses` is 0 where `mask` is False. A denominator of 0 gives a loss of 0."""
    operands: dict[str, Any] = {"losses": losses}
    if type(path) is LinearPath and isinstance(t, Tensor) and t.dtype == torch.float32:
        rate_kind = "reversed" if path.is_reversed else "linear"
        operands["t"] = align_coefficient("t", t, "data", losses)
    else:
        time = schedule.prepare_time("t", t, path, "data", losses, losses)
        if mask is not None and isinstance(time, Tensor):  # The rate and its gradient may be infinite there.
            time = replace_masked_times(time, mask, losses, 0.5)
        rate_kind, operands["rate"] = "coefficient", schedule.compute_jump_rate(path, time)
    if weight is not None:
        operands["weight"] = weight
    if mask is not None:
        operands["mask"] = mask
    if (divisor := compute_denominator("data", losses, mask, reduction, denominator)) is not None:
        operands["denominator"] = divisor
    options = weight is not None, mask is not None, reduction, isinstance(denominator, Tensor)
    return run(_build_program(rate_kind, *options), operands)[0]
