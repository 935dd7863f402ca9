"""The distributions of training times."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from fmkernels._torch_compat import is_functorch_active, sample_dirichlet
from fmkernels.ops import validation
from fmkernels.ops.validation import validate_number
from fmkernels.paths import Path, check_path
from fmkernels.paths.shift import shift_time

_OPTIONS_BY_DISTRIBUTION = {
    "uniform": (),
    "stratified": (),
    "logit_normal": ("mean", "std"),
    "mode": ("scale",),
    "beta": ("concentration",),
}
# The largest fp32 number below 1, and its mirror image, so that either direction of time avoids an endpoint.
_MIN_TIME, _MAX_TIME = 2.0**-24, 1 - 2.0**-24


def _sample_beta(n: int, concentration: object, device: Device, generator: torch.Generator | None) -> Tensor:
    if not isinstance(concentration, (tuple, list)) or len(concentration) != 2:
        raise TypeError(f"concentration must be a pair of numbers; got {concentration!r}")
    a, b = [validate_number("concentration", value, 0, strict=True) for value in concentration]
    smallest = min(a, b)
    increment = float(smallest < 1)
    parameters = torch.empty(n, 2, dtype=torch.float32, device=device)
    parameters[:, 0], parameters[:, 1] = a + increment, b + increment
    proportions = sample_dirichlet(parameters, generator)  # Beta.sample takes no generator.
    if not increment:
        return proportions[:, 0].contiguous()
    # Gamma(a) underflows for small a. It equals Gamma(a + 1) exp(-E/a) for an exponential E, so use logits.
    exponentials = -torch.rand(2, n, dtype=torch.float32, device=device, generator=generator).neg().log1p()
    difference = exponentials[1] * (smallest / b) - exponentials[0] * (smallest / a)
    return ((proportions[:, 0] / proportions[:, 1]).log() + difference / max(smallest, 1e-30)).sigmoid_()


def _sample_distribution(
    n: int, distribution: str, options: dict[str, object], device: Device, generator: torch.Generator | None
) -> Tensor:
    if distribution == "logit_normal":
        mean = validate_number("mean", options.get("mean", 0.0))
        std = validate_number("std", options.get("std", 1.0), 0)
        device = torch.empty(0, device=device).device  # torch.normal ignores the default device.
        logits = torch.normal(mean, std, (n,), dtype=torch.float32, device=device, generator=generator)
        return logits.sigmoid_()
    if distribution == "beta":
        return _sample_beta(n, options.get("concentration", (1.5, 1.0)), device, generator)
    uniform = torch.rand(n, dtype=torch.float32, device=device, generator=generator)
    if distribution == "stratified":
        return (uniform + torch.randperm(n, device=device, generator=generator)) / n
    if distribution == "mode":
        scale = validate_number("scale", options.get("scale", 1.29))
        if not -1 <= scale <= 2 / (math.pi - 2):
            raise ValueError(f"scale must lie in [-1, 2/(pi - 2)], where the map is monotonic; got {scale}")
        return 1 - uniform - scale * (uniform - (uniform * (math.pi / 2)).sin().square())
    return uniform


def _validate_options(distribution: str, **options: object) -> dict[str, object]:
    """Returns the options that are not None, each of which must belong to `distribution`."""
    validation.check_option("distribution", distribution, _OPTIONS_BY_DISTRIBUTION)
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        if name not in _OPTIONS_BY_DISTRIBUTION[distribution]:
            raise ValueError(f"{name} is not an option of distribution={distribution!r}")
    return options


def sample_time(
    n: int,
    *,
    distribution: str = "uniform",
    mean: float | None = None,
    std: float | None = None,
    scale: float | None = None,
    concentration: tuple[float, float] | None = None,
    shift: Tensor | float | None = None,
    path: Path | None = None,
    device: torch.device | str | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws training times strictly inside (0, 1).

    Args:
        n: The number of times.
        distribution: The distribution of t itself, in either direction of time. For a uniform u: "uniform"
            u; "stratified", one time from each of n equal intervals, in random order; "logit_normal", the
            sigmoid of a normal; "mode", SD3's 1 - u - scale (cos(pi u/2)^2 - 1 + u); or "beta".
        mean: The normal's mean, for "logit_normal". The default is 0.
        std: The normal's standard deviation, for "logit_normal". The default is 1.
        scale: For "mode". The default is 1.29.
        concentration: (a, b) of Beta(a, b), for "beta". The default is (1.5, 1).
        shift: A number or [n], which moves the times toward the noise; see `shift_time`. Requires `path`.
        path: Gives `shift` the direction of time.
        device: The result's device.
        generator: The source of randomness. The default is torch's.

    Returns:
        [n] fp32 times.

    Raises:
        ValueError: If an option is out of range, or belongs to another distribution.
        TypeError: If an option has the wrong type.

    >>> fm.sample_time(4, distribution="logit_normal", shift=3.0, path=fm.LinearPath().reversed()).shape
    torch.Size([4])
    """
    if type(n) is not int or n < 0:
        validation.check_count("n", n, 0)
    if generator is not None:
        validation.check_generator(generator)
    if path is not None:
        check_path(path)
    has_no_options = mean is None and std is None and scale is None and concentration is None
    # One launch. vmap cannot draw different values into a tensor that it has not batched.
    if distribution == "uniform" and has_no_options and not is_functorch_active():
        t = torch.empty(n, dtype=torch.float32, device=device).uniform_(
            _MIN_TIME, _MAX_TIME, generator=generator
        )
    else:
        options = _validate_options(
            distribution, mean=mean, std=std, scale=scale, concentration=concentration
        )
        t = _sample_distribution(n, distribution, options, device, generator).clamp_(_MIN_TIME, _MAX_TIME)
    return t if shift is None else shift_time(t, shift, path).float().clamp_(_MIN_TIME, _MAX_TIME)


