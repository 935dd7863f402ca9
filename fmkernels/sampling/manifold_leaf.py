"""One tensor of a solver's state that lies on a manifold."""

from typing import Any

import torch
from torch import Tensor

from fmkernels.model.writes import call_outside_inference_mode
from fmkernels.ops import validation
from fmkernels.ops.operands import align_left
from fmkernels.sampling.guidance.program import GuidanceSpec
from fmkernels.sampling.leaf import Leaf
from fmkernels.sampling.masks import Inpaint
from fmkernels.sampling.methods.spec import EXPONENTIAL_METHODS, MethodSpec
from fmkernels.sampling.stage import Stage


def check_manifold_options(method: MethodSpec, prediction: str, inpaint: Inpaint | None) -> None:
    conflicts = {
        f"prediction={prediction!r}": prediction != "velocity",
        f"method={method.name!r}": method.name in EXPONENTIAL_METHODS,
        "eta or diffusion": method.noise_scale is not None,
        "inpaint": inpaint is not None,
    }
    for description, is_set in conflicts.items():
        if is_set:
            raise ValueError(f"{description} requires an affine path, but path lies on a manifold")


class ManifoldLeaf(Leaf):
    """A leaf on a manifold. Stages run in the ambient space, and each point is projected afterward.

    That keeps the order of a Runge-Kutta method. With `retract`, a step uses the exponential map.
    """

    def __init__(self, x: Tensor, suffix: str, manifold: Any, *, retract: bool) -> None:
        super().__init__(manifold.validate_points(f"x{suffix}", x), suffix, keep_point=True)
        self._manifold, self._retract, self._initial_x = manifold, retract, x

    def set_frozen(self, frozen: Tensor) -> None:
        super().set_frozen(frozen)
        self.replace_model_input(
            call_outside_inference_mode(self._restore_frozen, self.model_input, self._initial_x)
        )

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
            uncond = self._manifold.to_ambient(self.model_input, uncond)
        return super().advance(stage, self._manifold.to_ambient(self.model_input, output), uncond)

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
        if self.input_name in ("x", "dense"):
            self.set_point(projected)
        else:  # Later stages read the unprojected point.
            self.model_input = self.round_point(projected)

    def round_point(self, x: Tensor) -> Tensor:
        if x.dtype is self.spec.dtype:
            return x
        return self._restore_frozen(self._manifold.round_points(x, self.spec.dtype), x.to(self.spec.dtype))
