"""The weights that convert one prediction type into another."""

import math

from fmkernels.ops import validation
from fmkernels.ops.scalars import divide_or_zero, is_zero, nan_where, reciprocal
from fmkernels.paths.base import PREDICTIONS, Coefficient, Schedule, UnitSchedule


def _solve_for_endpoint(schedule: Schedule) -> tuple[Coefficient, Coefficient]:
    """Solves x_t and the velocity for the endpoint whose coefficient in x_t is `schedule.alpha`."""
    alpha, beta, d_alpha, d_beta = schedule
    determinant = d_alpha * beta - d_beta * alpha
    # At a stationary point the velocity has no information, but x_t is this endpoint if beta is 0.
    is_stationary = is_zero(determinant)
    return (
        divide_or_zero(beta, determinant) + nan_where(is_stationary * (1 - is_zero(beta))),
        divide_or_zero(-d_beta, determinant) + divide_or_zero(is_stationary, alpha),
    )


def _compute_weights(schedule: Schedule, source: str, to: str) -> tuple[Coefficient, Coefficient]:
    alpha, beta, d_alpha, d_beta = schedule
    if source == to:
        return 1.0, 0.0
    if isinstance(schedule, UnitSchedule) and (source, to) == ("score", "velocity"):
        return (d_alpha * reciprocal(alpha),) * 2
    if isinstance(schedule, UnitSchedule) and source == "velocity":
        weights = {"data": (beta * beta, alpha), "noise": (-alpha * beta, beta), "score": (alpha, -1.0)}
        numerator, x_t_weight = weights[to]
        return numerator / d_alpha, x_t_weight
    if source == "score":
        value_weight, x_t_weight = _compute_weights(schedule, "noise", to)
        return -beta * value_weight, x_t_weight
    if to == "score":
        value_weight, x_t_weight = _compute_weights(schedule, source, "noise")
        scale = -reciprocal(beta)
        return scale * value_weight, scale * x_t_weight

    # The formulas below are written for the data. Those for the noise swap the two coefficients.
    if (to if source == "velocity" else source) == "noise":
        alpha, beta, d_alpha, d_beta = beta, alpha, d_beta, d_alpha
    if source == "velocity":
        return _solve_for_endpoint(Schedule(alpha, beta, d_alpha, d_beta))
    inverse = reciprocal(beta)
    if to == "velocity":
        return d_alpha - alpha * (d_beta * inverse), d_beta * inverse
    return -alpha * inverse, inverse


def compute_conversion_weights(schedule: Schedule, source: str, to: str) -> tuple[Coefficient, Coefficient]:
    """Returns (a, b) such that a value + b x_t is the `to` prediction, for the `source` prediction `value`.

    The schedule holds floats, tensors or expressions. Where the conversion is undefined, floats raise
    ValueError, and the other types give non-finite weights.
    """
    validation.check_option("source", source, PREDICTIONS)
    validation.check_option("to", to, PREDICTIONS)
    weights = _compute_weights(schedule, source, to)
    if isinstance(schedule.alpha, float) and not all(-math.inf < weight < math.inf for weight in weights):
        raise ValueError(
            f"{source} does not determine a finite {to} at this t, where x_t = {schedule.alpha:g} data + "
            f"{schedule.beta:g} noise and the velocity is {schedule.d_alpha:g} data + {schedule.d_beta:g} "
            "noise; use a t inside (0, 1)"
        )
    return weights
