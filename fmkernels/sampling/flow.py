"""A path and a prediction type: how to convert a model's output, and where that is undefined."""

import math
from typing import Any

import torch
from torch import Tensor

from fmkernels._torch_compat import is_transform_active
from fmkernels.ops import validation
from fmkernels.paths import AffinePath, LinearPath, Path, Schedule, check_path
from fmkernels.paths.base import PREDICTIONS
from fmkernels.paths.conversion import compute_conversion_weights
from fmkernels.sampling.grids import specialize_number
from fmkernels.sampling.time_warp import TimeWarp

ENDPOINT_OFFSET = 1e-3
"""The distance between a default grid and an endpoint at which the model's output is unusable."""

_FP32_SPACING_BELOW_ONE = 2.0**-24


class Flow:
    """With `path=None`, the model is the right-hand side of an arbitrary ODE.

    `like` gives the device and precision of the solve. With it, a learnable path keeps its gradient.
    """

    def __init__(self, path: Path | None, prediction: str, like: Tensor | None = None) -> None:
        validation.check_option("prediction", prediction, PREDICTIONS)
        if path is not None:
            check_path(path)
        if path is not None and torch.compiler.is_compiling():
            numbers = [name for name in path._arguments if isinstance(getattr(path, name), float)]
            path = path._replace(**{name: specialize_number(getattr(path, name)) for name in numbers})
        self.path, self.prediction = path, prediction
        self.is_reversed = path is not None and path.is_reversed
        self.time_dtype = torch.float32 if like is None else torch.promote_types(like.dtype, torch.float32)
        self.device = None if like is None else like.device
        self.is_learnable = False
        if like is not None and isinstance(path, AffinePath) and not path.needs_z:
            self.is_learnable = is_transform_active() or (
                torch.is_grad_enabled() and any(x.requires_grad for x in path.schedule(self._make_time(0.5)))
            )

    def _make_time(self, t: float) -> Tensor:
        return torch.full((), t, dtype=self.time_dtype, device=self.device)

    def _get_path(self) -> Path:
        if self.path is None:
            raise ValueError("path=None requires a velocity model, a Runge-Kutta method or 'ab2', and no SDE")
        return self.path

    def get_schedule(self, t: float) -> Schedule:
        schedule = self._get_path().schedule(t)
        if torch.compiler.is_compiling():
            return type(schedule)(*[specialize_number(weight) for weight in schedule])
        return schedule

    def get_differentiable_schedule(self, t: float) -> Schedule:
        """Scalar tensors if the path has parameters that require a gradient, and otherwise floats."""
        if not self.is_learnable:
            return self.get_schedule(t)
        path = self._get_path()
        schedule = path.schedule(self._make_time(t))
        if 0 < t < 1:
            return schedule
        # For t^p, autograd evaluates the gradient of the derivative at 0 as 0 log 0. This takes its limit.
        interior = path.schedule(self._make_time(1 - torch.finfo(self.time_dtype).eps / 2 if t else 1e-30))
        derivatives = [
            exact.detach() + (near - near.detach()) for exact, near in zip(schedule[2:], interior[2:])
        ]
        return Schedule(schedule.alpha, schedule.beta, *derivatives)

    def is_toward_data(self, start: float, end: float) -> bool:
        return (end < start) == self.is_reversed

    def is_noise_endpoint(self, t: float) -> bool:
        """Whether t is the noise end, or is offset from it as a default grid may be."""
        return abs(t - self.is_reversed) <= 1.001 * ENDPOINT_OFFSET

    def round_time(self, t: float) -> float:
        """The time that the model receives, wherever its rounding is large relative to 1 - t."""
        if t < 0.5 or self.time_dtype is torch.float64:
            return t
        return round(t / _FP32_SPACING_BELOW_ONE) * _FP32_SPACING_BELOW_ONE

    def _is_singular(self, t: float) -> bool:
        """Whether t is an endpoint at which the path's speed is infinite."""
        if 0 < t < 1 or self.path is None or type(self.path) is LinearPath:
            return False
        try:
            return not -math.inf < sum(self.get_schedule(t)) < math.inf
        except ValueError:  # Curves and bridges have no schedule.
            return False

    def _estimate_warp_exponent(self, endpoint: float) -> float:
        """1/n, if the marginal velocity grows as distance^(n - 1) toward `endpoint`, and otherwise 1.

        That velocity is alpha' E[data] - beta beta' score, which is bounded at the data end of a VP path.
        """
        if not self._is_singular(endpoint):
            return 1.0
        schedules = [self.get_schedule(abs(endpoint - distance)) for distance in (2.0**-22, 2.0**-16)]
        near, far = [max(abs(x.d_alpha), abs(x.beta * x.d_beta)) for x in schedules]
        if not 0 < far < near < 64 * far:
            return 1.0
        # Rounded, so that the grid is locally constant in a learned exponent, as its gradient assumes.
        return round(16 / (1 - math.log(near / far) / math.log(64))) / 16

    def get_time_warp(self) -> TimeWarp | None:
        p, q = self._estimate_warp_exponent(0.0), self._estimate_warp_exponent(1.0)
        return None if p == q == 1 else TimeWarp(p, q)

    def get_conversion_weights(self, t: float, to: str) -> tuple[Any, Any] | None:
        """The weights of the output and of x that give the prediction `to`; None if the output is that."""
        if "velocity" in (self.prediction, to) and self._is_singular(t):
            raise ValueError(
                f"the velocity is undefined at t={t:g} for {self.path!r}; "
                "offset that end of times, or use steps="
            )
        if to == self.prediction:
            return None
        schedule = self.get_schedule(t)
        try:
            weights = compute_conversion_weights(schedule, self.prediction, to)
        except ValueError as error:
            raise ValueError(
                f"the {to} is undefined at t={t:g} for prediction={self.prediction!r}; "
                "offset that end of times, or use steps="
            ) from error
        if self.is_learnable:
            return compute_conversion_weights(self.get_differentiable_schedule(t), self.prediction, to)
        return weights

    def get_usable_endpoint(self, t: float, to: str) -> float:
        """The endpoint t, offset toward the interior if the prediction `to` is undefined there."""
        try:
            self.get_conversion_weights(t, to)
        except ValueError:
            return abs(t - max(ENDPOINT_OFFSET ** self._estimate_warp_exponent(t), _FP32_SPACING_BELOW_ONE))
        return t
