"""The `reduction` and `denominator` options of every loss: their validation, their divisor and their formula.

A loss passes the result of `compute_denominator` as the operand "denominator", to a program that ends in
`build_reduction`.
"""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.formula import Expr, Program, Result, coefficient, field, formula, program, reduce_sum, store
from fmkernels.formula import mask as mask_input
from fmkernels.ops import validation
from fmkernels.ops.dispatch import run
from fmkernels.ops.scalars import nan_if_negative, nan_if_not_finite

REDUCTIONS = ("mean", "sum", "sample", "none")
_DENOMINATOR = coefficient("denominator")


def check_reduction(reduction: str, denominator: Tensor | float | None) -> None:
    validation.check_option("reduction", reduction, REDUCTIONS)
    if denominator is None:
        return
    if reduction != "mean":
        raise ValueError(f"denominator requires reduction='mean'; got reduction={reduction!r}")
    if isinstance(denominator, Tensor):
        if denominator.numel() != 1:
            raise ValueError(f"denominator must hold one value; got shape {list(denominator.shape)}")
    elif isinstance(denominator, (int, float, numbers.Real)) and not 0 <= denominator < math.inf:
        raise ValueError(f"denominator must not be negative, infinite or NaN; got {denominator}")


@formula
def _build_count_program(per_sample: bool) -> Program:
    count = reduce_sum(coefficient("repeat_count") * mask_input("mask"), per_sample=per_sample)
    return program(count, name="count_selected", checked=[field("shape_reference")])


def _count_selected(mask: Tensor | bool, name: str, shape: Sequence[int], per_sample: bool) -> Tensor | int:
    """Sums the mask before it is broadcast to `shape`, since it is often far smaller."""
    if not isinstance(mask, Tensor):
        return math.prod(shape[per_sample:]) * (mask is True)
    validation.check_alignment("mask", mask.shape, name, shape)
    mask_shape = (*mask.shape, *[1] * (len(shape) - mask.ndim))
    sizes = zip(shape[per_sample:], mask_shape[per_sample:])
    operands = {
        "shape_reference": mask.new_empty((), dtype=torch.float32).expand(mask_shape),
        "mask": mask,
        "repeat_count": math.prod([size for size, mask_size in sizes if mask_size == 1]),
    }
    return run(_build_count_program(per_sample and len(shape) > 0), operands)[0]


def compute_denominator(
    name: str, terms: Tensor, mask: Tensor | bool | None, reduction: str, denominator: Tensor | float | None
) -> Tensor | float | None:
    """Validates the options, and returns the divisor of the sum, or None for "sum" and "none".

    Args:
        name: The argument that error messages name for `terms`.
        terms: A tensor with the shape of the terms that are reduced.
        mask: Selects the terms that a mean counts. It is aligned from the left with `terms`.
        reduction, denominator: The user's options.
    """
    if reduction == "mean" and denominator is None:
        return terms.numel() if mask is None else _count_selected(mask, name, terms.shape, False)
    check_reduction(reduction, denominator)
    if reduction == "sample":
        return _count_selected(True if mask is None else mask, name, terms.shape, True)
    return denominator


def build_reduction(
    terms: Expr, weights: Sequence[Expr], like: Expr, reduction: str, has_tensor_denominator: bool
) -> Result:
    """Reduces the product of `weights` and `terms`. A divisor of 0 gives a loss of 0.

    Args:
        terms: The unweighted terms, which are 0 where they are masked.
        weights: The factors of each term.
        like: The field whose memory format the result of "none" gets.
        reduction: One of REDUCTIONS, or "sample_sum" for the undivided sum of each sample.
        has_tensor_denominator: Whether the user passed a tensor. If it is negative or not finite, the loss is
            NaN, since raising would synchronize.
    """
    if has_tensor_denominator:
        weights = [*weights, 1 + nan_if_negative(_DENOMINATOR) + nan_if_not_finite(_DENOMINATOR)]
    if weights:
        terms = math.prod(weights) * terms
    if reduction == "none":
        return store(terms, like)
    divisor = _DENOMINATOR if reduction in ("mean", "sample") else None
    return reduce_sum(terms, per_sample=reduction in ("sample", "sample_sum"), divisor=divisor)
