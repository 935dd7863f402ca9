"""A program: an immutable graph of the results that one pass over the fields computes."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, NamedTuple

import torch

from fmkernels.formula.expression import Expr

type Role = Literal["field", "coefficient", "mask", "time"]
type ResultKind = Literal["store", "sum", "sample_sum"]

INPUT_DTYPE = "input"
"""As a result's dtype: that of the input whose layout it takes."""

COMPUTE_DTYPE = "compute"
"""As a result's dtype: fp32, or float64 if a field is."""


class Node(NamedTuple):
    """An operation on earlier nodes, the input `name`, or the constant `value`."""

    op: str
    arguments: tuple[int, ...] = ()
    name: str = ""
    value: float = 0.0


class Result[Value](NamedTuple):
    """A tensor that a program returns. `value` is an `Expr` while it is built, and then a node's index."""

    kind: ResultKind
    value: Value
    dtype: str = COMPUTE_DTYPE  # Or INPUT_DTYPE, or the name of a torch dtype.
    like: str = ""  # The field whose layout a stored result takes.
    divisor: str = ""  # The coefficient that a sum is divided by.
    component_shape: tuple[int, ...] = ()  # The axes that a stored `stack` adds to the fields' shape.


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Programs are interned, so they are compared and hashed by identity.

    >>> from fmkernels.formula import coefficient, field, program, store
    >>> program(store(field("x") + coefficient("dt") * field("v"), like=field("x")), name="step")
    step(dt: coefficient, v: field, x: field):
        %3 = fma(dt, v, x)
        return store(%3, dtype=compute, like=x)
    """

    name: str  # The prefix of its GPU kernel's name.
    roles: Mapping[str, Role]  # By input name, including inputs that are validated but never read.
    nodes: tuple[Node, ...]  # In topological order.
    results: tuple[Result[int], ...]
    component_shapes: Mapping[str, tuple[int, ...]]  # By name, for the vector fields.

    @functools.cached_property
    def has_components(self) -> bool:
        return bool(self.component_shapes) or any(result.component_shape for result in self.results)

    @functools.cached_property
    def loaded_inputs(self) -> tuple[str, ...]:
        """The names of the inputs that some node reads."""
        return tuple(node.name for node in self.nodes if node.op == "input")

    @functools.cached_property
    def dependencies(self) -> tuple[frozenset[str], ...]:
        """For each node, the names of the inputs that it depends on."""
        dependencies: list[frozenset[str]] = []
        for node in self.nodes:
            names = frozenset([node.name] if node.op == "input" else [])
            dependencies.append(names.union(*(dependencies[index] for index in node.arguments)))
        return tuple(dependencies)

    @functools.cached_property
    def last_uses(self) -> dict[int, int]:
        """For each node, the index of the last node that reads it, or -1 if a result does."""
        last_uses = {i: index for index, node in enumerate(self.nodes) for i in node.arguments}
        return last_uses | {result.value: -1 for result in self.results}

    def __repr__(self) -> str:
        labels = [
            node.name or (f"%{index}" if node.arguments else repr(node.value))
            for index, node in enumerate(self.nodes)
        ]
        lines = [f"{self.name}({', '.join(f'{name}: {role}' for name, role in self.roles.items())}):"]
        for label, node in zip(labels, self.nodes):
            if node.arguments:
                lines.append(f"{label} = {node.op}({', '.join(labels[index] for index in node.arguments)})")
        results = []
        for result in self.results:
            options = [
                f"{key}={text}" for key in ("dtype", "like", "divisor") if (text := getattr(result, key))
            ]
            results.append(f"{result.kind}({', '.join([labels[result.value], *options])})")
        return "\n    ".join([*lines, f"return {', '.join(results)}"])


_programs_by_content: dict[tuple, Program] = {}
programs_by_id: dict[int, Program] = {}


def intern_program(
    name: str,
    roles: Mapping[str, Role],
    nodes: tuple[Node, ...],
    results: tuple[Result[int], ...],
    shapes: Mapping[str, tuple[int, ...]],
) -> Program:
    """Returns the one `Program` with these contents."""
    candidate = Program(name, MappingProxyType(dict(roles)), nodes, results, MappingProxyType(dict(shapes)))
    content = name, tuple(roles.items()), nodes, results, tuple(shapes.items())
    interned = _programs_by_content.setdefault(content, candidate)
    programs_by_id[id(interned)] = interned
    return interned


def store(
    value: Expr, like: Expr, dtype: torch.dtype | str | None = None, component_shape: tuple[int, ...] = ()
) -> Result[Expr]:
    """Stores a tensor of the fields' shape, laid out as the field `like` and rounded once to `dtype`.

    If `value` is a `stack`, the tensor has the further axes `component_shape`.
    """
    dtype_name = str(dtype or COMPUTE_DTYPE).removeprefix("torch.")
    return Result("store", value, dtype_name, like.args[0], component_shape=component_shape)


def reduce_sum(value: Expr, *, per_sample: bool = False, divisor: Expr | None = None) -> Result[Expr]:
    """Sums all elements, or each sample, and divides by a coefficient that is a number, [] or [B]."""
    return Result("sample_sum" if per_sample else "sum", value, divisor=divisor.args[0] if divisor else "")


def program(*results: Result[Expr], name: str = "elementwise", checked: Iterable[Expr] = ()) -> Program:
    """Builds the program of `results`. Inputs in `checked` are validated even if no result reads them."""
    if not name.isidentifier():
        raise ValueError(f"name must be a Python identifier, since it names a kernel; got {name!r}")
    inputs = {expr.args[0]: expr for expr in checked}
    indices: dict[Node, int] = {}

    @functools.cache
    def add_node(expr: Expr) -> int:
        if expr.op == "input":
            inputs[expr.args[0]] = expr
            node = Node("input", name=expr.args[0])
        elif expr.op == "constant":
            node = Node("constant", value=expr.args[0])
        else:
            node = Node(expr.op, tuple(map(add_node, expr.args)))
        return indices.setdefault(node, len(indices))

    indexed = tuple(Result(x.kind, add_node(x.value), *x[2:]) for x in results)
    roles: dict[str, Role] = {name: expr.args[1] for name, expr in inputs.items()}
    roles |= {result.like: "field" for result in results if result.like}
    roles |= {result.divisor: "coefficient" for result in results if result.divisor}
    shapes = {name: expr.args[2] for name, expr in inputs.items() if expr.args[2]}
    return intern_program(name, roles, tuple(indices), indexed, shapes)


def get_input(source: Program, name: str) -> Expr:
    return Expr("input", name, source.roles[name], source.component_shapes.get(name, ()))


type Rewrite = Callable[[int, Expr], Expr]
"""From a node's index and its expression, whose arguments are already rewritten, to a replacement."""


def rewrite_nodes(source: Program, rewrite: Rewrite) -> list[Expr]:
    """Returns an expression for each node of `source`."""
    exprs: list[Expr] = []
    for index, node in enumerate(source.nodes):
        if node.op == "input":
            expr = get_input(source, node.name)
        elif node.op == "constant":
            expr = Expr("constant", node.value)
        else:
            expr = Expr(node.op, *(exprs[i] for i in node.arguments))
        exprs.append(rewrite(index, expr))
    return exprs


def to_expressions(source: Program, rewrite: Rewrite = lambda index, expr: expr) -> list[Result[Expr]]:
    """Returns the results of `source` as expressions, to derive another program from."""
    exprs = rewrite_nodes(source, rewrite)
    return [Result(x.kind, exprs[x.value], *x[2:]) for x in source.results]
