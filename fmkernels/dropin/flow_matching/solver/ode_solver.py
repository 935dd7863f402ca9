"""flow_matching's ODE solver, with the grid of steps that torchdiffeq uses."""

import warnings
from collections.abc import Callable
from typing import TypedDict

import torch
from torch import Tensor

from fmkernels.dropin.flow_matching.solver.grid import (
    ONE_TO_ZERO,
    ZERO_TO_ONE,
    OutputInterpolator,
    compute_step_times,
)
from fmkernels.dropin.flow_matching.solver.solver import Solver
from fmkernels.dropin.flow_matching.utils.model_wrapper import bind_extras
from fmkernels.model import ModelCall
from fmkernels.ops import validation
from fmkernels.ops.grad_mode import select_grad_mode
from fmkernels.ops.operands import to_compute_dtype
from fmkernels.sampling import solver as sampling
from fmkernels.sampling.grids import validate_grid
from fmkernels.sampling.likelihood.log_density import solve_augmented_ode
from fmkernels.sampling.likelihood.trace import copy_inference_tensors, draw_probes
from fmkernels.sampling.loop import run_loop

_METHODS = {
    "euler": "euler",
    "midpoint": "midpoint",
    "heun2": "heun",
    "heun3": "heun3",
    "rk4": "rk4",
    "dopri5": "dopri5",
}


class _SolverOptions(TypedDict, total=False):
    times: list[float]
    method: str
    atol: float
    rtol: float


def _make_solver_options(
    output_times: list[float], step_size: float | None, method: str | None, atol: float, rtol: float
) -> _SolverOptions:
    method = "dopri5" if method is None else method
    validation.check_option("method", method, _METHODS)
    if method != "dopri5":
        return {"times": compute_step_times(output_times, step_size), "method": _METHODS[method]}
    if step_size is not None:
        warnings.warn("step_size has no effect with method='dopri5'", stacklevel=3)
    return {"times": output_times, "method": method, "atol": atol, "rtol": rtol}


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

    def sample(
        self,
        x_init: Tensor,
        step_size: float | None,
        method: str = "euler",
        atol: float = 1e-5,
        rtol: float = 1e-5,
        time_grid: Tensor = ZERO_TO_ONE,
        return_intermediates: bool = False,
        enable_grad: bool = False,
        **model_extras: object,
    ) -> Tensor:
        """Returns the state at the last time of `time_grid`, or at each with `return_intermediates`."""
        validation.check_field("x_init", x_init)
        with select_grad_mode(enable_grad):
            if len(time_grid) == 1:
                return torch.stack([x_init]) if return_intermediates else x_init.clone()
            output_times = validate_grid(time_grid, bounded=False)
            options = _make_solver_options(output_times, step_size, method, atol, rtol)
            solver = sampling.Solver(x_init, path=None, **options)
            solver.share_step_sizes(self.velocity_model)
            interpolator = OutputInterpolator(x_init, solver.times, output_times)
            if return_intermediates:
                solver.observers.append(interpolator.add_state)
            model = bind_extras(self.velocity_model, model_extras)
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
        time_grid: Tensor = ONE_TO_ZERO,
        return_intermediates: bool = False,
        exact_divergence: bool = False,
        enable_grad: bool = False,
        **model_extras: object,
    ) -> tuple[Tensor, Tensor]:
        """Returns x_0 and the [B] log-densities of x_1. The estimated divergence uses one probe."""
        validation.check_batch("x_1", x_1)
        validation.check_callable("log_p0", log_p0)
        probes = draw_probes(x_1, bool(exact_divergence), None, None)
        with select_grad_mode(enable_grad):
            output_times = validate_grid(time_grid, bounded=False)
            if (output_times[0], output_times[-1]) != (1, 0):
                raise ValueError(
                    f"time_grid must run from 1 to 0; got {output_times[0]:g} to {output_times[-1]:g}"
                )
            options = _make_solver_options(output_times, step_size, method, atol, rtol)
            model = bind_extras(self.velocity_model, copy_inference_tensors(model_extras))
            call = ModelCall(model, x_1, scalar_time=True)
            interpolator = OutputInterpolator(to_compute_dtype(x_1)[0], options["times"], output_times)
            observer = (lambda state: interpolator.add_state(state[0])) if return_intermediates else None
            x_0, integral = solve_augmented_ode(
                call, x_1, probes, model=self.velocity_model, observer=observer, **options
            )
            return torch.stack(interpolator.outputs) if return_intermediates else x_0, log_p0(x_0) + integral
