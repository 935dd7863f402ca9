"""Errors in units of a tolerance, for `python -m fmkernels check`. An error of at most 1 passes."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

import fmkernels as fm


def _get_float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


def compute_error(actual: Tensor, expected: Tensor | float, tolerance: Tensor | float) -> float:
    """Returns the largest absolute error, in units of `tolerance`; NaN if any error is NaN."""
    expected = expected.detach().cpu() if isinstance(expected, Tensor) else expected
    return ((actual.detach().cpu().double() - expected).abs() / tolerance).max().item()


def get_largest_error(errors: list[float]) -> float:
    """Unlike the built-in max, this propagates NaN."""
    return torch.tensor(errors).max().item()


def _compute_outputs_and_gradient(op: Callable, ops: ModuleType, tensors: list[Tensor]) -> list[Tensor]:
    first = tensors[0].detach().requires_grad_()
    outputs = op(ops, first, *tensors[1:])
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    sums = [output.sum() for output in outputs if output.requires_grad]
    return outputs + list(torch.autograd.grad(sums, first) if sums else ())


def compare_with_reference(op: Callable, tensors: list[Tensor], device: torch.device) -> float:
    """Compares `op(ops, *tensors)` and its gradient to `tensors[0]` with the float64 reference.

    The tolerance is one rounding to the result's dtype, plus a few fp32 roundings of its largest value.
    """
    float64_tensors = [x.double() if x.is_floating_point() else x for x in tensors]
    actual_values = _compute_outputs_and_gradient(op, fm, [x.to(device) for x in tensors])
    expected_values = _compute_outputs_and_gradient(
        op, fm.reference, [x.to(_get_float64_device(device)) for x in float64_tensors]
    )
    errors = []
    for actual, expected in zip(actual_values, expected_values, strict=True):
        limits, magnitude = torch.finfo(actual.dtype), expected.detach().cpu().abs()
        tolerance = limits.eps * (magnitude + limits.tiny) + 4e-6 * magnitude.max()
        errors.append(compute_error(actual, expected, tolerance))
    return get_largest_error(errors)
