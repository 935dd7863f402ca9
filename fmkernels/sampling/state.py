"""The tensors of a solve, and the rules for who may write them.

- The solver owns the registers, which are fp32 or better. It overwrites only buffers that it never exposed.
- `model_input` is the latest point in the model's dtype. It is allocated afresh, and the solver never writes
  it. A callback, a pipeline or the owner of a `Stepper` may edit it between steps. An element then keeps its
  fp32 value only if that still rounds to the element of `model_input`. A model may not write it, which the
  version counter of the tensor detects.
- A model owns its output, which is valid only until its next call. The solver keeps only copies.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd.graph import Node
from torch.compiler import is_compiling

from fmkernels.model.writes import call_outside_inference_mode, is_traced
from fmkernels.ops import run
from fmkernels.ops.results import Operands
from fmkernels.sampling.guidance.program import GuidanceSpec
from fmkernels.sampling.stage import Rows, Stage, is_point
from fmkernels.sampling.stage_program import (
    StageProgram,
    StateSpec,
    build_residual_program,
    build_stage_program,
)


class TensorState:
    """The registers of one tensor. `constants` are operands of every stage, such as masks and tolerances."""

    def __init__(self, x: Tensor, spec: StateSpec, *, is_editable: bool = False) -> None:
        self.registers: dict[str, Tensor] = {"x": x}
        self.model_input, self.input_name = x, "x"
        self.spec, self.is_editable = spec, is_editable
        self.compute_dtype = torch.promote_types(spec.dtype, torch.float32)
        self.constants: dict[str, Any] = {}
        self.squared_norms: Sequence[Tensor] = []
        self._buffers: dict[str, Tensor] = {}  # Private tensors, by the register that may reuse each.
        self._grad_fn: Node | None = None  # The autograd node of `model_input` when it was computed.
        self._programs: dict[tuple[Rows, GuidanceSpec | None], StageProgram] | None = None

    def bind_modes(self) -> None:
        """Declares that the grad mode, the transforms and the backend are constant until the last stage.

        `apply` can then skip their tests. On a GPU, the host time of a stage is its whole cost.
        """
        self._programs = None if is_grad_enabled() or is_traced() else {}

    def apply(self, stage: Stage, inputs: Operands, guidance: GuidanceSpec | None = None) -> str:
        """Runs a stage on the model outputs in `inputs`, and returns the name of its point, if any."""
        if self._programs is None or self.is_editable:
            return call_outside_inference_mode(self._apply_in_any_mode, stage, inputs, guidance)
        key = stage.rows, guidance
        if (fused := self._programs.get(key)) is None:
            fused = self._programs[key] = build_stage_program(stage.rows, guidance, self.spec, False)
        operands = {"x": self.registers["x"], **inputs, **stage.weights, **self.constants}
        for name in fused.read:
            operands[name] = self.registers[name]
        out = self._get_outputs(fused) if fused.written else ()
        if is_inference_mode_enabled():
            return self._store_results(
                fused, call_outside_inference_mode(run, fused.program, operands, out), True
            )
        return self._store_results(fused, run(fused.program, operands, out), True)

    def _apply_in_any_mode(self, stage: Stage, inputs: Operands, guidance: GuidanceSpec | None) -> str:
        merge_edits = False
        if self.is_editable and self.input_name == "x" and self.model_input is not self.registers["x"]:
            merge_edits = self._can_fuse_merge()
            if not merge_edits:
                self.merge_edits()
        fused = build_stage_program(stage.rows, guidance, self.spec, merge_edits)
        operands = {"x": self.registers["x"], **inputs, **stage.weights, **self.constants}
        for name in fused.read:
            operands[name] = self.registers[name]
        if merge_edits:
            operands["model_input"] = self.model_input

        is_recorded = False
        if is_grad_enabled():
            for operand in operands.values():
                is_recorded = is_recorded or (isinstance(operand, Tensor) and operand.requires_grad)
            if is_recorded:
                self._buffers.clear()  # Autograd may save any of them for backward.
        out = self._get_outputs(fused) if fused.written and self._buffers else ()
        can_reuse = bool(fused.written) and not (is_recorded or is_traced())
        point_name = self._store_results(fused, run(fused.program, operands, out), can_reuse)
        if point_name:
            self._grad_fn = self.model_input.grad_fn if is_recorded and not is_compiling() else None
        return point_name

    def _get_outputs(self, fused: StageProgram) -> list[Tensor | None]:
        """Returns the `out` argument of a stage: each register's buffer, and None for the other results."""
        return [self._buffers.get(name) for name in fused.result_names]

    def _store_results(self, fused: StageProgram, results: Sequence[Tensor], can_reuse: bool) -> str:
        written, point_name, norm_count = fused.written, fused.point_name, fused.norm_count
        if written:
            for name, result in zip(written, results):
                self.registers[name] = result
                if can_reuse:
                    self._buffers[name] = result
        if point_name:
            self.model_input, self.input_name = results[len(written)], point_name
            if point_name not in written:
                self.registers[point_name] = self.model_input
        if norm_count:
            self.squared_norms = results[-norm_count:]
        return point_name

    def _can_fuse_merge(self) -> bool:
        """A fused merge sends the gradient of unchanged elements to the register, bypassing any edit."""
        model_input = self.model_input
        if model_input.dtype is self.compute_dtype:
            return False
        if not (is_grad_enabled() and (model_input.requires_grad or self.registers["x"].requires_grad)):
            return True
        return self._grad_fn is not None and model_input.grad_fn is self._grad_fn

    def merge_edits(self) -> None:
        """Updates the register of the latest point with any edits of `model_input`."""
        model_input, register = self.model_input, self.registers[self.input_name]
        if model_input is not register:
            merged = model_input.to(self.compute_dtype)
            if merged is not model_input:
                operands = {"x": register.detach(), "model_input": model_input.detach()}
                merged = merged + run(build_residual_program(model_input.dtype), operands)[0]
            self.registers[self.input_name] = merged

    def replace_model_input(self, x: Tensor) -> None:
        """Continues from `x`, which nothing else may write. Within a step, all points move by the edit."""
        registers, name = self.registers, self.input_name
        is_own_register = registers[name] is self.model_input
        if name != "x" and name != "dense":
            offset = x.to(self.compute_dtype) - self.model_input
            registers.update({key: value + offset for key, value in registers.items() if is_point(key)})
        if is_own_register or x.dtype is not self.spec.dtype:
            registers[name] = x
        self.model_input = x

    def export_register(self, name: str) -> Tensor:
        """Returns the register `name`, in fp32 or better. The solver will not write this tensor."""
        self._buffers.pop(name, None)
        return self.registers[name]

    def export_point(self) -> Tensor:
        return self.export_register(self.input_name)

    def set_point(self, x: Tensor) -> None:
        """Replaces the latest point by `x`, which has the compute dtype and which nothing else may write."""
        self.registers[self.input_name] = x
        self.model_input = call_outside_inference_mode(self.round_point, x)
        self._grad_fn = None if is_compiling() else self.model_input.grad_fn

    def round_point(self, x: Tensor) -> Tensor:
        """Returns `x` in the model's dtype."""
        return x.to(self.spec.dtype)

    def swap_registers(self, first: str, second: str) -> None:
        for table in (self.registers, self._buffers):
            moved = {new: table.pop(old) for old, new in ((first, second), (second, first)) if old in table}
            table.update(moved)
