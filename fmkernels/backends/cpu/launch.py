"""Translates a `KernelSpec` to the `KernelConfig` of csrc/elementwise/kernel.h, and builds its launcher."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fmkernels.backends.cpu import library
from fmkernels.backends.cpu.access import TileAccess
from fmkernels.backends.cpu.lowering import lower_program, remove_identity_nodes
from fmkernels.backends.cpu.tiling import LONG_ROW_LENGTH, choose_unbuffered_tile_size, make_tiling
from fmkernels.backends.layout import KernelSpec, OperandSpec, Strides, make_iteration_space, merge_axes

_SLOT_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16", torch.bool: "boolean"}

_MIN_ELEMENTS_TO_RELEASE_GIL = 1 << 14

_MAX_TERM_COUNT = 4  # The limit of csrc/elementwise/linear_combination.h.
_MAX_SHARED_TILE_ROW_LENGTH = 4096  # Two such rows fill a tile.

_COMPONENT_TILE_SIZE = 2048
"""Each component is staged through its own buffer, so a tile is smaller, to keep them all in the cache."""


class _KernelBuilder:
    """Builds the native objects for one spec. An argument index counts the inputs and then the results."""

    def __init__(
        self, spec: KernelSpec, long_row_length: int = LONG_ROW_LENGTH, max_tile_size: int = 0
    ) -> None:
        self.spec, self.native = spec, library.load()
        self.program = remove_identity_nodes(spec.program)
        space = make_iteration_space(spec, set(self.program.loaded_inputs))
        max_tile_size = max_tile_size or (
            _COMPONENT_TILE_SIZE if spec.has_components else self.native.MAX_TILE_SIZE
        )
        self.tiling = make_tiling(spec, space, max_tile_size, min(long_row_length, max_tile_size))
        self.access = TileAccess(spec, self.tiling, self.native.LINE_SIZE)
        self.input_modes = {
            name: mode
            for name, mode in zip(spec.names, self.access.modes)
            if name in self.program.loaded_inputs
        }
        self.varying_inputs = frozenset(
            name for name, mode in self.input_modes.items() if mode not in ("uniform", "per_row")
        )
        half_precision_inputs = frozenset(
            name
            for name, operand in zip(spec.names, spec.inputs)
            if self.input_modes.get(name) == "direct" and operand.dtype != torch.float32
        )
        self.bytecode = lower_program(
            self.program, self.varying_inputs, half_precision_inputs, any(spec.is_user_output)
        )

    def is_dense_fp32(self, slot_id: int) -> bool:
        """Whether the slot is an fp32 argument whose tile is accessed in place, without an offset table."""
        index = self.get_argument_index(slot_id)
        operand = self.access.operands[index]
        is_fp32 = index >= 0 and operand.kind == "tensor" and operand.dtype == torch.float32
        return is_fp32 and self.access.modes[index] == "direct" and self.access.is_dense(index)

    def is_constant_along_rows(self, slot_id: int) -> bool:
        dependencies = self.program.dependencies
        return slot_id < len(dependencies) and not dependencies[slot_id] & self.varying_inputs

    def is_linear_combination(self) -> bool:
        """Whether the loop of csrc/elementwise/linear_combination.h can execute the body."""
        first, *others = body = self.bytecode.body
        opcodes = [instruction.opcode for instruction in others]
        coefficient_ids = [x.c_slot for x in body if x.opcode in ("product", "fma")]
        return (
            first.opcode in ("load", "product")
            and opcodes == ["fma"] * (len(others) - 1) + ["store"]
            and len(others) <= _MAX_TERM_COUNT
            and self.program.results[0].kind == "store"
            and not self.access.has_overlapping_lines
            and all(self.is_dense_fp32(instruction.x_slot) for instruction in body)
            and all(map(self.is_constant_along_rows, coefficient_ids))
        )

    def get_slot_type(self, operand: OperandSpec) -> Any:
        name = _SLOT_TYPES[operand.dtype] if operand.kind == "tensor" else operand.kind
        return getattr(self.native.SlotType, name)

    def get_group_size(self, argument_index: int) -> int:
        """Returns the `group_size` of kernel.h. Components are staged together if the tile is one array."""
        operand, names = self.access.operands[argument_index], self.spec.names
        if operand.group_size == 1 or not self.access.is_dense(argument_index, operand.group_size):
            return 1
        first = argument_index - operand.offset
        if any(name not in self.input_modes for name in names[first : first + operand.group_size]):
            return 1
        return 0 if operand.offset else operand.group_size

    def get_argument_index(self, slot_id: int) -> int:
        """Returns -1 for the slot of a constant or a temporary."""
        nodes = self.program.nodes
        if slot_id < len(nodes):
            return self.spec.names.index(nodes[slot_id].name) if nodes[slot_id].op == "input" else -1
        result_index = slot_id - len(nodes)
        return len(self.spec.inputs) + result_index if result_index < len(self.program.results) else -1

    def make_argument_slot(self, argument_index: int, mode: str) -> Any:
        return self.native.Slot(
            self.get_slot_type(self.access.operands[argument_index]),
            getattr(self.native.AccessMode, mode),
            is_output=argument_index >= len(self.spec.inputs),
            argument_index=argument_index,
            strides=self.tiling.space.strides[argument_index],
            table_index=self.access.get_table_index(argument_index, mode),
            group_size=self.get_group_size(argument_index) if mode == "staged" else 1,
        )

    def make_slot(self, slot_id: int) -> Any:
        """The slot with an id of `lowering.Instruction`."""
        native, result_index = self.native, slot_id - len(self.program.nodes)
        argument_index = self.get_argument_index(slot_id)
        if result_index >= len(self.program.results):
            return native.Slot(native.SlotType.temporary, native.AccessMode.scratch)
        if result_index >= 0:
            is_stored = self.program.results[result_index].kind == "store"
            return self.make_argument_slot(
                argument_index, self.access.modes[argument_index] if is_stored else "reduced"
            )
        node, dependencies = self.program.nodes[slot_id], self.program.dependencies[slot_id]
        if node.op == "input":
            return self.make_argument_slot(argument_index, self.input_modes[node.name])
        if node.op == "constant":
            return native.Slot(native.SlotType.constant, native.AccessMode.uniform, constant=node.value)
        if dependencies & self.varying_inputs:
            return native.Slot(native.SlotType.temporary, native.AccessMode.scratch)
        if any(self.input_modes[name] == "per_row" for name in dependencies):
            table_index = self.access.per_row_table_index
            return native.Slot(native.SlotType.temporary, native.AccessMode.per_row, table_index=table_index)
        return native.Slot(native.SlotType.temporary, native.AccessMode.uniform)

    def make_reduction(self, result_index: int, slot_index: int) -> Any:
        spec, tiling, result = self.spec, self.tiling, self.program.results[result_index]
        output_count, segment_length = 1, 0
        if result.kind == "sample_sum" and tiling.space.batch_axis is not None:
            output_count = spec.shape[0]
            if tiling.block_shape[tiling.space.batch_axis] > 1 and not tiling.is_batch_innermost:
                segment_length = math.prod(spec.shape[1:])
        divisor_index = spec.names.index(result.divisor) if result.divisor else -1
        divisor = spec.inputs[divisor_index] if result.divisor else OperandSpec("number")
        return self.native.Reduction(
            slot_index=slot_index,
            output_count=output_count,
            segment_length=segment_length,
            divisor_index=divisor_index,
            divisor_type=self.get_slot_type(divisor),
            divisor_stride=divisor.strides[0] if divisor.strides else 0,
        )

    def make_range_check(self, argument_index: int) -> Any:
        """Iterates over the tensor's own elements in memory order, without its broadcast axes."""
        operand = self.spec.inputs[argument_index]
        axes: list[tuple[int, Strides]] = [
            (size, (stride,)) for size, stride in zip(self.spec.shape, operand.strides) if stride
        ]
        axes.sort(key=lambda axis: -axis[1][0])
        sizes, strides = zip(*merge_axes(axes) or [(1, (1,))])
        return self.native.RangeCheck(
            argument_index, self.get_slot_type(operand), sizes, [x for (x,) in strides]
        )

    def make_config(self) -> Any:
        spec, native, bytecode = self.spec, self.native, self.bytecode
        slot_ids = sorted({i for x in bytecode.prologue + bytecode.body for i in (x.x_slot, x.c_slot)})
        slot_ids.sort(key=self.get_argument_index)  # The slots of a group must be consecutive.
        slot_indices = {slot_id: index for index, slot_id in enumerate(slot_ids)}
        slots = [self.make_slot(slot_id) for slot_id in slot_ids]  # This also fills `access.table_indices`.
        prologue, body = (
            [
                native.Instruction(getattr(native.Opcode, opcode), slot_indices[x_slot], slot_indices[c_slot])
                for opcode, x_slot, c_slot in instructions
            ]
            for instructions in bytecode
        )
        return native.KernelConfig(
            sizes=self.tiling.space.sizes,
            block_shape=self.tiling.block_shape,
            tile_shape=self.tiling.tile_shape,
            is_batch_innermost=self.tiling.is_batch_innermost,
            has_overlapping_lines=self.access.has_overlapping_lines,
            outputs_may_alias=any(spec.is_user_output),
            is_linear_combination=self.is_linear_combination(),
            offset_tables=list(self.access.table_indices),
            slots=slots,
            prologue=prologue,
            body=body,
            reductions=[
                self.make_reduction(index, slot_indices[len(self.program.nodes) + index])
                for index, result in enumerate(self.program.results)
                if result.kind != "store"
            ],
            range_checks=[self.make_range_check(index) for index in spec.find_time_tensors()],
        )

    def make_parameters(self) -> list[Any]:
        spec = self.spec
        parameters = [
            self.native.Parameter(index, operand.kind == "number", operand.offset * operand.dtype.itemsize, 0)
            for index, (name, operand) in enumerate(zip(spec.names, spec.inputs))
            if name in spec.program.roles
        ]
        for index, (result, is_user_output) in enumerate(
            zip(spec.results, spec.is_user_output), len(spec.inputs)
        ):
            is_allocation = bool(result.strides) and not is_user_output and not result.offset
            count, item_size = math.prod(spec.shape) * result.group_size, result.dtype.itemsize
            parameters.append(
                self.native.Parameter(
                    index, False, result.offset * item_size, is_allocation * count * item_size
                )
            )
        return parameters


