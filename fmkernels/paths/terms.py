"""The formula expressions of a path, which read the operands that `Path.lower` returns."""

from fmkernels.formula import Expr, coefficient, field, propagate_nan, time
from fmkernels.paths.affine import LinearPath
from fmkernels.paths.base import Schedule
from fmkernels.paths.spec import PathSpec

NOISE, DATA, Z, T = field("noise"), field("data"), field("z"), time("t")


def build_schedule(spec: PathSpec) -> Schedule:
    """Returns alpha, beta and their derivatives, for a spec of kind "linear" or "coefficients"."""
    if spec.kind != "linear":
        return Schedule(*map(coefficient, Schedule._fields))
    path = LinearPath()
    path.is_reversed = spec.is_reversed
    path.sigma_min = coefficient("sigma_min") if spec.has_sigma_min else 0.0
    return path.compute_schedule(T)


def build_noise_level(spec: PathSpec) -> Expr:
    """Returns 1 - progress. Unless the kind is "linear", that is the operand "noise_level"."""
    if spec.kind != "linear":
        return coefficient("noise_level")
    return T if spec.is_reversed else 1.0 - T


def build_x_t(spec: PathSpec) -> Expr:
    if spec.kind == "precomputed":
        return propagate_nan(field("x_t"), T)
    schedule = build_schedule(spec)
    x_t = schedule.beta * NOISE + schedule.alpha * DATA
    if spec.has_z:
        x_t += coefficient("gamma") * Z
    return x_t if spec.kind == "linear" else propagate_nan(x_t, T)


def build_velocity(spec: PathSpec, noise: Expr = NOISE, data: Expr = DATA, z: Expr = Z) -> Expr:
    if spec.kind == "precomputed":
        return propagate_nan(field("velocity"), T)
    schedule = build_schedule(spec)
    velocity = schedule.d_alpha * data + schedule.d_beta * noise
    if spec.has_z_velocity:
        velocity += coefficient("d_gamma") * z
    return propagate_nan(velocity, T)


def get_checked_inputs(spec: PathSpec) -> list[Expr]:
    """Returns the caller's arguments, which a program validates even if it does not read them."""
    return [NOISE, DATA, T, Z] if spec.has_z else [NOISE, DATA, T]
