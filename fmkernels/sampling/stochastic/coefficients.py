"""The Euler-Maruyama step of the SDE that has the flow's marginals: its coefficients, and its stages.

The SDE is dx = (v + g^2 score / 2) dt + g dW, and the score follows from the velocity v. With `eta`,
g^2 = eta^2 beta |alpha' beta - alpha beta'| / alpha, which is Flow-GRPO's on the linear path. With
`diffusion` w, g^2 = 2 w, as in SiT.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fmkernels.formula import Expr, coefficient
from fmkernels.ops import validation
from fmkernels.ops.scalars import divide_or_zero, get_math_module
from fmkernels.paths import Path, Schedule
from fmkernels.sampling.flow import Flow
from fmkernels.sampling.grids import specialize_number
from fmkernels.sampling.stage import Rows, Stage, Weight

type NoiseLevel = float | Callable[[Any], Weight]
"""The value of `eta` or `diffusion`: a number, or a function of t, which `sde_step` may pass as a tensor."""

_ROWS: Rows = (
    ("_mean", (("x", "x_weight"), ("slope", "velocity_weight"))),
    ("x", (("_mean", "1.0"), ("noise", "std"))),
)


class NoiseScale(NamedTuple):
    """The option that sets g, `"eta"` or `"diffusion"`, and its value: a number, or a function of t."""

    name: str
    value: NoiseLevel

    def evaluate(self, t: Weight) -> Weight:
        if not callable(self.value):
            return self.value
        value = self.value(t)
        if isinstance(value, Tensor):
            return torch.where(value >= 0, value, torch.nan)  # Raising would synchronize.
        return validation.validate_number(f"{self.name}(t)", value, 0)


def validate_noise_scale(eta: NoiseLevel | None, diffusion: NoiseLevel | None) -> NoiseScale:
    if diffusion is not None and eta is not None and (callable(eta) or eta != 0):
        raise ValueError("eta and diffusion are mutually exclusive: each sets the noise scale")
    name, value = ("eta", eta) if diffusion is None else ("diffusion", diffusion)
    return NoiseScale(name, value if callable(value) else validation.validate_number(name, value, 0))


def reject_direction(path: Path | None, description: str) -> NoReturn:
    raise ValueError(
        f"a stochastic step must run toward the data, but {description} runs toward the noise of {path!r}. "
        "For a model with the noise at t=1, pass path=LinearPath().reversed()."
    )


def _select(condition: bool | Tensor, if_true: Weight, if_false: Weight) -> Weight:
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


def compute_sde_coefficients(
    schedule: Schedule, next_alpha: Weight, dt: Weight, option: str, level: Weight, is_reversed: bool
) -> dict[str, Weight]:
    """Returns the coefficients of x_next = x_weight x + velocity_weight v + std noise, and of its density.

    `option` is `"eta"` or `"diffusion"`, and `level` is its value at this step. All tensors broadcast.
    """
    alpha, beta, d_alpha, d_beta = schedule
    step_size = dt.abs() if isinstance(dt, Tensor) else abs(dt)
    # The score is +-(alpha v - d_alpha x) / score_divisor, and `rate` is g^2 |dt| / score_divisor.
    score_divisor = _select(dt == 0, 0.0, beta * abs(d_alpha * beta - alpha * d_beta))
    if option == "diffusion":
        rate = divide_or_zero(2 * level * step_size, score_divisor)
    else:
        numerator = level * level * step_size
        # g is unbounded at the noise end. Where the drift would flip the sign of x, g uses the next alpha.
        rate = divide_or_zero(numerator, _select(0.5 * numerator * abs(d_alpha) < alpha, alpha, next_alpha))
    score_weight = rate * (-0.5 if is_reversed else 0.5)
    variance = rate * score_divisor
    nonzero_variance = _select(variance == 0, 1.0, variance)
    log = get_math_module(variance).log
    return {
        "x_weight": 1 - score_weight * d_alpha,
        "velocity_weight": dt + score_weight * alpha,
        "std": _select(variance == 0, 0.0, nonzero_variance**0.5),
        "log_normalizer": _select(variance == 0, 0.0, 0.5 * log(2 * math.pi * nonzero_variance)),
    }


def build_log_density(residual: Expr) -> Expr:
    """Returns the normal log-density of x_next - mean, which is 0 for an element that gets no noise."""
    z = 1 / coefficient("std") * residual
    return -0.5 * z * z - coefficient("log_normalizer")


def generate_sde_stages(
    flow: Flow, times: Sequence[float], step_sizes: Sequence[float], scale: NoiseScale, last_step: str
) -> Iterator[Stage]:
    for index, dt in enumerate(step_sizes):
        mode = last_step if index == len(step_sizes) - 1 else "sample"
        value = 0.0 if mode == "euler" else specialize_number(scale.evaluate(times[index]))
        weights = compute_sde_coefficients(
            flow.get_differentiable_schedule(times[index]),
            flow.get_differentiable_schedule(times[index + 1]).alpha,
            dt,
            scale.name,
            value,
            flow.is_reversed,
        )
        if mode == "mean":
            weights.update(std=0.0, log_normalizer=0.0)
        yield Stage(times[index], "x", _ROWS, weights)
