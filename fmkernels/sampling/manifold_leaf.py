"""The tensors of a solver's state on a `GeodesicPath`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels.formula import Program, formula, program, store
from fmkernels.manifolds import step_programs
from fmkernels.model.writes import call_outside_inference_mode
from fmkernels.ops import run, validation
from fmkernels.ops.operands import align_left
from fmkernels.ops.results import Operand, Operands
from fmkernels.ops.tracing import get_readable_values
from fmkernels.sampling.flow import Flow, Weight
from fmkernels.sampling.geodesic_flow import CurvedFlow
from fmkernels.sampling.guidance import Guidance
from fmkernels.sampling.guidance.program import MODEL_OUTPUT, GuidanceSpec, GuidanceState
from fmkernels.sampling.leaf import Leaf
from fmkernels.sampling.masks import check_mask
from fmkernels.sampling.stage import Stage


@formula
def _build_guidance_program(spec: GuidanceSpec) -> Program:
    return program(store(spec.build_output(), MODEL_OUTPUT), name="guided_direction")


def _get_conversion_weights(flow: Flow, stage: Stage) -> tuple[Weight, Weight] | None:
    if flow.prediction == "velocity":
        return None
    return flow.get_conversion_weights(flow.round_time(stage.t), "velocity")


class EuclideanLeaf(Leaf):
    """A Euclidean factor of a product. It converts the model's output with the schedule of `flow`."""

    def __init__(self, x: Tensor, suffix: str, flow: Flow) -> None:
        super().__init__(x, suffix, keep_point=flow.prediction != "velocity")
        self._flow = flow

    def advance(self, stage: Stage, output: Tensor, uncond: Tensor) -> str:
        weights = _get_conversion_weights(self._flow, stage)
        if weights is not None and (scale := stage.weights.get("output_weight")) is not None:
            # The stage of a warped grid already multiplies its slope by dt/du.
            scaled = {"output_weight": scale * weights[0], "input_weight": scale * weights[1]}
            return super().advance(stage._replace(weights={**stage.weights, **scaled}), output, uncond)
        return super().advance(stage.with_conversion(weights), output, uncond)


