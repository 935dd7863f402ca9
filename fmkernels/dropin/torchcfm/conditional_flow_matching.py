"""torchcfm's conditional flow matchers. x0 is the noise, at t=0, and x1 is the data."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.dropin.promotion import broadcast_pair, evaluate_path, promote_dtype
from fmkernels.dropin.torchcfm.optimal_transport import OTPlanSampler
from fmkernels.field import conditional_velocity
from fmkernels.ops import validation
from fmkernels.ops.noise import lazy_noise
from fmkernels.ops.validation import validate_number
from fmkernels.paths import LINEAR, BridgePath, CosinePath, LinearPath, ScheduledPath
from fmkernels.paths.base import Coefficient
from fmkernels.sampling.euler import euler_step
from fmkernels.training.times import sample_time

type Time = Tensor | float

_ENDPOINT_NAMES = ("x0", "x1")
_OVERRIDABLE_METHODS = (
    "compute_mu_t",
    "compute_sigma_t",
    "sample_xt",
    "compute_conditional_flow",
    "sample_noise_like",
)
_EPSILON = 1e-8  # torchcfm adds this to each denominator that may be 0.


def pad_t_like_x(t: Time, x: Tensor) -> Time:
    """Reshapes times [B] to [B, 1, ...], to broadcast with `x`. A number is returned unchanged."""
    return t.reshape(-1, *[1] * (x.ndim - 1)) if isinstance(t, Tensor) else t


def _flatten_times(t: Time) -> Time:
    if isinstance(t, Tensor):
        return t if t.ndim == 1 else t.reshape(-1)
    return float(t) if type(t) is int else t


def _draw_times(x: Tensor) -> Tensor:
    """Draws uniform times in the dtype of `x`, clamped so that none rounds to an endpoint."""
    t = sample_time(x.shape[0], device=x.device)
    if x.dtype is torch.float32:
        return t
    return t.clamp_(max=1 - torch.finfo(x.dtype).eps / 2).to(x.dtype)


@functools.lru_cache(maxsize=16)
def _get_blurred_path(path: ScheduledPath, sigma: float) -> ScheduledPath:
    return path.blurred(sigma)


class ConditionalFlowMatcher:
    """x_t = t x1 + (1 - t) x0 + sigma eps, with the target x1 - x0.

    Both come from one fused kernel, which also generates eps. If a subclass overrides a `compute_` or
    `sample_` method, the methods are called one by one instead.

    Args:
        sigma: The standard deviation of the noise around the path's mean.

    Raises:
        ValueError: If `sigma` is negative or not finite.

    >>> from fmkernels.dropin.torchcfm import ConditionalFlowMatcher
    >>> matcher, t = ConditionalFlowMatcher(), torch.tensor([0.25])
    >>> matcher.sample_location_and_conditional_flow(torch.tensor([1.0]), torch.tensor([5.0]), t)
    (tensor([0.2500]), tensor([2.]), tensor([4.]))
    """

    _mean_path: ScheduledPath = LINEAR

    def __init__(self, sigma: float = 0.0) -> None:
        validate_number("sigma", sigma, 0)
        self.sigma = sigma

    def compute_mu_t(self, x0: Tensor, x1: Tensor, t: Time) -> Tensor:
        (x0, x1), t = broadcast_pair(x0, x1, _ENDPOINT_NAMES), _flatten_times(t)
        return evaluate_path(self._mean_path, x0, x1, t, None, promote_dtype(x0, x1, t), None)[0]

    def compute_sigma_t(self, t: Time) -> Time:
        return self.sigma

    def sample_xt(self, x0: Tensor, x1: Tensor, t: Time, epsilon: Tensor) -> Tensor:
        mean, epsilon = broadcast_pair(self.compute_mu_t(x0, x1, t), epsilon, ("mu_t", "epsilon"))
        return euler_step(
            mean, epsilon, _flatten_times(self.compute_sigma_t(t)), dtype=promote_dtype(mean, epsilon)
        )

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Time, xt: Tensor) -> Tensor:
        return x1 - x0

    def sample_noise_like(self, x: Tensor) -> Tensor:
        return torch.randn_like(x)

    def compute_lambda(self, t: Time) -> Time:
        """Returns the weight that turns a loss on the score into a loss on eps."""
        return self.compute_sigma_t(t) * (2 / (self.sigma**2 + _EPSILON))

    def _sample_fused(self, x0: Tensor, x1: Tensor, t: Tensor, eps: Tensor | None) -> Sequence[Tensor]:
        """Returns (x_t, u_t). If `eps` is None, the kernel generates it."""
        path, dtype = self._mean_path, promote_dtype(x0, x1, t)
        flow_dtype = promote_dtype(x0, x1) if path is LINEAR else dtype
        if not self.sigma:
            return evaluate_path(path, x0, x1, t, None, dtype, flow_dtype)
        z = lazy_noise(x0) if eps is None else eps
        return evaluate_path(_get_blurred_path(path, self.sigma), x0, x1, t, z, dtype, flow_dtype)

    def _can_fuse(self) -> bool:
        return {getattr(getattr(self, name), "__module__", None) for name in _OVERRIDABLE_METHODS} == {
            __name__
        }

    def sample_location_and_conditional_flow(
        self, x0: Tensor, x1: Tensor, t: Tensor | None = None, return_noise: bool = False
    ) -> tuple:
        """Samples a point on the conditional path, and its velocity.

        Args:
            x0: [B, ...] noise.
            x1: Data that broadcasts with `x0`.
            t: [B] times in [0, 1], drawn uniformly by default.
            return_noise: Whether to return eps too.

        Returns:
            `(t, x_t, u_t)`, or `(t, x_t, u_t, eps)`.

        Raises:
            ValueError: If the shapes do not match, or a time is outside [0, 1].
        """
        x0, x1 = broadcast_pair(x0, x1, _ENDPOINT_NAMES)
        if not x0.ndim or not x0.is_floating_point():
            raise ValueError(
                f"x0 must be a batch of floats; got {validation.describe_type(x0)} {list(x0.shape)}"
            )
        if t is None:
            t = _draw_times(x0)
        elif not isinstance(t, Tensor) or t.shape[:1] != x0.shape[:1] or t.numel() != x0.shape[0]:
            actual = f"shape {list(t.shape)}" if isinstance(t, Tensor) else validation.describe_type(t)
            raise ValueError(f"t must contain one time for each of the {x0.shape[0]} samples; got {actual}")
        eps: Tensor | None
        if not self._can_fuse():
            eps = self.sample_noise_like(x0)
            xt = self.sample_xt(x0, x1, t, eps)
            ut = self.compute_conditional_flow(x0, x1, t, xt)
        else:
            eps = lazy_noise(x0).tensor().to(x0.dtype) if return_noise else None
            xt, ut = self._sample_fused(x0, x1, t if t.ndim == 1 else t.reshape(-1), eps)
        return (t, xt, ut, eps) if return_noise else (t, xt, ut)


class _CoupledMatcher(ConditionalFlowMatcher):
    ot_sampler: OTPlanSampler

    def sample_location_and_conditional_flow(
        self, x0: Tensor, x1: Tensor, t: Tensor | None = None, return_noise: bool = False
    ) -> tuple:
        x0, x1 = self.ot_sampler.sample_plan(x0, x1)
        return super().sample_location_and_conditional_flow(x0, x1, t, return_noise)

    def guided_sample_location_and_conditional_flow(
        self,
        x0: Tensor,
        x1: Tensor,
        y0: Tensor | None = None,
        y1: Tensor | None = None,
        t: Tensor | None = None,
        return_noise: bool = False,
    ) -> tuple:
        """Returns `(t, x_t, u_t, y0, y1)`, plus eps with `return_noise`. Labels follow their samples."""
        x0, x1, y0, y1 = self.ot_sampler.sample_plan_with_labels(x0, x1, y0, y1)
        t, xt, ut, *eps = super().sample_location_and_conditional_flow(x0, x1, t, return_noise)
        return t, xt, ut, y0, y1, *eps


class ExactOptimalTransportConditionalFlowMatcher(_CoupledMatcher):
    """`ConditionalFlowMatcher` on optimal pairs. x0 is permuted, and x1 keeps its order."""

    def __init__(self, sigma: float = 0.0) -> None:
        super().__init__(sigma)
        self.ot_sampler = OTPlanSampler("exact")


class TargetConditionalFlowMatcher(ConditionalFlowMatcher):
    """x_t = t x1 + (1 - (1 - sigma) t) eps, with the target x1 - (1 - sigma) eps. x0 gives only the shape."""

    def compute_mu_t(self, x0: Tensor, x1: Tensor, t: Time) -> Tensor:
        return pad_t_like_x(t, x1) * x1

    def compute_sigma_t(self, t: Time) -> Time:
        return t * (self.sigma - 1) + 1

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Time, xt: Tensor) -> Tensor:
        (xt, x1), t = broadcast_pair(xt, x1, ("xt", "x1")), _flatten_times(t)
        if self.sigma >= 1:
            return (x1 - (1 - self.sigma) * xt) / pad_t_like_x(self.compute_sigma_t(t), x1)
        return conditional_velocity(xt, x1, t, path=LinearPath(self.sigma)).to(promote_dtype(xt, x1, t))

    def _can_fuse(self) -> bool:
        return self.sigma < 1 and super()._can_fuse()  # LinearPath requires sigma_min < 1.

    def _sample_fused(self, x0: Tensor, x1: Tensor, t: Tensor, eps: Tensor | None) -> Sequence[Tensor]:
        noise, dtype = lazy_noise(x0) if eps is None else eps, promote_dtype(x0, x1, t)
        return evaluate_path(LinearPath(self.sigma), noise, x1, t, None, dtype, dtype)


class _FiniteBridge(BridgePath):
    """At the endpoints, where the coefficient of eps is 0, torchcfm omits it from the target too."""

    def compute_z_coefficients(self, t: Time) -> tuple[Coefficient, Coefficient]:
        gamma, d_gamma = super().compute_z_coefficients(t)
        return gamma, d_gamma.nan_to_num(torch.nan, 0.0, 0.0) if isinstance(d_gamma, Tensor) else d_gamma


class SchrodingerBridgeConditionalFlowMatcher(_CoupledMatcher):
    """A Brownian bridge of noise level sigma, on exact or (`"sinkhorn"`) entropic optimal pairs."""

    def __init__(self, sigma: float = 1.0, ot_method: str = "exact") -> None:
        validate_number("sigma", sigma, 0, strict=True)
        super().__init__(sigma)
        self.ot_method = ot_method
        self.ot_sampler = OTPlanSampler(ot_method, reg=2 * sigma**2)

    def compute_sigma_t(self, t: Time) -> Time:
        return (t - t * t) ** 0.5 * self.sigma

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Time, xt: Tensor) -> Tensor:
        t, drift = _flatten_times(t), x1 - x0
        offset = xt - self.compute_mu_t(x0, x1, t)
        upcast_t = t.float() if isinstance(t, Tensor) and t.itemsize < 4 else t
        rate = (0.5 - upcast_t) / (upcast_t * (1 - upcast_t) + _EPSILON / 2)
        return euler_step(*broadcast_pair(drift, offset, ("x1", "xt")), rate, dtype=offset.dtype)

    def _sample_fused(self, x0: Tensor, x1: Tensor, t: Tensor, eps: Tensor | None) -> Sequence[Tensor]:
        z, dtype = lazy_noise(x0) if eps is None else eps, promote_dtype(x0, x1, t)
        return evaluate_path(_FiniteBridge(self.sigma), x0, x1, t, z, dtype, dtype)


class VariancePreservingConditionalFlowMatcher(ConditionalFlowMatcher):
    """x_t = sin(pi t/2) x1 + cos(pi t/2) x0 + sigma eps, with the derivative of its mean as the target."""

    _mean_path = CosinePath()

    def compute_conditional_flow(self, x0: Tensor, x1: Tensor, t: Time, xt: Tensor) -> Tensor:
        (x0, x1), t = broadcast_pair(x0, x1, _ENDPOINT_NAMES), _flatten_times(t)
        return evaluate_path(self._mean_path, x0, x1, t, None, None, promote_dtype(x0, x1, t))[0]
