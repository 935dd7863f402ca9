"""The exact marginal velocity and density of a finite data set."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.backends.sharding import replicate_like, to_full_tensor
from fmkernels.field.posterior import compute_posterior
from fmkernels.field.precision import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE
from fmkernels.formula import Program, field, formula, program, propagate_nan, store
from fmkernels.ops import run, validation
from fmkernels.ops.operands import to_saveable
from fmkernels.ops.routing import needs_gradient
from fmkernels.ops.validation import validate_number
from fmkernels.paths import LINEAR, AffinePath, Path, Schedule
from fmkernels.paths.base import UnitSchedule, is_endpoint, validate_affine_path
from fmkernels.paths.terms import T


class _Mixture(NamedTuple):
    """The Gaussian mixture that x_t follows, evaluated at x. Tensors are [B, D] or [B, 1], in float64."""

    x: Tensor
    schedule: Schedule
    variance: Tensor  # Of x_t given one data point.
    posterior_mean: Tensor  # Of the data given x.
    log_sum_exp: Tensor  # Of -|x - alpha data|^2 / (2 variance) over the data.
    result_dtype: torch.dtype


@formula
def _build_time_check() -> Program:
    return program(store(propagate_nan(field("times"), T), field("times")), name="check_time")


def _compute_variance(schedule: Schedule, data_std: float) -> Tensor | float:
    noise_variance = schedule.beta * schedule.beta
    return noise_variance + (schedule.alpha * data_std) ** 2 if data_std else noise_variance


def _compute_half_variance_derivative(schedule: Schedule, data_std: float) -> Tensor | float:
    alpha, beta, d_alpha, d_beta = schedule
    noise_term = -alpha * d_alpha if isinstance(schedule, UnitSchedule) else beta * d_beta
    return noise_term + alpha * d_alpha * data_std**2 if data_std else noise_term


def _check_arguments(x: Tensor, data: Tensor, t: Tensor | float) -> None:
    for name, value in (("x", x), ("data", data)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor; got {validation.describe_type(value)}")
        validation.check_field(name, value)
    if not x.ndim or not data.ndim or data.shape[1:] != x.shape[1:]:
        raise ValueError(
            "x must be [B, ...] and data [N, ...] with the same trailing dimensions; "
            f"got {list(x.shape)} and {list(data.shape)}"
        )
    if data.shape[0] == 0:
        raise ValueError("data must contain at least one point; got an empty data set")
    if data.device != x.device:
        raise ValueError(f"data is on device {data.device}, but x is on {x.device}")
    validation.check_time_type("t", t)
    if isinstance(t, Tensor) and t.ndim:
        validation.check_alignment("t", t.shape, "x", x.shape)
        if any(size != 1 for size in t.shape[1:]):
            raise ValueError(
                f"t must contain one time for each sample of x {list(x.shape)}; got {list(t.shape)}"
            )
        if t.device != x.device:
            raise ValueError(f"t is on device {t.device}, but x is on {x.device}")


def _check_endpoint(schedule: Schedule, t: float, data_std: float, for_density: bool) -> None:
    if not _compute_variance(schedule, data_std):
        raise ValueError(
            f"the density and the velocity are undefined at t={t}, where x_t is exactly a data point; "
            "use a t inside (0, 1), or set data_std"
        )
    velocity_scale = schedule.d_alpha + _compute_half_variance_derivative(schedule, data_std)
    if not for_density and not math.isfinite(velocity_scale):
        raise ValueError(f"the path's velocity is infinite at t={t}; use a t inside (0, 1)")


def _evaluate_mixture(
    x: Tensor, data: Tensor, t: Tensor | float, path: Path, data_std: float, for_density: bool
) -> _Mixture:
    path, data_std = validate_affine_path(path), validate_number("data_std", data_std, 0)
    _check_arguments(x, data, t)
    x, data, t = to_full_tensor(x), to_full_tensor(data), to_full_tensor(t)
    if needs_gradient([x, data, t]) or isinstance(path, AffinePath):
        x, data, t = to_saveable(x), to_saveable(data), to_saveable(t)
    if is_endpoint(t):
        _check_endpoint(path.schedule(t), t, data_std, for_density)
    if isinstance(t, Tensor):
        t = run(_build_time_check(), {"times": t, "t": t})[0]

    is_double = torch.float64 in (x.dtype, data.dtype)
    dimension = math.prod(x.shape[1:])
    rows = x.reshape(x.shape[0], dimension).to(torch.float32 if x.is_mps else torch.float64)
    if isinstance(path, AffinePath):  # The user's functions take a vector of times in the inputs' precision.
        schedule = path.schedule(path.prepare_time(t.reshape(-1) if isinstance(t, Tensor) else t, x))
        schedule = path.schedule_type(*[(rows.new_ones(1) * value)[:, None] for value in schedule])
    else:
        is_per_sample = isinstance(t, Tensor) and t.ndim > 0
        schedule = path.schedule(path.prepare_time(t.reshape(-1, 1) if is_per_sample else t, rows))
    variance = _expand_to_column(_compute_variance(schedule, data_std), rows)
    with torch.autocast(x.device.type, enabled=False):
        posterior_mean, log_sum_exp = compute_posterior(
            rows,
            data.reshape(data.shape[0], dimension),
            _expand_to_column(schedule.alpha, rows),
            variance,
            FLOAT64_TOLERANCE if is_double else FLOAT32_TOLERANCE,
            for_density,
        )
    result_dtype = torch.float64 if is_double else torch.float32
    return _Mixture(rows, schedule, variance, posterior_mean, log_sum_exp, result_dtype)


def _expand_to_column(value: Tensor | float, rows: Tensor) -> Tensor:
    """Returns `value` as a contiguous [B, 1] tensor with the dtype and device of `rows`."""
    if isinstance(value, Tensor) and value.ndim == 2 and value.dtype == rows.dtype:
        return value.expand(rows.shape[0], 1).contiguous()
    return rows.new_ones(rows.shape[0], 1) * value


def marginal_velocity(
    x: Tensor, data: Tensor, t: Tensor | float, *, path: Path = LINEAR, data_std: float = 0.0
) -> Tensor:
    """Computes u_t(x) = E[dx_t/dt | x_t = x] for standard normal noise: what a perfect model predicts.

    With v = alpha^2 data_std^2 + beta^2, and m the mean of the data under softmax(-|x - alpha data|^2 / 2v),
    the velocity is alpha' m + (v' / 2v) (x - alpha m). No [B, N] matrix is stored.

    Args:
        x: [B, ...] points at which to evaluate.
        data: [N, ...] data set, with the trailing shape and the device of `x`.
        t: A float, or [B] times, in [0, 1].
        path: An affine path.
        data_std: Each data point is the mean of a normal with this standard deviation.

    Returns:
        The velocity, with the shape of `x`, in float32 (float64 if an input is).

    Raises:
        ValueError: If the shapes or devices do not match, `data` is empty, `path` is not affine, or the
            velocity is undefined at a float `t`.
        TypeError: If an input is not floating point.

    >>> fm.marginal_velocity(torch.tensor([0.5]), torch.tensor([-2.0, 2.0]), 0.5)
    tensor([2.8561])
    """
    mixture = _evaluate_mixture(x, data, t, path, data_std, for_density=False)
    schedule = mixture.schedule
    rate = _compute_half_variance_derivative(schedule, data_std) / mixture.variance
    velocity = (schedule.d_alpha * mixture.posterior_mean).addcmul(
        rate, mixture.x - schedule.alpha * mixture.posterior_mean
    )
    return replicate_like(velocity.to(mixture.result_dtype).reshape(x.shape), x)


def marginal_log_prob(
    x: Tensor, data: Tensor, t: Tensor | float, *, path: Path = LINEAR, data_std: float = 0.0
) -> Tensor:
    """Computes log p_t(x): the log of the mean over the data of N(x; alpha data, v).

    Args:
        x: [B, ...] points at which to evaluate.
        data: [N, ...] data set, with the trailing shape and the device of `x`.
        t: A float, or [B] times, in [0, 1].
        path: An affine path.
        data_std: The standard deviation of each data point, so that v = alpha^2 data_std^2 + beta^2.

    Returns:
        [B] log-densities in float32 (float64 if an input is).

    Raises:
        ValueError: If the shapes or devices do not match, `data` is empty, `path` is not affine, or v is 0
            at a float `t`.
        TypeError: If an input is not floating point.

    >>> fm.marginal_log_prob(torch.zeros(1), torch.tensor([-2.0, 2.0]), 0.0)
    tensor([-0.9189])
    """
    mixture = _evaluate_mixture(x, data, t, path, data_std, for_density=True)
    log_normalizer = mixture.x.shape[1] / 2 * (2 * math.pi * mixture.variance).log()
    log_point_count = (mixture.x.new_ones(()) * data.shape[0]).log()  # math.log would fix a symbolic size.
    log_prob = mixture.log_sum_exp - log_normalizer - log_point_count
    return replicate_like(log_prob[:, 0].to(mixture.result_dtype), x)
