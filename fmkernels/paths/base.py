"""The base classes of paths."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fmkernels._torch_compat import is_functorch_active
from fmkernels.ops import validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.tracing import can_read_values
from fmkernels.paths.masking import replace_masked_times
from fmkernels.paths.spec import LoweredPath, LoweredSchedule, PathSpec

PREDICTIONS = ("velocity", "data", "noise", "score")

type Coefficient = Any
"""A float, a tensor or a formula expression. mypy cannot type arithmetic that mixes the three."""

_COEFFICIENTS_SPEC = PathSpec("coefficients")


class Schedule(NamedTuple):
    """The coefficients in x_t = alpha data + beta noise, and their derivatives in t.

    Each is a float, a tensor or a formula expression.
    """

    alpha: Coefficient
    beta: Coefficient
    d_alpha: Coefficient
    d_beta: Coefficient


class UnitSchedule(Schedule):
    """A schedule with alpha^2 + beta^2 = 1 and d_alpha never 0.

    d_beta is infinite at the data endpoint, so formulas use beta d_beta = -alpha d_alpha, which is finite.
    """


class Path:
    """A curve from noise at t=0 to data at t=1, or the other way if `is_reversed`."""

    # Pickles store these attribute names, and those in `_arguments`.
    is_reversed = False
    needs_z = False  # Whether x_t depends on the auxiliary noise `z`.
    blur: float | None = None  # This is the `sigma` of `blurred`.
    _arguments: tuple[str, ...] = ()  # The attributes that a subclass sets, for copying and for repr.

    # `GeodesicPath` sets it to a manifold, or to a tuple or dict of them. With a union type, mypy would
    # reject a caller's `path.manifold.exp(x, u)`.
    manifold: Any = None

    def reversed(self) -> Self:
        """Swaps the direction of time, to noise at t=1 as in SD3, FLUX and diffusers. Every path has this.

        Returns:
            A new path.
        """
        return self._replace(is_reversed=not self.is_reversed)

    def schedule(self, t: Tensor | float) -> Schedule:
        """Evaluates the coefficients in x_t = alpha data + beta noise. Every affine path has this.

        Args:
            t: A float or a tensor of any shape, in [0, 1].

        Returns:
            The named tuple `(alpha, beta, d_alpha, d_beta)`, with derivatives in t. Each is a differentiable
            tensor of t's shape, or a float if `t` is a float or the coefficient is constant.

        Raises:
            ValueError: If the path is not affine in data and noise alone.

        >>> fm.LinearPath().reversed().schedule(0.25)
        Schedule(alpha=0.75, beta=0.25, d_alpha=-1.0, d_beta=1.0)
        """
        return validate_affine_path(self).compute_schedule(t)

    def compute_progress(self, t: Tensor | float) -> tuple[Coefficient, Coefficient]:
        """Returns the progress, 0 at the noise, and 1 - progress. Each is exact where it is small."""
        if isinstance(t, Tensor) and t.dtype is not torch.float32 and t.dtype is not torch.float64:
            t = t.float()
        return (1.0 - t, t) if self.is_reversed else (t, 1.0 - t)

    def check_prediction(self, prediction: str, t: Tensor | float) -> None:
        """Raises ValueError if the target for `prediction` is undefined on this path, or at a float `t`."""
        validation.check_option("prediction", prediction, PREDICTIONS)

    def check_z(self, z: Tensor | LazyNoise | None, noise: Tensor | LazyNoise) -> None:
        """Raises ValueError unless `z` is given exactly if the path needs it, independently of `noise`."""
        if z is None:
            if self.needs_z:
                raise ValueError(
                    f"{type(self).__name__} needs auxiliary noise: pass z=, a tensor or lazy noise"
                )
        elif not self.needs_z:
            raise ValueError(f"z requires a path with a term in z; this {type(self).__name__} has none")
        elif isinstance(z, LazyNoise) and isinstance(noise, LazyNoise) and _have_same_seed(z, noise):
            raise ValueError(
                "z and noise must be independent, but they are lazy noise with the same seed; "
                "call lazy_noise once for each"
            )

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
        """Returns the spec and the operands from which a program computes x_t, the velocity or both.

        `mask` is a loss's mask or None. The elements that it excludes must not produce NaN gradients.
        """
        raise NotImplementedError

    def _lower_endpoints(
        self, noise: Tensor | LazyNoise, data: Tensor, t: Tensor | float, z: Tensor | LazyNoise | None
    ) -> LoweredPath:
        validation.check_time_type("t", t)
        self.check_z(z, noise)
        return PathSpec("endpoints", has_z=z is not None), {"data": data, "noise": noise, "t": t, "z": z}

    def _replace(self, **changes: object) -> Self:
        other = object.__new__(type(self))  # torch 2.11 cannot compile copy.copy.
        for name in (*self._arguments, "is_reversed", "needs_z", "blur"):
            setattr(other, name, changes.get(name, getattr(self, name)))
        return other

    def __repr__(self) -> str:
        arguments = ", ".join([f"{name}={getattr(self, name)}" for name in self._arguments])
        blurred = "" if self.blur is None else f".blurred({self.blur})"
        return f"{type(self).__name__}({arguments}){blurred}" + ".reversed()" * self.is_reversed


class ScheduledPath(Path):
    """x_t = alpha(t) data + beta(t) noise, plus gamma(t) z if `needs_z`. Subclasses define `_schedule`."""

    schedule_type: type[Schedule] = Schedule

    def blurred(self, sigma: float) -> Self:
        """Adds `sigma` z to x_t at every t, as torchcfm does. Every affine path has this.

        Returns:
            A new path, with which ops require `z=`.
        """
        if self.needs_z:
            raise ValueError(f"{self} already has a term in z, so it cannot be blurred")
        return self._replace(blur=validation.validate_number("sigma", sigma, 0), needs_z=True)

    def _schedule(self, progress: Coefficient, one_minus_progress: Coefficient) -> tuple[Coefficient, ...]:
        """Returns alpha, beta and their derivatives in `progress`, which is a float or a tensor."""
        raise NotImplementedError

    def compute_schedule(self, t: Coefficient) -> Schedule:
        """Evaluates `schedule`, also for a path that has a term in z."""
        alpha, beta, d_alpha, d_beta = self._schedule(*self.compute_progress(t))
        if self.is_reversed:
            d_alpha, d_beta = -d_alpha, -d_beta
        return self.schedule_type(alpha, beta, d_alpha, d_beta)

    def to_convex_schedule(self, schedule: Schedule) -> Schedule:
        """Returns the schedule with the same alpha and with beta = 1 - alpha, which a geodesic follows."""
        return Schedule(schedule.alpha, self._complement_alpha(schedule), schedule.d_alpha, -schedule.d_alpha)

    def _complement_alpha(self, schedule: Schedule) -> Coefficient:
        """Returns 1 - alpha. A subclass derives it from beta where that avoids cancellation near the data."""
        return 1 - schedule.alpha

    def compute_z_coefficients(self, t: Tensor | float) -> tuple[Coefficient, Coefficient]:
        """Returns gamma and its derivative in t."""
        return self.blur or 0.0, 0.0

    def prepare_time(self, t: Tensor | float, like: Tensor) -> Tensor | float:
        """Validates the type of `t`. A float stays one, so that the host computes in double precision."""
        validation.check_time_type("t", t)
        if isinstance(t, Tensor):
            return t.double() if getattr(like, "dtype", None) is torch.float64 else t
        # torch.compile would recompile for each float that is passed to `math`.
        return torch.ones((), dtype=torch.float64) * t if torch.compiler.is_compiling() else float(t)

    def check_prediction(self, prediction: str, t: Tensor | float) -> None:
        super().check_prediction(prediction, t)
        if prediction == "score" and is_endpoint(t):
            validation.check_time_type("t", t)
            if not (self.compute_z_coefficients(t)[0] if self.needs_z else self.schedule(t).beta):
                raise ValueError(
                    f"the score is infinite at t={t}, where x_t has no noise; use a t inside (0, 1)"
                )

    def lower_schedule(self, t: Tensor | float, like: Tensor) -> LoweredSchedule:
        """Returns the spec and the coefficient operands of alpha and beta, for fields such as `like`."""
        return _COEFFICIENTS_SPEC, {"t": t, **self._compute_coefficients(self.prepare_time(t, like))}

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
        if not (needs_x_t or needs_velocity):
            return self._lower_endpoints(noise, data, t, z)
        self.check_z(z, noise)
        time = self.prepare_time(t, data)
        coefficients = self._compute_coefficients(time)
        is_loss_only = False
        if mask is not None and isinstance(time, Tensor) and any_requires_grad(coefficients):
            is_loss_only = True
            validation.check_field("data", data)
            coefficients = self._compute_coefficients(replace_masked_times(time, mask, data, 0.5))
        operands = {"data": data, "noise": noise, "t": t, **coefficients}
        if z is None and not is_loss_only:
            return _COEFFICIENTS_SPEC, operands
        if z is not None:
            operands["z"] = z
        d_gamma = coefficients.get("d_gamma", 0.0)
        has_z_velocity = isinstance(d_gamma, Tensor) or bool(d_gamma != 0)
        return PathSpec("coefficients", False, False, z is not None, has_z_velocity, is_loss_only), operands

    def _compute_operand_schedule(self, t: Tensor | float) -> Schedule:
        """Returns the schedule for a program's operands. A subclass may compute it with a kernel."""
        return self.compute_schedule(t)

    def _compute_coefficients(self, t: Tensor | float) -> dict[str, Coefficient]:
        alpha, beta, d_alpha, d_beta = self._compute_operand_schedule(t)
        coefficients = {"alpha": alpha, "beta": beta, "d_alpha": d_alpha, "d_beta": d_beta}
        if self.needs_z:
            coefficients["gamma"], coefficients["d_gamma"] = self.compute_z_coefficients(t)
        return coefficients


