"""Lowers a program to instructions for the accumulator machine in csrc/elementwise/interpreter.h."""

import collections
import functools
from typing import NamedTuple

from fmkernels.formula.graph import Program, program, to_expressions

_COMMUTED_OPCODES = {"add": "add", "mul": "mul", "hypot": "hypot", "sub": "rsub"}


class Instruction(NamedTuple):
    """An `Opcode` of csrc/elementwise/kernel.h, and the ids of its slots X and C.

    The ids are the program's node indices, followed by one for each result, and then by spill slots.
    """

    opcode: str
    x_slot: int
    c_slot: int


class Bytecode(NamedTuple):
    prologue: list[Instruction]  # Executed once per tile, for the values that are constant along a row.
    body: list[Instruction]


@functools.cache
def remove_identity_nodes(source: Program) -> Program:
    """Removes `detach`, and also `propagate_nan`, since this backend rejects invalid times beforehand."""
    identities = ("detach", "propagate_nan")
    return program(*to_expressions(source, lambda _, expr: expr.args[0] if expr.op in identities else expr))


class _Emitter:
    """Emits instructions, and tracks which node is in the accumulator and which are stored in their slots."""

    def __init__(self, source: Program, half_precision_inputs: frozenset[str]) -> None:
        self.nodes = source.nodes
        self.use_counts = collections.Counter(i for node in source.nodes for i in node.arguments)
        self.use_counts.update(result.value for result in source.results)
        self.stored_nodes = {i for i, node in enumerate(source.nodes) if not node.arguments}
        self.half_precision_nodes = {
            i for i in self.stored_nodes if self.nodes[i].name in half_precision_inputs
        }
        self.last_slot = len(source.nodes) + len(source.results)
        self.instructions: list[Instruction] = []
        self.accumulator_node: int | None = None

    def emit(self, opcode: str, x_slot: int, c_slot: int | None = None) -> None:
        self.instructions.append(Instruction(opcode, x_slot, x_slot if c_slot is None else c_slot))

    def store_node(self, node: int) -> int:
        """Ensures that the node's value is in its slot, and returns the slot."""
        if node not in self.stored_nodes:
            self.load_node(node)
        if node not in self.stored_nodes:
            self.emit("store", node)
            self.stored_nodes.add(node)
        return node

    def load_node(self, node: int) -> None:
        """Ensures that the node's value is in the accumulator."""
        if node == self.accumulator_node:
            return
        if node in self.stored_nodes:
            self.emit("load", node)
        else:
            self.emit_operation(self.nodes[node].op, *self.nodes[node].arguments)
            if self.use_counts[node] > 1:
                self.emit("store", node)
                self.stored_nodes.add(node)
        self.accumulator_node = node

    def spill_node(self, node: int) -> int:
        """Stores the node's value in a new fp32 slot, and returns the slot."""
        self.load_node(node)
        self.last_slot += 1
        self.emit("store", self.last_slot)
        return self.last_slot

    def store_factors(self, a: int, b: int) -> tuple[int, int]:
        """The slots (X, C) of a product. C must be fp32."""
        c, x = sorted((self.store_node(a), self.store_node(b)), key=lambda i: i in self.half_precision_nodes)
        return x, self.spill_node(c) if c in self.half_precision_nodes else c

    def prefers_accumulator(self, node: int) -> bool:
        """Whether the node takes fewer instructions as the accumulator than as a slot operand."""
        return node not in self.stored_nodes or node == self.accumulator_node

    def emit_operation(self, op: str, *arguments: int) -> None:
        if len(arguments) == 1:
            self.load_node(arguments[0])
            return self.emit(op, 0)
        a, b = arguments[::-1] if op == "where" else arguments[:2]
        if op == "fma":
            return self.emit_multiply_add(a, b, arguments[2])
        are_both_slots = not (self.prefers_accumulator(a) or self.prefers_accumulator(b))
        if op == "mul" and are_both_slots and not {a, b} <= self.half_precision_nodes:
            return self.emit("product", *self.store_factors(a, b))
        if op in _COMMUTED_OPCODES and self.prefers_accumulator(b) and a in self.stored_nodes:
            op, a, b = _COMMUTED_OPCODES[op], b, a
        self.store_node(b)
        self.load_node(a)
        self.emit(op, b)

    def emit_multiply_add(self, a: int, b: int, addend: int) -> None:
        if self.use_counts[addend] > 1 and not {a, b} <= self.stored_nodes:
            self.store_node(
                addend
            )  # It is stored in any case, and a factor can then stay in the accumulator.
        a, b = sorted((a, b), key=lambda i: (self.prefers_accumulator(i), i not in self.stored_nodes))
        if addend in self.stored_nodes and self.prefers_accumulator(b) and a not in self.half_precision_nodes:
            self.store_node(a)
            self.load_node(b)
            return self.emit("scale_add", addend, a)
        x_slot, c_slot = self.store_factors(a, b)
        self.load_node(addend)
        self.emit("fma", x_slot, c_slot)

    def pop_instructions(self) -> list[Instruction]:
        instructions, self.instructions, self.accumulator_node = self.instructions, [], None
        return instructions


@functools.cache
def lower_program(
    source: Program,
    varying_inputs: frozenset[str],
    half_precision_inputs: frozenset[str],
    outputs_may_alias: bool,
) -> Bytecode:
    """The instructions that compute `source`.

    Args:
        source: a result of `remove_identity_nodes`.
        varying_inputs: the inputs whose values differ within a row of a tile.
        half_precision_inputs: the inputs that are read in place as bf16 or fp16.
        outputs_may_alias: a result may also be an input, so none is stored until all are computed.
    """
    emitter = _Emitter(source, half_precision_inputs)
    is_varying = [bool(names & varying_inputs) for names in source.dependencies]
    body_operands = [i for node, varying in zip(source.nodes, is_varying) if varying for i in node.arguments]
    result_nodes = [result.value for result in source.results]
    for node in body_operands + result_nodes:
        if not is_varying[node]:
            emitter.store_node(node)
    prologue = emitter.pop_instructions()

    if outputs_may_alias and len(result_nodes) > 1:
        spill_slots = [emitter.spill_node(node) for node in result_nodes]
        for result_slot, spill_slot in enumerate(spill_slots, len(source.nodes)):
            emitter.emit("load", spill_slot)
            emitter.emit("store", result_slot)
    else:
        for result_slot, node in enumerate(result_nodes, len(source.nodes)):
            emitter.load_node(node)
            emitter.emit("store", result_slot)
    return Bytecode(prologue, emitter.pop_instructions())
