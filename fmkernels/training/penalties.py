"""The penalties of a residual, and the named weightings of the noise level, as formula expressions."""

import math
from collections.abc import Callable

from fmkernels.formula import Expr, hypot, maximum, minimum
from fmkernels.ops.scalars import nan_if_negative, reciprocal

type Factors = list[Expr]
"""A penalty as a product. Only the last factor depends on the residual, and the others join the weights."""


def _build_huber(residual: Expr, delta: Expr) -> Factors:
    clamped = maximum(minimum(residual, delta), -delta)
    return [1 + nan_if_negative(delta), clamped * (residual - 0.5 * clamped)]


def _build_pseudo_huber(residual: Expr, delta: Expr) -> Factors:
    """delta (sqrt(r^2 + delta^2) - delta), as delta r slope, which has no cancellation for small r."""
    slope = residual / (hypot(residual, delta) + delta)
    return [delta + nan_if_negative(delta), residual * slope]


PENALTIES: dict[str, Callable[[Expr, Expr], Factors]] = {
    "l2": lambda residual, delta: [residual * residual],
    "l1": lambda residual, delta: [abs(residual)],
    "huber": _build_huber,
    "pseudo_huber": _build_pseudo_huber,
}
PENALTIES_WITH_DELTA = ("huber", "pseudo_huber")

NOISE_LEVEL_WEIGHTINGS: dict[str, Callable[[Expr], Expr]] = {
    "sigma_sqrt": lambda level: reciprocal(level * level),
    "cosmap": lambda level: (2 / math.pi) / (1 - 2 * level * (1 - level)),
    "jit": lambda level: 1 / maximum(level * level, 0.05**2),
}