def any_requires_grad(coefficients: dict[str, Coefficient]) -> bool:
    if is_functorch_active():  # A tensor under vmap hides whether an outer transform differentiates it.
        return True
    return True in [isinstance(x, Tensor) and x.requires_grad for x in coefficients.values()]


def _have_same_seed(a: LazyNoise, b: LazyNoise) -> bool:
    """Seeds in distinct tensors are compared only where reading them needs no device synchronization."""
    return a.seed is b.seed or (can_read_values(a.seed, b.seed) and a.seed.equal(b.seed))


def is_endpoint(t: Tensor | float) -> bool:
    """Returns whether `t` is the number 0 or 1, at which the host can check that a formula is defined."""
    return not isinstance(t, Tensor) and not torch.compiler.is_compiling() and t in (0, 1)


def check_path(path: object) -> None:
    if not isinstance(path, Path):
        raise TypeError(f"path must be a path such as LinearPath(); got {validation.describe_type(path)}")


def validate_affine_path(path: Path) -> ScheduledPath:
    """Returns `path` if it has the form alpha(t) data + beta(t) noise, and raises otherwise."""
    check_path(path)
    if path.needs_z or not isinstance(path, ScheduledPath):
        raise ValueError(
            "path must have the form alpha(t) data + beta(t) noise, since conversions, scores and exact "
            f"velocity fields solve that for data and noise; {path} does not"
        )
    return path
