"""Generates the Triton source of a program: loads, then arithmetic in registers, then stores."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from fmkernels.backends.layout import KernelSpec, make_iteration_space
from fmkernels.backends.triton.indexing import (
    Address,
    choose_component_indexing,
    choose_indexing,
    needs_int64_indices,
)
from fmkernels.backends.triton.source import KernelSource

OP_TEMPLATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "fma": "{0} * {1} + {2}",
    "div": "tl.where({1} != 0, tl.div_rn({0}, tl.where({1} != 0, {1}, 1.0)), 0.0)",
    "sqrt": "tl.sqrt_rn({0})",
    "hypot": "hypot({0}, {1})",
    "abs": "tl.abs({0})",
    "min": "tl.where({1} < {0}, {1}, {0})",
    "less": "tl.where({0} < {1}, 1.0, 0.0)",
    "where": "tl.where({0} != 0, {1}, 0.0)",
    "propagate_nan": "{0} + 0.0 * {1}",
    "detach": "{0}",
    "round": "round_to_integer({0})",
    "remainder": "remainder({0}, {1})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "atan2": "atan2({0}, {1})",
    "log1p": "log1p({0})",
    "expm1": "expm1({0})",
}

MAX_LOOPING_PROGRAMS = 2048
"""The grid of a kernel that usually exits at once. Scheduling a program for each block would take longer."""


class _Access(NamedTuple):
    template: str  # A load or store statement, with a field for the pointer and one for the mask argument.
    pointer: str
    address: Address


def _format_conversion(x: str, expression: str, is_time: bool) -> list[str]:
    """The statements that convert the input `x` to fp32, and an invalid time to NaN."""
    check = [f'{x} = tl.where(({x} >= 0) & ({x} <= 1), {x}, float("nan"))'] if is_time else []
    return [f"{x} = {expression}", *check]


class KernelGenerator:
    """Generates the kernel for `spec`, and records how a launch must fill its parameters.

    `tensor_positions` and `scalar_positions` index the list of the spec's inputs followed by its results.
    `partial_counts` gives, by such a position, the number of partial sums that each total is split into.
    """

    def __init__(self, spec: KernelSpec, fast_math: bool) -> None:
        self.spec, self.program, self.fast_math = spec, spec.program, fast_math
        divisors = [result.divisor for result in self.program.results if result.divisor]
        self.input_names = list(dict.fromkeys([*self.program.loaded_inputs, *divisors]))
        self.space = make_iteration_space(spec, set(self.input_names))
        fields = [x for name, x in zip(spec.names, spec.inputs) if self.program.roles.get(name) == "field"]
        vector_width = 16 // min(operand.dtype.itemsize for operand in fields + spec.results)
        has_noise = any(operand.kind == "noise" for operand in fields)
        self.indexing = (
            choose_component_indexing(self.space)
            if spec.has_components
            else choose_indexing(self.space, vector_width, has_noise)
        )
        has_large_offset = any(operand.offset >= 2**31 for operand in fields + spec.results)
        self.source = KernelSource(
            f"{self.program.name}_kernel", has_large_offset or needs_int64_indices(self.space)
        )
        self.program_count = self.indexing.block_count
        self.tensor_positions: list[int] = []
        self.scalar_positions: list[int] = []
        self.partial_counts: dict[int, int] = {}
        with self._open_block_scope() as block_index:
            self.indexing.emit_block(self.source, block_index)
            inputs = self._emit_inputs()
            self._emit_results(self._emit_nodes(inputs), inputs)

    def _add_pointer(self, position: int, name: str, is_contiguous: bool = False) -> str:
        """Returns an expression for the address of the operand's first element."""
        self.tensor_positions.append(position)
        pointer = self.source.add_pointer(name, is_contiguous=is_contiguous)
        offset = (self.spec.inputs + self.spec.results)[position].offset
        return f"{pointer} + {self.source.add_integer(f'{name}_start', offset)}" if offset else pointer

    def _add_scalar(self, position: int, name: str) -> str:
        self.scalar_positions.append(position)
        return self.source.add_scalar(name)

    def _add_seed(self, position: int, name: str) -> str:
        return self.source.add_variable(name, f"tl.load({self._add_pointer(position, name)})")

    @contextlib.contextmanager
    def _open_block_scope(self) -> Iterator[str]:
        source = self.source
        block_index = source.add_variable(
            "block_index", "tl.program_id(0)" + ".to(tl.int64)" * (source.index_bits == 64)
        )
        if not (name := self.spec.skip_if_one):
            yield block_index
            return
        self.program_count = min(self.program_count, MAX_LOOPING_PROGRAMS)
        pointer = self._add_pointer(self.spec.names.index(name), "skip_if_one")
        block_count = source.add_integer("block_count", self.indexing.block_count)
        with (
            source.open_block(f"if tl.load({pointer}) != 1.0"),
            source.open_block(f"while {block_index} < {block_count}"),
        ):
            yield block_index
            source.emit(f"{block_index} += tl.num_programs(0)")

    def _emit_accesses(self, accesses: list[_Access]) -> None:
        def emit(accesses: list[_Access], is_masked: bool) -> None:
            for template, pointer, (offset, mask, _) in accesses:
                operand = offset if offset.isidentifier() else f"({offset})"
                mask_argument = f", mask={mask}" if is_masked and offset and mask else ""
                self.source.emit(
                    template.format(f"{pointer} + {operand}" if offset else pointer, mask_argument)
                )

        condition = self.indexing.full_block_condition
        branched = [
            access for access in accesses if condition and access.address.offset and access.address.mask
        ]
        emit([access for access in accesses if access not in branched], True)
        if branched:
            with self.source.open_block(f"if {condition}"):
                emit(branched, False)
            with self.source.open_block("else"):
                emit(branched, True)

    def _emit_inputs(self) -> dict[str, str]:
        """Returns each input's fp32 variable. All loads are issued before any arithmetic waits for one."""
        variables, loads, noises, conversions = {}, [], [], []
        for name in self.input_names:
            position = self.spec.names.index(name)
            kind, strides = self.spec.inputs[position].kind, self.space.strides[position]
            is_time = self.program.roles[name] == "time"
            if kind == "number":
                variables[name] = x = self._add_scalar(position, name)
                conversions += _format_conversion(x, f"tl.full((), {x}, tl.float32)", is_time)
                continue
            variables[name] = x = self.source.reserve_name(name)
            if kind == "noise":
                seed = self._add_seed(position, f"{x}_seed")
                noises.append(f"{x} = {self.indexing.format_noise(x, seed, strides, self.fast_math)}")
                continue
            if rows := self.indexing.find_row_pair(x, strides):
                parts = [self.source.reserve_name(f"{x}_{suffix}") for suffix in ("first", "last")]
                addresses = [Address(offset, "") for offset in rows.offsets]
            else:
                parts, addresses = [x], [self.indexing.get_address(x, strides)]
            pointer = self._add_pointer(position, x, addresses[0].is_contiguous)
            for part, address in zip(parts, addresses):
                loads.append(_Access(f"{part} = tl.load({{}}{{}})", pointer, address))
                conversions += _format_conversion(part, f"{part}.to(tl.float32)", is_time)
            if rows:
                conversions.append(f"{x} = tl.where({rows.in_first_row}, {', '.join(parts)})")
        self._emit_accesses(loads)
        for statement in noises + conversions:
            self.source.emit(statement)
        return variables

    def _emit_nodes(self, inputs: dict[str, str]) -> list[str]:
        """Returns each node's variable."""
        variables: list[str] = []
        for index, node in enumerate(self.program.nodes):
            if node.op == "input":
                variables.append(inputs[node.name])
                continue
            if node.op == "constant":
                literal = repr(node.value) if math.isfinite(node.value) else f'float("{node.value}")'
                expression = f"tl.full((), {literal}, tl.float32)"
            else:
                expression = OP_TEMPLATES[node.op].format(*(variables[i] for i in node.arguments))
            variables.append(self.source.add_variable(f"v{index}", expression))
        return variables

    def _emit_results(self, nodes: list[str], inputs: dict[str, str]) -> None:
        stores: list[_Access] = []
        sums: list[_Access] = []
        for index, result in enumerate(self.program.results):
            name, position, value = f"result_{index}", len(self.spec.inputs) + index, nodes[result.value]
            if result.kind == "store":
                address = self.indexing.get_store_address(name, self.space.strides[position])
            else:
                value, address, self.partial_counts[position] = self.indexing.format_sum(
                    value, result.kind == "sample_sum"
                )
                value = self.source.add_variable(name, value)
                if result.divisor and self.partial_counts[position] == 1:  # Otherwise the reduction divides.
                    value = OP_TEMPLATES["div"].format(value, inputs[result.divisor])
            pointer = self._add_pointer(position, name, address.is_contiguous)
            access = _Access(
                f"tl.store({{}}, {value}{{}})", pointer, address
            )  # It rounds to the pointer's dtype.
            (stores if result.kind == "store" else sums).append(access)
        if any(self.spec.is_user_output) and len(self.program.results) > 1:
            self.source.emit(
                "tl.debug_barrier()  # A result may overwrite an input that another thread reads."
            )
        self._emit_accesses(stores)
        self._emit_accesses(sums)
