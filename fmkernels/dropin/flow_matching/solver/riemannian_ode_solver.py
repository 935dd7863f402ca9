"""flow_matching's ODE solver on a manifold: Runge-Kutta steps in the ambient space, with projections."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from fmkernels import manifolds
from fmkernels.dropin.flow_matching.solver.grid import ZERO_TO_ONE, OutputInterpolator, compute_step_times
from fmkernels.dropin.flow_matching.solver.solver import Solver
from fmkernels.dropin.flow_matching.utils.manifolds import Euclidean, FlatTorus, Sphere
from fmkernels.dropin.flow_matching.utils.manifolds.manifold import BuiltinManifold, Manifold, check_manifold
from fmkernels.dropin.flow_matching.utils.model_wrapper import bind_extras
from fmkernels.dropin.promotion import broadcast_pair
from fmkernels.formula import coefficient, formula
from fmkernels.manifolds.builder import GeometrySpec, PointProgram, ProgramBuilder
from fmkernels.model import ModelCall
from fmkernels.ops import validation
from fmkernels.ops.grad_mode import select_grad_mode
from fmkernels.ops.operands import to_compute_dtype
from fmkernels.ops.results import Operands
from fmkernels.sampling import solver as sampling
from fmkernels.sampling.grids import validate_grid
from fmkernels.sampling.loop import GridRule, StepRule, run_loop


@formula
def _build_euler_program(spec: GeometrySpec) -> PointProgram:
    """Fuses `proju`, the step and `projx`. As in `Sphere.proju`, a point off the sphere is not normalized."""
    builder = ProgramBuilder(spec)
    x, u = builder.load_point("x", is_checked=False), builder.load_tangent("model_output")
    tangent = u - x * x.dot(u) if builder.geometry.has_constraint else u
    point = builder.geometry.project(x + tangent * coefficient("step_size"))
    return builder.build("projected_euler_step", builder.store_point(point, spec.dtype))


def _make_fused_euler_rule(x: Tensor, times: list[float], geometry: manifolds.Manifold) -> GridRule:
    spec = geometry.get_spec("x_init", x)
    program = _build_euler_program(spec)

    def take_step(index: int, x: Tensor, output: Tensor, *guidance: object) -> Tensor:
        output, _ = broadcast_pair(output, x, ("model_output", "x"))
        operands: Operands = {"x": x, "model_output": output, "step_size": times[index + 1] - times[index]}
        return geometry.run_program(spec, program, operands)[0]

    return GridRule(x, times, take_step)


class _ProjectingSolver(sampling.Solver):
    """With `projx`, each point after the initial one is projected. With `proju`, each model output is."""

    def __init__(
        self, x: Tensor, times: list[float], method: str, manifold: Manifold, projx: bool, proju: bool
    ) -> None:
        super().__init__(x, times=times, method=method, path=None)
        self._manifold, self._projx, self._proju = manifold, projx, proju
        self._model_input = self.leaves[0].model_input

    def get_leaves(self) -> list[Tensor]:
        """Projects a new point. The projection replaces a step's result, but not an intermediate point."""
        (leaf,) = self.leaves
        if self._projx and leaf.model_input is not self._model_input:
            self._model_input = self._manifold.projx(leaf.export_point())
            leaf.check_output("projx(x)", self._model_input)
            if leaf.input_name == "x":
                leaf.set_point(self._model_input)
                self._model_input = leaf.model_input
        else:
            self._model_input = leaf.model_input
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
            solver = self._make_rule(x, times, method, projx, proju)
            interpolator = OutputInterpolator(x, times, output_times, self._interpolate)
            if return_intermediates:
                solver.observers.append(interpolator.add_state)
            call = ModelCall(
                lambda x, t: model(x.to(x_init.dtype, copy=True), t),
                x,
                on_write="allow",
                check_output=None,
                scalar_time=True,
            )
            x = run_loop(call, solver, progress=verbose)
            return (torch.stack(interpolator.outputs) if return_intermediates else x).to(x_init.dtype)

    def _make_rule(self, x: Tensor, times: list[float], method: str, projx: bool, proju: bool) -> StepRule:
        manifold = self.manifold
        if method == "euler" and projx and proju and type(manifold) in (Euclidean, FlatTorus, Sphere):
            return _make_fused_euler_rule(x, times, cast(BuiltinManifold, manifold).geometry)
        return _ProjectingSolver(x, times, method, manifold, projx, proju)

    def _interpolate(self, start: Tensor, end: Tensor, fraction: float) -> Tensor:
        return self.manifold.expmap(start, fraction * self.manifold.logmap(start, end))
