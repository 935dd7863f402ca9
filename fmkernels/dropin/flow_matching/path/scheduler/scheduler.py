"""Schedulers: the coefficients alpha_t of the data and sigma_t of the noise, backed by fmkernels' paths."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fmkernels.paths import LINEAR, CosinePath, LinearVPPath, PolynomialPath, ScheduledPath, VPPath


@dataclass
class SchedulerOutput:
    """The two coefficients and their derivatives in t."""

    alpha_t: Tensor
    sigma_t: Tensor
    d_alpha_t: Tensor
    d_sigma_t: Tensor


type SchedulerFunction = Callable[[Tensor], SchedulerOutput]


class Scheduler(abc.ABC):
    """Subclass this for a custom schedule. It runs on the same kernels as the built-in ones."""

    @abc.abstractmethod
    def __call__(self, t: Tensor) -> SchedulerOutput: ...

    @abc.abstractmethod
    def snr_inverse(self, snr: Tensor) -> Tensor:
        """Returns the t at which alpha_t / sigma_t is `snr`."""


class ConvexScheduler(Scheduler):
    """A scheduler with alpha_t = kappa_t and sigma_t = 1 - kappa_t."""

    @abc.abstractmethod
    def kappa_inverse(self, kappa: Tensor) -> Tensor: ...

    def snr_inverse(self, snr: Tensor) -> Tensor:
        return self.kappa_inverse(snr.log().sigmoid())  # The argument is snr / (1 + snr), or 1 at infinity.


class _BuiltinScheduler(Scheduler):
    _path: ScheduledPath

    def __call__(self, t: Tensor) -> SchedulerOutput:
        coefficients = self._path.compute_schedule(t)
        if not isinstance(t, Tensor):
            return SchedulerOutput(*coefficients)
        tensors = [x if isinstance(x, Tensor) else torch.full_like(t, x) for x in coefficients]
        return SchedulerOutput(*([x.to(t.dtype) for x in tensors] if t.itemsize < 4 else tensors))


class CondOTScheduler(_BuiltinScheduler, ConvexScheduler):
    """alpha_t = t."""

    _path = LINEAR

    def kappa_inverse(self, kappa: Tensor) -> Tensor:
        return kappa


class PolynomialConvexScheduler(_BuiltinScheduler, ConvexScheduler):
    """alpha_t = t^n."""

    def __init__(self, n: float) -> None:
        self.n = PolynomialPath(n).n

    @property
    def _path(self) -> ScheduledPath:  # type: ignore[override]
        return PolynomialPath(self.n)

    def kappa_inverse(self, kappa: Tensor) -> Tensor:
        return kappa ** (1 / self.n)


class VPScheduler(_BuiltinScheduler):
    """The variance-preserving diffusion, as `fmkernels.VPPath`."""

    def __init__(self, beta_min: float = 0.1, beta_max: float = 20.0) -> None:
        path = VPPath(beta_min, beta_max)
        self.beta_min, self.beta_max = path.beta_min, path.beta_max

    @property
    def _path(self) -> ScheduledPath:  # type: ignore[override]
        return VPPath(self.beta_min, self.beta_max)

    def snr_inverse(self, snr: Tensor) -> Tensor:
        # -2 log alpha is a quadratic in 1 - t. This form of its root avoids cancellation near t=1.
        twice_integrated_rate = 2 * snr.pow(-2).log1p()
        root = (twice_integrated_rate * (self.beta_max - self.beta_min) + self.beta_min**2).sqrt()
        return 1 - twice_integrated_rate / (root + self.beta_min)


class LinearVPScheduler(_BuiltinScheduler):
    """alpha_t = t and sigma_t = sqrt(1 - t^2)."""

    _path = LinearVPPath()

    def snr_inverse(self, snr: Tensor) -> Tensor:
        return snr.atan().sin()


class CosineScheduler(_BuiltinScheduler):
    """alpha_t = sin(pi t/2) and sigma_t = cos(pi t/2)."""

    _path = CosinePath()

    def snr_inverse(self, snr: Tensor) -> Tensor:
        return snr.atan() * (2 / math.pi)


class _UserSchedulerPath(ScheduledPath):
    _arguments = ("scheduler",)

    def __init__(self, scheduler: SchedulerFunction) -> None:
        self.scheduler = scheduler

    def _schedule(self, progress: Tensor | float, one_minus_progress: Tensor | float) -> tuple:
        output = self.scheduler(torch.as_tensor(progress))
        return output.alpha_t, output.sigma_t, output.d_alpha_t, output.d_sigma_t


def get_path(scheduler: SchedulerFunction) -> ScheduledPath:
    """Returns the fmkernels path of `scheduler`. If a subclass overrides `__call__`, the path calls that."""
    if isinstance(scheduler, _BuiltinScheduler) and type(scheduler).__call__ is _BuiltinScheduler.__call__:
        return scheduler._path
    return _UserSchedulerPath(scheduler)
