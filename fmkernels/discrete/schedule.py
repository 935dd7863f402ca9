"""The mixture schedule kappa(t), which is a path's alpha, and the rates and probabilities that it implies.

Times are floats or tensors. A tensor time that is invalid and cannot be read on the host gives NaN.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels.discrete.validation import align_tensor
from fmkernels.ops import validation
from fmkernels.ops.scalars import divide
from fmkernels.ops.tracing import can_read_values
from fmkernels.paths import CosinePath, LinearPath, LinearVPPath, Path, PolynomialPath, VPPath, check_path
from fmkernels.paths.base import ScheduledPath

_UNIT_NORM_PATHS = (CosinePath, LinearVPPath, VPPath)
_BUILT_IN_PATHS = (LinearPath, PolynomialPath, *_UNIT_NORM_PATHS)

type Coefficient = Tensor | float
type JumpProbabilities = tuple[Coefficient, Coefficient]


class Kappa(NamedTuple):
    value: Coefficient  # The probability that a token is the data's.
    complement: Coefficient  # It equals 1 - value, without cancellation near the data.
    derivative: Coefficient  # The derivative is with respect to t.


def validate_mixture_path(path: Path) -> ScheduledPath:
    check_path(path)
    if path.needs_z or not isinstance(path, ScheduledPath):
        raise ValueError(f"path must have a schedule alpha(t) and no term in z; got {path!r}")
    return path


def prepare_time(
    name: str, t: Coefficient, path: ScheduledPath, tokens_name: str, tokens: Tensor, like: Tensor
) -> Coefficient:
    """Validates a time, and returns a float or a tensor that broadcasts with `tokens`.

    `like` is a floating-point tensor that gives the precision and the device.
    """
    validation.check_time_type(name, t)
    if isinstance(t, Tensor):
        t = align_tensor(name, t, tokens_name, tokens)
        if can_read_values(t):
            validation.check_time_range(name, t)
        else:
            t = t.where(t.detach().clamp(0, 1) == t, math.nan)
    return path.prepare_time(t, like)


def compute_kappa(path: ScheduledPath, t: Coefficient) -> Kappa:
    if type(path) is LinearPath:
        return Kappa(*path.compute_progress(t), -1.0 if path.is_reversed else 1.0)
    if type(path) is PolynomialPath or type(path) in _UNIT_NORM_PATHS:
        alpha, beta, d_alpha, _ = path.compute_schedule(t)
        return Kappa(alpha, beta if type(path) is PolynomialPath else beta * beta / (1 + alpha), d_alpha)
    # A user-defined alpha has no closed-form complement, and in fp32 it may round to 1 well before the data.
    if isinstance(t, Tensor) and not isinstance(getattr(path, "alpha", None), torch.nn.Module):
        try:
            kappa, dtype = _compute_user_kappa(path, t.double()), torch.promote_types(t.dtype, torch.float32)
            return Kappa(*[x.to(dtype) if isinstance(x, Tensor) else x for x in kappa])
        except (RuntimeError, TypeError):  # Layers with fp32 weights, and MPS, reject float64.
            pass
    return _compute_user_kappa(path, t)


def _is_violated(condition: Tensor | bool) -> bool:
    """Whether `condition` is false anywhere. A GPU tensor is not checked, since that would synchronize."""
    return (
        (can_read_values(condition) and not condition.all())
        if isinstance(condition, Tensor)
        else not condition
    )


def _compute_user_kappa(path: ScheduledPath, t: Coefficient) -> Kappa:
    alpha, _, d_alpha, _ = path.compute_schedule(t)
    is_probability = abs(alpha - 0.5) <= 0.5 + 1e-6
    if _is_violated(is_probability):
        raise ValueError(
            f"path's alpha is a probability, so it must lie in [0, 1]; that of {path!r} does not"
        )
    alpha = (
        alpha.clamp(0, 1).where(is_probability, math.nan)
        if isinstance(alpha, Tensor)
        else min(max(alpha, 0), 1)
    )
    return Kappa(alpha, 1 - alpha, d_alpha)


def compute_jump_rate(path: ScheduledPath, t: Coefficient) -> Coefficient:
    """Returns |kappa'| / (1 - kappa), which is positive in either direction of time."""
    kappa = compute_kappa(path, t)
    return divide(abs(kappa.derivative), kappa.complement)


def _compute_sampling_kappa(path: ScheduledPath, t: Coefficient) -> Kappa:
    """Returns kappa, but 1 at the data endpoint. A schedule such as 0.999 t would leave noise in a sample."""
    kappa = compute_kappa(path, t)
    if type(path) in _BUILT_IN_PATHS:
        return kappa
    is_before_data = (t != float(not path.is_reversed)) * 1.0
    value = kappa.value * is_before_data + (1 - is_before_data)
    return Kappa(value, kappa.complement * is_before_data, kappa.derivative)


def compute_jump_probabilities(
    path: ScheduledPath, t: Coefficient, t_next: Coefficient, corrector: float, x: Tensor, like: Tensor
) -> JumpProbabilities:
    """Returns the probabilities that a step redraws a token from the posterior, and from the source.

    They solve the Markov chain exactly for a fixed posterior, so a step of any size and any corrector
    strength keeps each token's marginal on the path. They are finite at both endpoints. The tokens `x`
    and the tensor `like` are passed to `prepare_time`.
    """
    t, t_next = prepare_time("t", t, path, "x", x, like), prepare_time("t_next", t_next, path, "x", x, like)
    start, end = _compute_sampling_kappa(path, t), _compute_sampling_kappa(path, t_next)
    numerator, denominator = start.value * end.complement, start.complement * end.value
    step = t - t_next if path.is_reversed else t_next - t
    # The ratio of the odds of data at the two times is at most 1 for a step toward the data, up to rounding.
    is_valid = (step >= 0) & (numerator <= 1.001 * denominator)
    if _is_violated(is_valid):
        raise ValueError(
            f"the step from t to t_next must increase the alpha of {path!r}. If the noise is at t=1, "
            "pass path= with .reversed()."
        )
    odds_ratio: Coefficient
    if isinstance(is_valid, Tensor):
        assert isinstance(denominator, Tensor)
        odds_ratio = (numerator / denominator).where(denominator > 0, 1).clamp(max=1)
        odds_ratio = odds_ratio.where(is_valid, math.nan)
    else:
        odds_ratio = min(numerator / denominator, 1.0) if denominator > 0 else 1.0
    source_probability = end.complement * (1 - odds_ratio**corrector) if corrector else 0.0
    return end.value * (1 - odds_ratio ** (1 + corrector)), source_probability
