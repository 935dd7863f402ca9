"""The grid of a solve, and how it treats an endpoint at which the model's output gives no velocity.

A default grid always spans the whole path. If the output is unusable at its first time, the first model call
is clamped to a nearby time, which causes an error of second order in that offset. If it is unusable at the
last time, the last step uses a rule that does not call the model there.
"""

import math
from typing import NamedTuple

from fmkernels.sampling.flow import Flow
from fmkernels.sampling.grids import Times, resolve_times, specialize_number
from fmkernels.sampling.methods.spec import MethodSpec
from fmkernels.sampling.methods.time_warp import TimeWarp
from fmkernels.sampling.stage import Stage

_ENDPOINT_LEVEL = 1e-3
"""The level of the vanishing term of a path, alpha or beta, at the time to which a model call is clamped.

A smaller level would amplify the error of a trained model, which the conversion divides by the level.
"""

_ADAPTIVE_ENDPOINT_LEVEL = 1e-5
"""An adaptive step shrinks with the level, so it can resolve data of this scale."""


class Grid(NamedTuple):
    """The times at which a solve reports its state."""

    times: tuple[float, ...]
    warp: TimeWarp | None = None  # A method that integrates the velocity does so in this variable.
    call_range: tuple[float, float] = (-math.inf, math.inf)  # The times of model calls are clamped to it.
    is_open: bool = False  # Whether the method must avoid its usual model call at the last time.

    def clamp_call_time(self, t: float) -> float:
        return min(max(t, self.call_range[0]), self.call_range[1])

    def to_variable(self, t: float) -> float:
        """Returns the value of the integration variable at the time t."""
        return t if self.warp is None else self.warp.to_uniform(t)

    def to_time(self, variable: float) -> float:
        return variable if self.warp is None else self.warp.to_time(variable)

    def convert_to_slope(self, stage: Stage, flow: Flow, t: float) -> Stage:
        """Makes `stage` convert the model's output to dx/du, with dt/du of the warp at the time t."""
        # Near t=1 the weights are sensitive to the rounding of the time that the model receives.
        weights = flow.get_conversion_weights(flow.round_time(stage.t), "velocity")
        if self.warp is None:
            return stage.with_conversion(weights)
        (output_weight, input_weight), derivative = weights or (1.0, 0.0), self.warp.compute_derivative(t)
        return stage.with_conversion((output_weight * derivative, input_weight * derivative))


def _get_endpoint_level(flow: Flow, method: MethodSpec, endpoint: float, is_first: bool, steps: int) -> float:
    # The marginals are smooth at the noise end, while the data may be narrow.
    is_noise_end = endpoint == flow.is_reversed
    if method.is_adaptive:
        return (
            _ENDPOINT_LEVEL if is_noise_end and not flow.is_singular(endpoint) else _ADAPTIVE_ENDPOINT_LEVEL
        )
    if not is_first:
        return 0.0
    return _ENDPOINT_LEVEL if is_noise_end else min(_ENDPOINT_LEVEL, 0.1 / steps)


def resolve_grid(
    flow: Flow, method: MethodSpec, steps: int | None, times: Times | Grid | None, toward_data: bool = True
) -> Grid:
    """Returns the caller's `times`, or a grid of `steps` steps from one end of the path to the other."""
    if isinstance(times, Grid):
        return times
    if method.is_adaptive and steps is None and times is None:
        steps = 1
    nodes = resolve_times(steps, times, flow.is_reversed == toward_data, bounded=flow.path is not None)
    if times is not None:
        return Grid(tuple(nodes))

    first, last = nodes[0], nodes[-1]
    # A likelihood runs toward the noise, and converts to a velocity before it applies the method.
    integrands = [method.get_integrand(toward_data), *([] if toward_data else ["velocity"])]
    unusable_endpoints = [
        t
        for t in ((first, last) if method.calls_model_at_end() else (first,))
        if not all([flow.is_convertible(t, integrand) for integrand in integrands])  # noqa: C419
    ]
    call_range = [0.0, 1.0]
    for t in unusable_endpoints:
        level = _get_endpoint_level(flow, method, t, t == first, len(nodes) - 1)
        call_range[int(t)] = specialize_number(flow.find_time_at_level(t, level))
    warp = flow.get_time_warp(unusable_endpoints)
    if warp is not None:
        nodes = [first, *[warp.to_time(u) for u in nodes[1:-1]], last]
    return Grid(tuple(nodes), warp, (call_range[0], call_range[1]), last in unusable_endpoints)
