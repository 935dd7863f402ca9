"""The log-density that a model's flow assigns to data, by the instantaneous change of variables formula."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fmkernels.model import Model, ModelCall
from fmkernels.model.times import get_time_dtype
from fmkernels.ops import validation
from fmkernels.ops.grad_mode import select_grad_mode
from fmkernels.ops.scalars import get_math_module
from fmkernels.paths import LINEAR, CurvePath, Path, check_path
from fmkernels.paths.base import ScheduledPath
from fmkernels.sampling.flow import Flow
from fmkernels.sampling.likelihood.trace import (
    check_points,
    compute_output_and_divergence,
    copy_inference_tensors,
    draw_probes,
)
from fmkernels.sampling.loop import run_loop
from fmkernels.sampling.methods.grid import Grid, resolve_grid
from fmkernels.sampling.methods.spec import validate_method
from fmkernels.sampling.solver import Solver

type AugmentedState = tuple[Tensor, Tensor]
"""The points, and the [B] integrals of their divergences. Both are in fp32 or better."""

_MAX_NOISE_END_DISTANCE = 0.05
"""The default source density applies only to a solve that ends within this distance of the noise end."""


def solve_augmented_ode(
    call: ModelCall,
    x: Tensor,
    probes: Tensor | None,
    *,
    model: object,
    times: Sequence[float] | Grid,
    method: str,
    path: Path | None = None,
    prediction: str = "velocity",
    rtol: float | None = None,
    atol: float | None = None,
    observer: Callable[[AugmentedState], object] | None = None,
) -> AugmentedState:
    """Integrates the velocity together with its divergence, and returns the final state.

    `call` is bound to the user's `model`, and `probes` comes from `draw_probes`. `observer` receives the
    state at each of `times` but the first. Autograd records the solve if the grad mode is enabled.
    """
    dtype, differentiable = get_time_dtype([x]), torch.is_grad_enabled()
    flow, sample_size = Flow(path, prediction, dtype, x.device), math.prod(x.shape[1:])
    state = x.to(dtype), x.new_zeros(len(x), dtype=dtype)
    solver = Solver(state, times=times, method=method, path=path, rtol=rtol, atol=atol)
    solver.share_step_sizes(model)
    solver.observers += [] if observer is None else [observer]
    # The samples must be independent. A model may mix them only at some times, so this is tested twice.
    first_time = solver.times[0]
    check_distances = [0.0, abs(solver.times[-1] - first_time) / 2]

    def compute_derivatives(state: AugmentedState, _: Tensor) -> AugmentedState:
        point, (t,) = state[0], solver.call_times
        if check_independence := bool(check_distances) and abs(t - first_time) >= check_distances[0]:
            del check_distances[0]
        weights = flow.get_conversion_weights(flow.round_time(t), "velocity")
        output, trace = compute_output_and_divergence(
            call, point.to(x.dtype), t, probes, differentiable, check_independence
        )
        if weights is None:
            return output, trace
        output_weight, x_weight = weights
        return output_weight * output.to(
            dtype
        ) + x_weight * point, output_weight * trace + x_weight * sample_size

    return run_loop(ModelCall(compute_derivatives, state, on_write="allow", check_output=None), solver)


def _compute_curve_noise_scale(path: CurvePath, x: Tensor) -> Tensor:
    """Returns s such that the curve starts at s * noise, by evaluating it at the noise end."""
    generator = torch.Generator(x.device).manual_seed(0)
    noise, z = torch.randn(2, *x.shape, dtype=x.dtype, device=x.device, generator=generator)
    t = x.new_full([1] * x.ndim, float(path.is_reversed))
    start = path.compute_x_t(t, noise, x.detach(), *[z] * path.needs_z)
    scale = (start * noise).sum() / noise.square().sum()
    if not torch.allclose(start, scale * noise, rtol=1e-4, atol=1e-4):
        raise ValueError("path does not start at a multiple of the noise; pass its log-density as source=")
    return scale


def _create_default_source(path: Path, end_time: float, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns the log-density of N(0, variance I): the Gaussian terms of `path` at `end_time`."""
    if abs(end_time - path.is_reversed) > _MAX_NOISE_END_DISTANCE:
        raise ValueError(
            f"times ends at {end_time:g}, but the noise is at t={path.is_reversed:d}; "
            "extend times, or pass the log-density at that time as source="
        )
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if isinstance(path, ScheduledPath):
        # A float time gives float weights, which have no gradient to a learned schedule.
        t = x.new_full((), end_time) if torch.is_grad_enabled() else end_time
        variance = path.compute_schedule(t).beta ** 2 + path.compute_z_coefficients(t)[0] ** 2
    else:
        assert isinstance(path, CurvePath)
        variance = _compute_curve_noise_scale(path, x) ** 2

    def compute_log_density(noise: Tensor) -> Tensor:
        flat = noise.reshape(len(noise), math.prod(noise.shape[1:]))
        log_normalizer = get_math_module(variance).log(2 * math.pi * variance)
        return -0.5 * (flat.square().sum(1) / variance + flat.shape[1] * log_normalizer)

    return compute_log_density


