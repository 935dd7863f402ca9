"""flow_matching's ODE solver on a manifold: Runge-Kutta steps in the ambient space, with projections."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fmkernels.dropin.flow_matching.solver.ode_solver import make_solver_options
from fmkernels.dropin.flow_matching.solver.solver import Solver
from fmkernels.dropin.flow_matching.utils.manifolds.manifold import Manifold, check_manifold
from fmkernels.ops import validation
from fmkernels.ops.operands import to_compute_dtype
from fmkernels.sampling import Stepper
from fmkernels.sampling.grids import validate_grid

_ZERO_TO_ONE = torch.tensor([0.0, 1.0], device="cpu")


class RiemannianODESolver(Solver):
    """Solves dx/dt = `velocity_model(x=x, t=t, **model_extras)` on a manifold, with an fp32 state.

    >>> from fmkernels.dropin.flow_matching.solver import RiemannianODESolver
    >>> from fmkernels.dropin.flow_matching.utils.manifolds import FlatTorus
    >>> RiemannianODESolver(FlatTorus(), lambda x, t: torch.ones_like(x)).sample(torch.tensor([6.0]), 0.1)
    tensor([0.7168])
    """

    def __init__(self, manifold: Manifold, velocity_model: Callable[..., Tensor]) -> None:
        super().__init__()
        check_manifold(manifold)
        validation.check_callable("velocity_model", velocity_model)
        self.manifold, self.velocity_model = manifold, velocity_model

    def _iterate_states(
        self, stepper: Stepper, dtype: torch.dtype, projx: bool, proju: bool, model_extras: dict[str, Any]
    ) -> Iterator[Tensor]:
        """The state after each step. The model gets its input in `dtype`."""
        x = stepper.x
        while not stepper.done:
            output = self.velocity_model(
                x=x.to(dtype, copy=True), t=x.new_full((), stepper.t), **model_extras
            )
            validation.check_field("model_output", output)
            is_step_complete = stepper.step(self.manifold.proju(x, output) if proju else output)
            x = self.manifold.projx(stepper.x) if projx else stepper.x
            if is_step_complete:
                stepper.x = x
                yield x

    def sample(
        self,
        x_init: Tensor,
        step_size: float | None,
        projx: bool = True,
        proju: bool = True,
        method: str = "euler",
        time_grid: Tensor = _ZERO_TO_ONE,
        return_intermediates: bool = False,
        verbose: bool = False,
        enable_grad: bool = False,
        **model_extras: Any,
    ) -> Tensor:
        """Integrates from the smallest time of `time_grid` to the largest, which it sorts.

        Args:
            x_init: The initial points, [..., D].
            step_size: The length of a step. With None, `time_grid` gives the steps.
            projx: Whether to project each stage's point onto the manifold.
            proju: Whether to project the model's output onto the tangent space.
            method: "euler", "midpoint" or "rk4".
            time_grid: The output times. Those between two steps are interpolated along a geodesic.
            return_intermediates: Whether to return the states at all the output times, or only the last.
            verbose: Whether to show a tqdm progress bar.
            enable_grad: Whether autograd records the solve.
        """
        validation.check_field("x_init", x_init)
        validation.check_option("method", method, ("euler", "midpoint", "rk4"))
        output_times = validate_grid(torch.as_tensor(time_grid).sort().values, bounded=False)
        with torch.set_grad_enabled(enable_grad):
            (previous,) = to_compute_dtype(x_init)
            options = make_solver_options(output_times, step_size, method, None, None)
            stepper = Stepper(previous, path=None, **options)
            states: Any = self._iterate_states(stepper, x_init.dtype, projx, proju, model_extras)
            if verbose:
                from tqdm.auto import tqdm

                states = tqdm(states, total=len(stepper.times) - 1)
            outputs = [previous]
            for state, (start, end) in zip(states, itertools.pairwise(stepper.times)):
                while return_intermediates and len(outputs) < len(output_times):
                    fraction = (output_times[len(outputs)] - start) / (end - start)
                    if fraction > 1:
                        break
                    outputs.append(self._interpolate(previous, state, fraction))
                previous = state
            return (torch.stack(outputs) if return_intermediates else previous).to(x_init.dtype)

    def _interpolate(self, start: Tensor, end: Tensor, fraction: float) -> Tensor:
        return (
            end if fraction == 1 else self.manifold.expmap(start, fraction * self.manifold.logmap(start, end))
        )
