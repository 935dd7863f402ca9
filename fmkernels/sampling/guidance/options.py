"""The options of classifier-free guidance."""

import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from fmkernels.ops import validation
from fmkernels.ops.validation import check_between, validate_number
from fmkernels.sampling.grids import make_uniform_grid

_INTERVAL_TOLERANCE = 1e-7
"""A bound of an interval includes the fp32 time nearest to it."""

_SCAN_INTERVAL_COUNT = 256

type GuidanceScale = float | Tensor | Callable[[float], float | Tensor]
type GuidanceOption = Guidance | GuidanceScale | None


@dataclass(frozen=True, kw_only=True)
class APG:
    """Adaptive projected guidance, for `Guidance(apg=)`: c + (scale - 1) d, for each sample.

    Args:
        eta: Scales the component of d that is parallel to c.
        max_norm: Clips the norm of d, before that projection.
        momentum: In [-1, 1]. d is c - u plus `momentum` times the previous such sum. Requires fixed steps.

    Raises:
        ValueError: If an option is out of range.

    >>> fm.APG(momentum=-0.5, max_norm=15.0)
    APG(eta=0.0, max_norm=15.0, momentum=-0.5)
    """

    eta: float = 0.0
    max_norm: float | None = None
    momentum: float = 0.0

    def __post_init__(self) -> None:
        validate_number("eta", self.eta)
        check_between("momentum", self.momentum, -1, 1)
        if self.max_norm is not None:
            validate_number("max_norm", self.max_norm, 0, strict=True)


@dataclass(frozen=True, eq=False)
class Guidance:
    """Classifier-free guidance v = u + scale (c - u), of the conditional and unconditional outputs c and u.

    `zero_star`, `apg` and `rescale` apply in that order, to each sample's elements that are not frozen.

    Args:
        scale: A number, a tensor aligned with x from the left, or a function from the float t to either.
        interval: A closed range (low, high) of t. Outside it, v is c.
        rescale: In [0, 1]. Multiplies v by rescale std(c) / std(v) + 1 - rescale, unless v is constant.
        zero_star: Whether to multiply u by <c, u> / (|u|^2 + 1e-8) first, as CFG-Zero* does.
        apg: Replaces the formula for v by adaptive projected guidance.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of range.

    >>> guidance = fm.Guidance(3.0, interval=(0.0, 0.4))
    >>> one, zero = lambda x, t: torch.ones_like(x), lambda x, t: torch.zeros_like(x)
    >>> fm.sample(one, torch.zeros(1, 2), steps=2, guidance=guidance, uncond=zero)
    tensor([[2., 2.]])
    """

    scale: float | Tensor | Callable[[float], float | Tensor]
    _: KW_ONLY
    interval: tuple[float, float] | None = None
    rescale: float = 0.0
    zero_star: bool = False
    apg: APG | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.scale, Tensor) or callable(self.scale)):
            validate_number("the guidance scale", self.scale)
        check_between("rescale", self.rescale, 0, 1)
        if self.apg is not None and not isinstance(self.apg, APG):
            raise TypeError(f"apg must be an APG or None; got {validation.describe_type(self.apg)}")
        if self.interval is not None:
            if not isinstance(self.interval, (tuple, list)) or len(self.interval) != 2:
                raise TypeError(f"interval must be a pair (low, high); got {self.interval!r}")
            check_between("interval[0]", self.interval[0], 0, 1)
            check_between("interval[1]", self.interval[1], self.interval[0], 1)

    def get_scale(self, t: float) -> float | Tensor | None:
        """Returns the scale at t, or None where the guided output is c and no later step depends on u."""
        interval, scale = self.interval, self.scale
        if (
            interval is not None
            and not interval[0] - _INTERVAL_TOLERANCE <= t <= interval[1] + _INTERVAL_TOLERANCE
        ):
            return None
        if callable(scale):
            scale = scale(t)
            if not isinstance(scale, Tensor):
                scale = validate_number("the guidance scale", scale)
            if self.apg is not None and self.apg.momentum:
                return scale
        return scale if isinstance(scale, Tensor) or scale != 1 else None

    def find_discontinuities(self, start: float, end: float) -> list[float]:
        """Returns the bounds of `interval`, and the jumps of a scale function that a scan finds."""
        discontinuities = list(self.interval or ())
        if not callable(self.scale):
            return discontinuities

        def evaluate(t: float) -> float:
            scale = self.get_scale(t)
            if isinstance(scale, Tensor):
                return scale.detach().sum().item() / max(scale.numel(), 1)
            return 1.0 if scale is None else scale

        points = [(t, evaluate(t)) for t in make_uniform_grid(_SCAN_INTERVAL_COUNT, start, end)]
        for (left, left_value), (right, right_value) in itertools.pairwise(points):
            # Bisection halves the change of a smooth function, and preserves a jump.
            threshold = 0.6 * abs(right_value - left_value)
            while abs(right_value - left_value) > threshold:
                middle = (left + right) / 2
                if abs(right - left) < 1e-10:
                    discontinuities.append(middle)
                    break
                value = evaluate(middle)
                if abs(value - left_value) > abs(right_value - value):
                    right, right_value = middle, value
                else:
                    left, left_value = middle, value
        return discontinuities


def to_guidance(option: Guidance | GuidanceScale) -> Guidance:
    """Returns the `guidance` argument of a sampler as a `Guidance`."""
    return option if isinstance(option, Guidance) else Guidance(option)
