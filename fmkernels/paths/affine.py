"""The built-in affine paths, whose coefficients have closed forms."""

import itertools
import math
from typing import TypeGuard

import torch
from torch import Tensor, float64

from fmkernels.formula import Program, field, formula, program, store
from fmkernels.ops import run
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.results import Operand
from fmkernels.ops.scalars import divide, get_math_module
from fmkernels.ops.validation import check_time_type, validate_number
from fmkernels.paths.base import Coefficient, Path, Schedule, ScheduledPath, UnitSchedule
from fmkernels.paths.spec import LoweredPath, LoweredSchedule, PathSpec

_HALF_PI = math.pi / 2

# The key is (is_reversed, has_sigma_min, has_z). A lookup takes a fifth of the time of constructing a spec.
LINEAR_SPECS = {flags: PathSpec("linear", *flags) for flags in itertools.product((False, True), repeat=3)}


class LinearPath(ScheduledPath):
    """x_t = t data + (1 - t + sigma_min t) noise: the straight line of rectified flow.

    Args:
        sigma_min: The coefficient of noise at the data endpoint.

    Raises:
        ValueError: If `sigma_min` is outside [0, 1).

    >>> fm.interpolate(torch.tensor([1.0]), torch.tensor([5.0]), 0.25, path=fm.LinearPath().reversed())
    tensor([4.])
    """

    _arguments = ("sigma_min",)

    def __init__(self, sigma_min: float = 0.0) -> None:
        self.sigma_min: Coefficient = validate_number("sigma_min", sigma_min)
        if not 0 <= sigma_min < 1:
            raise ValueError(f"sigma_min must lie in [0, 1); got {sigma_min}")

    def _schedule(self, progress: Coefficient, one_minus_progress: Coefficient) -> tuple[Coefficient, ...]:
        beta = one_minus_progress + self.sigma_min * progress if self.sigma_min else one_minus_progress
        return progress, beta, 1.0, self.sigma_min - 1

    def _complement_alpha(self, schedule: Schedule) -> Coefficient:
        return 1 - schedule.alpha if self.sigma_min else schedule.beta

    def prepare_time(self, t: Tensor | float, like: Tensor) -> Tensor | float:
        if isinstance(t, Tensor):
            return super().prepare_time(t, like)
        check_time_type("t", t)
        return float(t)  # This schedule calls no `math` function, so torch.compile keeps the float symbolic.

    def lower_schedule(self, t: Tensor | float, like: Tensor) -> LoweredSchedule:
        if not _is_evaluated_in_kernel(self, t):
            return super().lower_schedule(t, like)
        operands = {"t": t, "sigma_min": self.sigma_min} if self.sigma_min else {"t": t}
        return LINEAR_SPECS[self.is_reversed, self.sigma_min != 0, False], operands

    def lower(
        self,
        noise: Tensor | LazyNoise,
        data: Tensor,
        t: Tensor | float,
        z: Tensor | LazyNoise | None,
        mask: Tensor | bool | None,
        needs_x_t: bool,
        needs_velocity: bool,
    ) -> LoweredPath:
        if not _is_evaluated_in_kernel(self, t):
            return super().lower(noise, data, t, z, mask, needs_x_t, needs_velocity)
        operands: dict[str, Operand] = {"data": data, "noise": noise, "t": t}
        if self.sigma_min:
            operands["sigma_min"] = self.sigma_min
        if z is not None or self.needs_z:
            self.check_z(z, noise)
            operands["z"], operands["gamma"] = z, self.blur
        return LINEAR_SPECS[self.is_reversed, self.sigma_min != 0, z is not None], operands


def _is_evaluated_in_kernel(path: Path, t: Tensor | float) -> TypeGuard[LinearPath]:
    """A kernel would round a float or float64 `t` to fp32 before it computes 1 - t."""
    return type(path) is LinearPath and isinstance(t, Tensor) and t.dtype is not float64


def is_default_linear(path: Path, t: Tensor | float) -> bool:
    """Returns whether `path` is `LinearPath()` in either direction, and so has no operand other than `t`."""
    return _is_evaluated_in_kernel(path, t) and not (path.sigma_min or path.needs_z)


class _VariancePreservingPath(ScheduledPath):
    """A path with alpha^2 + beta^2 = 1."""

    def _complement_alpha(self, schedule: Schedule) -> Coefficient:
        return schedule.beta * schedule.beta / (1 + schedule.alpha)


class CosinePath(_VariancePreservingPath):
    """x_t = sin(pi t/2) data + cos(pi t/2) noise: a quarter circle, which preserves unit variance.

    >>> fm.interpolate(torch.zeros(1), torch.ones(1), 1 / 3, path=fm.CosinePath())
    tensor([0.5000])
    """

    def _schedule(self, progress: Coefficient, one_minus_progress: Coefficient) -> tuple[Coefficient, ...]:
        sin = get_math_module(progress).sin
        alpha, beta = sin(progress * _HALF_PI), sin(one_minus_progress * _HALF_PI)
        return alpha, beta, beta * _HALF_PI, alpha * -_HALF_PI

    def _compute_operand_schedule(self, t: Tensor | float) -> Schedule:
        """Evaluates a batch of fp32 times in one launch, where torch ops would take seven."""
        if type(self) is not CosinePath or not isinstance(t, Tensor) or t.dtype is float64 or not t.ndim:
            return self.compute_schedule(t)
        return Schedule(*run(_build_cosine_program(self.is_reversed), {"t": t}))


@formula
def _build_cosine_program(is_reversed: bool) -> Program:
    t, path = field("t"), CosinePath().reversed() if is_reversed else CosinePath()
    return program(*[store(value, t) for value in path.compute_schedule(t)], name="cosine_schedule")