def log_likelihood(
    model: Model,
    x: Tensor,
    *,
    model_kwargs: Mapping[str, object] | None = None,
    steps: int | None = None,
    times: Tensor | Sequence[float] | None = None,
    method: str | None = None,
    path: Path = LINEAR,
    prediction: str = "velocity",
    source: Callable[[Tensor], Tensor] | None = None,
    exact: bool | None = None,
    probes: int | None = None,
    generator: torch.Generator | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    differentiable: bool = False,
) -> Tensor:
    """Computes the log-density of data by solving the flow from data to noise, along with its divergence.

    Args:
        model: Maps x [B, ...] and t [B] to a `prediction` with the shape of x.
        x: [B, ...] data.
        model_kwargs: Keyword arguments for `model`.
        steps, times, path, prediction, rtol, atol: As in `sample`. `times` runs from data to noise.
        method: As in `sample`. The default is "rk4" if `steps` or `times` is given, and otherwise "dopri5".
        source: Maps [B, ...] noise to [B] log-densities. The default is the distribution of the path at
            its noise end, N(0, beta^2 I), which is the standard normal for the linear path.
        exact, probes, generator: As in `divergence`. The probes are drawn once for the whole solve.
        differentiable: Whether to record the solve for autograd.

    Returns:
        [B] log-densities in nats, in fp32, or in float64 if x is float64.

    Raises:
        ValueError: If a sample has more than 64 elements and neither `exact` nor `probes` is given; if one
            sample's output depends on another sample; if `times` runs toward the data; or if `source` is
            omitted and the solve does not end at Gaussian noise.

    >>> fm.log_likelihood(lambda x, t: x, torch.zeros(1, 1), steps=4)  # N(0, e^2) at 0
    tensor([-1.9189])
    """
    check_points(x)
    call = ModelCall(model, x, copy_inference_tensors(model_kwargs))
    check_path(path)
    if path.manifold is not None or not isinstance(path, (ScheduledPath, CurvePath)):
        raise ValueError(f"path must be a path in Euclidean space; got {path!r}")
    if source is not None:
        validation.check_callable("source", source)
    if method is None:
        method = "dopri5" if steps is None and times is None else "rk4"
    flow = Flow(path, prediction, get_time_dtype([x]))
    grid = resolve_grid(flow, validate_method(method), steps, times, toward_data=False)
    first, last = grid.times[0], grid.times[-1]
    if flow.is_toward_data(first, last):
        raise ValueError(f"times must run from data to noise; got {first:g} to {last:g} on {path!r}")
    vectors = draw_probes(x, exact, probes, generator)

    with select_grad_mode(differentiable):
        source = _create_default_source(path, last, x) if source is None else source
        noise, integral = solve_augmented_ode(
            call,
            x,
            vectors,
            model=model,
            times=grid,
            method=method,
            path=path,
            prediction=prediction,
            rtol=rtol,
            atol=atol,
        )
        log_density = source(noise)
        validation.check_field("source's result", log_density)
        if log_density.shape != integral.shape:
            raise ValueError(
                f"source must return {list(integral.shape)} log-densities; got {list(log_density.shape)}"
            )
        return log_density + integral