class TimeSampler:
    """The base class of `FlowMatching` and `MeanFlow`: a path, and a distribution of training times.

    Args:
        path: Gives `shift` the direction of time.
        distribution: A distribution of `sample_time`, or a function `(n, device=, generator=)`.
        shift, **options: As for `sample_time`. An option of None is omitted.
    """

    def __init__(
        self,
        path: Path,
        distribution: str | Callable[..., Tensor],
        shift: Tensor | float | None,
        **options: float | tuple[float, float] | None,
    ) -> None:
        check_path(path)
        # Pickles store these attribute names.
        self.path, self.distribution, self.shift = path, distribution, shift
        self.time_options: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
        if not callable(distribution):
            # Drawing 0 times validates the options, and consumes no random numbers.
            sample_time(0, distribution=distribution, device="cpu", **self.time_options)
        elif self.time_options:
            raise ValueError(f"{next(iter(self.time_options))} is not an option of a callable distribution")
        if shift is not None and not isinstance(shift, Tensor):
            validate_number("shift", shift, 0, strict=True)

    def sample_time(
        self, n: int, *, device: torch.device | str | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws training times from this object's distribution, and shifts them.

        Args:
            n, device, generator: As for `fm.sample_time`.

        Returns:
            [n] times.
        """
        if callable(self.distribution):
            t = self.distribution(n, device=device, generator=generator)
            return t if self.shift is None else shift_time(t, self.shift, self.path)
        return sample_time(
            n,
            distribution=self.distribution,
            shift=self.shift,
            path=self.path,
            device=device,
            generator=generator,
            **self.time_options,
        )

    def _get_options(self) -> dict[str, object]:
        """Returns the constructor's arguments, for `repr`. A subclass adds its own."""
        return {
            "path": self.path,
            "distribution": self.distribution,
            **self.time_options,
            "shift": self.shift,
        }

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self._get_options().items() if value is not None]
        return f"{type(self).__name__}({', '.join(arguments)})"