def _enlarge_tiles(builder: _KernelBuilder) -> _KernelBuilder:
    """Returns a builder with fewer tiles for a linear combination, whose loop takes any tile shape."""
    if not builder.is_linear_combination():
        return builder
    space = builder.tiling.space
    if space.sizes[-1] <= _MAX_SHARED_TILE_ROW_LENGTH:
        enlarged = _KernelBuilder(builder.spec, long_row_length=_MAX_SHARED_TILE_ROW_LENGTH + 1)
    else:
        enlarged = _KernelBuilder(builder.spec, max_tile_size=choose_unbuffered_tile_size(space))
    return enlarged if enlarged.is_linear_combination() else builder


def prepare(spec: KernelSpec) -> Callable[[list], int]:
    """Builds the kernel for `spec`.

    Returns:
        A function of the list of inputs followed by results. It returns 0, or 1 + the index of a time tensor
        with a value outside [0, 1], in which case it has written nothing.
    """
    builder = _enlarge_tiles(_KernelBuilder(spec))
    return builder.native.make_launcher(
        builder.make_config(),
        isa=library.instruction_set,
        argument_count=len(spec.inputs) + len(spec.results),
        parameters=builder.make_parameters(),
        release_gil=math.prod(spec.shape) >= _MIN_ELEMENTS_TO_RELEASE_GIL,
    )
