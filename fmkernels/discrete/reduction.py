"""Multiplies the token losses by the jump rate and the weight, and reduces them, in one fused pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.discrete import schedule
from fmkernels.discrete.small_batch import build_token_losses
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
    loss_kind: str,
    rate_kind: str,
    has_weight: bool,
    has_mask: bool,
    reduction: str,
    has_tensor_denominator: bool,
) -> Program:
    """Builds the weighted reduction of the token losses.

    `loss_kind` is "given" for the operand "losses", or names the loss to compute from row weights.
    `rate_kind` is "linear" or "reversed" to compute the rate from t, or else "coefficient".
    """
    is_selected = mask_input("mask")
    if loss_kind == "given":
        losses = like = field("losses")
    else:
        losses, like = build_token_losses(loss_kind == "cross_entropy"), field("data_weight")
        losses = where(is_selected, losses) if has_mask else losses
    if rate_kind == "coefficient":
        scale = coefficient("rate")
    else:
        complement = T if rate_kind == "reversed" else 1.0 - T
        scale = reciprocal(where(is_selected, complement) + (1 - is_selected) if has_mask else complement)
    if has_weight:
        scale *= where(is_selected, coefficient("weight")) if has_mask else coefficient("weight")
    result = build_reduction(losses, [scale], like, reduction, has_tensor_denominator)
    return program(result, name="reduce_token_losses")


@formula
def _build_mean_program(has_tensor_denominator: bool) -> Program:
    total = field("total")
    return program(
        build_reduction(total, [], total, "mean", has_tensor_denominator), name="divide_token_loss"
    )


class TokenReduction(NamedTuple):
    """The validated options of a loss.

    Attributes:
        selection: Marks the tokens that have a loss, or is None for all.
        mask: Marks the tokens that a mean counts, or is None for all.
    """

    t: Tensor | float
    path: ScheduledPath
    weight: Tensor | float | None
    selection: Tensor | None
    mask: Tensor | None
    reduction: str
    denominator: Tensor | float | None

    def reduce(self, losses: Tensor) -> Tensor:
        """Weights and reduces `losses`, which must be 0 outside the selection."""
        return self._run("given", {"losses": losses}, losses)

    def reduce_row_weights(self, operands: dict[str, Tensor]) -> Tensor:
        """Computes, weights and reduces the losses, from the result of `compute_row_weights`."""
        loss_kind = "generalized_kl" if "x_t_weight" in operands else "cross_entropy"
        result = self._run(loss_kind, operands, operands["data_weight"])
        return result.squeeze(-1) if self.reduction == "none" else result

    def _run(self, loss_kind: str, inputs: dict[str, Tensor], losses: Tensor) -> Tensor:
        """`losses` is any tensor with the shape and dtype of the losses."""
        t, path, weight, selection, mask, reduction, denominator = self
        operands: dict[str, Tensor | float] = {**inputs}
        if type(path) is LinearPath and isinstance(t, Tensor) and t.dtype == torch.float32:
            rate_kind = "reversed" if path.is_reversed else "linear"
            operands["t"] = t
        else:
            time = schedule.prepare_time("t", t, path, "data", losses, losses)
            if selection is not None and isinstance(time, Tensor):
                # The rate and its gradient may be infinite at a time that no selected token has.
                time = replace_masked_times(time, selection, losses, 0.5)
            rate_kind, operands["rate"] = "coefficient", schedule.compute_jump_rate(path, time)
        if weight is not None:
            operands["weight"] = weight
        if selection is not None:
            operands["mask"] = selection
        if (divisor := compute_denominator("data", losses, mask, reduction, denominator)) is not None:
            operands["denominator"] = divisor
        options = weight is not None, selection is not None, reduction, isinstance(denominator, Tensor)
        return run(_build_program(loss_kind, rate_kind, *options), operands)[0]

    def compute_scale(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the factor of each token's loss in the sum: the rate times the weight, or 0."""
        ones = torch.ones_like(data, dtype=dtype) if self.selection is None else self.selection.to(dtype)
        return TokenReduction(*self[:5], "none", None).reduce(ones)

    def divide_total(self, total: Tensor, data: Tensor) -> Tensor:
        """Returns the "mean" or the "sum", given the losses' sum weighted by `compute_scale`."""
        divisor = compute_denominator("data", data, self.mask, self.reduction, self.denominator)
        if divisor is None:
            return total
        operands = {"total": total.view([1] * data.ndim), "denominator": divisor}
        return run(_build_mean_program(isinstance(self.denominator, Tensor)), operands)[0]
