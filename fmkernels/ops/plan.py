"""An execution plan: a program compiled for one combination of shapes, strides, dtypes and device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fmkernels._torch_compat import get_allocator
from fmkernels.backends.components import ComponentKernel
from fmkernels.backends.cpu import launch as cpu
from fmkernels.backends.layout import KernelSpec, OperandSpec, get_contiguous_strides
from fmkernels.formula import Program
from fmkernels.ops import overlap, validation
from fmkernels.ops.lazy import Field, LazyNoise
from fmkernels.ops.results import Operands, Outputs, allocate_results


class _AliasRange(NamedTuple):
    """The byte offsets of an input from an output, exclusive, between which the two may overlap."""

    position: int
    low: int
    high: int
    allows_exact_alias: bool


def _compute_alias_ranges(output: Tensor, operands: Operands) -> list[_AliasRange]:
    overlap.check_no_self_overlap(output)
    extent = overlap.get_byte_extent(output)
    return [
        _AliasRange(position, -overlap.get_byte_extent(x), extent, overlap.has_same_layout(x, output))
        for position, x in enumerate(operands.values())
        if isinstance(x, Tensor)
    ]


def _describe_operand(value: object, rank: int) -> OperandSpec:
    if isinstance(value, LazyNoise):
        strides = get_contiguous_strides(value.shape) or (1,)
        return OperandSpec("noise", strides=strides)
    if not isinstance(value, Tensor):
        return OperandSpec("number")
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(value.shape, value.stride()))
    return OperandSpec("tensor", value.dtype, strides + (0,) * (rank - value.ndim))


def _build_kernel(spec: KernelSpec, backend: str) -> Callable[[list], int]:
    """Returns a function of the inputs and results, which returns 0, or 1 + the index of an invalid time."""
    if spec.program.has_components:
        return ComponentKernel(spec, functools.partial(_build_kernel, backend=backend))
    if backend == "cpu":
        return cpu.prepare(spec)
    from fmkernels.backends.triton.elementwise import ElementwiseKernel

    return ElementwiseKernel(spec)


class Plan:
    """Allocates the results and launches the kernel. The operands are valid, and the kernel can read them.

    `launch` takes a list of the operands followed by the entries of `out`, and modifies that list.
    """

    def __init__(
        self,
        program: Program,
        operands: Operands,
        shape_reference: Field,
        out: Outputs,
        backend: str,
        skip_if_one: str = "",
    ) -> None:
        shape, device, self.names = shape_reference.shape, shape_reference.device, list(operands)
        is_one_of_several_gpus = device.type == "cuda" and torch.cuda.device_count() > 1
        self.gpu_index, self.input_count = device.index if is_one_of_several_gpus else None, len(operands)
        results = allocate_results(program, operands, shape, "meta")
        # For each `out=` tensor: its position among a launch's values, and the inputs to check it against.
        self.user_outputs: list[tuple[int, list[_AliasRange]]] = []
        for index, output in enumerate(out):
            if output is not None:
                results[index] = output
                if not skip_if_one:  # Those outputs are an earlier launch's results, and alias nothing.
                    self.user_outputs.append((len(operands) + index, _compute_alias_ranges(output, operands)))
        self.allocators = [
            functools.partial(get_allocator(device), tuple(x.shape), x.stride(), x.dtype) for x in results
        ]
        self.has_outputs = bool(out)
        self.allocated_outputs = [
            (len(operands) + i, self.allocators[i]) for i, x in enumerate(out) if x is None
        ]

        rank = max(len(shape), 1)
        input_specs = [
            _describe_operand(x if name in program.roles else None, rank) for name, x in operands.items()
        ]
        result_specs = [
            _describe_operand(x, rank) if result.kind == "store" else OperandSpec("tensor")
            for result, x in zip(program.results, results)
        ]
        is_user_output = [x is not None for x in out] or [False] * len(results)
        spec = KernelSpec(
            program,
            tuple(shape) or (1,),
            device,
            self.names,
            input_specs,
            result_specs,
            is_user_output,
            skip_if_one,
        )
        self.kernel = _build_kernel(spec, backend)
        is_simple = len(results) == 1 and not out and self.gpu_index is None
        self.launch = self._launch_for_one_result if is_simple else self._launch

    def _prepare_outputs(self, values: list) -> None:
        for position, alias_ranges in self.user_outputs:
            output = values[position]
            address = output.data_ptr()
            for input_position, low, high, allows_exact_alias in alias_ranges:
                offset = values[input_position].data_ptr() - address
                if low < offset < high and (offset or not allows_exact_alias):
                    overlap.check_no_partial_overlap(output, dict(zip(self.names, values)))
            increment_version(output)
        for position, allocate in self.allocated_outputs:
            values[position] = allocate()

    def _launch_for_one_result(self, values: list) -> list[Tensor]:
        """The commonest case of `_launch`, in three quarters of its time."""
        result = self.allocators[0]()
        values.append(result)
        if invalid := self.kernel(values):
            validation.check_time_range(self.names[invalid - 1], values[invalid - 1])
        return [result]

    def _launch(self, values: list) -> list[Tensor]:
        if self.gpu_index is not None and self.gpu_index != torch.cuda.current_device():
            with torch.cuda.device(self.gpu_index):
                return self.launch(values)
        if self.has_outputs:
            self._prepare_outputs(values)
        else:
            for allocate in self.allocators:
                values.append(allocate())
        if invalid := self.kernel(values):
            validation.check_time_range(self.names[invalid - 1], values[invalid - 1])
        return values[self.input_count :]
