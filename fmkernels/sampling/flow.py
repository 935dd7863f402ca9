"""A path and a prediction type: how to convert a model's output, and where that is undefined."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels._torch_compat import is_transform_active
from fmkernels.ops import validation
from fmkernels.paths import AffinePath, LinearPath, Path, Schedule, check_path
from fmkernels.paths.base import PREDICTIONS
from fmkernels.paths.conversion import compute_conversion_weights
from fmkernels.sampling.grids import specialize_number
from fmkernels.sampling.methods.time_warp import TimeWarp
from fmkernels.sampling.stage import Weight

_FP32_SPACING_BELOW_ONE = 2.0**-24
_FLOAT64_MIN_ENDPOINT_DISTANCE = 2.0**-40


class Flow:
    """The path and the prediction type of a solve. With `path=None`, the model defines an arbitrary ODE.

    With a `device`, a learnable path keeps its gradient.
    """

    def __init__(
        self,
        path: Path | None,
        prediction: str,
        time_dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> None:
        validation.check_option("prediction", prediction, PREDICTIONS)
        if path is not None:
            check_path(path)
        if path is not None and torch.compiler.is_compiling():
            numbers = [name for name in path._arguments if isinstance(getattr(path, name), float)]
            path = path._replace(**{name: specialize_number(getattr(path, name)) for name in numbers})
        self.path, self.prediction = path, prediction
        self.is_reversed = path is not None and path.is_reversed
        self.time_dtype, self.device = time_dtype, device
        self.is_learnable = False
        if device is not None and isinstance(path, AffinePath) and not path.needs_z:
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
        """Returns scalar tensors if a parameter of the path requires a gradient, and otherwise floats."""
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

    def round_time(self, t: float) -> float:
        """Returns the time that the model receives, wherever its rounding is large relative to 1 - t."""
        if t < 0.5 or self.time_dtype is torch.float64:
            return t
        return round(t / _FP32_SPACING_BELOW_ONE) * _FP32_SPACING_BELOW_ONE

    def is_singular(self, t: float) -> bool:
        """Whether t is an endpoint at which the path's speed is infinite."""
        if 0 < t < 1 or self.path is None or type(self.path) is LinearPath:
            return False
        try:
            return not -math.inf < sum(self.get_schedule(t)) < math.inf
        except ValueError:  # Curves and bridges have no schedule.
            return False

    def _estimate_warp_exponent(self, endpoint: float, resolves_noise: bool) -> float:
        """Returns 1/n if the velocity grows as distance^(n - 1) toward `endpoint`, and otherwise 1.

        The marginal velocity is alpha' E[data] - beta beta' score. At the data end of a VP path it grows as
        beta' until beta reaches the scale of the data. That counts only with `resolves_noise`.
        """
        if not self.is_singular(endpoint):
            return 1.0
        schedules = [self.get_schedule(abs(endpoint - distance)) for distance in (2.0**-22, 2.0**-16)]
        near, far = [
            max(abs(x.d_alpha), abs(x.d_beta * (1 if resolves_noise else x.beta))) for x in schedules
        ]
        if not 0 < far < near < 64 * far:
            return 1.0
        # Rounded, so that the grid is locally constant in a learned exponent, as its gradient assumes.
        return round(16 / (1 - math.log(near / far) / math.log(64))) / 16

    def get_time_warp(self, unusable_endpoints: Sequence[float]) -> TimeWarp | None:
        """Returns the variable in which the velocity is bounded, or None if that is t."""
        p, q = [self._estimate_warp_exponent(t, t in unusable_endpoints) for t in (0.0, 1.0)]
        return None if p == q == 1 else TimeWarp(p, q)

    def _convert_schedule(self, schedule: Schedule, to: str) -> tuple[Weight, Weight]:
        return compute_conversion_weights(schedule, self.prediction, to)

    def get_conversion_weights(self, t: float, to: str) -> tuple[Weight, Weight] | None:
        """Returns the weights of the output and of x in the prediction `to`; None if it is the output."""
        if "velocity" in (self.prediction, to) and self.is_singular(t):
            raise ValueError(
                f"the velocity is undefined at t={t:g} for {self.path!r}; "
                "offset that end of times, or use steps="
            )
        if to == self.prediction:
            return None
        schedule = self.get_schedule(t)
        try:
            weights = self._convert_schedule(schedule, to)
        except ValueError as error:
            raise ValueError(
                f"the {to} is undefined at t={t:g} for prediction={self.prediction!r}; "
                "offset that end of times, or use steps="
            ) from error
        if self.is_learnable:
            return self._convert_schedule(self.get_differentiable_schedule(t), to)
        return weights

    def is_convertible(self, t: float, to: str) -> bool:
        """Whether the model's output at t determines the prediction `to`."""
        try:
            self.get_conversion_weights(t, to)
        except ValueError:
            return False
        return True

    def find_time_at_level(self, endpoint: float, level: float) -> float:
        """Returns the time near `endpoint` at which the vanishing term of the path is about `level`."""
        is_float64 = self.time_dtype is torch.float64
        min_distance = _FLOAT64_MIN_ENDPOINT_DISTANCE if is_float64 else _FP32_SPACING_BELOW_ONE
        return abs(endpoint - max(level ** self._estimate_warp_exponent(endpoint, True), min_distance))
