"""One tensor of a solver's state, with the options that apply to it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmkernels.model.structure import check_leaf
from fmkernels.model.writes import call_outside_inference_mode, copy_tensor
from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.operands import align_left
from fmkernels.sampling.guidance import Guidance
from fmkernels.sampling.guidance_program import GuidanceSpec, GuidanceState
from fmkernels.sampling.masks import Inpaint, InpaintSchedule, check_mask, count_unmasked
from fmkernels.sampling.stage import Stage
from fmkernels.sampling.stage_program import StateSpec, build_log_density_program
from fmkernels.sampling.state import State, StepFunction


class Leaf(State):
    """Owns a copy of `x`. `suffix` identifies the leaf in error messages, as in x['audio']."""

    def __init__(self, x: Tensor, suffix: str, *, keep_point: bool, is_editable: bool) -> None:
        spec = StateSpec(x.dtype, keep_point=keep_point)
        super().__init__(copy_tensor(x, x.dtype), spec, is_editable=is_editable)
        self.suffix, self.shape = suffix, x.shape
        self.guidance: GuidanceState | None = None
        self.guidance_scale: float | Tensor | None = None  # That of the current stage.
        self.noise_sampler: Callable[[Tensor], Tensor | LazyNoise] | None = None
        self.log_densities: list[Tensor] | None = None  # A list makes each stochastic step append to it.
        self._inpaint_schedule: InpaintSchedule | None = None

    def set_frozen(self, frozen: Tensor) -> None:
        check_mask(f"frozen{self.suffix}", frozen, f"x{self.suffix}", self.visible)
        self.spec = StateSpec(self.spec.dtype, True, self.spec.inpainted, self.spec.keep_point)
        self.constants["frozen"] = frozen

    def set_inpaint(self, inpaint: Inpaint, schedule: InpaintSchedule) -> None:
        check_leaf(f"inpaint.data{self.suffix}", inpaint.data, f"x{self.suffix}", self.visible)
        check_mask(f"inpaint.mask{self.suffix}", inpaint.mask, f"x{self.suffix}", self.visible)
        self.spec = StateSpec(self.spec.dtype, self.spec.frozen, True, self.spec.keep_point)
        start = self.visible.clone()  # `visible` may be edited.
        self.constants.update(inpaint_data=inpaint.data, inpaint_mask=inpaint.mask, inpaint_start=start)
        self._inpaint_schedule = schedule

    def set_guidance(self, guidance: Guidance) -> None:
        if isinstance(guidance.scale, Tensor):
            validation.check_alignment(
                f"guidance{self.suffix}", guidance.scale.shape, f"x{self.suffix}", self.shape
            )
        self.guidance = GuidanceState(guidance, self.visible, self.constants.get("frozen"))

    def count_unmasked(self) -> Tensor | int:
        masks = [self.constants[name] for name in ("frozen", "inpaint_mask") if name in self.constants]
        return count_unmasked(self.visible, masks)

    def check_tensor(self, name: str, value: Any) -> None:
        """Checks that `value` is a floating-point tensor with the shape and device of this leaf."""
        check_leaf(f"{name}{self.suffix}", value, f"x{self.suffix}", self.visible)

    def check_output(self, name: str, output: Any) -> None:
        if not (isinstance(output, Tensor) and output.shape == self.shape and output.is_floating_point()):
            self.check_tensor(name, output)

    def advance(self, stage: Stage, output: Any, uncond: Any) -> str:
        """Runs a stage on the model's outputs, and returns the name of its point, if any."""
        if self.guidance is None or self.guidance_scale is None:
            inputs, guidance = {"model_output": output}, None
        else:
            inputs = self.guidance.compute_operands(self.visible, self.guidance_scale, output, uncond)
            guidance = self.guidance.spec
        if self.noise_sampler is not None:
            self.registers["noise"] = self.noise_sampler(self.visible)
            if self.log_densities is not None:
                x = self.visible
                point_name = self.compute_point(stage, inputs, guidance)
                # Scores the rounded states, so that `sde_step` gives the same values for the trajectory.
                operands = {
                    "x": x,
                    "x_next": self.visible.detach(),
                    **inputs,
                    **stage.weights,
                    **self.constants,
                }
                operands["unmasked_count"] = self.count_unmasked()
                self.log_densities.append(
                    run(build_log_density_program(stage.rows, guidance, self.spec), operands)[0]
                )
                return point_name
        return self.compute_point(stage, inputs, guidance)

    def make_step_function(self, stages: Sequence[Stage]) -> StepFunction:
        """The fastest function that runs any of `stages` with the current `guidance_scale`."""

        def step(stage: Stage, output: Any, uncond: Any) -> Tensor:
            self.advance(stage, output, uncond)
            return self.visible

        rows, guidance = (
            [stage.rows for stage in stages],
            None if self.guidance_scale is None else self.guidance,
        )
        if type(self) is not Leaf or self.spec.inpainted or torch.is_grad_enabled() or rows[1:] != rows[:-1]:
            return step
        if guidance is None:
            return self.make_euler_step(stages[0], {}, None) or step
        if guidance.has_statistics:
            return step
        return self.make_euler_step(stages[0], {"guidance": self.guidance_scale}, guidance.spec) or step

    def compute_point(
        self, stage: Stage, inputs: dict[str, Any], guidance: GuidanceSpec | None = None
    ) -> str:
        if self._inpaint_schedule is not None:
            self.constants.update(self._inpaint_schedule.get_weights(stage.t_next))
        return self.apply(stage, inputs, guidance)