class ManifoldLeaf(Leaf):
    """A leaf on a manifold. With `is_euler`, a step is one program that follows the exponential map.

    Otherwise stages run in the ambient space, and each point is projected afterward, which keeps the order of
    a Runge-Kutta method. Guidance combines tangent vectors, and measures them in the metric.
    """

    def __init__(self, x: Tensor, suffix: str, flow: CurvedFlow, *, is_euler: bool) -> None:
        manifold = flow.manifold
        super().__init__(manifold.validate_points(f"x{suffix}", x), suffix, keep_point=True)
        self._manifold, self._flow, self._is_euler, self._initial_x = manifold, flow, is_euler, x
        self._batch_rank = len(manifold.get_batch_shape("x", x.shape))
        self._tangent_shape = manifold.get_tangent_shape(x.shape)
        self._dtypes = (x.dtype,) if x.dtype is self.compute_dtype else (self.compute_dtype, x.dtype)
        self._frozen: Tensor | None = None  # It has one value for each point.

    def set_frozen(self, frozen: Tensor) -> None:
        check_mask(f"frozen{self.suffix}", frozen, f"x{self.suffix}", self.model_input)
        initial_x = self._initial_x
        if frozen.ndim > self._batch_rank:
            coordinates = frozen.flatten(self._batch_rank)
            frozen = coordinates.any(-1)
            is_split = frozen & ~coordinates.all(-1)
            if (values := get_readable_values(is_split)) is None:
                initial_x = torch.where(align_left(is_split, initial_x), torch.nan, initial_x)
            elif values.any():
                raise ValueError(
                    f"frozen{self.suffix} must select all coordinates of a point or none of them, since x"
                    f"{self.suffix} would otherwise leave {self._manifold!r}"
                )
        super().set_frozen(frozen)
        self._frozen = frozen
        self.replace_model_input(
            call_outside_inference_mode(self._restore_frozen, self.model_input, initial_x)
        )

    def set_guidance(self, guidance: Guidance) -> None:
        if isinstance(guidance.scale, Tensor):
            name = f"a tangent vector at x{self.suffix}"
            validation.check_alignment(
                f"guidance{self.suffix}", guidance.scale.shape, name, self._tangent_shape
            )
        tangent_like = self.model_input.new_empty(()).expand(self._tangent_shape)
        self.guidance = GuidanceState(guidance, tangent_like, self._frozen)

    def _restore_frozen(self, projected: Tensor, original: Tensor) -> Tensor:
        if self._frozen is None:
            return projected
        return torch.where(align_left(self._frozen, original), original, projected)

    def check_output(self, name: str, output: Tensor) -> None:
        if self._flow.prediction == "data":
            return super().check_output(name, output)
        if not (
            isinstance(output, Tensor) and output.shape == self._tangent_shape and output.is_floating_point()
        ):
            validation.check_field(f"{name}{self.suffix}", output)
            raise ValueError(
                f"{name}{self.suffix} has shape {list(output.shape)}, but a tangent vector at x{self.suffix} "
                f"has {list(self._tangent_shape)}"
            )

    def _compute_guided_direction(
        self, x: Tensor, outputs: dict[str, Tensor], scale: Tensor | float
    ) -> Tensor:
        """Applies guidance whose statistics or scale do not fit a program on single points."""
        assert self.guidance is not None
        spec = self._manifold.get_spec("x", x, *outputs.values())
        directions: list[Tensor] = []
        for name, output in outputs.items():
            to_direction = step_programs.build_direction_program(spec, name, self._flow.prediction)
            directions += self._manifold.run_program(spec, to_direction, {"x": x, name: output})
        operands = self.guidance.compute_operands(directions[0], scale, *directions)
        return run(_build_guidance_program(self.guidance.spec), {"model_output": directions[0], **operands})[
            0
        ]

    def _gather_operands(self, x: Tensor, output: Tensor, uncond: Tensor) -> tuple[dict[str, Operand], str]:
        """Returns the operands of a program of `step_programs`, and the type of their output."""
        self.check_output("model_output", output)
        outputs, scale = {"model_output": output}, self.guidance_scale
        if self.guidance is None or scale is None:
            return {"x": x, **outputs}, self._flow.prediction
        self.check_output("uncond_output", uncond)
        outputs["uncond_output"] = uncond
        if self.guidance.has_statistics or (isinstance(scale, Tensor) and scale.ndim > self._batch_rank):
            return {"x": x, "model_output": self._compute_guided_direction(x, outputs, scale)}, "direction"
        return {"x": x, **outputs, "guidance": scale}, self._flow.prediction

    def _move(self, x: Tensor, stage: Stage, output: Tensor, uncond: Tensor) -> Sequence[Tensor]:
        """Returns the state after an Euler step, in each of `_dtypes`, or else the ambient velocity."""
        operands, output_type = self._gather_operands(x, output, uncond)
        weight = (_get_conversion_weights(self._flow, stage) or (1.0,))[0]
        spec, is_guided = self._manifold.get_spec("x", x, output, uncond), "guidance" in operands
        if self._is_euler:
            # The weights of the stage are its step size and, on a warped grid, dt/du.
            for name, factor in stage.weights.items():
                weight = weight if name == "input_weight" else weight * factor
            has_frozen, operands["frozen"] = self._frozen is not None, self._frozen
            step = step_programs.build_euler_program(spec, output_type, is_guided, has_frozen, self._dtypes)
        else:
            step = step_programs.build_ambient_program(spec, output_type, is_guided)
        operands["weight"] = weight
        return self._manifold.run_program(spec, step, operands)

    def _take_euler_step(self, stage: Stage, output: Tensor, uncond: Tensor) -> None:
        if self.is_editable:
            self.merge_edits()
        points = self._move(self.registers["x"], stage, output, uncond)
        self.registers["x"], self.model_input = points[0], points[-1]

    def advance(self, stage: Stage, output: Tensor, uncond: Tensor) -> str:
        if self._is_euler:
            call_outside_inference_mode(self._take_euler_step, stage, output, uncond)
            return "x"
        x = self.model_input
        if self._flow.prediction == "data" and x.dtype is not self.compute_dtype:
            # The conversion divides by 1 - kappa, which would amplify the rounding of the model's input.
            x = self._manifold.project(self.export_point())
        return self.compute_point(stage, {"model_output": self._move(x, stage, output, uncond)[0]})

    def compute_point(self, stage: Stage, inputs: Operands, guidance: GuidanceSpec | None = None) -> str:
        point_name = self.apply(stage, inputs, guidance)
        if point_name:
            call_outside_inference_mode(self._project_point)
        return point_name

    def _project_point(self) -> None:
        point = self.export_point()
        projected = self._restore_frozen(self._manifold.project(point), point)
        if self.input_name in ("x", "dense"):
            self.set_point(projected)
        else:  # Later stages read the unprojected point.
            self.model_input = self.round_point(projected)

    def round_point(self, x: Tensor) -> Tensor:
        if x.dtype is self.spec.dtype:
            return x
        return self._restore_frozen(self._manifold.round_points(x, self.spec.dtype), x.to(self.spec.dtype))
