"""Reverse-mode differentiation of a program, into another program."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fmkernels.formula.expression import Expr, coefficient, field, less, to_expr, where
from fmkernels.formula.graph import Program, Result, ResultKind, program, to_expressions

SHAPE_REFERENCE = "shape_reference"
"""A field that gives only the shape, for a gradient that reads no field."""


class GradientSpec(NamedTuple):
    """An input that requires a gradient, and the kind and dtype of the result that holds it."""

    name: str
    kind: ResultKind
    dtype: str


# From (the node's gradient, the node, its arguments) to each argument's gradient. Each rule multiplies by
# coefficients before fields, so that most of the work is done once for a row.
_VJP_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda grad, out, a, b: (grad, grad),
    "sub": lambda grad, out, a, b: (grad, -grad),
    "mul": lambda grad, out, a, b: (2 * grad * a, None) if a is b else (grad * b, a * grad),
    "fma": lambda grad, out, a, b, c: (*_VJP_RULES["mul"](grad, out, a, b), grad),
    "div": lambda grad, out, a, b: (grad / b, -(grad / b) * out),
    "sqrt": lambda grad, out, a: (0.5 * grad / out,),
    "hypot": lambda grad, out, a, b: (grad * (a / out), grad * (b / out)),
    "abs": lambda grad, out, a: (grad * (less(0, a) - less(a, 0)),),
    "min": lambda grad, out, a, b: (where(1 - less(b, a), grad), where(less(b, a), grad)),
    "where": lambda grad, out, condition, a: (None, where(condition, grad)),
    "propagate_nan": lambda grad, out, a, t: (grad, None),
    "less": lambda grad, out, a, b: (None, None),
}


def _sort_topologically(roots: Sequence[Expr]) -> list[Expr]:
    ordered: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in ordered:
            for arg in expr.args:
                if isinstance(arg, Expr):
                    visit(arg)
            ordered[expr] = None

    for root in roots:
        visit(root)
    return list(ordered)


def _backpropagate(
    results: list[Result[Expr]], grad_output_names: dict[int, str], specs: tuple[GradientSpec, ...]
) -> list[Result[Expr]]:
    adjoints: dict[Expr | str, Expr] = {}

    def accumulate(expr: Expr, grad: Expr) -> None:
        key = expr.args[0] if expr.op == "input" else expr
        adjoints[key] = adjoints[key] + grad if key in adjoints else grad

    roots = [results[index] for index in grad_output_names]
    values = [root.value / coefficient(root.divisor) if root.divisor else root.value for root in roots]
    for root, value, name in zip(roots, values, grad_output_names.values()):
        accumulate(value, field(name) if root.kind == "store" else coefficient(name))
    for expr in reversed(_sort_topologically(values)):
        if expr in adjoints and expr.op in _VJP_RULES:
            for arg, grad in zip(expr.args, _VJP_RULES[expr.op](adjoints[expr], expr, *expr.args)):
                if grad is not None:
                    accumulate(arg, grad)

    gradients = [adjoints.get(spec.name, to_expr(0)) for spec in specs]
    inputs = [expr.args for expr in _sort_topologically(gradients) if expr.op == "input"]
    fields = [name for name, role in inputs if role == "field"] or [SHAPE_REFERENCE]
    return [
        Result(spec.kind, value, spec.dtype, spec.name if spec.name in fields else fields[0])
        for spec, value in zip(specs, gradients)
    ]


@functools.cache
def get_grad_output_names(forward: Program) -> tuple[str, ...]:
    """An input name for the gradient of each result, distinct from the program's own input names."""
    prefix = "grad_output"
    while any(name.startswith(prefix) for name in forward.roles):
        prefix = f"grad_{prefix}"
    return tuple(f"{prefix}_{index}" for index in range(len(forward.results)))


@functools.cache
def differentiate(
    forward: Program,
    result_indices: tuple[int, ...],
    specs: tuple[GradientSpec, ...],
    *,
    include_forward_outputs: bool = False,
) -> Program:
    """The program that backpropagates from the results at `result_indices` to the inputs in `specs`.

    With `include_forward_outputs`, it returns the results of `forward` first.
    """
    results, names = to_expressions(forward), get_grad_output_names(forward)
    gradients = _backpropagate(results, {index: names[index] for index in result_indices}, specs)
    if not include_forward_outputs:
        return program(*gradients, name=f"{forward.name}_backward")
    inputs = [Expr("input", name, role) for name, role in forward.roles.items()]
    return program(*results, *gradients, name=f"{forward.name}_forward", checked=inputs)
