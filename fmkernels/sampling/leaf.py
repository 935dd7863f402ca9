"""One tensor of a solver's state, with the options that apply to it."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmkernels.model.structure import check_leaf
from fmkernels.model.writes import copy_tensor
from fmkernels.ops import run, validation
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.results import Operands
from fmkernels.sampling.guidance import Guidance
from fmkernels.sampling.guidance.program import GuidanceSpec, GuidanceState
from fmkernels.sampling.masks import Inpaint, InpaintSchedule, check_mask, count_unmasked
from fmkernels.sampling.stage import Stage
from fmkernels.sampling.stage_program import StateSpec, build_log_density_program
from fmkernels.sampling.state import TensorState

type NoiseSampler = Callable[[Tensor], Tensor | LazyNoise]


class Leaf(TensorState):
    """Owns a copy of `x`. `suffix` identifies the leaf in error messages, as in x['audio']."""

    def __init__(self, x: Tensor, suffix: str, *, keep_point: bool) -> None:
        spec = StateSpec(x.dtype, keep_point=keep_point)
        super().__init__(copy_tensor(x, x.dtype), spec)
        self.suffix, self.shape = suffix, x.shape
        self.guidance: GuidanceState | None = None
        self.guidance_scale: float | Tensor | None = None  # It is None while guidance is off.
        self.noise_sampler: NoiseSampler | None = None
        self.log_densities: list[Tensor] | None = None  # A list makes each stochastic step append to it.
        self._inpaint_schedule: InpaintSchedule | None = None

    def set_frozen(self, frozen: Tensor) -> None:
        check_mask(f"frozen{self.suffix}", frozen, f"x{self.suffix}", self.model_input)
        self.spec = StateSpec(self.spec.dtype, True, self.spec.inpainted, self.spec.keep_point)
        self.constants["frozen"] = frozen

    def set_inpaint(self, inpaint: Inpaint, schedule: InpaintSchedule) -> None:
        check_leaf(f"inpaint.data{self.suffix}", inpaint.data, f"x{self.suffix}", self.model_input)
        check_mask(f"inpaint.mask{self.suffix}", inpaint.mask, f"x{self.suffix}", self.model_input)
        self.spec = StateSpec(self.spec.dtype, self.spec.frozen, True, self.spec.keep_point)
        start = self.model_input.clone()  # `model_input` may be edited.
        self.constants.update(inpaint_data=inpaint.data, inpaint_mask=inpaint.mask, inpaint_start=start)
        self._inpaint_schedule = schedule

    def set_guidance(self, guidance: Guidance) -> None:
        if isinstance(guidance.scale, Tensor):
            validation.check_alignment(
                f"guidance{self.suffix}", guidance.scale.shape, f"x{self.suffix}", self.shape
            )
        self.guidance = GuidanceState(guidance, self.model_input, self.constants.get("frozen"))

    def count_unmasked(self) -> Tensor | int:
        masks = [self.constants[name] for name in ("frozen", "inpaint_mask") if name in self.constants]
        return count_unmasked(self.model_input, masks)

    def check_tensor(self, name: str, value: Tensor) -> None:
        """Checks that `value` is a floating-point tensor with the shape and device of this leaf."""
        check_leaf(f"{name}{self.suffix}", value, f"x{self.suffix}", self.model_input)

    def check_output(self, name: str, output: Tensor) -> None:
        if not (isinstance(output, Tensor) and output.shape == self.shape and output.is_floating_point()):
            self.check_tensor(name, output)

    def update_guidance_scale(self, t: float) -> bool:
        """Evaluates the guidance scale for the next stage, and returns whether that stage is guided."""
        assert self.guidance is not None
        self.guidance_scale = self.guidance.options.get_scale(t)
        return self.guidance_scale is not None

    def advance(self, stage: Stage, output: Tensor, uncond: Tensor) -> str:
        """Runs a stage on the model's outputs, and returns the name of its point, if any."""
        x = self.model_input
        inputs: Operands
        if self.guidance is None or self.guidance_scale is None:
            inputs, guidance = {"model_output": output}, None
        else:
            inputs = self.guidance.compute_operands(x, self.guidance_scale, output, uncond)
            guidance = self.guidance.spec
        if self.noise_sampler is not None:
            self.registers["noise"] = self.noise_sampler(x)  # type: ignore[assignment]  # Lazy noise is a field too.
        point_name = self.compute_point(stage, inputs, guidance)
        if self.log_densities is not None:
            # The rounded states are scored, so that `sde_step` gives the same values for the trajectory.
            operands = {
                "x": x,
                "x_next": self.model_input.detach(),
                **inputs,
                **stage.weights,
                **self.constants,
            }
            operands["unmasked_count"] = self.count_unmasked()
            self.log_densities += run(build_log_density_program(stage.rows, guidance, self.spec), operands)
        return point_name

    def stack_log_densities(self) -> Tensor:
        if self.log_densities is None:
            raise ValueError("log_density requires return_log_density=True")
        if not self.log_densities:
            return self.model_input.new_empty((0, *self.shape[:1]))
        return torch.stack(self.log_densities)

    def compute_point(self, stage: Stage, inputs: Operands, guidance: GuidanceSpec | None = None) -> str:
        if self._inpaint_schedule is not None:
            self.constants.update(self._inpaint_schedule.get_weights(stage.t_next))
        return self.apply(stage, inputs, guidance)