class PolynomialPath(ScheduledPath):
    """x_t = t^n data + (1 - t^n) noise. For n < 1 the velocity is infinite at the noise endpoint.

    Args:
        n: The exponent.

    Raises:
        ValueError: If `n` is not positive.

    >>> fm.interpolate(torch.zeros(1), torch.ones(1), 0.5, path=fm.PolynomialPath(2))
    tensor([0.2500])
    """

    _arguments = ("n",)

    def __init__(self, n: float) -> None:
        self.n = validate_number("n", n, 0, strict=True)

    def _schedule(self, progress: Coefficient, one_minus_progress: Coefficient) -> tuple[Coefficient, ...]:
        n, alpha = self.n, progress**self.n
        d_alpha = progress ** (n - 1) * n if n >= 1 else divide(n, progress ** (1 - n))
        return alpha, self._compute_beta(progress, one_minus_progress, alpha), d_alpha, -d_alpha

    def _compute_beta(
        self, progress: Coefficient, one_minus_progress: Coefficient, alpha: Coefficient
    ) -> Coefficient:
        """Returns 1 - alpha, without the cancellation of that difference near the data."""
        n = self.n
        if isinstance(progress, Tensor) and n in (1, 2, 3):  # This sums (1 - t) t^k over k < n.
            beta = one_minus_progress
            for _ in range(int(n) - 1):
                beta = one_minus_progress.addcmul(beta, progress)
            return beta
        is_near_data = one_minus_progress < 0.25
        if isinstance(progress, Tensor):
            log_alpha = one_minus_progress.clamp(max=0.5).neg().log1p() * n
            return torch.where(is_near_data, -log_alpha.expm1(), 1 - alpha)
        return abs(math.expm1(n * math.log1p(-one_minus_progress))) if is_near_data else 1 - alpha

    def _complement_alpha(self, schedule: Schedule) -> Coefficient:
        return schedule.beta


class LinearVPPath(_VariancePreservingPath):
    """x_t = t data + sqrt(1 - t^2) noise. The velocity is infinite at the data endpoint.

    >>> fm.interpolate(torch.ones(1), torch.zeros(1), 0.6, path=fm.LinearVPPath())
    tensor([0.8000])
    """

    schedule_type = UnitSchedule

    def _schedule(self, progress: Coefficient, one_minus_progress: Coefficient) -> tuple[Coefficient, ...]:
        beta = get_math_module(progress).sqrt(one_minus_progress + one_minus_progress * progress)
        return progress, beta, 1.0, divide(-progress, beta)


class VPPath(_VariancePreservingPath):
    """The variance-preserving diffusion: alpha = exp(-T/2) and beta = sqrt(1 - alpha^2).

    T = (1 - t)^2 (beta_max - beta_min)/2 + (1 - t) beta_min. The velocity is infinite at the data endpoint,
    and alpha is small but not 0 at the noise endpoint.

    Args:
        beta_min: The diffusion rate at the data endpoint.
        beta_max: The diffusion rate at the noise endpoint.

    Raises:
        ValueError: Unless 0 < `beta_min` <= `beta_max`.

    >>> fm.interpolate(torch.zeros(1), torch.ones(1), 0.0, path=fm.VPPath())
    tensor([0.0066])
    """

    _arguments = ("beta_min", "beta_max")
    schedule_type = UnitSchedule

    def __init__(self, beta_min: float = 0.1, beta_max: float = 20.0) -> None:
        self.beta_min = validate_number("beta_min", beta_min, 0, strict=True)
        self.beta_max = validate_number("beta_max", beta_max, self.beta_min)

    def _schedule(self, progress: Coefficient, one_minus_progress: Coefficient) -> tuple[Coefficient, ...]:
        math_module = get_math_module(one_minus_progress)
        half_rate = one_minus_progress * ((self.beta_max - self.beta_min) / 2) + self.beta_min / 2
        log_alpha = one_minus_progress * (half_rate * -0.5 - self.beta_min / 4)
        alpha, beta = math_module.exp(log_alpha), math_module.sqrt(-math_module.expm1(log_alpha + log_alpha))
        d_alpha = alpha * half_rate
        return alpha, beta, d_alpha, divide(-alpha * d_alpha, beta)


class BridgePath(ScheduledPath):
    """x_t = t data + (1 - t) noise + sigma sqrt(t (1 - t)) z: a Brownian bridge between the endpoints.

    Each training op requires the standard normal `z=`. The velocity is infinite at both endpoints.

    Args:
        sigma: The diffusion coefficient.

    Raises:
        ValueError: If `sigma` is negative.

    >>> fm.interpolate(torch.zeros(1), torch.ones(1), 0.5, path=fm.BridgePath(0.2), z=torch.ones(1))
    tensor([0.6000])
    """

    _arguments = ("sigma",)
    needs_z = True

    def __init__(self, sigma: float) -> None:
        self.sigma = validate_number("sigma", sigma, 0)

    def _schedule(self, progress: Coefficient, one_minus_progress: Coefficient) -> tuple[Coefficient, ...]:
        return progress, one_minus_progress, 1.0, -1.0

    def compute_z_coefficients(self, t: Tensor | float) -> tuple[Coefficient, Coefficient]:
        if not self.sigma:
            return 0.0, 0.0
        t, one_minus_t = self.compute_progress(t)[:: -1 if self.is_reversed else 1]
        unit_std = get_math_module(t).sqrt(t * one_minus_t)
        return unit_std * self.sigma, divide((0.5 - t) * self.sigma, unit_std)


LINEAR = LinearPath()
