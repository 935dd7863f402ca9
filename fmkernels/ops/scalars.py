"""Arithmetic on coefficients, which may be numbers, tensors or expressions."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fmkernels import formula
from fmkernels.backends import reference
from fmkernels.formula import Expr, less, sqrt


def get_math_module(x: Tensor | Expr | float) -> ModuleType:
    """Returns the module with sin, exp, sqrt and the like for `x`."""
    return torch if isinstance(x, Tensor) else formula if isinstance(x, Expr) else math


def divide(a: Any, b: Any) -> Any:
    """Returns a / b, which for numbers as for tensors is infinite where only b is 0."""
    return a / b if isinstance(b, Tensor) or b else a * math.inf


def is_zero(x: Any) -> Any:
    """Returns 1 where x is 0 or NaN, else 0."""
    if isinstance(x, Expr):
        return 1 - less(0, abs(x))
    return 1 - (x.abs() > 0).to(x.dtype) if isinstance(x, Tensor) else float(not abs(x) > 0)


def nan_where(flag: Any) -> Any:
    """Returns NaN where `flag` is 1, and 0 where it is 0."""
    if isinstance(flag, (Expr, Tensor)):
        return sqrt(-flag) if isinstance(flag, Expr) else (-flag).sqrt()
    return math.nan if flag else 0.0


def nan_if_not_finite(value: Expr) -> Expr:
    """Returns 0 where `value` is finite, and NaN elsewhere."""
    return nan_where(1 - less(value - value, 1))


def nan_if_negative(value: Expr) -> Expr:
    """Returns NaN where `value` is negative, and 0 elsewhere."""
    return nan_where(less(value, 0))


def divide_or_zero(a: Any, b: Any) -> Any:
    if isinstance(b, Tensor):
        return reference.divide_or_zero(a, b)
    return a / b if isinstance(b, Expr) or b else 0.0


def reciprocal(x: Any) -> Any:
    """Returns 1 / x, and NaN where x is 0. A formula's own division gives 0 there, which looks valid."""
    return divide_or_zero(1.0, x) + nan_where(is_zero(x))
