"""Validates the options that all losses share, into a `LossSpec` and the operands that go with it."""

from typing import NamedTuple

from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.reduction import compute_denominator
from fmkernels.ops.results import Operand
from fmkernels.training.penalties import NOISE_LEVEL_WEIGHTINGS, PENALTIES, PENALTIES_WITH_DELTA

WEIGHTINGS = (*NOISE_LEVEL_WEIGHTINGS, "adaptive")


class LossSpec(NamedTuple):
    """The options of a loss that select its program."""

    reduction: str = "mean"  # One of REDUCTIONS, or "sample_sum" for the first pass of adaptive weighting.
    penalty: str = "l2"
    weighting: str | None = None
    has_weight: bool = False
    has_mask: bool = False
    has_tensor_denominator: bool = False  # The host cannot check its value, so the program does.


class LossOptions:
    """The validated options of one call. `operands` has "pred", and those of the other options that apply."""

    __slots__ = ("operands", "power", "spec")

    def __init__(self, spec: LossSpec, operands: dict[str, Operand], power: float) -> None:
        self.spec, self.operands, self.power = spec, operands, power


DEFAULT_LOSS_SPEC = LossSpec()
_DEFAULT_FIELDS = tuple(DEFAULT_LOSS_SPEC)


def _validate_delta(penalty: str, delta: Tensor | float | None) -> Tensor | float | None:
    validation.check_option("penalty", penalty, PENALTIES)
    if penalty not in PENALTIES_WITH_DELTA:
        if delta is not None:
            raise ValueError(f"delta requires penalty='huber' or 'pseudo_huber'; got {penalty!r}")
        return None
    if isinstance(delta, Tensor):
        return delta
    return 1.0 if delta is None else validation.validate_number("delta", delta, 0, strict=True)


def validate_loss_options(
    pred: Tensor,
    penalty: str,
    delta: Tensor | float | None,
    weighting: str | None,
    power: float | None,
    weight: Tensor | float | None,
    mask: Tensor | bool | None,
    reduction: str,
    denominator: Tensor | float | None,
) -> LossOptions:
    if not isinstance(pred, Tensor):
        raise TypeError(f"pred must be a tensor; got {validation.describe_type(pred)}")
    operands: dict[str, Operand] = {"pred": pred}
    if (penalty != "l2" or delta is not None) and (delta := _validate_delta(penalty, delta)) is not None:
        operands["delta"] = delta
    if weighting is not None:
        validation.check_option("weighting", weighting, WEIGHTINGS)
    if power is not None:
        if weighting != "adaptive":
            raise ValueError(f"power requires weighting='adaptive'; got weighting={weighting!r}")
        power = validation.validate_number("power", power, 0)
    if weight is not None:
        operands["weight"] = weight
    if mask is not None:
        operands["mask"] = mask
    if (divisor := compute_denominator("pred", pred, mask, reduction, denominator)) is not None:
        operands["denominator"] = divisor
    has_weight, has_mask = weight is not None, mask is not None
    fields = reduction, penalty, weighting, has_weight, has_mask, isinstance(denominator, Tensor)
    spec = DEFAULT_LOSS_SPEC if fields == _DEFAULT_FIELDS else LossSpec(*fields)
    return LossOptions(spec, operands, 1.0 if power is None else power)
