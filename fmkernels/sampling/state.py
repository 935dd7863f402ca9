"""The tensors of a solve, and the rules for who may write them.

- The solver owns the registers, which are fp32 or better. It overwrites only buffers that it never exposed.
- `visible` is the latest point in the model's dtype. It is allocated afresh, and the solver never writes it.
  A callback, a pipeline or the owner of a `Stepper` may edit it between steps. An element then keeps its fp32
  value only if that still rounds to the visible one. A model may not write it, which the version counter of
  the tensor detects.
- A model owns its output, which is valid only until its next call. The solver keeps only copies.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.compiler import is_compiling

from fmkernels._torch_compat import is_transform_active
from fmkernels.model.writes import call_outside_inference_mode
from fmkernels.ops import run
from fmkernels.sampling.guidance.program import GuidanceSpec
from fmkernels.sampling.stage import Stage, is_point
from fmkernels.sampling.stage_program import StateSpec, build_residual_program, build_stage_program


class State:
    """The registers of one tensor. `constants` are operands of every stage, such as masks and tolerances."""

    def __init__(self, x: Tensor, spec: StateSpec, *, is_editable: bool = False) -> None:
        self.registers: dict[str, Any] = {"x": x}
        self.visible, self.visible_name = x, "x"
        self.spec, self.is_editable = spec, is_editable
        self.compute_dtype = torch.promote_types(spec.dtype, torch.float32)
        self.constants: dict[str, Any] = {}
        self.squared_norms: list[Tensor] = []
        self._buffers: dict[str, Tensor] = {}  # Private tensors, by the register that may reuse each.
        self._grad_fn: Any = None  # That of `visible` when it was computed.
        self._cached_program: tuple[Any, Any] = (None, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached_program": (None, None)}

    def apply(self, stage: Stage, inputs: dict[str, Any], guidance: GuidanceSpec | None = None) -> str:
        """Runs a stage on the model outputs in `inputs`, and returns the name of its point, if any."""
        is_eager = not is_compiling()
        if is_eager and is_inference_mode_enabled():
            return call_outside_inference_mode(self.apply, stage, inputs, guidance)
        registers, buffers = self.registers, self._buffers
        merge_edits = False
        if self.is_editable and self.visible_name == "x" and self.visible is not registers["x"]:
            merge_edits = self._can_fuse_merge()
            if not merge_edits:
                self.merge_edits()

        key = stage.rows, guidance, self.spec, merge_edits
        if not is_eager:
            fused = build_stage_program(*key)
        else:
            if key != self._cached_program[0]:
                self._cached_program = key, build_stage_program(*key)
            fused = self._cached_program[1]
        operands = {"x": registers["x"], **inputs, **stage.weights, **self.constants}
        for name in fused.read:
            operands[name] = registers[name]
        if merge_edits:
            operands["visible"] = self.visible

        is_recorded = False
        if is_grad_enabled():
            for operand in operands.values():
                is_recorded = is_recorded or (isinstance(operand, Tensor) and operand.requires_grad)
            if is_recorded:
                buffers.clear()  # Autograd may save any of them for backward.
        written, point_name = fused.written, fused.point_name
        if written and buffers:
            out = [*map(buffers.get, written), *[None] * (bool(point_name) + fused.norm_count)]
            results = run(fused.program, operands, out)
        else:
            results = run(fused.program, operands)

        if written:
            for index, name in enumerate(written):
                registers[name] = results[index]
                if name not in buffers and is_eager and not (is_recorded or is_transform_active()):
                    buffers[name] = results[index]
        if point_name:
            self.visible = visible = results[len(written)]
            self.visible_name = point_name
            self._grad_fn = visible.grad_fn if is_recorded and is_eager else None
            if point_name not in written:
                registers[point_name] = visible
        if fused.norm_count:
            self.squared_norms = results[-fused.norm_count :]
        return point_name

    def _can_fuse_merge(self) -> bool:
        """A fused merge sends the gradient of unchanged elements to the register, bypassing any edit."""
        visible = self.visible
        if visible.dtype is self.compute_dtype:
            return False
        if not (is_grad_enabled() and (visible.requires_grad or self.registers["x"].requires_grad)):
            return True
        return self._grad_fn is not None and visible.grad_fn is self._grad_fn

    def merge_edits(self) -> None:
        """Updates the register of the visible point with any edits of `visible`."""
        visible, register = self.visible, self.registers[self.visible_name]
        if visible is not register:
            merged = visible.to(self.compute_dtype)
            if merged is not visible:
                operands = {"x": register.detach(), "visible": visible.detach()}
                merged = merged + run(build_residual_program(visible.dtype), operands)[0]
            self.registers[self.visible_name] = merged

    def replace_visible(self, x: Tensor) -> None:
        """Continues from `x`, which nothing else may write. Within a step, all points move by the edit."""
        registers, name = self.registers, self.visible_name
        is_own_register = registers[name] is self.visible
        if name != "x" and name != "dense":
            offset = x.to(self.compute_dtype) - self.visible
            registers.update({key: value + offset for key, value in registers.items() if is_point(key)})
        if is_own_register or x.dtype is not self.spec.dtype:
            registers[name] = x
        self.visible = x

    def export_point(self) -> Tensor:
        """The visible point in fp32 or better. The solver will not write this tensor."""
        self._buffers.pop(self.visible_name, None)
        return self.registers[self.visible_name]

    def set_point(self, x: Tensor) -> None:
        """Replaces the visible point by `x`, which has the compute dtype and which nothing else may write."""
        self.registers[self.visible_name] = x
        self.visible = call_outside_inference_mode(self.round_point, x)
        self._grad_fn = None if is_compiling() else self.visible.grad_fn

    def round_point(self, x: Tensor) -> Tensor:
        """`x` in the model's dtype."""
        return x.to(self.spec.dtype)

    def swap_registers(self, first: str, second: str) -> None:
        for table in (self.registers, self._buffers):
            moved = {new: table.pop(old) for old, new in ((first, second), (second, first)) if old in table}
            table.update(moved)
