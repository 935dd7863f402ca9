"""Validates the options that all losses share, into a `LossSpec` and the operands that go with it."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels.formula import Program, coefficient, field, formula, mask, program, reduce_sum
from fmkernels.ops import run, validation
from fmkernels.training.penalties import NOISE_LEVEL_WEIGHTINGS, PENALTIES, PENALTIES_WITH_DELTA

REDUCTIONS = ("mean", "sum", "sample", "none")
WEIGHTINGS = (*NOISE_LEVEL_WEIGHTINGS, "adaptive")


class LossSpec(NamedTuple):
    """The options of a loss that select its program."""

    reduction: str = "mean"  # One of REDUCTIONS, or "sample_sum" for the first pass of adaptive weighting.
    penalty: str = "l2"
    weighting: str | None = None
    has_weight: bool = False
    has_mask: bool = False
    has_tensor_denominator: bool = False  # The host cannot check its value, so the program does.


DEFAULT_LOSS_SPEC = LossSpec()
_DEFAULT_FIELDS = tuple(DEFAULT_LOSS_SPEC)


@formula
def _build_count_program(per_sample: bool) -> Program:
    count = reduce_sum(coefficient("repeat_count") * mask("mask"), per_sample=per_sample)
    return program(count, name="count_selected", checked=[field("shape_reference")])


def _count_selected(selection: Any, pred: Tensor, per_sample: bool) -> Tensor | int:
    """The number of pred's elements that a mask selects. Sums the mask itself, which is often far smaller."""
    if not isinstance(selection, Tensor):
        return math.prod(pred.shape[per_sample:]) * (selection is True)
    validation.check_alignment("mask", selection.shape, "pred", pred.shape)
    mask_shape = (*selection.shape, *[1] * (pred.ndim - selection.ndim))
    sizes = zip(pred.shape[per_sample:], mask_shape[per_sample:])
    operands = {
        "shape_reference": selection.new_empty((), dtype=torch.float32).expand(mask_shape),
        "mask": selection,
        "repeat_count": math.prod([pred_size for pred_size, mask_size in sizes if mask_size == 1]),
    }
    return run(_build_count_program(per_sample and pred.ndim > 0), operands)[0]


def _validate_delta(penalty: str, delta: Any) -> Tensor | float | None:
    validation.check_option("penalty", penalty, PENALTIES)
    if penalty not in PENALTIES_WITH_DELTA:
        if delta is not None:
            raise ValueError(f"delta requires penalty='huber' or 'pseudo_huber'; got {penalty!r}")
        return None
    if isinstance(delta, Tensor):
        return delta
    return 1.0 if delta is None else validation.validate_number("delta", delta, 0, strict=True)


def _check_denominator(denominator: Any, reduction: str) -> None:
    if reduction != "mean":
        raise ValueError(f"denominator requires reduction='mean'; got reduction={reduction!r}")
    is_number = isinstance(denominator, (int, float, numbers.Real))
    if is_number and not 0 <= denominator < math.inf:
        raise ValueError(f"denominator must not be negative, infinite or NaN; got {denominator}")


def validate_loss_options(
    pred: Any,
    penalty: str,
    delta: Any,
    weighting: str | None,
    power: Any,
    weight: Any,
    mask: Any,
    reduction: str,
    denominator: Any,
) -> tuple[LossSpec, dict[str, Any]]:
    """Returns the spec, and the operands "pred", "delta", "weight", "mask" and "denominator" that apply."""
    if not isinstance(pred, Tensor):
        raise TypeError(f"pred must be a tensor; got {validation.describe_type(pred)}")
    operands: dict[str, Any] = {"pred": pred}
    if (penalty != "l2" or delta is not None) and (delta := _validate_delta(penalty, delta)) is not None:
        operands["delta"] = delta
    if weighting is not None:
        validation.check_option("weighting", weighting, WEIGHTINGS)
    if power is not None:
        if weighting != "adaptive":
            raise ValueError(f"power requires weighting='adaptive'; got weighting={weighting!r}")
        validation.validate_number("power", power, 0)
    if weight is not None:
        operands["weight"] = weight
    if mask is not None:
        operands["mask"] = mask
    if denominator is not None:
        _check_denominator(denominator, reduction)
        operands["denominator"] = denominator
    elif reduction == "mean":
        operands["denominator"] = pred.numel() if mask is None else _count_selected(mask, pred, False)
    elif reduction == "sample":
        operands["denominator"] = _count_selected(True if mask is None else mask, pred, True)
    else:
        validation.check_option("reduction", reduction, REDUCTIONS)
    has_weight, has_mask = weight is not None, mask is not None
    fields = reduction, penalty, weighting, has_weight, has_mask, isinstance(denominator, Tensor)
    return DEFAULT_LOSS_SPEC if fields == _DEFAULT_FIELDS else LossSpec(*fields), operands
