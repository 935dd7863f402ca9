"""The conditional velocity field, which transports every point to one data point."""

from torch import Tensor

from fmkernels.formula import Program, coefficient, field, formula, program, propagate_nan, store
from fmkernels.ops import run, validation
from fmkernels.ops.scalars import reciprocal
from fmkernels.paths import LINEAR, Path
from fmkernels.paths.base import is_endpoint, validate_affine_path
from fmkernels.paths.conversion import compute_conversion_weights
from fmkernels.paths.spec import PathSpec
from fmkernels.paths.terms import DATA, T, build_noise_level, build_schedule


@formula
def _build_program(spec: PathSpec) -> Program:
    x, (_, beta, d_alpha, d_beta) = field("x"), build_schedule(spec)
    one_minus_alpha = build_noise_level(spec) if spec.kind == "linear" else coefficient("one_minus_alpha")
    # x - alpha data, without rounding alpha data: near the data endpoint that error would be divided by beta.
    offset = (x - DATA) + one_minus_alpha * DATA
    velocity = d_alpha * DATA + (d_beta * reciprocal(beta)) * offset
    return program(store(propagate_nan(velocity, T), x), name="conditional_velocity")


def conditional_velocity(x: Tensor, data: Tensor, t: Tensor | float, *, path: Path = LINEAR) -> Tensor:
    """Computes u_t(x | data) = alpha' data + (beta'/beta) (x - alpha data).

    Args:
        x: The points, [B, ...].
        data: One data point for each, [B, ...], or one for the whole batch, [1, ...] or [...].
        t: A float, or a tensor aligned from the left with `x`, such as [B].
        path: An affine path with no term in z.

    Returns:
        The velocity in fp32, with x's shape. It is NaN where a tensor `t` makes beta 0.

    Raises:
        ValueError: If the shapes differ, the path is not affine, or a float `t` makes beta 0.

    >>> fm.conditional_velocity(torch.tensor([1.52]), torch.tensor([2.1]), 0.7)
    tensor([1.9333])
    """
    path = validate_affine_path(path)
    validation.check_field("x", x)
    validation.check_field("data", data)
    if data.shape != x.shape and (data.shape == x.shape[1:] or data.shape == (1, *x.shape[1:])):
        data = data.expand(x.shape)
    spec, coefficients = path.lower_schedule(t, x)
    if is_endpoint(t):
        compute_conversion_weights(path.schedule(t), "data", "velocity")  # Raises if it is undefined.
    if spec.kind != "linear":
        coefficients["one_minus_alpha"] = 1 - coefficients["alpha"]
    return run(_build_program(spec), {"x": x, "data": data, **coefficients})[0]
