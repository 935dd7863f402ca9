"""One stochastic step with its log-density, for callers who own their sampling loop."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.formula import (
    Program,
    coefficient,
    field,
    formula,
    program,
    propagate_nan,
    reduce_sum,
    store,
    time,
)
from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.noise import lazy_noise
from fmkernels.ops.operands import align_left
from fmkernels.ops.tracing import can_read_values
from fmkernels.paths import LINEAR, AffinePath, Path, check_path
from fmkernels.sampling.grids import TIME_TOLERANCE, clamp_time
from fmkernels.sampling.stage import Weight
from fmkernels.sampling.stochastic.coefficients import (
    NoiseLevel,
    NoiseScale,
    build_log_density,
    compute_sde_coefficients,
    reject_direction,
    validate_noise_scale,
)


@formula
def _build_sde_program(outputs: tuple[str, ...], dtype: torch.dtype | None) -> Program:
    """`outputs` selects from x_next, log_density and mean. Unless it is selected, x_next is an input."""
    validation.check_dtype(dtype)
    x = field("x")
    x_weight = propagate_nan(propagate_nan(coefficient("x_weight"), time("t")), time("t_next"))
    mean = x_weight * x + coefficient("velocity_weight") * field("velocity")
    x_next = mean + coefficient("std") * field("noise") if "x_next" in outputs else field("x_next")
    results = {
        "x_next": store(x_next, x, dtype),
        "log_density": reduce_sum(
            build_log_density(x_next - mean), per_sample=True, divisor=coefficient("count")
        ),
        "mean": store(mean, x),
    }
    return program(*[results[name] for name in outputs], name="sde_step")


def _validate_time(name: str, t: Weight, x: Tensor) -> Weight:
    """Returns `t`, clamped to [0, 1] where it is outside by a rounding error."""
    t = clamp_time(t) if isinstance(t, float) else t
    validation.check_time_type(name, t)
    if not isinstance(t, Tensor):
        return float(t)
    validation.check_alignment(name, t.shape, "x", x.shape)
    t = t.to(torch.promote_types(t.dtype, torch.promote_types(x.dtype, torch.float32)))
    clamped = t.clamp(0, 1)
    return torch.where((t == clamped) | ((t - clamped).abs() > TIME_TOLERANCE), t, clamped)


def _to_aligned_tensor(value: Weight, x: Tensor, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):  # A product, since torch.full would specialize a symbolic float.
        value = torch.ones((), dtype=torch.promote_types(x.dtype, torch.float32), device=device) * value
    return value if value.ndim == 0 else align_left(value, x)


def _compute_coefficients(
    x: Tensor, t: Weight, t_next: Weight, scale: NoiseScale, path: Path
) -> dict[str, Weight]:
    value, sign = scale.evaluate(t), -1 if path.is_reversed else 1
    if isinstance(value, Tensor):
        validation.check_alignment(f"{scale.name}(t)", value.shape, "x", x.shape)
    is_compiling = torch.compiler.is_compiling()
    if not isinstance(t, Tensor) and not is_compiling and (t == 0 or t == 1):
        schedule = path.schedule(t)
        if not math.isfinite(schedule.d_alpha + schedule.d_beta):
            raise ValueError(f"t is {t}, where the velocity of {path!r} is undefined")
    if not (isinstance(t, Tensor) or isinstance(t_next, Tensor) or isinstance(value, Tensor)):
        if sign * (t_next - t) < 0 and value != 0:
            reject_direction(path, "the step from t to t_next")
        # Tensors keep the gradient of a learnable path, and let one compiled graph serve all times.
        if not (is_compiling or isinstance(path, AffinePath)):
            next_alpha = path.schedule(t_next).alpha
            return compute_sde_coefficients(
                path.schedule(t), next_alpha, t_next - t, scale.name, value, path.is_reversed
            )

    # Scalar CPU tensors stay on the host, which saves a GPU a launch for each op.
    is_on_cpu = [operand.is_cpu for operand in (t, t_next, value) if isinstance(operand, Tensor)]
    device = torch.device("cpu") if is_on_cpu and all(is_on_cpu) else x.device
    t, t_next, value = [_to_aligned_tensor(operand, x, device) for operand in (t, t_next, value)]
    dt = t_next - t
    is_toward_noise = (sign * dt < 0) & (value != 0)
    if can_read_values(is_toward_noise) and is_toward_noise.any():
        validation.check_time_range("t", t)
        validation.check_time_range("t_next", t_next)
        reject_direction(path, "the step from t to t_next")
    dt = torch.where(is_toward_noise, torch.nan, dt)
    next_alpha = path.schedule(t_next).alpha
    return compute_sde_coefficients(path.schedule(t), next_alpha, dt, scale.name, value, path.is_reversed)


def sde_step(
    x: Tensor,
    velocity: Tensor,
    t: Tensor | float,
    t_next: Tensor | float,
    *,
    eta: NoiseLevel | None = None,
    diffusion: NoiseLevel | None = None,
    path: Path = LINEAR,
    noise: Tensor | LazyNoise | None = None,
    generator: torch.Generator | None = None,
    x_next: Tensor | None = None,
    dtype: torch.dtype | None = None,
    return_distribution: bool = False,
) -> tuple[Tensor, ...]:
    """Takes or scores one Euler-Maruyama step of the SDE that has the ODE's marginals.

    x_next = x + dt v + |dt| g^2 score / 2 + g sqrt|dt| noise.

    Args:
        x: The state, [B, ...].
        velocity: The model's velocity at (x, t), with x's shape.
        t: The time of x: a float, or a tensor aligned with x from the left.
        t_next: The time of the result, which is nearer to the data than `t`.
        eta: A number or a function of `t`. On the linear path, g = eta sqrt(s / (1 - s)) at noise level s.
            Where s is so near 1 that the drift would flip the sign of x, the denominator uses `t_next`.
        diffusion: In place of `eta`, a number or a function w of `t`, for g = sqrt(2 w).
        path: The model's path, which also gives the direction of time.
        noise: Standard normal noise with x's shape. By default it is generated in the kernel.
        generator: Seeds that noise.
        x_next: A state to score, in place of drawing one.
        dtype: The dtype of a drawn state. The default is fp32, or float64 for float64 inputs.
        return_distribution: Whether to return the mean and the standard deviation too.

    Returns:
        `(x_next, log_density)`, or `(x_next, log_density, mean, std)`. `log_density` is [B]: the mean over a
        sample's elements, with 0 for those that get no noise. Its gradient treats a drawn x_next as constant,
        as policy gradients require. `mean` has x's shape, and `std` broadcasts with it.

    Raises:
        ValueError: If options conflict, or the step runs toward the noise. Where that check would
            synchronize, for tensor times on a GPU, the result is NaN.

    >>> x, v = torch.zeros(1, 2), torch.ones(1, 2)
    >>> fm.sde_step(x, v, 0.5, 0.75, eta=1.0, noise=torch.tensor([[0.0, 2.0]]))
    (tensor([[0.3750, 1.3750]]), tensor([-1.2258]))
    """
    validation.check_field("x", x)
    if eta is None and diffusion is None:
        raise TypeError("sde_step requires eta or diffusion")
    scale = validate_noise_scale(eta, diffusion)
    check_path(path)
    if sum([value is not None for value in (noise, generator, x_next)]) > 1:
        raise ValueError("pass at most one of noise, generator and x_next")
    if x_next is not None and dtype is not None:
        raise ValueError("dtype applies to a drawn state, so it cannot be combined with x_next")
    t, t_next = _validate_time("t", t, x), _validate_time("t_next", t_next, x)
    operands = {"x": x, "velocity": velocity, "t": t, "t_next": t_next, "count": math.prod(x.shape[1:])}
    operands.update(_compute_coefficients(x, t, t_next, scale, path))

    results: Sequence[Tensor]
    statistics = ("log_density", "mean") if return_distribution else ("log_density",)
    if x_next is not None:
        results = [x_next, *run(_build_sde_program(statistics, None), {**operands, "x_next": x_next})]
    else:
        with_noise = {**operands, "noise": lazy_noise(x, generator=generator) if noise is None else noise}
        requires_grad = [isinstance(value, Tensor) and value.requires_grad for value in with_noise.values()]
        if dtype is None and not (torch.is_grad_enabled() and any(requires_grad)):
            results = run(_build_sde_program(("x_next", *statistics), None), with_noise)
        else:
            # The log-density is that of the rounded state, so that scoring it later gives the same value.
            drawn = run(_build_sde_program(("x_next",), dtype), with_noise)[0]
            results = [
                drawn,
                *run(_build_sde_program(statistics, None), {**operands, "x_next": drawn.detach()}),
            ]
    if not return_distribution:
        return results[0], results[1]
    mean = results[2]
    return results[0], results[1], mean, (mean.new_ones([1] * mean.ndim) * operands["std"]).to(mean.dtype)
