"""flow_matching's ODE solver, with the grid of steps that torchdiffeq uses."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmkernels.dropin.flow_matching.solver.solver import Solver
from fmkernels.model import ModelCall
from fmkernels.ops import validation
from fmkernels.ops.operands import to_compute_dtype
from fmkernels.sampling import solver as sampling
from fmkernels.sampling.grids import validate_grid
from fmkernels.sampling.likelihood.log_density import solve_augmented_ode
from fmkernels.sampling.likelihood.trace import draw_probes
from fmkernels.sampling.loop import run_loop
from fmkernels.sampling.model_calls import check_batch

_METHODS = {
    "euler": "euler",
    "midpoint": "midpoint",
    "heun2": "heun",
    "heun3": "heun3",
    "rk4": "rk4",
    "dopri5": "dopri5",
}
_ZERO_TO_ONE, _ONE_TO_ZERO = torch.tensor([0.0, 1.0], device="cpu"), torch.tensor([1.0, 0.0], device="cpu")


def make_solver_options(
    output_times: list[float], step_size: Any, method: Any, atol: Any, rtol: Any
) -> dict[str, Any]:
    """Options for `Stepper`. Steps of `step_size` ignore interior output times, and the last is shorter."""
    method = "dopri5" if method is None else method
    validation.check_option("method", method, _METHODS)
    if method == "dopri5":
        if step_size is not None:
            warnings.warn("step_size has no effect with method='dopri5'", stacklevel=3)
        return {"times": output_times, "method": method, "atol": atol, "rtol": rtol}
    if step_size is None:
        return {"times": output_times, "method": _METHODS[method]}
    step_size = step_size.item() if isinstance(step_size, Tensor) else step_size
    step_size = validation.validate_number("step_size", step_size, 0, strict=True)
    start, span = output_times[0], output_times[-1] - output_times[0]
    step_count = math.ceil(abs(span) / step_size * (1 - 1e-6))  # A rounding error must not add a step.
    times = [start + index * math.copysign(step_size, span) for index in range(step_count)]
    return {"times": [*times, output_times[-1]], "method": _METHODS[method]}


class _OutputInterpolator:
    """Receives the states at `step_times`, and interpolates linearly to `output_times`."""

    def __init__(self, initial_state: Tensor, step_times: list[float], output_times: list[float]) -> None:
        self.outputs, self._previous = [initial_state], initial_state
        self._steps, self._output_times = itertools.pairwise(step_times), output_times

    def add_state(self, state: Tensor) -> None:
        start, end = next(self._steps)
        for t in self._output_times[len(self.outputs) :]:
            fraction = (t - start) / (end - start)
            if fraction > 1:
                break
            self.outputs.append(state if fraction == 1 else torch.lerp(self._previous, state, fraction))
        self._previous = state


class ODESolver(Solver):
    """Solves dx/dt = `velocity_model(x=x, t=t, **model_extras)`, with an fp32 state and fp32 times.

    `method` is `"euler"`, `"midpoint"`, `"heun2"`, `"heun3"`, `"rk4"` or `"dopri5"`.

    >>> from fmkernels.dropin.flow_matching import ODESolver
    >>> ODESolver(lambda x, t: x).sample(torch.ones(1), step_size=0.1)
    tensor([2.5937])
    """

    def __init__(self, velocity_model: Callable[..., Tensor]) -> None:
        super().__init__()
        validation.check_callable("velocity_model", velocity_model)
        self.velocity_model = velocity_model

    def _bind_model(self, model_extras: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor]:
        model = self.velocity_model
        return lambda x, t: model(x=x, t=t, **model_extras)

    def sample(
        self,
        x_init: Tensor,
        step_size: float | None,
        method: str = "euler",
        atol: float = 1e-5,
        rtol: float = 1e-5,
        time_grid: Tensor = _ZERO_TO_ONE,
        return_intermediates: bool = False,
        enable_grad: bool = False,
        **model_extras: Any,
    ) -> Tensor:
        """The state at the last time of `time_grid`, or with `return_intermediates` those at all of them."""
        validation.check_field("x_init", x_init)
        with torch.set_grad_enabled(enable_grad):
            if len(time_grid) == 1:
                return torch.stack([x_init]) if return_intermediates else x_init.clone()
            output_times = validate_grid(time_grid, bounded=False)
            options = make_solver_options(output_times, step_size, method, atol, rtol)
            solver = sampling.Solver(x_init, path=None, **options)
            interpolator = _OutputInterpolator(x_init, solver.times, output_times)
            if return_intermediates:
                solver.observers.append(interpolator.add_state)
            model = self._bind_model(model_extras)
            call = ModelCall(
                model, solver.pack_state(), on_write="raise", check_output=None, scalar_time=True
            )
            x = run_loop(call, solver)
            return torch.stack(interpolator.outputs) if return_intermediates else x

    def compute_likelihood(
        self,
        x_1: Tensor,
        log_p0: Callable[[Tensor], Tensor],
        step_size: float | None,
        method: str = "euler",
        atol: float = 1e-5,
        rtol: float = 1e-5,
        time_grid: Tensor = _ONE_TO_ZERO,
        return_intermediates: bool = False,
        exact_divergence: bool = False,
        enable_grad: bool = False,
        **model_extras: Any,
    ) -> tuple[Tensor, Tensor]:
        """`(x_0, [B] log-densities of x_1)`. The divergence is exact, or Hutchinson's from one probe."""
        check_batch(x_1, "x_1")
        validation.check_callable("log_p0", log_p0)
        probes = draw_probes(x_1, bool(exact_divergence), None, None)
        with torch.set_grad_enabled(enable_grad):
            output_times = validate_grid(time_grid, bounded=False)
            if (output_times[0], output_times[-1]) != (1, 0):
                raise ValueError(
                    f"time_grid must run from 1 to 0; got {output_times[0]:g} to {output_times[-1]:g}"
                )
            options = make_solver_options(output_times, step_size, method, atol, rtol)
            call = ModelCall(self._bind_model(model_extras), x_1, scalar_time=True)
            interpolator = _OutputInterpolator(*to_compute_dtype(x_1), options["times"], output_times)
            observer = (lambda state: interpolator.add_state(state[0])) if return_intermediates else None
            x_0, integral = solve_augmented_ode(call, x_1, probes, observer=observer, **options)
            return torch.stack(interpolator.outputs) if return_intermediates else x_0, log_p0(x_0) + integral
