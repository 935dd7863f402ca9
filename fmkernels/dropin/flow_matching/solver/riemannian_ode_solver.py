"""flow_matching's ODE solver on a manifold: Runge-Kutta steps in the ambient space, with projections."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmkernels.dropin.flow_matching.solver.grid import ZERO_TO_ONE, OutputInterpolator, compute_step_times
from fmkernels.dropin.flow_matching.solver.solver import Solver
from fmkernels.dropin.flow_matching.utils.manifolds.manifold import Manifold, check_manifold
from fmkernels.dropin.flow_matching.utils.model_wrapper import bind_extras
from fmkernels.model import ModelCall
from fmkernels.ops import validation
from fmkernels.ops.grad_mode import select_grad_mode
from fmkernels.ops.operands import to_compute_dtype
from fmkernels.sampling import solver as sampling
from fmkernels.sampling.grids import validate_grid
from fmkernels.sampling.loop import run_loop


class _ProjectingSolver(sampling.Solver):
    """With `projx`, each model input and each step's result is projected. With `proju`, each output is."""

    def __init__(
        self, x: Tensor, times: list[float], method: str, manifold: Manifold, projx: bool, proju: bool
    ) -> None:
        transform = (lambda t, x: manifold.projx(x)) if projx else None
        super().__init__(x, times=times, method=method, path=None, transform=transform)
        self._manifold, self._projx, self._proju, self._model_input = manifold, projx, proju, x

    def get_leaves(self) -> list[Tensor]:
        (leaf,) = self.leaves
        is_projected = leaf.input_name == "x" or not self._projx
        self._model_input = leaf.model_input if is_projected else self._manifold.projx(leaf.model_input)
        return [self._model_input]

    def advance(self, outputs: Sequence[Tensor], unconds: Sequence[Tensor] | None) -> None:
        (output,) = outputs
        validation.check_field("model_output", output)
        super().advance([self._manifold.proju(self._model_input, output) if self._proju else output], unconds)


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

    def sample(
        self,
        x_init: Tensor,
        step_size: float | None,
        projx: bool = True,
        proju: bool = True,
        method: str = "euler",
        time_grid: Tensor = ZERO_TO_ONE,
        return_intermediates: bool = False,
        verbose: bool = False,
        enable_grad: bool = False,
        **model_extras: object,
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
        times, model = (
            compute_step_times(output_times, step_size),
            bind_extras(self.velocity_model, model_extras),
        )
        with select_grad_mode(enable_grad):
            (x,) = to_compute_dtype(x_init)
            solver = _ProjectingSolver(x, times, method, self.manifold, projx, proju)
            interpolator = OutputInterpolator(x, times, output_times, self._interpolate)
            if return_intermediates:
                solver.observers.append(interpolator.add_state)
            call = ModelCall(
                lambda x, t: model(x.to(x_init.dtype), t), x, check_output=None, scalar_time=True
            )
            x = run_loop(call, solver, progress=verbose)
            return (torch.stack(interpolator.outputs) if return_intermediates else x).to(x_init.dtype)

    def _interpolate(self, start: Tensor, end: Tensor, fraction: float) -> Tensor:
        return self.manifold.expmap(start, fraction * self.manifold.logmap(start, end))