class ManifoldLeaf(Leaf):
    """A leaf on a manifold. Stages run in the ambient space, and each point is projected afterward.

    That keeps the order of a Runge-Kutta method. With `retract`, a step uses the exponential map.
    """

    def __init__(self, x: Tensor, suffix: str, manifold: Any, *, retract: bool, is_editable: bool) -> None:
        super().__init__(
            manifold.validate_points(f"x{suffix}", x), suffix, keep_point=True, is_editable=is_editable
        )
        self._manifold, self._retract, self._initial_x = manifold, retract, x

    def set_frozen(self, frozen: Tensor) -> None:
        super().set_frozen(frozen)
        self.replace_visible(call_outside_inference_mode(self._restore_frozen, self.visible, self._initial_x))

    def _restore_frozen(self, projected: Tensor, original: Tensor) -> Tensor:
        if not self.spec.frozen:
            return projected
        return torch.where(align_left(self.constants["frozen"], original), original, projected)

    def check_output(self, name: str, output: Any) -> None:
        validation.check_field(f"{name}{self.suffix}", output)
        expected = list(self._manifold.get_tangent_shape(self.shape))
        if list(output.shape) != expected:
            raise ValueError(
                f"{name}{self.suffix} has shape {list(output.shape)}, but a tangent vector at x{self.suffix} "
                f"has {expected}"
            )

    def advance(self, stage: Stage, output: Any, uncond: Any) -> str:
        self.check_output("model_output", output)
        if self.guidance_scale is not None:
            self.check_output("uncond_output", uncond)
            uncond = self._manifold.to_ambient(self.visible, uncond)
        return super().advance(stage, self._manifold.to_ambient(self.visible, output), uncond)

    def compute_point(
        self, stage: Stage, inputs: dict[str, Any], guidance: GuidanceSpec | None = None
    ) -> str:
        previous = None
        if self._retract:
            self.merge_edits()
            previous = self.export_point().to(self.compute_dtype)
        point_name = self.apply(stage, inputs, guidance)
        if point_name:
            call_outside_inference_mode(self._project_point, previous)
        return point_name

    def _project_point(self, previous: Tensor | None) -> None:
        point, manifold = self.export_point(), self._manifold
        projected = manifold.project(point) if previous is None else manifold.retract(previous, point)
        projected = self._restore_frozen(projected, point)
        if self.visible_name in ("x", "dense"):
            self.set_point(projected)
        else:  # Later stages read the unprojected point.
            self.visible = self.round_point(projected)

    def round_point(self, x: Tensor) -> Tensor:
        if x.dtype is self.spec.dtype:
            return x
        return self._restore_frozen(self._manifold.round_points(x, self.spec.dtype), x.to(self.spec.dtype))
