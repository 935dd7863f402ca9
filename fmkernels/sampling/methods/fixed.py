"""The stages of a whole fixed-step solve."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fmkernels.paths import LinearPath
from fmkernels.sampling.flow import Flow
from fmkernels.sampling.methods.grid import Grid
from fmkernels.sampling.methods.multistep import generate_adams_bashforth_stages, generate_exponential_stages
from fmkernels.sampling.methods.spec import EXPONENTIAL_METHODS, MethodSpec
from fmkernels.sampling.runge_kutta import TABLEAUX, ButcherTableau, generate_runge_kutta_stages
from fmkernels.sampling.stage import Stage
from fmkernels.sampling.stochastic.coefficients import NoiseScale, generate_sde_stages

_MAX_CACHED_GRID_LENGTH = 512


def convert_stages(stages: Iterable[Stage], flow: Flow, integrand: str) -> Iterator[Stage]:
    """Makes each stage convert the model's output to the prediction type `integrand`."""
    for stage in stages:
        yield stage.with_conversion(flow.get_conversion_weights(stage.t, integrand))


def _generate_velocity_stages(method: str, times: Sequence[float], is_open: bool) -> Iterable[Stage]:
    if method == "ab2":
        return generate_adams_bashforth_stages(times)
    if not is_open:
        return generate_runge_kutta_stages(method, times)
    # One step whose order is lower by one leaves the order of the solve unchanged.
    last_method = "midpoint" if len(TABLEAUX[method]) <= 2 else "heun3"
    return [
        *generate_runge_kutta_stages(method, times[:-1]),
        *generate_runge_kutta_stages(last_method, times[-2:]),
    ]


def _generate_warped_stages(flow: Flow, method: str, grid: Grid) -> Iterator[Stage]:
    """Integrates dx/du = v dt/du."""
    for stage in _generate_velocity_stages(method, [grid.to_variable(t) for t in grid.times], grid.is_open):
        t = flow.round_time(grid.clamp_call_time(grid.to_time(stage.t)))
        yield grid.convert_to_slope(stage.with_times(t, t), flow, t)


def _generate_stochastic_stages(flow: Flow, scale: NoiseScale, last_step: str, grid: Grid) -> Iterator[Stage]:
    times, warp = [grid.clamp_call_time(t) for t in grid.times], grid.warp
    nodes = [grid.to_variable(t) for t in grid.times]
    step_sizes = [end - start for start, end in itertools.pairwise(nodes)]
    if warp is not None:
        times = [flow.round_time(t) for t in times]
        step_sizes = [size * warp.compute_derivative(t) for size, t in zip(step_sizes, times)]
    return generate_sde_stages(flow, times, step_sizes, scale, last_step)


def _generate_exponential_stages(flow: Flow, method: str, times: Sequence[float]) -> Iterator[Stage]:
    is_toward_data, scales = flow.is_toward_data(times[0], times[-1]), []
    for t in times:
        # The coefficients branch on the scales, and cancel too much for fp32.
        pair = flow.get_differentiable_schedule(t)[:2]
        alpha, beta = [x.to("cpu", torch.float64) if isinstance(x, Tensor) else x for x in pair]
        scales.append((alpha, beta) if is_toward_data else (beta, alpha))
    return generate_exponential_stages(times, scales, is_corrected=method == "unipc")


def _generate_stages(flow: Flow, method: MethodSpec, grid: Grid) -> Iterator[Stage]:
    stages: Iterable[Stage]
    if method.noise_scale is not None:
        stages = _generate_stochastic_stages(flow, method.noise_scale, method.last_step, grid)
    elif method.name in EXPONENTIAL_METHODS:
        stages = _generate_exponential_stages(flow, method.name, grid.times)
    elif grid.warp is not None:
        return _generate_warped_stages(flow, method.name, grid)
    else:
        stages = _generate_velocity_stages(method.name, grid.times, grid.is_open)
    stages = [stage.with_times(grid.clamp_call_time(stage.t), stage.t_next) for stage in stages]
    return convert_stages(stages, flow, method.get_integrand(flow.is_toward_data(*grid.times[:2])))


def _build_stages(flow: Flow, method: MethodSpec, grid: Grid) -> list[Stage]:
    stages = list(_generate_stages(flow, method, grid))
    next_times = [*[stage.t for stage in stages[1:]], grid.times[-1]]
    return [stage.with_times(stage.t, t_next) for stage, t_next in zip(stages, next_times)]


@functools.lru_cache(maxsize=32)
def _build_linear_path_stages(
    sigma_min: float | None,
    is_reversed: bool,
    prediction: str,
    method: MethodSpec,
    grid: Grid,
    tableau: ButcherTableau | None,
) -> list[Stage]:
    """A `sigma_min` of None stands for `path=None`. `tableau` is only a key, since TABLEAUX is mutable."""
    path = None if sigma_min is None else LinearPath(sigma_min)
    return _build_stages(Flow(path.reversed() if path and is_reversed else path, prediction), method, grid)


def get_fixed_stages(flow: Flow, method: MethodSpec, grid: Grid) -> Sequence[Stage]:
    """Returns all stages of a fixed-step solve. Those of short solves on a linear path are cached."""
    path, tableau = flow.path, TABLEAUX.get(method.name)
    if (
        torch.compiler.is_compiling()
        or not (path is None or (type(path) is LinearPath and not path.needs_z))
        or len(grid.times) > _MAX_CACHED_GRID_LENGTH
        or not (tableau is None or type(tableau) is ButcherTableau)
        or (method.noise_scale is not None and callable(method.noise_scale.value))
    ):
        return _build_stages(flow, method, grid)
    sigma_min = path.sigma_min if isinstance(path, LinearPath) else None
    return _build_linear_path_stages(sigma_min, flow.is_reversed, flow.prediction, method, grid, tableau)
