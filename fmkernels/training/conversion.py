"""Conversions among the four prediction types."""

import torch
from torch import Tensor

from fmkernels.formula import Program, coefficient, field, formula, program, propagate_nan, store
from fmkernels.manifolds.geodesic import GeodesicPath
from fmkernels.ops import run, validation
from fmkernels.paths import LINEAR, Path, Schedule
from fmkernels.paths.base import PREDICTIONS, UnitSchedule, is_endpoint, validate_affine_path
from fmkernels.paths.conversion import compute_conversion_weights
from fmkernels.paths.spec import PathSpec
from fmkernels.paths.terms import T, build_schedule


@formula
def _build_program(
    spec: PathSpec | None, is_unit_schedule: bool, source: str, to: str, dtype: torch.dtype | None
) -> Program:
    """If `spec` is None, the two conversion weights are operands."""
    validation.check_dtype(dtype)
    value, x_t = field("value"), field("x_t")
    if spec is None:
        value_weight, x_t_weight = coefficient("value_weight"), coefficient("x_t_weight")
    else:
        schedule = UnitSchedule(*build_schedule(spec)) if is_unit_schedule else build_schedule(spec)
        value_weight, x_t_weight = compute_conversion_weights(schedule, source, to)
    converted = value_weight * value
    if source != to and {source, to} != {"noise", "score"}:
        converted += x_t_weight * x_t
    return program(store(propagate_nan(converted, T), x_t, dtype), name="convert")


def convert(
    value: Tensor,
    x_t: Tensor,
    t: Tensor | float,
    *,
    source: str,
    to: str,
    path: Path = LINEAR,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Converts a prediction at x_t to another prediction type, in one pass.

    Solves x_t = alpha data + beta noise, velocity = alpha' data + beta' noise and score = -noise/beta.

    Args:
        value: The prediction, [B, ...].
        x_t: The model's input, with value's shape.
        t: A float, or a tensor aligned from the left with `value`, such as [B].
        source: The type of `value`: "velocity", "data", "noise" or "score".
        to: The type of the result, from the same four.
        path: An affine path with no term in z, or a `GeodesicPath`, which has only "velocity" and "data".
        dtype: The result's dtype. The default is fp32.

    Returns:
        The converted prediction, with value's shape. It is not finite where a tensor `t` is an endpoint at
        which the conversion is undefined.

    Raises:
        ValueError: If the shapes differ, the path is not affine, or a float `t` is such an endpoint.

    >>> fm.convert(torch.tensor([4.0]), torch.tensor([2.0]), 0.25, source="velocity", to="data")
    tensor([5.])
    """
    if isinstance(path, GeodesicPath):
        return path.convert(value, x_t, t, source, to, dtype)
    path = validate_affine_path(path)
    validation.check_option("source", source, PREDICTIONS)
    validation.check_option("to", to, PREDICTIONS)
    spec, coefficients = path.lower_schedule(t, x_t)
    if isinstance(coefficients.get("alpha"), float):  # The host computes the weights, in double precision.
        schedule = path.schedule_type(*[coefficients[name] for name in Schedule._fields])
        value_weight, x_t_weight = compute_conversion_weights(schedule, source, to)
        coefficients = {"t": t, "value_weight": value_weight, "x_t_weight": x_t_weight}
        conversion = _build_program(None, False, source, to, dtype)
    else:
        if is_endpoint(t):  # An AffinePath has tensor coefficients even for a float t.
            compute_conversion_weights(path.schedule(t), source, to)  # Raises if it is undefined.
        conversion = _build_program(spec, path.schedule_type is UnitSchedule, source, to, dtype)
    return run(conversion, {"x_t": x_t, "value": value, **coefficients})[0]
