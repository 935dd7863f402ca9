"""Affine paths: x_t = alpha_t x_1 + sigma_t x_0."""

from torch import Tensor

from fmkernels.dropin.flow_matching.path.path import ProbPath
from fmkernels.dropin.flow_matching.path.path_sample import PathSample
from fmkernels.dropin.flow_matching.path.scheduler.scheduler import (
    CondOTScheduler,
    SchedulerFunction,
    get_path,
)
from fmkernels.dropin.promotion import broadcast_pair, evaluate_path, promote_dtype
from fmkernels.ops import validation
from fmkernels.training.conversion import convert


class AffineProbPath(ProbPath):
    """The path of any scheduler, with the six conversions between velocity, target (x_1) and epsilon (x_0).

    >>> from fmkernels.dropin.flow_matching import AffineProbPath, CondOTScheduler
    >>> AffineProbPath(CondOTScheduler()).sample(torch.ones(1), torch.tensor([5.0]), torch.tensor([0.25])).x_t
    tensor([2.])
    """

    def __init__(self, scheduler: SchedulerFunction) -> None:
        if not callable(scheduler):
            raise TypeError(f"scheduler must be a Scheduler; got {validation.describe_type(scheduler)}")
        self.scheduler = scheduler

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> PathSample:
        """Computes x_t and its velocity in one pass, for `x_0` and `x_1` of shape [B, ...] and `t` [B]."""
        noise, data = broadcast_pair(x_0, x_1, ("x_0", "x_1"))
        self.assert_sample_shape(x_0, x_1, t)
        dtype = promote_dtype(x_0, x_1, t)
        x_t, dx_t = evaluate_path(get_path(self.scheduler), noise, data, t, None, dtype, dtype)
        return PathSample(x_1, x_0, t, x_t, dx_t)

    def _convert(self, value: Tensor, x_t: Tensor, t: Tensor, source: str, to: str) -> Tensor:
        value, x_t = broadcast_pair(value, x_t, (source, "x_t"))
        path, dtype = get_path(self.scheduler), promote_dtype(value, x_t, t)
        return convert(value, x_t, t, source=source, to=to, path=path, dtype=dtype)

    def target_to_velocity(self, x_1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(x_1, x_t, t, "data", "velocity")

    def epsilon_to_velocity(self, epsilon: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(epsilon, x_t, t, "noise", "velocity")

    def velocity_to_target(self, velocity: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(velocity, x_t, t, "velocity", "data")

    def epsilon_to_target(self, epsilon: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(epsilon, x_t, t, "noise", "data")

    def velocity_to_epsilon(self, velocity: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(velocity, x_t, t, "velocity", "noise")

    def target_to_epsilon(self, x_1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return self._convert(x_1, x_t, t, "data", "noise")


class CondOTProbPath(AffineProbPath):
    """The straight path: alpha_t = t and sigma_t = 1 - t."""

    def __init__(self) -> None:
        super().__init__(CondOTScheduler())
